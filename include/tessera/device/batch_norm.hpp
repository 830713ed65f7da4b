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
};

/// The gradient g that reaches the normalised values: `dy`, with zeros where a fused ReLU gave 0.
template <class T>
struct NormalizedGradient {
  const T* dy = nullptr;
  const T* rectified = nullptr;      ///< The forward's y, if it added a residual before a ReLU.
  ChannelAffine<T> rectified_map{};  ///< The forward's map, if a ReLU followed at once. It spares reading y.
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
///     // y = affine(x) + residual, then a ReLU if asked. `residual` may be null.
///     static void normalize(const ChannelShape&, const T* x, ChannelAffine<T>, const T* residual, bool relu, T* y);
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
/// two more, which may be null: it writes the `mask` of a `MaskedGradient`, which is then its g, and adds 1 to
/// `*batches`.
template <class Device>
struct BatchNorm : MissingKernels<Device> {};

}  // namespace tessera::detail
