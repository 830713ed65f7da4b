#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/rows.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/row_norm.hpp>

namespace tessera::detail {

/// What `NormedRows` keeps of a row.
template <class W>
struct RowStatistics {
  W center = 0;
  W offset = 0;
  W scale = 0;

  TESSERA_DEVICE W operator()(W value) const { return ((value - center) - offset) * scale; }
};

template <class T>
struct NormForward {
  using W = Wide<T>;
  static constexpr int threads = RowGroups::most_threads;

  RowGroups groups;
  NormedRows<T> norm;
  RowAddends<T> addends;
  const T* bias;
  T* y;
  double eps;
  W share;  ///< 1 / width.

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const RowPart<T> part(block, groups, block.index());
    const W first = first_value(part.start());
    if (addends.sum != nullptr)
      part.for_each([&](std::int64_t at, const auto& a,
                        const auto& b) { store_vector(addends.sum + at, each_lane(Plus{}, a, b)); },
                    addends.left, addends.right);
    const RowStatistics<W> row = measure(block, part, first);
    if (part.leads())
      norm.center[part.row()] = row.center, norm.offset[part.row()] = row.offset, norm.scale[part.row()] = row.scale;
    part.for_each(
        [&](std::int64_t at, const auto& x) {
          const std::int64_t column = at - part.start();
          const auto shift = bias != nullptr ? load_like(x, bias + column) : std::remove_cvref_t<decltype(x)>{};
          store_vector(y + at, each_lane([&](W value, W weight, W added) { return row(value) * weight + added; }, x,
                                         load_like(x, norm.weight + column), shift));
        },
        norm.x);
  }

  /// Rows are summed as distances from it, which makes the mean of a constant row exact.
  [[nodiscard]] TESSERA_DEVICE W first_value(std::int64_t at) const {
    if (!norm.centered) return 0;
    if (addends.sum == nullptr) return widen(norm.x[at]);
    return widen(convert<T>(widen(addends.left[at]) + widen(addends.right[at])));
  }

  /// The first pass gives a center near the mean, and the second what is left over.
  [[nodiscard]] TESSERA_DEVICE RowStatistics<W> measure(ThreadBlock block, const RowPart<T>& part, W first) const {
    RowStatistics<W> row;
    if (norm.centered) {
      CompensatedSum<W> distances;
      part.for_each(
          [&](std::int64_t /*at*/, const auto& x) { distances.add(each_lane([&](W v) { return v - first; }, x)); },
          norm.x);
      row.center = first + block.sum(distances.value(), groups.group) * share;
    }
    CompensatedSum<W> rest, squares;
    part.for_each(
        [&](std::int64_t /*at*/, const auto& x) {
          const auto deviations = each_lane([&](W value) { return value - row.center; }, x);
          rest.add(deviations);
          squares.add(each_lane([](W deviation) { return deviation * deviation; }, deviations));
        },
        norm.x);
    if (norm.centered) row.offset = block.sum(rest.value(), groups.group) * share;
    const W variance = block.sum(squares.value(), groups.group) * share - row.offset * row.offset + static_cast<W>(eps);
    row.scale = 1 / std::sqrt(variance);
    if constexpr (std::is_same_v<W, float>) {
      // A group of several warps is the whole block, so all threads that must meet below agree.
      const bool fits = variance > 0x1p-100F && variance < 0x1p100F;
      if (block.ballot(!fits) == 0) return row;
      const RowStatistics<W> exact = measure_in_double(block, part, first);
      if (!fits) row = exact;
    }
    return row;
  }

  /// For a row whose squares may have left the range of `float`.
  [[nodiscard]] TESSERA_DEVICE RowStatistics<W> measure_in_double(ThreadBlock block, const RowPart<T>& part,
                                                                  double first) const {
    const auto mean_of = [&](const auto& term) {
      double sum = 0;
      part.for_each(
          [&](std::int64_t /*at*/, const auto& x) {
            TESSERA_UNROLL
            for (std::size_t i = 0; i < x.size(); ++i) sum += term(x[i]);
          },
          norm.x);
      return block.sum(sum, groups.group) / static_cast<double>(norm.width);
    };
    const double rest = norm.centered ? mean_of([&](double value) { return value - first; }) : 0;
    const double variance = mean_of([&](double value) { return (value - first - rest) * (value - first - rest); });
    const auto center = static_cast<W>(first + rest);
    return {center, static_cast<W>((first - center) + rest), static_cast<W>(1 / std::sqrt(variance + eps))};
  }
};

/// A block goes through many rows. Each of its groups adds up the gradients of the weight and the bias, [2, width], in
/// shared memory if they fit, and else in the block's part of `partials`.
template <class T>
struct NormBackward {
  using W = Wide<T>;
  static constexpr int threads = RowGroups::most_threads;

