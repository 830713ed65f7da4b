#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/convolution/winograd_spectra.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled::winograd {

/// c = a x b at each point, for the `rows` and `depth` of `a`, or of its transpose. `c` is row-major, and both it and
/// `b` start at their first elements.
template <class T>
struct PointProducts {
  Spectra<T> a;
  Spectra<T> b;
  Spectra<T> c;
  Range rows;
  Range depth;
  std::int64_t columns;
  bool transpose_a = false;
  bool accumulate = false;
};

/// Meanwhile it fetches what `lookahead` lists.
template <class Simd, class T>
[[gnu::noinline]] void multiply_points(const PointProducts<T>& products, Lookahead& lookahead) {
  constexpr std::int64_t max_rows = 48 * tile_rows;
  const auto& [a, b, c, all_rows, all_depth, columns, transpose_a, accumulate] = products;
  const CacheLines upcoming = lookahead.take();
  const Axis squares(all_rows.end + all_depth.end, a.first.width);
  const Axis channels{{squares.size(), a.first.stride}, {a.first.width, 1}};
  std::array<std::int64_t, max_rows> a_rows, c_rows;
  std::array<std::int64_t, max_block_depth> a_columns;
  for (std::int64_t i = all_rows.begin; i < all_rows.end; i += max_rows) {
    const Range rows = piece(all_rows, i, max_rows);
    (transpose_a ? channels : squares).offsets(rows, a_rows.data());
    Axis(all_rows.size(), c.first.width).offsets({i - all_rows.begin, rows.end - all_rows.begin}, c_rows.data());
    for (std::int64_t k = all_depth.begin; k < all_depth.end; k += max_block_depth) {
      const Range depth = piece(all_depth, k, max_block_depth);
      (transpose_a ? squares : channels).offsets(depth, a_columns.data());
      const Spacing spacing = (transpose_a ? squares : channels).spacing(depth);
      const Spectra<T> b_rest = b.from(k - all_depth.begin, 0);
      for (std::int64_t point = 0; point < points; ++point) {
        Simd::template run<MultiplyBlock>(Block<T>{.rows = rows.size(),
                                                   .columns = columns,
                                                   .depth = depth.size(),
                                                   .a = a.at(point).data,
                                                   .a_rows = a_rows.data(),
                                                   .a_columns = a_columns.data(),
                                                   .a_spacing = spacing,
                                                   .b = b_rest.at(point).read_only(),
                                                   .c = c.at(point).data,
                                                   .c_rows = c_rows.data(),
                                                   .accumulate = accumulate || k != all_depth.begin,
                                                   .upcoming = upcoming.share(points, point)});
      }
    }
  }
}

/// Working memory for `copies` spectra of one size.
template <class T>
class SpectraScratch {
 public:
  SpectraScratch(std::int64_t copies, std::int64_t squares, std::int64_t channels, std::int64_t width)
      : first_(nullptr, squares, channels, width), memory_(copies * points * first_.point_stride) {
    first_.first.data = memory_.data();
  }

  [[nodiscard]] Spectra<T> operator[](std::int64_t copy) const {
    Spectra<T> spectra = first_;
    spectra.first.data += copy * points * first_.point_stride;
    return spectra;
  }

 private:
  Spectra<T> first_;
  Scratch<Cpu, T> memory_;
};

}  // namespace tessera::detail::tiled::winograd
