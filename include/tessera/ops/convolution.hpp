#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string_view>

#include <tessera/device/convolution.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/ops/detail/folded_norm.hpp>
#include <tessera/ops/detail/saved_operand.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `N` spatial axes.
template <int N>
struct ConvOptions {
  PerAxis<N> stride = 1;    ///< From one window to the next.
  PerAxis<N> padding = 0;   ///< Zeros on both sides.
  PerAxis<N> dilation = 1;  ///< From one of the kernel's taps to the next.
  std::int64_t groups = 1;  ///< Sets of channels that are convolved apart.
};

namespace detail {

/// A shard padded with zeros to the whole of `axis`.
template <class S>
[[gnu::noinline]] S padded_to_whole(const S& part, int axis) {
  Shape<S::axes> shape = part.shape();
  shape[axis] = part.global_shape()[axis];
  S whole = S::empty(shape);
  zero(whole);
  copy_into(whole.view().narrow(axis, part.offset()[axis], part.shape()[axis]), part);
  return whole;
}

/// Fills a shard with its part along `axis` of what `compute(whole)` writes.
template <class S, class Compute>
void keep_part_of_whole(S& part, int axis, const Compute& compute) {
  Shape<S::axes> shape = part.shape();
  shape[axis] = part.global_shape()[axis];
  S whole = S::empty(shape);
  compute(whole);
  copy_into(part, whole.view().narrow(axis, part.offset()[axis], part.shape()[axis]));
}

template <class D>
concept ConvolutionHasEpilogue = Convolution<D>::has_epilogue;

template <class D, class T, int N, class F, class... Bias>
class Conv {
  using X = Shard<D, T, F>;
  using Kernels = Convolution<D>;
  static constexpr bool adds = requires { Kernels::adds; };

 public:
  static constexpr std::string_view name = N == 1 ? "conv1d" : (N == 2 ? "conv2d" : "conv3d");
  static constexpr bool floating_only = true;
  static constexpr unsigned added_gradients = adds ? axis_set(0) : 0;
  static constexpr AxisSet halo_axes = spatial_axes(N + 2);

  explicit Conv(const ConvOptions<N>& options, FoldedNorm* then = nullptr)
      : sliding_{options.stride, options.padding, options.dilation}, groups_(options.groups), then_(then) {}

  static constexpr Signatures<2 + sizeof...(Bias)> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    const Signatures<3> list{{{split(0), broadcast, broadcast}, split(0)},
                             {{broadcast, split(0), split(0)}, split(1)},
                             {{partial_sum, broadcast, broadcast}, partial_sum}};
    return first_operands<2 + sizeof...(Bias)>(with_split_space(list, N + 2));
  }

  [[nodiscard]] Shape<N + 2> shape(const Shape<N + 2>& x, const Shape<N + 2>& weight,
                                   const Shape<Bias::axes>&... bias) const {
    require(groups_ >= 1 && weight[0] % groups_ == 0, name, ": the weight ", weight, " has ", weight[0],
            " outputs, which do not form ", groups_, " groups");
    require(x[1] % groups_ == 0 && x[1] / groups_ == weight[1], name, ": the input ", x, " has ", x[1],
            " channels, but the weight ", weight, " takes ", weight[1], " for each of ", groups_, " groups");
    (check_bias(name, bias, weight), ...);
    return Sliding<N>::output_shape(x[0], weight[0], window(x, weight));
  }

  void forward(const OpContext& context, X& y, const X& x, const X& weight, const Bias&... bias) {
    cuts_groups_ = groups_ > 1 && weight.shape() != weight.global_shape();
    const X filters = cuts_groups_ ? padded_to_whole(weight, 0) : weight;
    const Window whole = window(x.global_shape(), weight.shape());
    halo_ = Halo(name, y, x, halo_axes,
                 [&](int axis, Range outputs) { return inputs_of(whole[window_slot(axis, N + 2)], outputs); });
    const std::optional<Window> own = window_within(whole, halo_, array_ptr_of(y)->box);
    shape_ = {own ? x.shape()[0] : 0,
              x.shape()[1],
              filters.shape()[0],
              groups_,
              own.value_or(whole),
              std::same_as<F, ChannelsLast<N + 2>>,
              has_replicas(array_ptr_of(y)->distribution())};
    const auto convolve = [&](X& out, const Bias&... offsets) {
      const X window = halo_.around(x);
      const T* offset = bias_to_add<T>(context, offsets...);
      if constexpr (ConvolutionHasEpilogue<D>) {
        const bool folds = then_ != nullptr && !context.needs_gradient();
        Kernels::template forward<T>(shape_, window.data(), filters.data(), offset, out.data(),
                                     folds ? then_->apply_to<T>(*array_ptr_of(y)) : Epilogue<T>{},
                                     context.needs_gradient() ? nullptr : array_ptr_of(filters)->storage.get());
      } else {
        Kernels::template forward<T>(shape_, window.data(), filters.data(), offset, out.data());
      }
    };
    if (cuts_groups_) {
      keep_part_of_whole(y, 1, [&](X& whole) { convolve(whole, padded_to_whole(bias, 0)...); });
    } else {
      convolve(y, bias...);
    }
    if (context.needs_gradient(1)) x_.keep(x, context.needs_gradient(0));
    if (context.needs_gradient(0)) filters_ = filters;
  }

