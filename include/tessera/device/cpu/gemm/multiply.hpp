#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/blocking.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/runtime/task_shares.hpp>
#include <tessera/device/cpu/simd.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// Cuts a product into at most one part for each thread. The cuts do not depend on timing, so results repeat.
class Partition {
 public:
  /// `sizes` and `units` list groups, rows, columns and depth; parts start at multiples of the units.
  Partition(const std::array<std::int64_t, 4>& sizes, const std::array<std::int64_t, 4>& units)
      : sizes_(sizes), units_(units) {
    constexpr double least_work = 1 << 17;
    double work = 1;
    for (const std::int64_t size : sizes) work *= static_cast<double>(std::max<std::int64_t>(size, 1));
    auto threads = static_cast<std::int64_t>(std::clamp<double>(work / least_work, 1, thread_count()));
    for (std::int64_t factor = threads; factor > 1; --factor)
      for (; is_prime(factor) && threads % factor == 0; threads /= factor) cut(factor);
  }

  [[nodiscard]] std::int64_t count() const { return parts_[0] * parts_[1] * parts_[2] * parts_[3]; }
  [[nodiscard]] std::int64_t depth_parts() const { return parts_[3]; }

  /// Parts that differ only in depth are neighbours.
  [[nodiscard]] Part operator[](std::int64_t index) const {
    std::array<Range, 4> ranges{};
    for (std::size_t axis = 4; axis-- > 0; index /= parts_[axis])
      ranges[axis] = aligned_part(sizes_[axis], units_[axis], parts_[axis], index % parts_[axis]);
    return {ranges[0], ranges[1], ranges[2], ranges[3]};
  }

 private:
  static bool is_prime(std::int64_t number) {
    for (std::int64_t factor = 2; factor * factor <= number; ++factor)
      if (number % factor == 0) return false;
    return true;
  }

  /// Cuts the longest axis, so that parts share the least. Groups share nothing; a cut in depth costs a final sum.
  void cut(std::int64_t factor) {
    constexpr std::array<std::int64_t, 4> weights{256, 4, 4, 1};
    std::int64_t* best = nullptr;
    std::int64_t longest = 0;
    for (std::size_t axis = 0; axis < 4; ++axis) {
      const std::int64_t length = sizes_[axis] * weights[axis] / parts_[axis];
      if (length <= longest || parts_[axis] * factor > ceil_div(sizes_[axis], units_[axis])) continue;
      best = &parts_[axis];
      longest = length;
    }
    if (best != nullptr) *best *= factor;
  }

  std::array<std::int64_t, 4> sizes_;
  std::array<std::int64_t, 4> units_;
  std::array<std::int64_t, 4> parts_{1, 1, 1, 1};
};

/// to[i] += from[i].
template <class T>
void add_row(T* to, const T* from, std::int64_t count) {
  map_row([](T a, T b) { return a + b; }, count, RowOperand<T*>{to, 1}, RowOperand<const T*>{to, 1},
          RowOperand<const T*>{from, 1});
}

/// Adds `copies` dense arrays [rows, groups, columns] to `product.c`, in order.
template <class T>
void add_partial_sums(const Product<T>& product, const T* sums, std::int64_t copies) {
  const bool joined = product.c.group_stride == product.columns();
  const std::int64_t row_length = product.groups * product.columns();
  const std::int64_t run = joined ? row_length : product.columns();
  parallel_for(product.rows(), ceil_div(1 << 14, row_length), [&](Range rows) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      const std::int64_t offset = product.c.rows.offset(i);
      for (std::int64_t copy = 0; copy < copies; ++copy) {
        const T* from = sums + (copy * product.rows() + i) * row_length;
        for (std::int64_t j = 0; j < row_length; j += run)
          add_row(product.c.data + offset + j / run * product.c.group_stride, from + j, run);
      }
    }
  });
}

/// How one thread computes a part of a product.
template <class T>
struct Method {
  using Function = void (*)(const Product<T>&, const Part&, T* workspace, Progress&);

