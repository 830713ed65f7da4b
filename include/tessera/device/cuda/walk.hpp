#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/divisor.hpp>
#include <tessera/device/view.hpp>

// How a GPU's threads find their elements in strided operands. The innermost axis is the row. A thread takes a pack of
// neighbours in it, with one wide access for each operand that is dense and aligned there.

namespace tessera::detail {

/// An axis to loop over. `steps[0]` counts positions in the row; the operands' strides follow.
struct GpuLoop {
  static constexpr std::size_t max_operands = 6;

  std::int64_t extent = 1;
  std::array<std::int64_t, max_operands + 1> steps{};

  /// The loop that takes `count` of this one's steps at a time.
  [[nodiscard]] GpuLoop grouped(std::int64_t count) const {
    GpuLoop coarse{ceil_div(extent, count), steps};
    for (std::int64_t& step : coarse.steps) step *= count;
    return coarse;
  }
};

/// Nested loops, innermost first.
struct GpuLoops {
  static constexpr std::size_t most = max_axes + 1;

  std::array<GpuLoop, most> loops{};
  std::size_t depth = 0;

  void add(const GpuLoop& loop) { loops[depth++] = loop; }

  [[nodiscard]] std::int64_t size() const {
    std::int64_t product = 1;
    for (std::size_t level = 0; level < depth; ++level) product *= loops[level].extent;
    return product;
  }
};

/// The loops over `shape` in the memory order of operand `leader`, counted from 1, with neighbours merged where every
/// operand allows it. The first is the row.
[[gnu::noinline]] inline GpuLoops merged_loops(const Dims& shape, std::initializer_list<const Dims*> strides,
                                               std::size_t leader) {
  GpuLoops sorted;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    GpuLoop loop{shape[axis], {}};
    std::size_t operand = 1;
    for (const Dims* each : strides) loop.steps[operand++] = (*each)[axis];
    const auto order = [&](const GpuLoop& of) { return static_cast<std::uint64_t>(of.steps[leader] - 1); };  // 0 last
    std::size_t slot = sorted.depth++;
    for (; slot > 0 && order(loop) < order(sorted.loops[slot - 1]); --slot) sorted.loops[slot] = sorted.loops[slot - 1];
    sorted.loops[slot] = loop;
  }
  GpuLoops merged;
  merged.add(sorted.loops[0]);
  for (std::size_t level = 1; level < sorted.depth; ++level) {
    GpuLoop& inner = merged.loops[merged.depth - 1];
    if (inner.grouped(inner.extent).steps == sorted.loops[level].steps) {
      inner.extent *= sorted.loops[level].extent;
    } else {
      merged.add(sorted.loops[level]);
    }
  }
  merged.loops[0].steps[0] = 1;
  return merged;
}

/// Turns the number of an iteration of some loops into its position in the row and its offset in each operand.
template <std::size_t Operands>
class Walk {
 public:
  static_assert(Operands <= GpuLoop::max_operands, "A kernel reads at most 5 operands. Split it in two.");
  using Offsets = std::array<std::int64_t, Operands + 1>;

  explicit Walk(const GpuLoops& nest) : depth_(static_cast<unsigned>(nest.depth)) {
    for (std::size_t level = 0; level < nest.depth; ++level) {
      levels_[level].extent = Divisor(nest.loops[level].extent);
      std::copy_n(nest.loops[level].steps.begin(), Operands + 1, levels_[level].steps.begin());
    }
  }

  /// Unrolled: one run-time index into a kernel's members makes each thread copy them all to local memory.
  TESSERA_HOST_DEVICE Offsets operator()(std::int64_t index, Offsets at = {}) const {
    TESSERA_UNROLL
    for (unsigned level = 0; level < GpuLoops::most; ++level) {
      if (level == depth_) break;
      const Divisor::Result split = levels_[level].extent.divide(index);
      TESSERA_UNROLL
      for (std::size_t i = 0; i <= Operands; ++i) at[i] += split.remainder * levels_[level].steps[i];
      index = split.quotient;
    }
    return at;
  }

 private:
  struct Level {
    Divisor extent;
    Offsets steps{};
  };

  std::array<Level, GpuLoops::most> levels_{};
  unsigned depth_;
};

/// Elements that one instruction loads or stores.
template <class T, std::size_t Width>
struct alignas(sizeof(T) * Width) WidePack {
  std::array<T, Width> lanes;

  TESSERA_HOST_DEVICE static bool starts_at(const T* address) {
    return reinterpret_cast<std::uintptr_t>(address) % (sizeof(T) * Width) == 0;
  }
};

/// 16 bytes of the largest element among `Cursors`, and at most 8 elements. A `Counter` is not in memory.
template <class... Cursors>
inline constexpr std::size_t pack_width =
    16 / std::max({std::size_t{2}, (std::is_pointer_v<Cursors> ? sizeof(std::remove_pointer_t<Cursors>) : 0)...});

/// Operand `Index` of a walk, along the row. `left` is the distance to the row's end, at least 1.
template <std::size_t Index, class Cursor, std::size_t Width>
struct RowAccess;

template <std::size_t Index, class T, std::size_t Width>
struct RowAccess<Index, T*, Width> {
  using Pack = WidePack<std::remove_const_t<T>, Width>;
  static constexpr std::size_t index = Index;

  T* first;
  std::int64_t step;

  /// Lanes past the row's end repeat the first.
  TESSERA_HOST_DEVICE Pack load(std::int64_t offset, std::int64_t left) const {
    const T* from = first + offset;
    if (is_wide(from, left)) return *reinterpret_cast<const Pack*>(from);
    Pack pack;
    const std::int64_t distinct = step == 0 ? 1 : left;
    pack.lanes[0] = *from;
    TESSERA_UNROLL
    for (std::size_t lane = 1; lane < Width; ++lane) {
      const auto i = static_cast<std::int64_t>(lane);
      pack.lanes[lane] = i < distinct ? from[i * step] : pack.lanes[0];
    }
    return pack;
  }

  TESSERA_HOST_DEVICE void store(std::int64_t offset, std::int64_t left, const Pack& pack) const {
    T* to = first + offset;
    if (is_wide(to, left)) {
      *reinterpret_cast<Pack*>(to) = pack;
      return;
    }
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      if (const auto i = static_cast<std::int64_t>(lane); i < left) to[i * step] = pack.lanes[lane];
  }

  TESSERA_HOST_DEVICE bool is_wide(const T* address, std::int64_t left) const {
    return step == 1 && left >= static_cast<std::int64_t>(Width) && Pack::starts_at(address);
  }
};

template <std::size_t Index, std::size_t Width>
struct RowAccess<Index, Counter, Width> {
  struct Pack {
    std::array<std::int64_t, Width> lanes;
  };
  static constexpr std::size_t index = Index;

  Counter first;
  std::int64_t step;

  TESSERA_HOST_DEVICE Pack load(std::int64_t offset, std::int64_t /*left*/) const {
    Pack pack;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      pack.lanes[lane] = first[offset + static_cast<std::int64_t>(lane) * step];
    return pack;
  }
};

}  // namespace tessera::detail
