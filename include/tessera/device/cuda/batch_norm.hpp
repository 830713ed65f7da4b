#pragma once

#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cuda/batch_norm/channels.hpp>
#include <tessera/device/cuda/batch_norm/passes.hpp>
#include <tessera/device/cuda/batch_norm/sums.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/packs.hpp>

namespace tessera::detail {

/// Each pass is one launch, and one coalesced sweep over memory in either format, 16 bytes a thread where the innermost
/// axis allows.
template <>
struct BatchNorm<Cuda> {
  static constexpr bool fused = true;

  template <FloatDtype T, class Then>
  static void moments(const ChannelShape& shape, const T* x, double* mean, double* squares, const Then& then) {
    const StoreSums<Then> store{mean, squares, then};
    if (shape.outer * shape.inner == 0) return Cuda::for_each(shape.channels, store);
    const auto launch = [&]<std::size_t Width>() {
      sum_channel_pairs<T, Width>(ChannelPacks<Width>(shape), DeviationTerms<T, Width>{x, shape.inner},
                                  StoreMoments<T, Then>{x, shape, store});
    };
    in_packs<T>(shape, launch, x);
  }

  template <FloatDtype T>
  static void normalize(const ChannelShape& shape, const T* x, ChannelAffine<T> affine, const T* residual, bool relu,
                        T* y, std::uint8_t* mask, std::int64_t* batches) {
    if (is_empty(shape)) return Cuda::for_each(batches != nullptr ? 1 : 0, CountBatch{batches});
    const auto launch = [&]<std::size_t Width>() {
      for_each_pack(NormalizePack<T, Width>{ChannelPacks<Width>(shape), x, affine, residual, relu, y, mask, batches});
    };
    in_packs<T>(shape, launch, x, residual, y, table(shape, affine.center), table(shape, affine.scale),
                table(shape, affine.shift));
  }

  template <FloatDtype T, class Then>
  static void gradient_sums(const ChannelShape& shape, MaskedGradient<T> g, const T* x, const Wide<T>* center,
                            double* sum, double* centered_sum, const Then& then) {
    const StoreSums<Then> store{sum, centered_sum, then};
    if (shape.outer * shape.inner == 0) return Cuda::for_each(shape.channels, store);
    const auto launch = [&]<std::size_t Width>() {
      sum_channel_pairs<T, Width>(ChannelPacks<Width>(shape), GradientSumTerms<T, Width>{g, x, center}, store);
    };
    in_packs<T>(shape, launch, g.dy, x, table(shape, center));
  }

  template <FloatDtype T>
  static void input_gradient(const ChannelShape& shape, MaskedGradient<T> g, const T* x, const Wide<T>* gain,
                             ChannelAffine<T> correction, T* dx, T* dresidual) {
    const auto launch = [&]<std::size_t Width>() {
      for_each_pack(InputGradientPack<T, Width>{ChannelPacks<Width>(shape), g, x, gain, correction, dx, dresidual});
    };
    in_packs<T>(shape, launch, g.dy, x, dx, dresidual, table(shape, gain), table(shape, correction.center),
                table(shape, correction.scale), table(shape, correction.shift));
  }

 private:
  static bool is_empty(const ChannelShape& shape) {
    return shape.outer == 0 || shape.channels == 0 || shape.inner == 0;
  }

  /// A per-channel table is read in packs only if the channels are innermost.
  template <class W>
  static const W* table(const ChannelShape& shape, const W* entries) {
    return shape.inner == 1 ? entries : nullptr;
  }

  template <class T, class Launch, class... Arrays>
  static void in_packs(const ChannelShape& shape, const Launch& launch, const Arrays*... arrays) {
    if (!is_empty(shape)) with_widest_pack<T>(shape.inner == 1 ? shape.channels : shape.inner, launch, arrays...);
  }
};

}  // namespace tessera::detail