  RowGroups groups;
  NormedRows<T> norm;
  const T* dy;
  T* dx;
  W* partials;  ///< [blocks, 2, width], or null.
  W share;      ///< 1 / width.
  bool sums_in_shared;
  bool adds;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const std::int64_t size = partials != nullptr ? 2 * norm.width : 0;
    W* const result = partials + block.index() * size;
    W* const sums = sums_in_shared ? block.shared<W>() : result;
    for (std::int64_t i = block.thread(); i < size * groups.rows_of_block(); i += block.threads()) sums[i] = 0;
    block.sync();
    for (std::int64_t index = block.index(); index * groups.rows_of_block() < norm.rows; index += block.blocks())
      run_row(block, RowPart<T>(block, groups, index), sums + block.thread() / groups.group * size);
    block.sync();
    for (std::int64_t i = block.thread(); sums_in_shared && i < size; i += block.threads()) {
      W total = 0;
      for (int group = 0; group < groups.rows_of_block(); ++group) total += sums[group * size + i];
      result[i] = total;
    }
  }

  /// `dx` is the gradient of the normalised row, less its parts along the constant row and along the normalised one.
  TESSERA_DEVICE void run_row(ThreadBlock block, const RowPart<T>& part, W* sums) const {
    const RowStatistics<W> row{norm.center[part.row()], norm.offset[part.row()], norm.scale[part.row()]};
    const auto times = [](W a, W b) { return a * b; };
    CompensatedSum<W> total, products;
    part.for_each(
        [&](std::int64_t at, const auto& slopes, const auto& x) {
          const std::int64_t column = at - part.start();
          const auto normalized = each_lane(row, x);
          const auto weighted = each_lane(times, slopes, load_like(x, norm.weight + column));
          total.add(weighted);
          products.add(each_lane(times, weighted, normalized));
          if (partials == nullptr) return;
          add_to(sums + column, each_lane(times, slopes, normalized));
          add_to(sums + norm.width + column, slopes);
        },
        dy, norm.x);
    if (dx == nullptr) return;
    const W mean = norm.centered ? block.sum(total.value(), groups.group) * share : 0;
    const W along = block.sum(products.value(), groups.group) * share;
    const auto gradient = [&](W slope, W value, W weight) {
      return (slope * weight - mean - row(value) * along) * row.scale;
    };
    part.for_each(
        [&](std::int64_t at, const auto& slopes, const auto& x) {
          const auto own = each_lane(gradient, slopes, x, load_like(x, norm.weight + (at - part.start())));
          adds ? add_to(dx + at, own) : store_vector(dx + at, own);
        },
        dy, norm.x);
  }

  template <class U, std::size_t N>
  TESSERA_DEVICE static void add_to(U* sums, const std::array<W, N>& terms) {
    store_vector(sums, each_lane(Plus{}, load_like(terms, sums), terms));
  }
};

/// Adds up `partials` [count, 2, width]. A block takes a warp's width of columns, and its warps share the count.
template <class T>
struct SumNormPartials {
  static constexpr int threads = 512;
  using Shared = std::array<double, threads>;

  const Wide<T>* partials;
  std::int64_t count;
  std::int64_t width;
  T* dweight;
  T* dbias;

  TESSERA_DEVICE void operator()(ThreadBlock block, Shared& totals) const {
    const std::int64_t column = block.index() * warp_size + block.lane();
    double total = 0;
    for (std::int64_t i = block.warp(); column < 2 * width && i < count; i += block.warps())
      total += partials[i * 2 * width + column];
    totals[block.thread()] = total;
    block.sync();
    T* gradient = column < width ? dweight : dbias;
    if (block.warp() != 0 || column >= 2 * width || gradient == nullptr) return;
    for (int warp = 1; warp < block.warps(); ++warp) total += totals[warp * warp_size + block.lane()];
    gradient[column % width] = convert<T>(total);
  }
};

/// Each direction goes over memory once. Forward is one launch, and backward has a second for the weight and the bias.
template <>
struct RowNorm<Cuda> {
  static constexpr bool adds = true;

  template <FloatDtype T>
  static void forward(const NormedRows<T>& norm, const T* bias, double eps, T* y, const RowAddends<T>& addends = {}) {
    if (norm.width == 0) return;
    const RowGroups groups = group(norm, bias, y, addends.left, addends.right);
    launch_blocks(groups.grid(),
                  NormForward<T>{groups, norm, addends, bias, y, eps, 1 / static_cast<Wide<T>>(norm.width)});
  }

  template <FloatDtype T>
  static void backward(const NormedRows<T>& norm, const T* dy, T* dx, T* dweight, T* dbias, bool adds_to_dx = false) {
    using W = Wide<T>;
    constexpr std::int64_t longest_chain = 256;
    if (norm.width == 0) return;
    const RowGroups groups = group(norm, dy, dx);
    const bool sums = dweight != nullptr || dbias != nullptr;
    BlockGrid grid = groups.grid();
    if (sums) {
      // So many threads fit a multiprocessor whatever their registers.
      const std::int64_t resident = gpu_properties().multiprocessors * (RowGroups::most_threads / groups.threads);
      grid.blocks = std::min(grid.blocks, std::max(resident, ceil_div(grid.blocks, longest_chain)));
      // Where a block has several groups, their rows are short and the sums fit.
      const auto bytes = static_cast<std::size_t>(2 * norm.width * groups.rows_of_block()) * sizeof(W);
      if (bytes <= gpu_properties().shared_bytes) grid.shared_bytes = bytes;
    }
    const Scratch<Cuda, W> partials(sums ? grid.blocks * 2 * norm.width : 0);
    launch_blocks(grid, NormBackward<T>{groups, norm, dy, dx, sums ? partials.data() : nullptr,
                                        1 / static_cast<W>(norm.width), grid.shared_bytes > 0, adds_to_dx});
    if (!sums) return;
    const auto warps = static_cast<int>(std::clamp<std::int64_t>(ceil_div(grid.blocks, 8), 1, 16));
    launch_blocks({ceil_div(2 * norm.width, warp_size), warps * warp_size},
                  SumNormPartials<T>{partials.data(), grid.blocks, norm.width, dweight, dbias});
  }

 private:
  /// Vectors must line up with the weight's, so they need rows of whole ones.
  template <class T, class... Arrays>
  static RowGroups group(const NormedRows<T>& norm, const Arrays*... arrays) {
    RowGroups groups = group_rows<T>(norm.rows, norm.width, norm.x, norm.weight, arrays...);
    groups.aligned = groups.aligned && norm.width % vector_width<T> == 0;
    return groups;
  }
};

}  // namespace tessera::detail
