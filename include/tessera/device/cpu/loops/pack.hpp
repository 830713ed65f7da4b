#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/half.hpp>
#include <tessera/device/cpu/simd.hpp>

// For kernels that stream through memory: one body serves whole registers and, with N = 1, the elements left over.

namespace tessera::detail {

/// N values of T in a register, or a plain T.
template <class T, int N>
using Pack = std::conditional_t<N == 1, T, Vector<T, N * sizeof(T)>>;

/// Like `run_vectorized`, but stops at AVX2: it keeps up with memory, and leaves shorter remainders than AVX-512.
template <class Kernel, class... Args>
void run_streaming(const Args&... args) {
#ifdef __x86_64__
  if (instruction_set().load(std::memory_order_relaxed) >= InstructionSet::avx2) return run_avx2<Kernel>(args...);
#endif
  Kernel::template run<16>(args...);
}

/// The size of the registers that `run_streaming` uses.
inline std::int64_t streaming_bytes() { return std::min<std::int64_t>(ActiveSimd::bytes(), 32); }

/// Sets every lane to `value`. It shuffles a baseline register, because g++ fills a wider one lane by lane.
template <class V, class T>
[[gnu::always_inline]] inline void fill_lanes(V& to, T value) {
  if constexpr (sizeof(V) <= 16) {
    to = value - V{};
  } else {
    const Vector<T, 16> first{value};
    if constexpr (sizeof(T) == 8) {
      to = __builtin_shufflevector(first, first, 0, 0, 0, 0);
    } else {
      to = __builtin_shufflevector(first, first, 0, 0, 0, 0, 0, 0, 0, 0);
    }
  }
}

template <class T, class V>
[[gnu::always_inline]] inline T sum_of_lanes(const V& values) {
  if constexpr (std::is_arithmetic_v<V>) {
    return values;
  } else {
    T total = 0;
    for (std::size_t lane = 0; lane < sizeof(V) / sizeof(T); ++lane) total += values[lane];
    return total;
  }
}

/// Converts each lane, as `static_cast` would.
template <class To, class From>
[[gnu::always_inline]] inline void convert_lanes(To& to, const From& from) {
  if constexpr (std::is_arithmetic_v<From>) {
    to = static_cast<To>(from);
  } else {
    to = __builtin_convertvector(from, To);
  }
}

/// Zeroes the lanes of `value` where `drop` holds. A lone value goes through a mask too: a branch on the sign of an
/// activation is wrong half of the time.
template <class Mask, class V>
[[gnu::always_inline]] inline void zero_where(const Mask& drop, V& value) {
  if constexpr (std::is_arithmetic_v<V>) {
    using Bits = std::conditional_t<sizeof(V) == 8, std::uint64_t, std::uint32_t>;
    value = std::bit_cast<V>(std::bit_cast<Bits>(value) & (Bits{drop} - 1));
  } else {
    value = reinterpret_cast<V>(reinterpret_cast<Mask>(value) & ~drop);
  }
}

/// Fills the first half of a register.
template <Narrow T>
[[gnu::always_inline]] inline void load_four_halves(Vector<std::uint16_t, 16>& to, const T* from) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, from, sizeof(bits));
  to = reinterpret_cast<Vector<std::uint16_t, 16>>(Vector<std::uint64_t, 16>{bits, 0});
}

/// Spelled so that g++ needs two instructions; `__builtin_convertvector` takes it six.
template <class V, std::size_t... Lane>
[[gnu::always_inline]] inline void load_bfloat16(V& to, const BFloat16* from, std::index_sequence<Lane...> /*lanes*/) {
  using Halves = Vector<std::uint16_t, sizeof(V) == 16 ? 16 : sizeof(V) / 2>;
  Halves raw;
  if constexpr (sizeof(V) == 16) {
    load_four_halves(raw, from);
    to = reinterpret_cast<V>(__builtin_shufflevector(Halves{}, raw, 0, 8, 1, 9, 2, 10, 3, 11));
  } else {
    load(raw, reinterpret_cast<const std::uint16_t*>(from));
    to = reinterpret_cast<V>(Vector<std::uint32_t, sizeof(V)>{raw[Lane]...} << 16U);
  }
}

/// Reads N elements as `Wide<T>`, exactly as `widen` does.
template <int N, class T>
[[gnu::always_inline]] inline void load_wide(Pack<Wide<T>, N>& to, const T* from) {
  if constexpr (N == 1) {
    to = widen(*from);
  } else if constexpr (!Narrow<T>) {
    load(to, from);
  } else if constexpr (std::same_as<T, BFloat16>) {
    load_bfloat16(to, from, std::make_index_sequence<N>{});
  } else {
    using Bits = Pack<std::int32_t, N>;
    using Floats = Pack<float, N>;
    Pack<std::int16_t, N> raw;
    load(raw, reinterpret_cast<const std::int16_t*>(from));
    const auto bits = __builtin_convertvector(raw, Bits);
    const Bits magnitude = bits & 0x7fff;
    const Bits normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    const auto subnormal = reinterpret_cast<Bits>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    to = reinterpret_cast<Floats>((magnitude < 0x0400 ? subnormal : normal) | (bits >> 15 << 31));
  }
}

/// Writes N elements, rounded exactly as `convert<T>` does.
template <int N, class T>
[[gnu::always_inline]] inline void store_narrow(T* to, const Pack<Wide<T>, N>& from) {
  if constexpr (N == 1) {
    *to = convert<T>(from);
  } else if constexpr (!Narrow<T>) {
    store(to, from);
  } else {
    using Bits = Pack<std::uint32_t, N>;
    const auto bits = reinterpret_cast<Bits>(from);
    const Bits magnitude = bits & 0x7fffffffU;
    const auto order = reinterpret_cast<Pack<std::int32_t, N>>(magnitude);  // Signed comparisons are the cheap ones.
    Bits narrow;
    if constexpr (std::same_as<T, BFloat16>) {
      narrow = (order > 0x7f800000 ? 0x7fc00000U : bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    } else {
      const Bits normal = (magnitude - ((127U - 15U) << 23U) + 0x0fffU + ((magnitude >> 13U) & 1U)) >> 13U;
      const Bits subnormal = reinterpret_cast<Bits>(reinterpret_cast<Pack<float, N>>(magnitude) + 0.5F) - 0x3f000000U;
      narrow = order < 0x38800000 ? subnormal : normal;
      narrow = order >= 0x47800000 ? 0x7c00U : narrow;
      narrow = (order > 0x7f800000 ? 0x7e00U : narrow) | ((bits >> 16U) & 0x8000U);
    }
    const auto raw = __builtin_convertvector(narrow, Pack<std::uint16_t, N>);
    store(reinterpret_cast<std::uint16_t*>(to), raw);
  }
}

}  // namespace tessera::detail
