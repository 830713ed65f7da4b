#include <doctest/doctest.h>

#include <string_view>
#include <tuple>
#include <vector>

#include <tessera/kit.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/device.hpp"
#include "support/transports.hpp"

namespace tessera::test::ops_replaced_shards {

using X = Tensor<Device, double, Contiguous<1>, Split<0>>;
using Line = ShardOf<X>;

struct Twice {
  TESSERA_HOST_DEVICE double operator()(double x) const { return 2 * x; }
};

inline Line doubled(const Line& x) {
  Line result = Line::empty(x.shape());
  map_elements(Twice{}, result, x);
  return result;
}

/// Gives `x` and twice `x`, and sets `last` to `x`, all without writing the shards that it is handed.
struct Replaces {
  using Both = std::tuple<Line, Line>;
  static constexpr std::string_view name = "replaces";
  static constexpr Signatures<2, 2> signatures() {
    return {{{sbp::split(0), sbp::split(0)}, {sbp::split(0), sbp::split(0)}}};
  }
  static std::tuple<Shape<1>, Shape<1>> shape(const Shape<1>& x, const Shape<1>& /*last*/) { return {x, x}; }
  static void forward(const OpContext& /*context*/, Both& y, const Line& x, Line& last) {
    y = {x, doubled(x)};
    last.share(x);
  }
};

/// The identity, with twice its gradient.
struct Steeper {
  static constexpr std::string_view name = "steeper";
  bool too_long = false;
  static constexpr Signatures<1> signatures() { return {{{sbp::split(0)}, sbp::split(0)}}; }
  static Shape<1> shape(const Shape<1>& x) { return x; }
  void forward(const OpContext& /*context*/, Line& y, const Line& x) const {
    y.share(x);
    if (too_long) y = Line::empty({9});
  }
  static void backward(const OpContext& /*context*/, const Line& dy, Line& dx) { dx = doubled(dy); }
};

TEST_CASE("kit: a shard that an op shares or assigns gives its values") {
  on_ranks(2, [](World& world) {
    using Values = std::vector<double>;
    const auto whole = [](const X& x) { return to_vector(to_global<Broadcast>(x)); };
    X x = full<X>(world.placement(), {3}, 7);
    const X last = zeros<X>(world.placement(), {3});
    const auto [once, twice] = apply(Replaces{}, x, last);
    CHECK(whole(once) == Values(3, 7));
    CHECK(whole(twice) == Values(3, 14));
    CHECK(whole(last) == Values(3, 7));

    x.set_requires_grad(true);
    const X y = apply(Steeper{}, x);
    CHECK(whole(y) == Values(3, 7));
    backward(sum(y));
    CHECK(whole(x.grad()) == Values(3, 2));
    CHECK_THROWS_WITH(apply(Steeper{true}, x), doctest::Contains("was replaced with one of [9]"));
  });
}

}  // namespace tessera::test::ops_replaced_shards
