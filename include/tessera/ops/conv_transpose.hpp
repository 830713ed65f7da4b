#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/device/convolution.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/ops/detail/overlap.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `N` spatial axes. All but `output_padding` describe the convolution that is transposed.
template <int N>
struct ConvTransposeOptions {
  PerAxis<N> stride = 1;   ///< From one window to the next.
  PerAxis<N> padding = 0;  ///< Zeros on both sides.
  /// Lengthens the result at its far end: with a stride, several sizes convolve to the same one.
  PerAxis<N> output_padding = 0;
  PerAxis<N> dilation = 1;  ///< From one of the kernel's taps to the next.
  std::int64_t groups = 1;  ///< Sets of channels that are convolved apart.
};

namespace detail {

/// A convolution with its forward and its input's gradient swapped.
template <class D, class T, int N, class F, class... Bias>
class ConvTranspose {
  using X = Shard<D, T, F>;
  using Kernels = Convolution<D>;

 public:
  static constexpr std::string_view name =
      N == 1 ? "conv_transpose1d" : (N == 2 ? "conv_transpose2d" : "conv_transpose3d");
  static constexpr bool floating_only = true;
  static constexpr AxisSet halo_axes = spatial_axes(N + 2);

  explicit ConvTranspose(const ConvTransposeOptions<N>& options) : options_(options) {}

  static constexpr Signatures<2 + sizeof...(Bias)> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    const Signatures<3> list{{{split(0), broadcast, broadcast}, split(0)},
                             {{partial_sum, broadcast, broadcast}, partial_sum}};
    return first_operands<2 + sizeof...(Bias)>(with_split_space(list, N + 2));
  }

  [[nodiscard]] Shape<N + 2> shape(const Shape<N + 2>& x, const Shape<N + 2>& weight,
                                   const Shape<Bias::axes>&... bias) const {
    require(x[1] == weight[0], name, ": the input ", x, " has ", x[1], " channels, but the weight ", weight, " takes ",
            weight[0]);
    require(options_.groups >= 1 && options_.groups <= std::max<std::int64_t>(x[1], 1) && x[1] % options_.groups == 0,
            name, ": ", x[1], " channels do not form ", options_.groups, " groups");
    Shape<N + 2> y = x;
    y[1] = weight[1] * options_.groups;
    (require(bias[0] == y[1], name, ": the bias is ", bias, ", but there are ", y[1], " outputs"), ...);
    const Window axes = window(x, weight);
    for (int axis = 0; axis < N; ++axis) y[axis + 2] = axes[slot(axis)].input;
    return y;
  }

  void forward(const OpContext& context, X& y, const X& x, const X& weight, const Bias&... bias) {
    shape_ = {x.shape()[0],
              y.shape()[1],
              x.shape()[1],
              options_.groups,
              window(x.global_shape(), weight.shape()),
              std::same_as<F, ChannelsLast<N + 2>>,
              has_replicas(array_ptr_of(y)->distribution())};
    fetch_halo(y, x);
    X cover = is_covered_exactly(y) ? y : X::empty(cover_.as_shape<N + 2>());
    Kernels::template backward_input<T>(shape_, halo_.around(x).data(), weight.data(), cover.data());
    if (!is_covered_exactly(y)) pad_or_crop(y, cover, shift_);
    if (context.is_first_summand())
      (map_elements(Combine<ReduceOp::sum, Wide<T>>{}, y, y, bias.view().unsqueeze(first_axes(N + 2) & ~axis_set(1))),
       ...);
    if (context.needs_gradient(1)) x_ = x;
    if (context.needs_gradient(0)) weight_ = weight;
  }

  void backward([[maybe_unused]] const OpContext& context, const X& dy, X& dx, X& dweight, Bias&... dbias) const {
    X cover = is_covered_exactly(dy) ? dy : X::empty(cover_.as_shape<N + 2>());
    if (!is_covered_exactly(dy)) pad_or_crop(cover, dy, negated(shift_));
    if (dweight) Kernels::template backward_weight<T>(shape_, halo_.around(x_).data(), cover.data(), dweight.data());
    (bias_gradient<1>(context, dy, dbias), ...);
    if (!dx) return;
    halo_.backward(dx, [&](X& dwindow) {
      Kernels::template forward<T>(shape_, cover.data(), weight_.data(), nullptr, dwindow.data());
    });
  }

 private:
  static std::size_t slot(int axis) { return window_slot(axis + 2, N + 2); }

  /// Along a split axis a rank takes all pixels that reach its part of the result. Their taps cover another stretch,
  /// which it computes whole.
  void fetch_halo(const X& y, const X& x) {
    halo_ = Halo(name, y, x, halo_axes, [&](int axis, Range outputs) {
      const WindowAxis& w = shape_.window[slot(axis - 2)];
      const std::int64_t earliest = outputs.begin + w.padding - (w.kernel - 1) * w.dilation;
      return Range{ceil_div(std::max<std::int64_t>(earliest, 0), w.stride),
                   std::min((outputs.end - 1 + w.padding) / w.stride + 1, w.output)};
    });
    cover_ = y.shape();
    for (int axis = 2; axis < N + 2; ++axis) {
      if (!halo_.cuts(axis)) continue;
      const Range pixels = halo_.range(axis);
      if (pixels.size() == 0) {
        shape_.batch = cover_[0] = 0;
        continue;
      }
      WindowAxis& w = shape_.window[slot(axis - 2)];
      const Range covered = inputs_of(w, pixels);
      w = {covered.size(), pixels.size(), w.kernel, w.stride, 0, w.dilation};
      cover_[axis] = covered.size();
      shift_[axis] = covered.begin - y.offset()[axis];
    }
  }

