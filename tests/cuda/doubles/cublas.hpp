#pragma once

// What the doubles of cuBLAS and cuBLASLt share, and what tests see of the second.

#include <cublas_v2.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>

struct cublasContext {  // NOLINT(readability-identifier-naming): the header's name.
  int gpu = 0;
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  void* workspace = nullptr;
  void* memory = nullptr;  ///< As the real one has, so that a handle which is never destroyed shows as a leak.
};

namespace doubles {

inline Dtype dtype_of(cudaDataType type) {
  if (type == CUDA_R_16F) return Dtype::half;
  if (type == CUDA_R_16BF) return Dtype::bfloat16;
  if (type == CUDA_R_32F) return Dtype::single;
  return type == CUDA_R_64F ? Dtype::wide : Dtype::unknown;
}

/// An operand as the product sees it: `rows` x `columns`, stored by columns unless transposed.
struct Matrix {
  const void* data;
  Dtype dtype;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
  bool transposed;

  [[nodiscard]] std::int64_t at(std::int64_t row, std::int64_t column) const {
    return transposed ? row * leading + column : column * leading + row;
  }
  [[nodiscard]] std::size_t bytes() const {
    return rows * columns == 0 ? 0 : bytes_of(dtype, at(rows - 1, columns - 1) + 1);
  }

  [[nodiscard]] bool is_valid(const std::string& name, const std::string& call = "cublasGemmEx") const {
    return expect(rows >= 0 && columns >= 0, call + ": a negative size") &&
           expect(leading >= std::max<std::int64_t>(transposed ? columns : rows, 1),
                  call + ": the leading dimension of " + name + " is too small") &&
           expect(is_aligned(data, bytes_of(dtype)), call + ": " + name + " is misaligned");
  }

  [[nodiscard]] bool overlaps(const Matrix& other) const {
    const auto start = reinterpret_cast<std::uintptr_t>(data);
    const auto other_start = reinterpret_cast<std::uintptr_t>(other.data);
    return std::max(start, other_start) < std::min(start + bytes(), other_start + other.bytes());
  }

  [[nodiscard]] std::vector<double> by_columns(int bits) const {
    std::vector<double> values;
    values.reserve(static_cast<std::size_t>(rows * columns));
    for (std::int64_t column = 0; column < columns; ++column)
      for (std::int64_t row = 0; row < rows; ++row) values.push_back(rounded(load(dtype, data, at(row, column)), bits));
    return values;
  }
};

/// The calling thread's.
struct CublasLtLog {
  int products = 0;
  int descriptors = 0;   ///< That are alive.
  bool refuses = false;  ///< Set it, and the heuristics find nothing.
};

CublasLtLog& cublas_lt_log();

}  // namespace doubles
