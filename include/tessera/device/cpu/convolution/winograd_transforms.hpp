#pragma once

#include <cstddef>
#include <cstdint>

// Winograd's F(4, 3) gets 4 outputs of a 3-tap filter from 6 products: y = A' ((G w) * (B' x)). The matrices evaluate
// and interpolate polynomials at 0, p, -p, q, -q and infinity. Applied to rows and then to columns, they turn a square
// of pixels or taps into a spectrum of 36 points, for each channel.

namespace tessera::detail::tiled::winograd {

inline constexpr std::int64_t taps = 9;
inline constexpr std::size_t side = 6;
inline constexpr std::int64_t points = side * side;

/// These points lose far less to rounding than the textbook's 1 and 2.
template <class T>
struct Nodes {
  static constexpr T p = 0.625, p2 = p * p, p3 = p2 * p;
  static constexpr T q = 1.5, q2 = q * q, q3 = q2 * q;
  /// The denominators of Lagrange's formula, inverted.
  static constexpr T at_0 = 1 / (p2 * q2), at_p = 1 / (2 * p2 * (p2 - q2)), at_q = 1 / (2 * q2 * (q2 - p2));
};

// Each transform below maps a line of vectors `in` to a line `out`. `size` is its length outside the spectrum.

/// B'
template <class T>
struct InputTransform {
  static constexpr std::size_t size = 6;
  using N = Nodes<T>;

  template <class V>
  [[gnu::always_inline]] static void apply(const V* in, V* out) {
    const V even_p = in[4] - N::q2 * in[2], odd_p = in[3] - N::q2 * in[1];
    const V even_q = in[4] - N::p2 * in[2], odd_q = in[3] - N::p2 * in[1];
    out[0] = even_p - N::p2 * (in[2] - N::q2 * in[0]);
    out[1] = even_p + N::p * odd_p;
    out[2] = even_p - N::p * odd_p;
    out[3] = even_q + N::q * odd_q;
    out[4] = even_q - N::q * odd_q;
    out[5] = (in[5] - N::q2 * in[3]) - N::p2 * odd_p;
  }
};

/// G
template <class T>
struct WeightTransform {
  static constexpr std::size_t size = 3;
  using N = Nodes<T>;

  template <class V>
  [[gnu::always_inline]] static void apply(const V* in, V* out) {
    const V even_p = N::at_p * in[0] + N::at_p * N::p2 * in[2];
    const V even_q = N::at_q * in[0] + N::at_q * N::q2 * in[2];
    out[0] = N::at_0 * in[0];
    out[1] = even_p + N::at_p * N::p * in[1];
    out[2] = even_p - N::at_p * N::p * in[1];
    out[3] = even_q + N::at_q * N::q * in[1];
    out[4] = even_q - N::at_q * N::q * in[1];
    out[5] = in[2];
  }
};

/// A'
template <class T>
struct OutputTransform {
  static constexpr std::size_t size = 4;
  using N = Nodes<T>;

  template <class V>
  [[gnu::always_inline]] static void apply(const V* in, V* out) {
    const V even_p = in[1] + in[2], odd_p = in[1] - in[2];
    const V even_q = in[3] + in[4], odd_q = in[3] - in[4];
    out[0] = in[0] + even_p + even_q;
    out[1] = N::p * odd_p + N::q * odd_q;
    out[2] = N::p2 * even_p + N::q2 * even_q;
    out[3] = in[5] + N::p3 * odd_p + N::q3 * odd_q;
  }
};

/// A, the transpose of `OutputTransform`.
template <class T>
struct OutputGradientTransform {
  static constexpr std::size_t size = 4;
  using N = Nodes<T>;

  template <class V>
  [[gnu::always_inline]] static void apply(const V* in, V* out) {
    const V even_p = in[0] + N::p2 * in[2], odd_p = in[1] + N::p2 * in[3];
    const V even_q = in[0] + N::q2 * in[2], odd_q = in[1] + N::q2 * in[3];
    out[0] = in[0];
    out[1] = even_p + N::p * odd_p;
    out[2] = even_p - N::p * odd_p;
    out[3] = even_q + N::q * odd_q;
    out[4] = even_q - N::q * odd_q;
    out[5] = in[3];
  }
};

/// G', the transpose of `WeightTransform`.
template <class T>
struct WeightGradientTransform {
  static constexpr std::size_t size = 3;
  using N = Nodes<T>;

  template <class V>
  [[gnu::always_inline]] static void apply(const V* in, V* out) {
    const V even_p = in[1] + in[2], odd_p = in[1] - in[2];
    const V even_q = in[3] + in[4], odd_q = in[3] - in[4];
    out[0] = N::at_0 * in[0] + N::at_p * even_p + N::at_q * even_q;
    out[1] = N::at_p * N::p * odd_p + N::at_q * N::q * odd_q;
    out[2] = in[5] + N::at_p * N::p2 * even_p + N::at_q * N::q2 * even_q;
  }
};

}  // namespace tessera::detail::tiled::winograd
