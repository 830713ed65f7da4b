#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/blocking.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/pair_blocking.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/partition.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/simd.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// to[i] += from[i].
template <class T>
void add_row(T* to, const T* from, std::int64_t count) {
  map_row([](T a, T b) { return a + b; }, count, RowOperand<T*>{to, 1}, RowOperand<const T*>{to, 1},
          RowOperand<const T*>{from, 1});
}

/// Adds `copies` dense arrays [rows, groups, columns] to `product.c`, in order, and finishes the sums.
template <class T>
void add_partial_sums(const Product<T>& product, const Wide<T>* sums, std::int64_t copies) {
  const bool joined = product.c.group_stride == product.columns();
  const std::int64_t row_length = product.groups * product.columns();
  const std::int64_t run = joined ? row_length : product.columns();
  parallel_for(product.rows(), ceil_div(1 << 14, copies * row_length), [&](Range rows) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      for (std::int64_t j = 0; j < row_length; j += run) {
        Wide<T>* const c = product.c.data + product.c.rows.offset(i) + j / run * product.c.group_stride;
        for (std::int64_t copy = 0; copy < copies; ++copy)
          add_row(c, sums + (copy * product.rows() + i) * row_length + j, run);
        if (product.output != nullptr) product.output->finish(c, c, {j, j + run});
      }
    }
  });
}

/// How one thread computes a part of a product.
template <class T>
struct Method {
  using Function = void (*)(const Product<T>&, const Part&, Wide<T>* workspace, Progress&);

  Function multiply;
  Function help;  ///< Takes pieces of another thread's part. It may be null.
  std::int64_t workspace;
  Extents units;  ///< Parts start at multiples of these.
};

/// Computes `product` on the rank's threads.
template <class T>
void multiply_in_parts(const Product<T>& product, const Method<T>& method) {
  using W = Wide<T>;
  const std::int64_t row_length = product.groups * product.columns();
  const std::int64_t outputs = product.rows() * row_length;
  const Partition partition({product.groups, product.rows(), product.columns(), product.depth()}, method.units);
  const std::int64_t copies = partition.depth_parts() - 1;
  const std::int64_t summed_rows = product.row_sums != nullptr ? product.rows() : 0;
  const std::int64_t workspace = round_up(method.workspace, cache_line<W>);
  const Scratch<Cpu, W> sums(copies * outputs);
  const Scratch<Cpu, double> row_sums(copies * summed_rows);
  const Scratch<Cpu, W> workspaces(partition.count() * workspace);
  List<Progress> progress(static_cast<std::size_t>(partition.count()));
  const auto compute = [&](typename Method<T>::Function function, std::int64_t index, W* own_workspace) {
    Product<T> mine = product;
    if (copies > 0) mine.output = nullptr;
    if (const std::int64_t copy = index % partition.depth_parts(); copy > 0) {
      mine.c = {sums.data() + (copy - 1) * outputs, {product.rows(), row_length}, product.c.columns, product.columns()};
      mine.bias = nullptr;
      mine.accumulate = false;
      if (summed_rows > 0) mine.row_sums = row_sums.data() + (copy - 1) * summed_rows;
    }
    function(mine, partition[index], own_workspace, progress.data()[index]);
  };
  const std::int64_t helped = method.help ? std::min<std::int64_t>(partition.count() - 1, helped_neighbours()) : 0;
  parallel_tasks(partition.count(), [&](std::int64_t index, int) {
    for (std::int64_t i = 0; i <= helped; ++i)
      compute(i == 0 ? method.multiply : method.help, (index + i) % partition.count(),
              workspaces.data() + index * workspace);
  });
  if (copies > 0) add_partial_sums(product, sums.data(), copies);
  for (std::int64_t copy = 0; copy < copies; ++copy)
    for (std::int64_t i = 0; i < summed_rows; ++i) product.row_sums[i] += row_sums.data()[copy * summed_rows + i];
}

template <class Simd, class T>
void multiply(const Product<T>& product) {
  using Blocks = Blocking<T, Simd>;
  constexpr std::int64_t line = cache_line<Wide<T>>;
  if (product.rows() == 0 || product.columns() == 0) return;
  if constexpr (std::same_as<T, BFloat16>) {
    using Pairs = PairBlocking<Simd>;
    if (Pairs::suits(product))
      return multiply_in_parts(product, {&Pairs::multiply, nullptr, Pairs::workspace, {1, line, pair_tile, 2 * line}});
  }
  Product<T> safe = product;
  if (product.depth() == 0) {  // The factors are empty and may be null, so nothing may be added to their addresses.
    safe.a = {nullptr, {product.rows(), 0}, {0, 0}};
    safe.b = {nullptr, {0, 0}, {product.columns(), 0}};
  }
  multiply_in_parts(
      safe,
      {&Blocks::multiply, &Blocks::help, Blocks::workspace, {1, quad, panel_width<Wide<T>>(Simd::bytes()), line}});
}

/// Has `compute` find the transpose of `product`, b' x a', which reads `b` in place and packs `a`.
template <class T>
void multiply_transposed(const Product<T>& product, void (*compute)(const Product<T>&)) {
  using W = Wide<T>;
  const std::int64_t rows = product.rows();
  const std::int64_t columns = product.columns();
  const std::int64_t stride = product.groups * rows;
  const Scratch<Cpu, W> sums(columns * stride);
  compute({product.b.transposed(),
           product.a.transposed(),
           {sums.data(), {columns, stride}, {rows, 1}, rows},
           nullptr,
           product.groups});
  parallel_for(stride, ceil_div(1 << 13, columns + 1), [&](Range lines) {
    for (std::int64_t line = lines.begin; line < lines.end; ++line) {
      const std::int64_t group = line / rows;
      W* const c = product.c.data + group * product.c.group_stride + product.c.rows.offset(line % rows);
      const W* addend = product.accumulate ? c : product.bias ? product.bias + group * columns : nullptr;
      for (std::int64_t j = 0; j < columns; ++j) c[j] = sums.data()[j * stride + line] + (addend ? addend[j] : W{});
      if (product.output != nullptr) product.output->finish(c, c, {group * columns, (group + 1) * columns});
    }
  });
}

}  // namespace tessera::detail::tiled
