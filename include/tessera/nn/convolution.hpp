#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/nn/layer_input.hpp>
#include <tessera/nn/weighted.hpp>
#include <tessera/ops/convolution.hpp>
#include <tessera/ops/pad.hpp>

namespace tessera::nn {

template <DevicePolicy D, FloatDtype T, GlobalSbp S>
class BatchNorm;

/// For `N` spatial axes.
template <int N>
struct ConvOptions {
  PerAxis<N> stride = 1;                     ///< Between two windows, in the input.
  PerAxis<N> padding = 0;                    ///< On each side.
  PerAxis<N> dilation = 1;                   ///< Between two taps of the kernel.
  std::int64_t groups = 1;                   ///< Each takes its own part of the input channels.
  bool bias = true;                          ///< Without it, the member `bias` is empty.
  PadMode padding_mode = PadMode::constant;  ///< What the padding holds: zeros, or pixels as `pad` takes them.
};

/// A convolution over `N` spatial axes with a learned `weight` [out, in / groups, kernel...], laid out as `S`, and
/// `bias` [out]. As in PyTorch, both start uniform within 1 / sqrt(fan-in).
/// It is a `Module`, and those are public members, of the types `Weight` and `std::optional<Bias>`.
template <int N, DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class Conv : public detail::Weighted<D, T, ChannelsLast<N + 2>, S> {
  using Base = detail::Weighted<D, T, ChannelsLast<N + 2>, S>;
  template <class X>
  using Input = detail::LayerInput<X, typename Base::Weight, N + 2, N + 2>;
  template <class X>
  using Output = detail::ConvResult<N, Input<X>, typename Base::Weight, typename Base::Bias>;

 public:
  /// Both numbers of channels are multiples of the groups.
  Conv(const PlacementFor<S>& placement, std::int64_t in_channels, std::int64_t out_channels,
       const PerAxis<N>& kernel_size, const ConvOptions<N>& options = {})
      : Base(placement, weight_shape(in_channels, out_channels, kernel_size, options.groups), options.bias),
        options_{options.stride, options.padding, options.dilation, options.groups},
        padding_mode_(options.padding_mode) {}

  /// \cond
  template <std::integral Size>
  Conv(Size in, std::int64_t out, const PerAxis<N>& kernel_size, const ConvOptions<N>& options = {})
      : Conv(detail::missing_placement<S, Size>(), in, out, kernel_size, options) {}
  /// \endcond

  /// [batch, in_channels, ...] gives [batch, out_channels, ...], in the format of `x`.
  template <AnyTensor X>
  Output<X> operator()(const X& x) const {
    return run(x, nullptr);
  }

 private:
  template <DevicePolicy, FloatDtype, GlobalSbp>
  friend class BatchNorm;

  template <class X>
  Output<X> run(const X& input, detail::FoldedNorm* then) const {
    const auto x = detail::checked_input<Input<X>>(input);
    if (padding_mode_ == PadMode::constant) return convolve<Output<X>>(x, options_, then);
    std::array<std::int64_t, 2 * N> amounts{};
    for (std::size_t i = 0; i < amounts.size(); ++i) {
      amounts[i] = options_.padding[N - 1 - static_cast<int>(i / 2)];
      require(amounts[i] >= 0, "Conv", N, "d: the padding is ", options_.padding, ". Give 0 or more");
    }
    return convolve<Output<X>>(apply(detail::PadFor<Input<X>, 2 * N>(amounts, {padding_mode_}), x),
                               {options_.stride, 0, options_.dilation, options_.groups}, then);
  }

  template <class Y, class X>
  Y convolve(const X& x, const tessera::ConvOptions<N>& options, detail::FoldedNorm* then) const {
    return this->bias ? detail::with_sbp_of<Y>(detail::conv(options, then, x, this->weight, *this->bias))
                      : detail::with_sbp_of<Y>(detail::conv(options, then, x, this->weight));
  }

  static Shape<N + 2> weight_shape(std::int64_t in, std::int64_t out, const PerAxis<N>& kernel, std::int64_t groups) {
    require(groups >= 1 && in % groups == 0 && out % groups == 0, "Conv", N, "d: ", in, " input and ", out,
            " output channels do not form ", groups, " groups");
    detail::Dims shape{out, in / groups};
    for (int axis = 0; axis < N; ++axis) shape.push_back(kernel[axis]);
    return shape.as_shape<N + 2>();
  }

  tessera::ConvOptions<N> options_;
  PadMode padding_mode_;
};

///@{
/// `Conv` under the familiar names.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using Conv1d = Conv<1, D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using Conv2d = Conv<2, D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using Conv3d = Conv<3, D, T, S>;
///@}

}  // namespace tessera::nn
