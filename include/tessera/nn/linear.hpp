#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <tessera/nn/layer_input.hpp>
#include <tessera/nn/weighted.hpp>
#include <tessera/ops/linear.hpp>

namespace tessera::nn {

/// For `Linear`.
struct LinearOptions {
  bool bias = true;  ///< Without it, the member `bias` is empty.
  /// A split of the weight falls on multiples of this, such as the width of an attention head.
  std::int64_t split_multiple = 1;
  /// The axis of the weight that `split_multiple` is for: 0 for the outputs, 1 for the inputs. By default, both.
  std::optional<int> split_multiple_axis{};
};

/// `linear` with a learned `weight` [out, in], laid out as `S`, and `bias` [out].
/// It is a `Module`, and those are public members, of the types `Weight` and `std::optional<Bias>`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class Linear : public detail::Weighted<D, T, Contiguous<2>, S> {
  using Base = detail::Weighted<D, T, Contiguous<2>, S>;
  template <class X>
  using Input = detail::LayerInput<X, typename Base::Weight, 1>;
  template <class X>
  using Output =
      OpResult<detail::LinearFor<Input<X>, typename Base::Bias>, Input<X>, typename Base::Weight, typename Base::Bias>;

 public:
  /// As in PyTorch, the weight and the bias start uniform within 1 / sqrt(in_features).
  Linear(const PlacementFor<S>& placement, std::int64_t in_features, std::int64_t out_features,
         const LinearOptions& options = {})
      : Base(placement, {out_features, in_features}, options.bias, options.split_multiple,
             options.split_multiple_axis) {}

  /// \cond
  template <std::integral Size>
  Linear(Size in, std::int64_t out, const LinearOptions& options = {})
      : Linear(detail::missing_placement<S, Size>(), in, out, options) {}
  /// \endcond

  /// [..., in_features] gives [..., out_features].
  template <AnyTensor X>
  Output<X> operator()(const X& input) const {
    const auto x = detail::checked_input<Input<X>>(input);
    return this->bias ? linear(x, this->weight, *this->bias) : detail::with_sbp_of<Output<X>>(linear(x, this->weight));
  }
};

}  // namespace tessera::nn
