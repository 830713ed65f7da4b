#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/loop_nest.hpp>
#include <tessera/device/cpu/loops/transpose.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/loops/vector.hpp>

// Copies and fills, which look only at the size of an element. They take two loops at a time, so short rows cost no
// call each, and a transposition goes through registers.

namespace tessera::detail {

template <std::size_t Size>
class StridedCopy {
 public:
  /// The strides of `from` may be 0 or negative.
  [[gnu::noinline]] static void run(const Dims& shape, void* to, const Dims& to_strides, const void* from,
                                    const Dims& from_strides) {
    if (shape.product() == 0) return;
    const LoopNest nest(shape, {&to_strides, &from_strides}, 0, /*short_row=*/4);
    const std::span<const Loop> loops = nest.loops();
    const Loop row = loops[0];
    std::size_t across = 1;
    for (std::size_t level = 1; level < loops.size(); ++level)
      if (row.steps[1] > 1 && loops[level].steps[1] == 1) across = level;
    const Loop column = across < loops.size() ? loops[across] : Loop{1, {}};
    const bool transposes = row.steps[0] == 1 && row.steps[1] > 1 && column.steps[1] == 1;

    const std::int64_t width = std::min(
        row.extent, transposes && column.extent > 4 ? 64 : (row.steps[0] == 1 && row.steps[1] <= 1 ? grain : 2048));
    const std::int64_t height = std::min(column.extent, grain / width);
    const std::int64_t wide = ceil_div(row.extent, width), high = ceil_div(column.extent, height);
    const std::int64_t tiles = shape.product() / (row.extent * column.extent) * wide * high;
    parallel_for(tiles, grain / (width * height), [&](Range range) {
      for (std::int64_t tile = range.begin; tile < range.end; ++tile) {
        const std::int64_t left = tile % wide * width, top = tile / wide % high * height;
        Plane plane{static_cast<Bits*>(to), static_cast<const Bits*>(from), row, column};
        plane.row.extent = std::min(width, row.extent - left);
        plane.column.extent = std::min(height, column.extent - top);
        plane.advance(row, left);
        plane.advance(column, top);
        std::int64_t rest = tile / wide / high;
        for (std::size_t level = 1; rest > 0; ++level) {
          if (level == across) continue;
          plane.advance(loops[level], rest % loops[level].extent);
          rest /= loops[level].extent;
        }
        transposes ? transpose(plane) : copy_rows(plane);
      }
    });
  }

 private:
  using Loop = LoopNest::Loop;
  using Bits = std::conditional_t<
      Size == 1, std::uint8_t,
      std::conditional_t<Size == 2, std::uint16_t, std::conditional_t<Size == 4, std::uint32_t, std::uint64_t>>>;
  using Register = Vector<Bits, 16>;
  static constexpr std::int64_t lanes = 16 / Size;
  static constexpr std::int64_t grain = 1 << 14;

  struct Plane {
    Bits* to;
    const Bits* from;
    Loop row;
    Loop column;

    void advance(const Loop& loop, std::int64_t count) {
      to += count * loop.steps[0];
      from += count * loop.steps[1];
    }
  };

  /// The memory holds another type than `Bits`.
  static void copy_one(Bits* to, const Bits* from) { std::memmove(to, from, Size); }

  [[gnu::noinline]] static void copy_rows(const Plane& plane) {
    const std::int64_t count = plane.row.extent, to_step = plane.row.steps[0], from_step = plane.row.steps[1];
    for (std::int64_t line = 0; line < plane.column.extent; ++line) {
      Bits* to = plane.to + line * plane.column.steps[0];
      const Bits* from = plane.from + line * plane.column.steps[1];
      std::int64_t i = 0;
      Register values{};
      if (to_step == 1 && from_step == 1) {
        if (count >= 16 * lanes) {
          std::memmove(to, from, static_cast<std::size_t>(count) * Size);
          continue;
        }
        for (std::int64_t j = 0; j < count; j += 4 * lanes)
          prefetch(from, 16 * plane.column.steps[1] + j), prefetch(to, 16 * plane.column.steps[0] + j);
        for (; i + lanes <= count; i += lanes) load(values, from + i), store(to + i, values);
      } else if (to_step == 1 && from_step == 0) {
        Bits value = 0;
        copy_one(&value, from);
        if (value == 0 && count >= 16 * lanes) {
          std::memset(to, 0, static_cast<std::size_t>(count) * Size);
          continue;
        }
        for (values += value; i + 2 * lanes <= count; i += 2 * lanes) {
          prefetch(to, i + prefetch_distance);
          store(to + i, values), store(to + i + lanes, values);
        }
      } else if (to_step == 1 && from_step == -1) {
        for (; i + 2 * lanes <= count; i += 2 * lanes) {
          prefetch(from, 2 * plane.column.steps[1] - i), prefetch(to, i + prefetch_distance);
          Register next{};
          load(values, from - i - (lanes - 1)), load(next, from - i - (2 * lanes - 1));
          store(to + i, reversed(values, std::make_index_sequence<lanes>{}));
          store(to + i + lanes, reversed(next, std::make_index_sequence<lanes>{}));
        }
      }
      for (; i < count; ++i) copy_one(to + i * to_step, from + i * from_step);
    }
  }

  template <std::size_t... Lane>
  static Register reversed(Register values, std::index_sequence<Lane...> /*lanes*/) {
    return Register{values[lanes - 1 - Lane]...};  // nvcc drops a pack from __builtin_shufflevector.
  }

  /// Squares of 4 x 4, and then the edges that they leave.
  static void transpose(const Plane& plane) {
    const std::int64_t width = plane.row.extent / 4 * 4, height = plane.column.extent / 4 * 4;
    const std::int64_t from_step = plane.row.steps[1], to_step = plane.column.steps[0];
    for (std::int64_t line = 0; line < height; line += 4)
      for (std::int64_t i = 0; i < width; i += 4)
        transpose_tile(plane.from + i * from_step + line, from_step, plane.to + line * to_step + i, to_step);
    Plane right = plane, bottom = plane;
    right.row.extent -= width;
    right.column.extent = height;
    bottom.column.extent -= height;
    if (right.row.extent > 0) right.advance(plane.row, width), copy_rows(right);
    if (bottom.column.extent > 0) bottom.advance(plane.column, height), copy_rows(bottom);
  }
};

}  // namespace tessera::detail
