#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/convolution/winograd_transforms.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail::tiled::winograd {

/// A matrix [squares, channels] for each of the 36 points.
template <class T>
struct Spectra {
  Panels<T> first;
  std::int64_t point_stride;

  /// In panels of `width` channels: all of them for a row-major matrix.
  Spectra(T* data, std::int64_t squares, std::int64_t channels, std::int64_t width)
      : first{data, width, Panels<T>::stride_for(squares, width)},
        point_stride(Panels<T>::stride_for(ceil_div(channels, width), first.stride)) {}

  [[nodiscard]] Panels<T> at(std::int64_t point) const {
    return {first.data + point * point_stride, first.width, first.stride};
  }

  /// What follows `square` and `channel`, which starts a panel.
  [[nodiscard]] Spectra from(std::int64_t square, std::int64_t channel) const {
    Spectra rest = *this;
    rest.first.data += square * first.width + first.offset(channel);
    return rest;
  }
};

/// A square of pixels or taps that may hang over the edge of its image.
template <class T>
struct Square {
  std::array<T*, side> rows;  ///< Each at its first column within the image; a spare line for rows outside.
  Range columns;              ///< Those within the image.
  std::int64_t step;          ///< From one column to the next.
  std::int64_t channels;      ///< A whole number of vectors.
};

/// Whether a result, given its square, is NaN, infinite, or above 2^50, as where the data has a fill value of 1e20.
/// The transforms mix all pixels of a tile, so such a value spoils results that it does not reach.
inline bool is_extreme(double square) {
  return std::bit_cast<std::uint64_t>(square) >= std::bit_cast<std::uint64_t>(0x1p100);
}

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops the vector attribute.

/// Writes the spectrum of `square` to the first row of `spectra`. Columns outside the image count as zeros.
template <class Transform>
struct ToSpectrum {
  template <int Bytes, class Pixel, class T>
  [[gnu::always_inline]] static void run(const Square<const Pixel>& square, const Spectra<T>& spectra) {
    run<Vector<T, Bytes>>(square, spectra, std::make_index_sequence<Transform::size>{},
                          std::make_index_sequence<side>{});
  }

 private:
  template <class V, class Pixel, class T, std::size_t... I, std::size_t... P>
  [[gnu::always_inline]] static void run(const Square<const Pixel> square, const Spectra<T> spectra,
                                         std::index_sequence<I...> /*pixels*/, std::index_sequence<P...> /*points*/) {
    constexpr std::int64_t lanes = sizeof(V) / sizeof(T);
    constexpr std::int64_t size = Transform::size;
    V half[side][size], in[size], out[side];
    for (std::int64_t j = 0; j < size; ++j)
      if (j < square.columns.begin || j >= square.columns.end) ((half[P][j] = V{}), ...);
    T* panel = spectra.first.data;
    for (std::int64_t channel = 0, lane = 0; channel < square.channels; channel += lanes) {
      for (std::int64_t j = square.columns.begin, at = channel; j < square.columns.end; ++j, at += square.step) {
        (load_wide<lanes>(in[I], square.rows[I] + at), ...);
        Transform::apply(in, out);
        ((half[P][j] = out[P]), ...);
      }
      T* point = panel + lane;
      for (const auto& row : half) {
        Transform::apply(row, out);
        ((store(point, out[P]), point += spectra.point_stride), ...);
      }
      lane += lanes;
      if (lane == spectra.first.width) lane = 0, panel += spectra.first.stride;
    }
  }
};

/// Writes `square` from the first row of `spectra`, which are row-major, and adds `bias` unless it is null. Sets
/// `extreme` if a result may be so.
template <class Transform>
struct FromSpectrum {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const Spectra<T>& spectra, const T* bias, const Square<T>& square,
                                         std::atomic<bool>* extreme) {
    run<Vector<T, Bytes>>(spectra, bias, square, extreme, std::make_index_sequence<Transform::size>{},
                          std::make_index_sequence<side>{});
  }

 private:
  template <class V, class T, std::size_t... I, std::size_t... P>
  [[gnu::always_inline]] static void run(const Spectra<T> spectra, const T* bias, const Square<T> square,
                                         std::atomic<bool>* extreme, std::index_sequence<I...> /*pixels*/,
                                         std::index_sequence<P...> /*points*/) {
    constexpr std::int64_t lanes = sizeof(V) / sizeof(T);
    V half[Transform::size][side], in[side], out[Transform::size], addend{}, squares{};
    for (std::int64_t channel = 0; channel < square.channels; channel += lanes) {
      const T* point = spectra.first.data + channel;
      for (std::size_t i = 0; i < side; ++i) {
        ((load(in[P], point), point += spectra.point_stride), ...);
        Transform::apply(in, out);
        ((half[I][i] = out[I]), ...);
      }
      if (bias != nullptr) load(addend, bias + channel);
      for (std::int64_t j = square.columns.begin, at = channel; j < square.columns.end; ++j, at += square.step) {
        Transform::apply(half[j], out);
        (store(square.rows[I] + at, out[I] + addend), ...);
        squares += ((out[I] * out[I]) + ...);
      }
    }
    if (is_extreme(sum_of_lanes<T>(squares))) extreme->store(true, std::memory_order_relaxed);
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace tessera::detail::tiled::winograd
