#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/runtime.hpp>

namespace tessera::detail::tiled {

/// A number for each axis of a product.
struct Extents {
  std::int64_t groups;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
};

/// Cuts a product into at most one part for each thread. The cuts do not depend on timing, so results repeat.
class Partition {
 public:
  /// Parts start at multiples of the `units`. Of all grids of parts, it takes the one whose largest is done soonest.
  [[gnu::noinline]] Partition(const Extents& sizes, const Extents& units) : sizes_(sizes), units_(units) {
    constexpr double least_work = 1 << 17;
    const auto threads = static_cast<std::int64_t>(std::clamp<double>(cost(parts_) / least_work, 1, thread_count()));
    for (std::int64_t groups = 1; groups <= threads; ++groups) {
      if (threads % groups != 0 && groups != std::min(threads, ceil_div(sizes.groups, units.groups))) continue;
      const std::int64_t each = threads / groups;
      for (std::int64_t depth = 1; depth <= each; depth = next_count(depth, each))
        for (std::int64_t columns = 1; columns * depth <= each; columns = next_count(columns, each / depth))
          consider({groups, each / depth / columns, columns, depth});
    }
  }

  [[nodiscard]] std::int64_t count() const { return parts_.groups * parts_.rows * parts_.columns * parts_.depth; }
  [[nodiscard]] std::int64_t depth_parts() const { return parts_.depth; }

  /// Parts that differ only in depth are neighbours.
  [[nodiscard, gnu::noinline]] Part operator[](std::int64_t index) const {
    std::array<Range, 4> ranges{};
    for (std::size_t i = 4; i-- > 0; index /= parts_.*axes[i])
      ranges[i] = aligned_part(sizes_.*axes[i], units_.*axes[i], parts_.*axes[i], index % parts_.*axes[i]);
    return {ranges[0], ranges[1], ranges[2], ranges[3]};
  }

 private:
  static constexpr std::array axes{&Extents::groups, &Extents::rows, &Extents::columns, &Extents::depth};

  /// The largest count after `count` that leaves as many of `threads` to the other axes as the next one does.
  static std::int64_t next_count(std::int64_t count, std::int64_t threads) {
    return count < threads ? threads / (threads / (count + 1)) : count + 1;
  }

  [[gnu::noinline]] void consider(Extents parts) {
    for (const auto axis : axes)
      parts.*axis = std::clamp<std::int64_t>(ceil_div(sizes_.*axis, units_.*axis), 1, parts.*axis);
    if (cost(parts) < cost(parts_)) parts_ = parts;
  }

  /// Of the largest part, in multiply-adds. Reading an element of a factor takes as long as about 16 of them, and one
  /// of `b` is also packed. A cut in depth costs a store and a final sum.
  [[nodiscard, gnu::noinline]] double cost(const Extents& parts) const {
    std::array<double, 4> lengths{};
    for (std::size_t i = 0; i < 4; ++i) {
      const std::int64_t size = sizes_.*axes[i], unit = units_.*axes[i];
      lengths[i] = static_cast<double>(std::min(ceil_div(ceil_div(size, unit), parts.*axes[i]) * unit, size));
    }
    const auto [groups, rows, columns, depth] = lengths;
    return groups * (rows * columns * (depth + (parts.depth > 1 ? 96 : 16)) + depth * (16 * rows + 24 * columns));
  }

  Extents sizes_;
  Extents units_;
  Extents parts_{1, 1, 1, 1};
};

}  // namespace tessera::detail::tiled
