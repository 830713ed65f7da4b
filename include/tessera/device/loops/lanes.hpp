#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <type_traits>

#include <tessera/core/host_device.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/loops/vector.hpp>

// A register of `float` that is written like a number. A formula over the functions of `math` thus serves a GPU's
// thread, a `double`, and the CPU's vector loops. It chooses with `where`, since lanes cannot branch apart.

/// Marks such a formula. It is always inlined, and so takes on the instruction set of the loop that calls it.
#define TESSERA_FORMULA [[gnu::always_inline]] inline TESSERA_HOST_DEVICE

namespace tessera::detail::math {

/// A condition in each lane. Like `Lanes` it has a copy constructor of its own, so that it is passed through memory by
/// code for any instruction set.
template <int Bytes>
struct Mask {
  using Bits = Vector<std::int32_t, Bytes>;
  Bits bits;

  [[gnu::always_inline]] explicit Mask(const Bits& given) : bits(given) {}
  [[gnu::always_inline]] Mask(const Mask& other) : bits(other.bits) {}  // NOLINT(modernize-use-equals-default)
  Mask& operator=(const Mask&) = default;

  [[gnu::always_inline]] friend Mask operator&&(const Mask& a, const Mask& b) { return Mask(a.bits & b.bits); }
  [[gnu::always_inline]] friend Mask operator||(const Mask& a, const Mask& b) { return Mask(a.bits | b.bits); }
  [[gnu::always_inline]] Mask operator!() const { return Mask(~bits); }

  [[nodiscard, gnu::always_inline]] bool any() const {
    const auto words = reinterpret_cast<Vector<std::uint64_t, Bytes>>(bits);
    if constexpr (Bytes == 16) {
      return (words[0] | words[1]) != 0;
    } else {
      const auto half = __builtin_shufflevector(words, words, 0, 1) | __builtin_shufflevector(words, words, 2, 3);
      return (half[0] | half[1]) != 0;
    }
  }
};

template <int Bytes>
struct Lanes {
  using Floats = Vector<float, Bytes>;
  using Bits = Vector<std::int32_t, Bytes>;
  using Holds = Mask<Bytes>;
  static constexpr int size = Bytes / 4;
  Floats raw;

  [[gnu::always_inline]] explicit Lanes(const Floats& given) : raw(given) {}
  template <class V>
    requires std::is_arithmetic_v<V>
  [[gnu::always_inline]] Lanes(V each) {
    fill_lanes(raw, static_cast<float>(each));
  }
  [[gnu::always_inline]] Lanes(const Lanes& other) : raw(other.raw) {}  // NOLINT(modernize-use-equals-default)
  Lanes& operator=(const Lanes&) = default;