  Function multiply;
  Function help;  ///< Takes pieces of another thread's part. It may be null.
  std::int64_t workspace;
  std::int64_t group_unit;
  std::int64_t column_unit;
};

/// Computes `product` on the rank's threads.
template <class T>
void multiply_in_parts(const Product<T>& product, const Method<T>& method) {
  const std::int64_t row_length = product.groups * product.columns();
  const std::int64_t outputs = product.rows() * row_length;
  const Partition partition({product.groups, product.rows(), product.columns(), product.depth()},
                            {method.group_unit, quad, method.column_unit, cache_line<T>});
  const std::int64_t copies = partition.depth_parts() - 1;
  const std::int64_t summed_rows = product.row_sums != nullptr ? product.rows() : 0;
  const Scratch<Cpu, T> sums(copies * outputs);
  const Scratch<Cpu, double> row_sums(copies * summed_rows);
  const Scratch<Cpu, T> workspaces(partition.count() * method.workspace);
  std::vector<Progress> progress(static_cast<std::size_t>(partition.count()));
  const auto compute = [&](typename Method<T>::Function function, std::int64_t index, T* workspace) {
    Product<T> mine = product;
    if (const std::int64_t copy = index % partition.depth_parts(); copy > 0) {
      mine.c = {sums.data() + (copy - 1) * outputs, {product.rows(), row_length}, product.c.columns, product.columns()};
      mine.bias = nullptr;
      mine.accumulate = false;
      if (summed_rows > 0) mine.row_sums = row_sums.data() + (copy - 1) * summed_rows;
    }
    function(mine, partition[index], workspace, progress.data()[index]);
  };
  const std::int64_t helped = method.help ? std::min<std::int64_t>(partition.count() - 1, helped_neighbours) : 0;
  parallel_tasks(partition.count(), [&](std::int64_t index, int) {
    T* const workspace = workspaces.data() + index * method.workspace;
    for (std::int64_t i = 0; i <= helped; ++i)
      compute(i == 0 ? method.multiply : method.help, (index + i) % partition.count(), workspace);
  });
  if (copies > 0) add_partial_sums(product, sums.data(), copies);
  for (std::int64_t i = 0; i < copies * summed_rows; ++i) product.row_sums[i % summed_rows] += row_sums.data()[i];
}

template <class Simd, class T>
void multiply(const Product<T>& product) {
  using Blocks = Blocking<T, Simd>;
  if (product.rows() == 0 || product.columns() == 0) return;
  Product<T> safe = product;
  if (product.depth() == 0) {  // The factors are empty and may be null, so nothing may be added to their addresses.
    safe.a = {nullptr, {product.rows(), 0}, {0, 0}};
    safe.b = {nullptr, {0, 0}, {product.columns(), 0}};
  }
  multiply_in_parts(safe, {&Blocks::multiply, &Blocks::help, Blocks::workspace(), 1, panel_width<T>(Simd::bytes())});
}

/// Has `compute` find the transpose of `product`, b' x a', which reads `b` in place and packs `a`.
template <class T>
void multiply_transposed(const Product<T>& product, void (*compute)(const Product<T>&)) {
  const std::int64_t rows = product.rows();
  const std::int64_t columns = product.columns();
  const std::int64_t stride = product.groups * rows;
  const Scratch<Cpu, T> sums(columns * stride);
  compute({product.b.transposed(),
           product.a.transposed(),
           {sums.data(), {columns, stride}, {rows, 1}, rows},
           nullptr,
           product.groups});
  for (std::int64_t group = 0; group < product.groups; ++group) {
    const T* bias = product.bias ? product.bias + group * columns : nullptr;
    for (std::int64_t i = 0; i < rows; ++i) {
      T* c = product.c.data + group * product.c.group_stride + product.c.rows.offset(i);
      const T* addend = product.accumulate ? c : bias;
      for (std::int64_t j = 0; j < columns; ++j)
        c[j] = sums.data()[j * stride + group * rows + i] + (addend ? addend[j] : T{});
    }
  }
}

}  // namespace tessera::detail::tiled