  void backward([[maybe_unused]] const OpContext& context, const X& dy, X& dx, X& dweight, Bias&... dbias) const {
    const X upstream = cuts_groups_ ? padded_to_whole(dy, 1) : dy;
    const auto weight_gradient = [&](X& out) {
      Kernels::template backward_weight<T>(shape_, upstream.data(), halo_.around(x_.get()).data(), out.data());
    };
    if (dweight && cuts_groups_) keep_part_of_whole(dweight, 0, weight_gradient);
    if (dweight && !cuts_groups_) weight_gradient(dweight);
    (bias_gradient<1>(context, dy, dbias), ...);
    if (dx) input_gradient(upstream, dx);
    if constexpr (adds) {
      if (const Array* sum = context.gradient_sum(0)) add_input_gradient(upstream, *sum);
    }
  }

 private:
  void input_gradient(const X& dy, X& dx) const {
    halo_.backward(dx, [&](X& dwindow) {
      Kernels::template backward_input<T>(shape_, dy.data(), filters_.data(), dwindow.data());
    });
  }

  /// `sum` is of `T`, or `float` for a 16-bit one.
  void add_input_gradient(const X& dy, const Array& sum) const {
    const bool same_dtype = sum.elements().dtype == dtype_id<T>;
    if (same_dtype && !halo_.cuts() &&
        Kernels::template add_input_gradient<T>(shape_, dy.data(), filters_.data(), static_cast<T*>(sum.data())))
      return;
    X term = X::empty(sum.box.shape.as_shape<N + 2>());
    input_gradient(dy, term);
    const Elements& elements = elements_of<D, T>;
    if (!same_dtype) return elements.add_to_wide(sum.data(), term.data(), sum.count());
    const std::array<const void*, 2> terms{sum.data(), term.data()};
    elements.combine(ReduceOp::sum, sum.data(), terms, sum.count());
  }

  [[nodiscard]] Window window(const Shape<N + 2>& x, const Shape<N + 2>& weight) const {
    Dims kernel;
    for (int axis = 2; axis < N + 2; ++axis) kernel.push_back(weight[axis]);
    return sliding_.over(name, x, kernel);
  }

  Sliding<N> sliding_;
  std::int64_t groups_;
  FoldedNorm* then_;  ///< For `forward` only.
  /// A split of the output channels may fall inside a group, so a grouped convolution then runs at full width, with
  /// zeros for the other ranks' filters.
  bool cuts_groups_ = false;
  ConvolutionShape shape_;
  Halo halo_;
  SavedOperand<X> x_;
  X filters_;
};

template <int N, class X, class... Bias>
using ConvFor = Conv<typename X::Device, typename X::Dtype, N,
                     KernelFormat<Convolution<typename X::Device>, N, typename X::Format>, BiasFor<X, Bias>...>;

template <int N, class X, class W, class... Bias>
using ConvResult = WithFormat<OpResult<ConvFor<N, X, Bias...>, X, W, Bias...>, typename X::Format>;

template <int N, class X, class W, class... Bias>
ConvResult<N, X, W, Bias...> conv(const ConvOptions<N>& options, FoldedNorm* then, const X& x, const W& weight,
                                  const Bias&... bias) {
  return in_format<typename X::Format>(apply(ConvFor<N, X, Bias...>(options, then), x, weight, bias...));
}

}  // namespace detail

///@{
/// Convolves `x` [N, C, H, W] with `weight` [outputs, C / groups, height, width] and adds `bias` [outputs]. The result
/// has the format of `x`. `ChannelsLast` is the fast one: the CPU converts others on the way, and a GPU converts
/// the weight if its format is not that of `x`.
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::ConvResult<2, X, W, B> conv2d(const X& x, const W& weight, const B& bias, const ConvOptions<2>& options = {}) {
  return detail::conv(options, nullptr, x, weight, bias);
}
template <AnyTensor X, AnyTensor W>
detail::ConvResult<2, X, W> conv2d(const X& x, const W& weight, const ConvOptions<2>& options = {}) {
  return detail::conv(options, nullptr, x, weight);
}
///@}

///@{
/// As `conv2d`, for `x` [N, C, W].
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::ConvResult<1, X, W, B> conv1d(const X& x, const W& weight, const B& bias, const ConvOptions<1>& options = {}) {
  return detail::conv(options, nullptr, x, weight, bias);
}
template <AnyTensor X, AnyTensor W>
detail::ConvResult<1, X, W> conv1d(const X& x, const W& weight, const ConvOptions<1>& options = {}) {
  return detail::conv(options, nullptr, x, weight);
}
///@}

///@{
/// As `conv2d`, for `x` [N, C, D, H, W].
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::ConvResult<3, X, W, B> conv3d(const X& x, const W& weight, const B& bias, const ConvOptions<3>& options = {}) {
  return detail::conv(options, nullptr, x, weight, bias);
}
template <AnyTensor X, AnyTensor W>
detail::ConvResult<3, X, W> conv3d(const X& x, const W& weight, const ConvOptions<3>& options = {}) {
  return detail::conv(options, nullptr, x, weight);
}
///@}

}  // namespace tessera