  [[gnu::always_inline]] Lanes operator-() const { return Lanes(-raw); }
  [[gnu::always_inline]] friend Lanes operator+(const Lanes& a, const Lanes& b) { return Lanes(a.raw + b.raw); }
  [[gnu::always_inline]] friend Lanes operator-(const Lanes& a, const Lanes& b) { return Lanes(a.raw - b.raw); }
  [[gnu::always_inline]] friend Lanes operator*(const Lanes& a, const Lanes& b) { return Lanes(a.raw * b.raw); }
  [[gnu::always_inline]] friend Lanes operator/(const Lanes& a, const Lanes& b) { return Lanes(a.raw / b.raw); }
  [[gnu::always_inline]] friend Holds operator<(const Lanes& a, const Lanes& b) { return Holds(a.raw < b.raw); }
  [[gnu::always_inline]] friend Holds operator<=(const Lanes& a, const Lanes& b) { return Holds(a.raw <= b.raw); }
  [[gnu::always_inline]] friend Holds operator>(const Lanes& a, const Lanes& b) { return b < a; }
  [[gnu::always_inline]] friend Holds operator>=(const Lanes& a, const Lanes& b) { return b <= a; }
  [[gnu::always_inline]] friend Holds operator==(const Lanes& a, const Lanes& b) { return Holds(a.raw == b.raw); }
  [[gnu::always_inline]] friend Holds operator!=(const Lanes& a, const Lanes& b) { return Holds(a.raw != b.raw); }
};

template <class T>
concept Real = std::floating_point<T> || requires { typename T::Floats; };

template <std::floating_point T>
TESSERA_HOST_DEVICE T where(bool condition, T a, T b) {
  return condition ? a : b;
}
template <int B>
[[gnu::always_inline]] inline Lanes<B> where(const Mask<B>& condition, const Lanes<B>& a, const Lanes<B>& b) {
  return Lanes<B>(condition.bits < 0 ? a.raw : b.raw);
}

using std::abs, std::copysign, std::sqrt, std::trunc, std::floor;

template <int B>
[[gnu::always_inline]] inline Lanes<B> abs(const Lanes<B>& x) {
  using L = Lanes<B>;
  return L(reinterpret_cast<typename L::Floats>(reinterpret_cast<typename L::Bits>(x.raw) & INT32_MAX));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> copysign(const Lanes<B>& size, const Lanes<B>& sign) {
  using L = Lanes<B>;
  return L(reinterpret_cast<typename L::Floats>((reinterpret_cast<typename L::Bits>(size.raw) & INT32_MAX) |
                                                (reinterpret_cast<typename L::Bits>(sign.raw) & INT32_MIN)));
}

/// `std::sqrt` may set `errno`, so compilers do not vectorise it.
template <int B>
[[gnu::always_inline]] inline Lanes<B> sqrt(Lanes<B> x) {
#ifdef __x86_64__
  if constexpr (B == 16) {
    x.raw = __builtin_ia32_sqrtps(x.raw);
  } else {
    const Lanes<B / 2> low(__builtin_shufflevector(x.raw, x.raw, 0, 1, 2, 3));
    const Lanes<B / 2> high(__builtin_shufflevector(x.raw, x.raw, 4, 5, 6, 7));
    x.raw = __builtin_shufflevector(sqrt(low).raw, sqrt(high).raw, 0, 1, 2, 3, 4, 5, 6, 7);
  }
#else
  for (int lane = 0; lane < x.size; ++lane) x.raw[lane] = std::sqrt(float{x.raw[lane]});
#endif
  return x;
}

/// A sum with 2^23 has no bits for a fraction.
template <int B>
[[gnu::always_inline]] inline Lanes<B> trunc(const Lanes<B>& x) {
  const Lanes<B> size = abs(x), nearest = (size + 0x1p23F) - 0x1p23F;
  return copysign(where(size < 0x1p23F, where(nearest > size, nearest - 1, nearest), size), x);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> floor(const Lanes<B>& x) {
  const Lanes<B> whole = trunc(x);
  return where(whole > x, whole - 1, whole);
}

/// Set when code has branched on a condition that its lanes do not agree on, and so has followed the first.
inline thread_local bool lanes_disagreed = false;

TESSERA_HOST_DEVICE inline bool branch_on(bool condition) { return condition; }
template <int B>
[[gnu::always_inline]] inline bool branch_on(const Mask<B>& condition) {
  if (condition.any() && (!condition).any()) lanes_disagreed = true;
  return condition.bits[0] != 0;
}

/// nvcc parses host code for the GPU too, and there refuses a vector in any function that a GPU could call.
template <class>
inline constexpr bool compiles_lanes =
#ifdef __CUDA_ARCH__
    false;
#else
    true;
#endif

}  // namespace tessera::detail::math

namespace tessera::detail {

/// Gives a kernel or a `Function` whose formulas take `Lanes` its `lanes` and `gradient_lanes`.
template <class Fn>
struct Vectorized : Fn {
  template <class V, class... In>
  [[gnu::always_inline]] void lanes([[maybe_unused]] V& out, [[maybe_unused]] const In&... in) const {
    if constexpr (math::compiles_lanes<V>) out = (*this)(math::Lanes<sizeof(V)>(in)...).raw;
  }
  template <class V, class... In>
  [[gnu::always_inline]] void gradient_lanes([[maybe_unused]] V& out, [[maybe_unused]] const In&... in) const {
    if constexpr (math::compiles_lanes<V>) out = this->gradient(math::Lanes<sizeof(V)>(in)...).raw;
  }
};

}  // namespace tessera::detail
