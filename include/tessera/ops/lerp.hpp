#pragma once

#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/ops/elementwise.hpp>
#include <tessera/ops/fuse.hpp>

namespace tessera {
namespace detail {

/// It measures from the nearer end, so that the weights 0 and 1 give the ends exactly.
template <class T>
TESSERA_FORMULA T between(const T& start, const T& end, const T& weight) {
  using math::where;
  return where(weight < 0.5F, start, end) + where(weight < 0.5F, weight, weight - 1) * (end - start);
}

template <class W>
struct LerpByNumber : FloatFunction {
  static constexpr std::string_view name = "lerp";
  static constexpr Linearity linearity = Linearity::additive;
  W weight = 0;
  template <class T>
  TESSERA_FORMULA T operator()(const T& start, const T& end) const {
    return between(start, end, T(weight));
  }
  [[nodiscard]] TESSERA_HOST_DEVICE W left(W dy) const { return dy * (1 - weight); }
  [[nodiscard]] TESSERA_HOST_DEVICE W right(W dy) const { return dy * weight; }
};

template <class X>
using LerpFor = Vectorized<LerpByNumber<Wide<typename X::Dtype>>>;

template <class X>
LerpFor<X> lerp_by(double weight) {
  return {{{}, static_cast<Wide<typename X::Dtype>>(weight)}};
}

struct Lerp : Branchless {
  static constexpr std::string_view name = "lerp";
  template <class T>
  TESSERA_FORMULA T operator()(const T& start, const T& end, const T& weight) const {
    return between(start, end, weight);
  }
};

}  // namespace detail

///@{
/// `start + weight * (end - start)`, for floating-point tensors that broadcast.
template <AnyTensor A, AnyTensor B>
kit::BinaryResult<detail::LerpFor<A>, A, B> lerp(const A& start, const B& end, double weight) {
  return kit::binary(start, end, detail::lerp_by<A>(weight));
}

template <AnyTensor A, AnyTensor B, AnyTensor W>
detail::FuseResult<detail::Lerp, A, B, W> lerp(const A& start, const B& end, const W& weight) {
  return fuse(detail::Lerp{}, start, end, weight);
}
///@}

/// `lerp` in `start`'s own memory, as for a moving average.
template <AnyTensor A, AnyTensor B>
A& lerp_(A& start, const B& end, double weight) {
  return kit::binary_(start, end, detail::lerp_by<A>(weight));
}

}  // namespace tessera
