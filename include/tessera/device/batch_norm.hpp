#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/family.hpp>

namespace tessera::detail {

/// Dense data seen as [outer, channels, inner]. `inner` is 1 for channels-last data, however many axes it has. Any
/// size may be 0.
struct ChannelShape {
  std::int64_t outer = 0;
  std::int64_t channels = 0;
  std::int64_t inner = 1;
};

/// The per-channel map `(x - center) * scale + shift`. Centering first keeps the digits of data far from zero.
template <class T>
struct ChannelAffine {
  const Wide<T>* center = nullptr;
  const Wide<T>* scale = nullptr;
  const Wide<T>* shift = nullptr;

  /// From the rows of a `table` [3, channels].
  static ChannelAffine in_rows(const Wide<T>* table, std::int64_t channels) {
    return {table, table + channels, table + 2 * channels};
  }
};

/// The gradient g that reaches the normalised values: `dy`, with zeros where a fused ReLU gave 0.
template <class T>
struct NormalizedGradient {
  const T* dy = nullptr;
  const T* rectified = nullptr;        ///< The forward's y, if it added a residual before a ReLU.
  ChannelAffine<T> rectified_map{};    ///< The forward's map, if a ReLU followed at once. It spares reading y.
  const std::uint8_t* mask = nullptr;  ///< In place of `rectified`: its bits, as in a `MaskedGradient`.
};

/// The same with a bit for each element of y, the lowest first, which is set unless the ReLU gave 0.
template <class T>
struct MaskedGradient {
  const T* dy = nullptr;
  const std::uint8_t* mask = nullptr;  ///< Null without a ReLU.
};

struct CountBatch {
  std::int64_t* batches;
  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const { *batches += 1; }
};

/// The four passes over memory that batch norm is made of. Each device defines, for every `FloatDtype` T:
///
///     // Each channel's mean and sum of squared deviations from it, stably; zeros if there are no values.
///     static void moments(const ChannelShape&, const T* x, double* mean, double* squares);
///
///     // y = affine(x) + residual, then a ReLU if asked. `residual` is null, `y` or other memory. Unless it is null,
///     // `mask` gets the bits of a `MaskedGradient`. It is given only where the device says `masks<T>(shape)`.
///     static void normalize(const ChannelShape&, const T* x, ChannelAffine<T>, const T* residual, bool relu, T* y,
///                           std::uint8_t* mask);
///
///     // Each channel's sums of g and of g * (x - center).
///     static void gradient_sums(const ChannelShape&, NormalizedGradient<T> g, const T* x, const Wide<T>* center,
///                               double* sum, double* centered_sum);
///
///     // dx = (g + correction(x)) * gain, and dresidual = g. Either output may be null.
///     static void input_gradient(const ChannelShape&, NormalizedGradient<T> g, const T* x, const Wide<T>* gain,
///                                ChannelAffine<T> correction, T* dx, T* dresidual);
///
/// A device whose launches are dear defines `fused`, and does all of batch norm's work within these four. `moments` and
/// `gradient_sums` take a last argument `then`, and call `then(channel)` after storing its results. `normalize` takes
/// one more, which may be null, and adds 1 to `*batches`. Such a device writes a mask for any shape, and its g is a
/// `MaskedGradient`.
template <class Device>
struct BatchNorm : MissingKernels<Device> {};

}  // namespace tessera::detail