  [[nodiscard]] bool is_covered_exactly(const X& y) const {
    return cover_ == Dims(y.shape()) && shift_ == Dims::filled(N + 2, 0);
  }

  /// Of the convolution, whose input is our result.
  [[nodiscard]] Window window(const Shape<N + 2>& x, const Shape<N + 2>& weight) const {
    Window axes;
    for (int axis = 0; axis < N; ++axis) {
      WindowAxis& w = axes[slot(axis)];
      w = {0, x[axis + 2], weight[axis + 2], options_.stride[axis], options_.padding[axis], options_.dilation[axis]};
      require(is_sane(w), name, ": the kernel of ", weight, ", stride ", options_.stride, " and dilation ",
              options_.dilation, " must be from 1, and padding ", options_.padding, " from 0, up to 2^30");
      const std::int64_t extra = options_.output_padding[axis];
      require(extra >= 0 && extra < std::max(w.stride, w.dilation), name, ": output_padding ", options_.output_padding,
              " must be from 0, and less than stride ", options_.stride, " or dilation ", options_.dilation);
      require(w.output > 0 && w.output <= (std::int64_t{1} << 59) / w.stride, name, ": the input ", x,
              " is empty, or too long for stride ", options_.stride);
      w.input = (w.output - 1) * w.stride - 2 * w.padding + (w.kernel - 1) * w.dilation + extra + 1;
      require(w.input > 0, name, ": padding ", options_.padding, " leaves nothing of the result for the input ", x);
    }
    return axes;
  }

  ConvTransposeOptions<N> options_;
  ConvolutionShape shape_;
  Halo halo_;
  Dims cover_;
  Dims shift_ = Dims::filled(N + 2, 0);  // Of the cover within the shard of the result.
  X x_;
  X weight_;
};

template <int N, class X, class... Bias>
using ConvTransposeFor =
    ConvTranspose<typename X::Device, typename X::Dtype, N,
                  KernelFormat<Convolution<typename X::Device>, N, typename X::Format>, BiasFor<X, Bias>...>;

template <int N, class X, class W, class... Bias>
using ConvTransposeResult = WithFormat<OpResult<ConvTransposeFor<N, X, Bias...>, X, W, Bias...>, typename X::Format>;

template <int N, class X, class W, class... Bias>
ConvTransposeResult<N, X, W, Bias...> conv_transpose(const ConvTransposeOptions<N>& options, const X& x,
                                                     const W& weight, const Bias&... bias) {
  return in_format<typename X::Format>(apply(ConvTransposeFor<N, X, Bias...>(options), x, weight, bias...));
}

}  // namespace detail

///@{
/// The transposed convolution of `x` [N, C, H, W] with `weight` [C, outputs / groups, height, width], plus `bias`
/// [outputs]. The result has the format of `x`.
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::ConvTransposeResult<2, X, W, B> conv_transpose2d(const X& x, const W& weight, const B& bias,
                                                         const ConvTransposeOptions<2>& options = {}) {
  return detail::conv_transpose(options, x, weight, bias);
}
template <AnyTensor X, AnyTensor W>
detail::ConvTransposeResult<2, X, W> conv_transpose2d(const X& x, const W& weight,
                                                      const ConvTransposeOptions<2>& options = {}) {
  return detail::conv_transpose(options, x, weight);
}
///@}

///@{
/// As `conv_transpose2d`, for `x` [N, C, W].
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::ConvTransposeResult<1, X, W, B> conv_transpose1d(const X& x, const W& weight, const B& bias,
                                                         const ConvTransposeOptions<1>& options = {}) {
  return detail::conv_transpose(options, x, weight, bias);
}
template <AnyTensor X, AnyTensor W>
detail::ConvTransposeResult<1, X, W> conv_transpose1d(const X& x, const W& weight,
                                                      const ConvTransposeOptions<1>& options = {}) {
  return detail::conv_transpose(options, x, weight);
}
///@}

///@{
/// As `conv_transpose2d`, for `x` [N, C, D, H, W].
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::ConvTransposeResult<3, X, W, B> conv_transpose3d(const X& x, const W& weight, const B& bias,
                                                         const ConvTransposeOptions<3>& options = {}) {
  return detail::conv_transpose(options, x, weight, bias);
}
template <AnyTensor X, AnyTensor W>
detail::ConvTransposeResult<3, X, W> conv_transpose3d(const X& x, const W& weight,
                                                      const ConvTransposeOptions<3>& options = {}) {
  return detail::conv_transpose(options, x, weight);
}
///@}

}  // namespace tessera
