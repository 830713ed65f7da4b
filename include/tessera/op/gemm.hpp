#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/op/shard.hpp>

namespace tessera {
namespace kit {

/// For `gemm`. Transposing moves no data.
struct GemmOptions {
  bool transpose_a = false;  ///< `a` is stored as [k, m].
  bool transpose_b = false;  ///< `b` is stored as [n, k].
};

}  // namespace kit

namespace detail {

struct GemmSizes {
  GemmShape shape;
  GemmBatch batch;
};

[[gnu::noinline]] inline GemmSizes gemm_sizes(const Dims& c, const Dims& a, const Dims& b, const GemmOptions& options,
                                              bool batched) {
  const int batch_axes = batched ? c.size() - 2 : 0;
  const auto matrix = [&](const Dims& shape, bool transposed) {
    std::int64_t rows = 1;
    for (int axis = batch_axes; axis < shape.size() - 1; ++axis) rows *= shape[axis];
    return transposed ? std::pair(shape[shape.size() - 1], rows) : std::pair(rows, shape[shape.size() - 1]);
  };
  const auto [m, k] = matrix(a, options.transpose_a);
  const auto [inner, n] = matrix(b, options.transpose_b);
  bool fits = inner == k && matrix(c, false) == std::pair(m, n);
  std::int64_t count = 1;
  for (int axis = 0; axis < batch_axes; ++axis) {
    fits = fits && a[axis] == c[axis] && b[axis] == c[axis];
    count *= c[axis];
  }
  require(fits, "gemm: the shards ", a, options.transpose_a ? " transposed" : "", " x ", b,
          options.transpose_b ? " transposed" : "", " do not give ", c,
          ". Check the transposes, and the op's signatures");
  return {{m, n, k, options.transpose_a, options.transpose_b}, {count, m * k, k * n, m * n}};
}

template <class F>
inline constexpr bool is_row_major_matrix = F::axes > 0 && is_row_major<F>();

}  // namespace detail

namespace kit {

/// Overwrites `c` [m, n] with `a` [m, k] times `b` [k, n], by the device's tuned kernels. The shards are `Contiguous`,
/// `c` is neither of the others, and any size may be 0. Sums of 16-bit elements are kept in `float`.
///
/// If all three have the same number of axes and that is over two, the leading ones are a batch of products. Otherwise
/// all axes of a shard but its last count as rows, as those of a linear layer's input do.
template <DevicePolicy D, DtypePolicy T, FormatPolicy Fc, DtypePolicy Ta, FormatPolicy Fa, DtypePolicy Tb,
          FormatPolicy Fb>
void gemm(Shard<D, T, Fc>& c, const Shard<D, Ta, Fa>& a, const Shard<D, Tb, Fb>& b, const GemmOptions& options = {}) {
  constexpr bool dtypes = FloatDtype<T> && std::is_same_v<T, Ta> && std::is_same_v<T, Tb>;
  constexpr bool formats =
      detail::is_row_major_matrix<Fc> && detail::is_row_major_matrix<Fa> && detail::is_row_major_matrix<Fb>;
  if constexpr (!dtypes) {
    static_assert(dtypes, "gemm needs three shards of one floating-point dtype. Convert one with copy_into.");
  } else if constexpr (!formats) {
    static_assert(formats, "gemm needs row-major matrices. Let forward take these shards as Contiguous.");
  } else {
    constexpr bool batched = Fc::axes > 2 && Fa::axes == Fc::axes && Fb::axes == Fc::axes;
    const detail::GemmSizes sizes = detail::gemm_sizes(c.shape(), a.shape(), b.shape(), options, batched);
    if constexpr (batched) {
      detail::Gemm<D>::run_batched(sizes.shape, sizes.batch, a.data(), b.data(), c.data());
    } else {
      detail::Gemm<D>::template run<T>(sizes.shape, a.data(), b.data(), nullptr, c.data());
    }
  }
}

}  // namespace kit
}  // namespace tessera
