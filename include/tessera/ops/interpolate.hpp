#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/resample.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// `linear` is bilinear for two spatial axes and trilinear for three. `bicubic` reads four pixels along each axis, and
/// may overshoot their values.
enum class InterpolateMode : std::uint8_t { nearest, linear, bicubic };

/// For `N` spatial axes. Give either `size` or `scale_factor`.
template <int N>
struct InterpolateOptions {
  PerAxis<N> size = 0;                              ///< Of the result.
  PerAxis<N, double> scale_factor = 0;              ///< Multiplies the extents, which then round down.
  InterpolateMode mode = InterpolateMode::nearest;  ///< How a value is read between pixels.
  /// Line up the centres of the corner pixels, not their outer edges. Not for `nearest`.
  bool align_corners = false;
};

namespace detail {

/// Keys's cubic with a = -3/4, as in PyTorch: the weight of a pixel that is `gap` away, from -2 to 2.
template <class W>
TESSERA_HOST_DEVICE W cubic_weight(W gap) {
  const W d = gap < 0 ? -gap : gap;
  return d <= 1 ? (W(1.25) * d - W(2.25)) * d * d + 1 : ((W(-0.75) * d + W(3.75)) * d - 6) * d + 3;
}

/// The derivative of `cubic_weight`.
template <class W>
TESSERA_HOST_DEVICE W cubic_slope(W gap) {
  const W d = gap < 0 ? -gap : gap;
  const W slope = d <= 1 ? (W(3.75) * d - W(4.5)) * d : (W(-2.25) * d + W(7.5)) * d - 6;
  return gap < 0 ? -slope : slope;
}

template <class X>
struct SpatialAxes {
  static_assert(X::axes >= 3 && X::axes <= 5,
                "interpolate needs [N, C] and 1 to 3 spatial axes. Use unsqueeze or flatten first.");
  static constexpr int count = std::clamp(X::axes - 2, 1, 3);
};

template <class D, class T, class F>
class Interpolate {
  using X = Shard<D, T, F>;
  static constexpr int spatial = SpatialAxes<X>::count;

 public:
  static constexpr std::string_view name = "interpolate";
  static constexpr bool floating_only = true;
  static constexpr AxisSet halo_axes = spatial_axes(F::axes);

  explicit Interpolate(const InterpolateOptions<spatial>& options) : options_(options) {
    require((options.size == 0) != (options.scale_factor == 0), "interpolate: size is ", options.size,
            " and scale_factor is ", options.scale_factor, ". Give exactly one of them");
    require(!options.align_corners || options.mode != InterpolateMode::nearest,
            "interpolate: align_corners has no meaning for nearest. Leave it out, or use InterpolateMode::linear");
  }

  static constexpr Signatures<1> signatures() { return linear_signatures(F::axes); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const {
    Shape<F::axes> y = x;
    for (int axis = 0; axis < spatial; ++axis) {
      const double extent = scaled() ? static_cast<double>(x[axis + 2]) * options_.scale_factor[axis]
                                     : static_cast<double>(options_.size[axis]);
      require(x[axis + 2] > 0 && extent >= 1 && extent <= 0x1p40, "interpolate: axis ", axis + 2, " of ", x,
              " would have ", extent, " elements. It needs 1 or more before and after, and at most 2^40");
      y[axis + 2] = static_cast<std::int64_t>(extent);
    }
    return y;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x) {
    const Shape<F::axes> inputs = x.global_shape(), outputs = y.global_shape();
    resampling_.forward(name, y, x, [&](Taps<Wide<T>>& along, int axis, std::int64_t output) {
      add_taps(along, axis - 2, output, inputs[axis], outputs[axis]);
    });
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const { resampling_.backward(dy, dx); }

 private:
  [[nodiscard]] bool scaled() const { return options_.size == 0; }

  /// Those of output `i`.
  void add_taps(Taps<Wide<T>>& along, int axis, std::int64_t i, std::int64_t inputs, std::int64_t outputs) const {
    const auto ratio = [](std::int64_t a, std::int64_t b) { return static_cast<double>(a) / static_cast<double>(b); };
    const double step = scaled() ? 1 / options_.scale_factor[axis] : ratio(inputs, outputs);
    if (options_.mode == InterpolateMode::nearest) {
      // In float, as in PyTorch: rounding decides between two inputs where an output falls on their border.
      const bool fits_float = std::max(inputs, outputs) <= 1 << 23;
      const auto input = static_cast<std::int64_t>(fits_float ? static_cast<float>(i) * static_cast<float>(step)
                                                              : static_cast<double>(i) * step);
      return along.add(inputs == outputs ? i : std::min(input, inputs - 1), 1);
    }
    const bool cubic = options_.mode == InterpolateMode::bicubic;
    const double position = options_.align_corners || (inputs == outputs && !cubic)
                                ? (i == 0 ? 0 : static_cast<double>(i) * ratio(inputs - 1, outputs - 1))
                                : (static_cast<double>(i) + 0.5) * step - 0.5;
    cubic ? add_cubic(along, position, inputs) : along.add_between(position, inputs);
  }

  /// Taps past an end read that end.
  static void add_cubic(Taps<Wide<T>>& along, double position, std::int64_t inputs) {
    const double low = std::floor(position);
    for (int tap = -1; tap <= 2; ++tap)
      along.add(std::clamp<std::int64_t>(static_cast<std::int64_t>(low) + tap, 0, inputs - 1),
                static_cast<Wide<T>>(cubic_weight(position - low - tap)));
  }

  InterpolateOptions<spatial> options_;
  Resampling<X, spatial> resampling_;
};

template <class X>
using InterpolateFor = Interpolate<typename X::Device, typename X::Dtype, typename X::Format>;

}  // namespace detail

/// Resizes the 1 to 3 spatial axes of `x` [N, C, ...].
template <AnyTensor X>
OpResult<detail::InterpolateFor<X>, X> interpolate(const X& x,
                                                   const InterpolateOptions<detail::SpatialAxes<X>::count>& options) {
  return apply(detail::InterpolateFor<X>(options), x);
}

}  // namespace tessera
