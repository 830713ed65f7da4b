#pragma once

#include <compare>
#include <cstdint>

#include <tessera/device/family.hpp>
#include <tessera/device/loops/window.hpp>

namespace tessera::detail {

/// A cross-correlation over dense channels-last data. In memory,
///
///     x is [batch, depth, height, width, in_channels]
///     w is [out_channels, kernel depth, kernel height, kernel width, in_channels / groups]
///     y is [batch, output depth, output height, output width, out_channels]
///
/// The batch and the numbers of channels may be 0.
struct ConvolutionShape {
  std::int64_t batch = 0;
  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;
  std::int64_t groups = 1;
  Window window{};
  bool channels_last = true;  ///< If not, all three are row-major with the channels second.
  bool replicated = false;    ///< Other ranks make the same call, and all must get the same bits.

  // Spelt out: nvcc leaves the implicit one undefined.
  friend constexpr bool operator==(const ConvolutionShape&, const ConvolutionShape&) = default;
  friend constexpr auto operator<=>(const ConvolutionShape&, const ConvolutionShape&) = default;
};

/// Each device defines, for every `FloatDtype` T, with sums in `Wide<T>`:
///
///     static void forward(const ConvolutionShape&, const T* x, const T* w, const T* bias, T* y);
///     static void backward_input(const ConvolutionShape&, const T* dy, const T* w, T* dx);
///     static void backward_weight(const ConvolutionShape&, const T* dy, const T* x, T* dw);
///
/// `bias` is [out_channels] or null. Every element of the last argument is overwritten. Only a device that also
/// defines `takes_contiguous` is given data that is not channels-last. One that defines `adds` also has this,
/// which adds dx to `sum` in the same pass, or else does nothing and returns false:
///
///     static bool add_input_gradient(const ConvolutionShape&, const T* dy, const T* w, T* sum);
///
/// One that defines `has_epilogue` takes two more arguments of `forward`: an `Epilogue<T>`, and a `Storage*`. Unless
/// that is null it holds `w`, which is likely to be used again unchanged, and the kernel may leave a `Packing` there.
template <class Device>
struct Convolution : MissingKernels<Device> {};

}  // namespace tessera::detail
