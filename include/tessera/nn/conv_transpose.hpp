#pragma once

#include <cmath>
#include <cstdint>

#include <tessera/nn/layer_input.hpp>
#include <tessera/nn/weighted.hpp>
#include <tessera/ops/conv_transpose.hpp>

namespace tessera::nn {

/// For `N` spatial axes.
template <int N>
struct ConvTransposeOptions {
  PerAxis<N> stride = 1;          ///< Between two windows, in the output.
  PerAxis<N> padding = 0;         ///< Cut from each side of the output.
  PerAxis<N> output_padding = 0;  ///< Added to the far side of the output.
  PerAxis<N> dilation = 1;        ///< Between two taps of the kernel.
  std::int64_t groups = 1;        ///< Each takes its own part of the input channels.
  bool bias = true;               ///< Without it, the member `bias` is empty.
};

/// A transposed convolution over `N` spatial axes with a learned `weight` [in, out / groups, kernel...], laid out as
/// `S`, and `bias` [out].
/// It is a `Module`, and those are public members, of the types `Weight` and `std::optional<Bias>`.
template <int N, DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class ConvTranspose : public detail::Weighted<D, T, ChannelsLast<N + 2>, S> {
  using Base = detail::Weighted<D, T, ChannelsLast<N + 2>, S>;
  template <class X>
  using Input = detail::LayerInput<X, typename Base::Weight, N + 2, N + 2>;
  template <class X>
  using Output = detail::ConvTransposeResult<N, Input<X>, typename Base::Weight, typename Base::Bias>;

 public:
  /// Both numbers of channels are multiples of the groups.
  ConvTranspose(const PlacementFor<S>& placement, std::int64_t in_channels, std::int64_t out_channels,
                const PerAxis<N>& kernel_size, const ConvTransposeOptions<N>& options = {})
      : Base(placement, weight_shape(in_channels, out_channels, kernel_size, options.groups), false),
        options_{options.stride, options.padding, options.output_padding, options.dilation, options.groups} {
    if (!options.bias) return;
    const double bound = 1 / std::sqrt(detail::fan(this->weight, init::Fan::in));
    init::uniform_(this->bias.emplace(parameter(zeros<typename Base::Bias>(placement, {out_channels}))),
                   {-bound, bound});
  }

  /// [batch, in_channels, ...] gives [batch, out_channels, ...], in the format of `x`.
  template <AnyTensor X>
  Output<X> operator()(const X& input) const {
    const auto x = detail::checked_input<Input<X>>(input);
    return this->bias ? detail::conv_transpose(options_, x, this->weight, *this->bias)
                      : detail::with_sbp_of<Output<X>>(detail::conv_transpose(options_, x, this->weight));
  }

 private:
  static Shape<N + 2> weight_shape(std::int64_t in, std::int64_t out, const PerAxis<N>& kernel, std::int64_t groups) {
    require(groups >= 1 && in % groups == 0 && out % groups == 0, "ConvTranspose", N, "d: ", in, " input and ", out,
            " output channels do not form ", groups, " groups");
    detail::Dims shape{in, out / groups};
    for (int axis = 0; axis < N; ++axis) shape.push_back(kernel[axis]);
    return shape.as_shape<N + 2>();
  }

  tessera::ConvTransposeOptions<N> options_;
};

///@{
/// `ConvTranspose` under the familiar names.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using ConvTranspose1d = ConvTranspose<1, D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using ConvTranspose2d = ConvTranspose<2, D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using ConvTranspose3d = ConvTranspose<3, D, T, S>;
///@}

}  // namespace tessera::nn
