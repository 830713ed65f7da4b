#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/device/loops/taps.hpp>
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

/// Linear maps along `N` adjacent axes of a shard, from `first_axis` on. Taps count within the shards.
template <class D, class T, std::size_t N>
struct Resampling {
  int first_axis = 0;
  std::array<Taps<TapWeight<T>>, N> taps{};

  template <class X>
  void forward(X& y, const X& x) const {
    if constexpr (!D::asynchronous && FloatDtype<T>) {
      if (x.size() == 0 || y.size() == 0) return zero(y);
      resample_by_axis<D, T>(y.data(), x.data(), x.shape(), order_of<typename X::Format>, first_axis, taps);
    } else {
      run(y.view(), x.view(), std::make_index_sequence<N>{});
    }
  }

  template <class X>
  void backward(const X& dy, X& dx) const {
    Resampling back{first_axis};
    for (std::size_t i = 0; i < N; ++i) back.taps[i] = taps[i].transposed(dx.shape()[axis(i)]);
    back.forward(dx, dy);
  }

 private:
  [[nodiscard]] int axis(std::size_t i) const { return first_axis + static_cast<int>(i); }

  template <std::size_t... I>
  void run(const Strided<D, T*>& y, const Strided<D, const T*>& x, std::index_sequence<I...> /*axes*/) const {
    const std::array<DeviceTaps<D, TapWeight<T>>, N> tables{DeviceTaps<D, TapWeight<T>>(taps[I])...};
    Dims others = x.raw().strides;
    const SumTaps<T, N> kernel{x.raw().first, {tables[I].view()...}, {std::exchange(others[axis(I)], 0)...}};
    map_elements(kernel, y, offsets<D>(y.dims(), others), along<D>(axis(I), y.dims(), Counter{})...);
  }
};

}  // namespace tessera::detail
