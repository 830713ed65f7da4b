#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/core/philox.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/device/random.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/random.hpp>

namespace tessera {
namespace detail {

struct FallsBelow {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(std::uint64_t bits, W p) const {
    return fraction_of<W>(bits) < p ? 1 : 0;
  }
};

struct FallsBelowNumber {
  float p;
  TESSERA_HOST_DEVICE float operator()(std::uint64_t bits) const { return FallsBelow{}(bits, p); }
};

inline void check_chance(double p) { require(p >= 0 && p <= 1, "bernoulli: a probability is ", p, ". Give 0 to 1"); }

template <class S>
struct Bernoulli {
  static constexpr std::string_view name = "bernoulli";
  static constexpr bool floating_only = true;
  RandomDraw draw;

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({S::axes}); }
  static Shape<S::axes> shape(const Shape<S::axes>& p) { return p; }

  void forward(const OpContext& /*context*/, S& y, const S& p) const {
    const DeferredCheck<typename S::Device, Wide<typename S::Dtype>, 2> found;
    reduce_elements<ReduceOp::min>(Element{}, found[0], p);
    reduce_elements<ReduceOp::max>(Element{}, found[1], p);
    if (p.size() > 0) found.check([](const auto* extremes) { check_chance(extremes[0]), check_chance(extremes[1]); });
    RandomMaps<typename S::Device>::of_bits(p.shape(), draw, p.positions().raw(), FallsBelow{}, y.view().raw(),
                                            p.view().raw());
  }
};

}  // namespace detail

/// Each element is 1 with the probability that `p` holds there, and otherwise 0. No gradient flows.
template <AnyTensor X>
OpResult<detail::Bernoulli<ShardOf<X>>, X> bernoulli(const X& p) {
  return apply(detail::Bernoulli<ShardOf<X>>{kit::next_draw(p)}, p);
}

/// A tensor like `x`, of any dtype, whose elements are 1 with the probability `p`. The values of `x` are not read.
template <AnyTensor X>
X bernoulli(const X& x, double p) {
  detail::check_chance(p);
  return detail::drawn_from_bits<X>("bernoulli", detail::array_of(x).distribution(),
                                    detail::FallsBelowNumber{static_cast<float>(p)});
}

}  // namespace tessera
