#pragma once

#include <cstdint>

#include <tessera/device/family.hpp>

namespace tessera::detail {

/// c[m, n] = op(a)[m, k] x op(b)[k, n], all dense and row-major. A transposed `a` is stored as [k, m], and a transposed
/// `b` as [n, k]. Any size may be 0.
struct GemmShape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;
};

/// `count` products of one shape. The matrices of each operand start its stride apart.
struct GemmBatch {
  std::int64_t count = 1;
  std::int64_t stride_a = 0;
  std::int64_t stride_b = 0;
  std::int64_t stride_c = 0;
  bool accumulate = false;  ///< Adds to `c`.
};

/// Each device defines, for every `FloatDtype` T, with sums in `Wide<T>`:
///
///     static void run(const GemmShape&, const T* a, const T* b, const T* bias, T* c);
///     static void run_batched(const GemmShape&, const GemmBatch&, const T* a, const T* b, Out* c);
///
/// `bias` is [n], added to each row, or null. `c` is overwritten. `Out` is `Wide<T>`, or `T` for a dense batch that
/// does not accumulate.
template <class Device>
struct Gemm : MissingKernels<Device> {};

/// A device may also offer `run` without its kernels for a linear layer on a few rows, which are slow to compile.
template <class Device>
concept GemmRunsBlocked = requires(const GemmShape& shape, const float* a, const float* b, float* c) {
  Gemm<Device>::run_blocked(shape, a, b, a, c);
};

/// A device may also offer a product that writes the sum of each row of op(a) to `sums` [m], for `n` above 0. That
/// saves a linear layer's backward a pass over memory.
template <class Device>
concept GemmSumsRows = requires(const GemmShape& shape, const float* a, const float* b, float* c, float* sums) {
  Gemm<Device>::run_with_row_sums(shape, a, b, c, sums);
};

/// A device may also offer products that do the work of the next pass over memory:
///
///     static void add(const GemmShape&, const T* a, const T* b, Out* c);
///     static bool try_gelu(const GemmShape&, const T* a, const T* b, const T* bias, T* before, T* c);
///     static bool try_gelu_gradient(const GemmShape&, const T* a, const T* b, const T* before, T* c);
///
/// `add` adds to `c`, which is `T` or `Wide<T>`. `try_gelu` gives GELU's tanh form of what `run` would give, and writes
/// the latter to `before` unless that is null. `try_gelu_gradient` multiplies by GELU's slope at `before` [m, n]. Those
/// two may return false and do nothing.
template <class Device>
concept GemmFuses =
    requires(const GemmShape& shape, const float* a, const float* b, float* c) { Gemm<Device>::add(shape, a, b, c); };

}  // namespace tessera::detail
