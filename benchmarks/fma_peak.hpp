#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace benchmark {

/// Keeps each of the rank's threads busy with `float` multiply-adds on registers alone: no kernel can be faster.
class FmaPeak {
 public:
  static void run() {
    tessera::detail::parallel_tasks(tessera::detail::thread_count(), [](std::int64_t, int) {
      volatile float opaque = 0.5F;
      tessera::detail::run_vectorized<FmaPeak>(&opaque);
    });
  }

  /// The floating-point operations of one `run()`.
  static double operations() {
    const std::int64_t lanes = tessera::detail::ActiveSimd::bytes() / std::int64_t{sizeof(float)};
    return 2.0 * steps * chains * static_cast<double>(lanes * tessera::detail::thread_count());
  }

  template <int Bytes>
  [[gnu::always_inline]] static void run(volatile float* opaque) {
    run_chains<tessera::detail::Vector<float, Bytes>>(opaque, std::make_index_sequence<chains>{});
  }

 private:
  static constexpr int steps = 1 << 22;
  static constexpr int chains = 12;  // Enough to hide the latency of two units, and few enough for 16 registers.

  /// Reading and writing `opaque` keeps the compiler from merging chains or dropping them.
  template <class V, std::size_t... I>
  [[gnu::always_inline]] static void run_chains(volatile float* opaque, std::index_sequence<I...> /*chains*/) {
    const V factor = V{} + *opaque;
    V sums[] = {(factor * (*opaque + I))...};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
    for (int step = 0; step < steps; ++step) ((sums[I] = sums[I] * factor + factor), ...);
    const V total = (sums[I] + ...);
    for (std::size_t lane = 0; lane < sizeof(V) / sizeof(float); ++lane) *opaque = total[lane];
  }
};

}  // namespace benchmark
