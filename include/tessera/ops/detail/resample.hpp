#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/core/function_ref.hpp>
#include <tessera/device/loops/taps.hpp>
#include <tessera/op/halo.hpp>
#include <tessera/ops/detail/resample_by_axis.hpp>
#include <tessera/tensor/op.hpp>

// What `interpolate`, `pad` and adaptive average pooling share: applying `Taps` along some axes. With the taps
// transposed, that is also their backward.

namespace tessera::detail {

template <class T>
using TapWeight = std::conditional_t<FloatDtype<T>, Wide<T>, std::int64_t>;

template <class T, std::size_t N>
struct SumTaps {
  const T* x;
  std::array<TapsView<TapWeight<T>>, N> taps;
  std::array<std::int64_t, N> strides;

  /// `at` is the offset in `x` along the other axes, and the rest are an output's indices along the resampled ones.
  template <class... Later>
  TESSERA_HOST_DEVICE TapWeight<T> operator()(std::int64_t at, std::int64_t output, Later... later) const {
    constexpr std::size_t axis = N - 1 - sizeof...(Later);
    const TapsView<TapWeight<T>>& along = taps[axis];
    TapWeight<T> sum = 0;
    for (std::int64_t tap = along.starts[output]; tap < along.starts[output + 1]; ++tap)
      sum += along.weights[tap] * (*this)(at + along.inputs[tap] * strides[axis], later...);
    return sum;
  }

  TESSERA_HOST_DEVICE TapWeight<T> operator()(std::int64_t at) const { return widen(x[at]); }
};

template <class D, class T>
Shard<D, T, Contiguous<1>> upload_vector(const std::vector<T>& values) {
  auto shard = Shard<D, T, Contiguous<1>>::empty({values.size()});
  D::upload(shard.shape(), View<T*>{shard.data(), {1}}, View<const T*>{values.data(), {1}});
  return shard;
}

template <class D, class W>
struct DeviceTaps {
  Shard<D, std::int64_t, Contiguous<1>> starts;
  Shard<D, std::int64_t, Contiguous<1>> inputs;
  Shard<D, W, Contiguous<1>> weights;

  explicit DeviceTaps(const Taps<W>& taps)
      : starts(upload_vector<D>(taps.starts)),
        inputs(upload_vector<D>(taps.inputs)),
        weights(upload_vector<D>(taps.weights)) {}

  [[nodiscard]] TapsView<W> view() const { return {starts.data(), inputs.data(), weights.data()}; }
};

/// Linear maps along the last `N` axes of a shard of type `X`, any of which may be split.
template <class X, std::size_t N>
class Resampling {
  using D = typename X::Device;
  using T = typename X::Dtype;

 public:
  using AxisTaps = Taps<TapWeight<T>>;
  /// Adds the taps of one output along an axis, in global indices.
  using AddTaps = FunctionRef<void(AxisTaps& taps, int axis, std::int64_t output)>;
  static constexpr int first_axis = X::axes - static_cast<int>(N);
  static constexpr AxisSet axes = first_axes(X::axes) & ~first_axes(first_axis);

  /// A tap past an end wraps around by that axis's entry in `periods`.
  void forward(std::string_view op, X& y, const X& x, AddTaps add, const Dims& periods = Dims::filled(X::axes, 0)) {
    const auto taps_of = [&](int axis, Range outputs) {
      AxisTaps taps;
      for (std::int64_t output = outputs.begin; output < outputs.end; ++output) {
        add(taps, axis, output);
        taps.end_output();
      }
      return taps;
    };
    const auto reads = [&](int axis, Range outputs) {
      const auto [least, most] = std::ranges::minmax(taps_of(axis, outputs).inputs);
      return Range{least, most + 1};
    };
    halo_ = Halo(op, y, x, axes, reads, periods);
    if (y.size() == 0) return;
    for (std::size_t i = 0; i < N; ++i) {
      const int along = axis(i);
      const std::int64_t first = y.offset()[along], extent = x.global_shape()[along];
      taps_[i] = taps_of(along, {first, first + y.shape()[along]});
      for (std::int64_t& input : taps_[i].inputs) {
        if (!halo_.cuts(along)) input += input < 0 ? periods[along] : (input >= extent ? -periods[along] : 0);
        input -= halo_.range(along).begin;
      }
    }
    resample(taps_, y, halo_.around(x));
  }

  void backward(const X& dy, X& dx) const {
    halo_.backward(dx, [&](X& dwindow) {
      if (dy.size() == 0) return zero(dwindow);
      AllTaps back;
      for (std::size_t i = 0; i < N; ++i) back[i] = taps_[i].transposed(dwindow.shape()[axis(i)]);
      resample(back, dwindow, dy);
    });
  }

 private:
  using AllTaps = std::array<AxisTaps, N>;

  static int axis(std::size_t i) { return first_axis + static_cast<int>(i); }

  static void resample(const AllTaps& taps, X& y, const X& x) {
    if constexpr (!D::asynchronous && FloatDtype<T>) {
      resample_by_axis<D, T>(y.data(), x.data(), x.shape(), order_of<typename X::Format>, first_axis, taps);
    } else {
      sum_taps(taps, y.view(), x.view(), std::make_index_sequence<N>{});
    }
  }

  template <std::size_t... I>
  static void sum_taps(const AllTaps& taps, const Strided<D, T*>& y, const Strided<D, const T*>& x,
                       std::index_sequence<I...> /*axes*/) {
    const std::array<DeviceTaps<D, TapWeight<T>>, N> tables{DeviceTaps<D, TapWeight<T>>(taps[I])...};
    Dims others = x.raw().strides;
    const SumTaps<T, N> kernel{x.raw().first, {tables[I].view()...}, {std::exchange(others[axis(I)], 0)...}};
    map_elements(kernel, y, offsets<D>(y.dims(), others), along<D>(axis(I), y.dims(), Counter{})...);
  }

  AllTaps taps_{};  // They count within the window.
  Halo halo_;
};

}  // namespace tessera::detail
