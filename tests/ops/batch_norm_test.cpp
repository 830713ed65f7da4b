#include <doctest/doctest.h>

#include <tessera/ops/batch_norm.hpp>

#include "support/large_cases.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::ops_batch_norm {

const Reference& torch() { return reference("vision"); }

using V = Of<1, B>;

constexpr auto plain = [](auto x, auto weight, auto bias) { return batch_norm(x, weight, bias); };
constexpr auto fused = [](auto x, auto weight, auto bias, auto residual) {
  return batch_norm_add(x, residual, weight, bias, {.relu = true});
};

template <class X>
using Normalised = decltype(plain(std::declval<X>(), an<1, B>, an<1, B>));

static_assert(Same<Normalised<LastOf<5, S0>>, LastOf<5, S0>>);
static_assert(Same<Normalised<Of<4, S1>>, Of<4, S1>>);
static_assert(Same<Normalised<Of<4, S3>>, Of<4, S3>>);
static_assert(Same<Normalised<Of<2, P>>, Of<2, B>>);
static_assert(Same<Normalised<LastOf<4, Local>>, LastOf<4, Local>>);
static_assert(Same<decltype(plain(an<4, S0>, an<1, S0>, an<1, S0>)), Of<4, S0>>);
static_assert(Same<decltype(fused(a_last<4, S0>, an<1, B>, an<1, B>, an<4, B>)), LastOf<4, S0>>);

RunningStatistics<V> running_on(const Placement<1>& placement) {
  return {from_values<V>(placement, {3}, {0.5, -1, 0.25}), from_values<V>(placement, {3}, {2, 0.5, 1})};
}

TEST_CASE("batch norm equals PyTorch's for 2 to 5 axes, in both formats and every float dtype") {
  CHECK(check_double<Of<2, S0>, V, V>(torch(), "batch_norm_2", plain));
  CHECK(check_double<Of<3, S2>, V, V>(torch(), "batch_norm_3", plain));
  CHECK(check_double<LastOf<3, S0>, V, V>(torch(), "batch_norm_3", plain));
  CHECK(check_dtypes<Of<4, S0>, V, V>(torch(), "batch_norm_4", plain));
  CHECK(check_double<LastOf<4, S1>, V, V>(torch(), "batch_norm_4", plain));
  CHECK(check_double<Of<5, S0>, V, V>(torch(), "batch_norm_5", plain));
  CHECK(check_dtypes<LastOf<5, S0>, V, V>(torch(), "batch_norm_5", plain));
  CHECK(check_dtypes<LastOf<4, S0>, V, V, LastOf<4, S0>>(torch(), "batch_norm_fused", fused));
}

TEST_CASE("batch norm equals PyTorch's with 37 channels and several threads") {
  CHECK(check_large(torch(), "batch_norm_large", on<Of<5, S0>, V, V>(plain)));
  CHECK(check_large(torch(), "batch_norm_large", on<LastOf<5, S0, float>, Of<1, B, float>, Of<1, B, float>>(plain),
                    1e-4));
  CHECK(check_large(torch(), "batch_norm_fused_large", on<LastOf<5, S0>, V, V, Of<5, S0>>(fused)));
}

TEST_CASE("running statistics are updated and used as in PyTorch") {
  CHECK(check_double<Of<4, S1>, V, V>(torch(), "batch_norm_eval", [](auto x, auto weight, auto bias) {
    return batch_norm(x, weight, bias, running_on(x.placement()), {.training = false, .eps = 0.01});
  }));
  on_ranks(4, [](World& world) {
    const auto all = world.placement();
    const auto running = running_on(all);
    batch_norm(make_tensor<Of<4, S0>>(all, torch()["batch_norm_running.x"]), ones<V>(all, {3}), zeros<V>(all, {3}),
               running, {.momentum = 0.3});
    expect(compare(values_of(running.mean), torch()["batch_norm_running.mean"], 1e-9));
    expect(compare(values_of(running.var), torch()["batch_norm_running.var"], 1e-9));
  });
}

TEST_CASE("batch norm gives the one-device result in every layout") {
  const Values weight = sample({3}, 1);
  const Values bias = sample({3}, 2);
  CHECK(sweep([] { return detail::BatchNormFor<Of<4, S0>>({}); }, {sample({2, 3, 4, 2}), weight, bias}));
  CHECK(sweep([] { return detail::BatchNormFor<LastOf<5, S0>>({}); }, {sample({3, 3, 2, 1, 2}), weight, bias}));
  CHECK(sweep([] { return detail::BatchNormFor<Of<2, S0>, V>({.relu = true}); },
              {sample({5, 3}), weight, bias, sample({5, 3}, 3)}));
}

}  // namespace tessera::test::ops_batch_norm
