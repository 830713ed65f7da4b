#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/loops/wide_pack.hpp>

// How a GPU's thread finds and fetches its elements. Thrust puts four copies of this into each of hundreds of kernels,
// so it is short and has few branches.

namespace tessera::detail {

/// Turns the number of an iteration of some loops into its offset in each operand. See `for_each_walkable`.
class Walk {
 public:
  static constexpr std::size_t levels = 4;
  using Offsets = std::array<std::int32_t, max_gpu_operands>;

  /// Divides like `Divisor`, in 32 bits.
  explicit Walk(const GpuLoops& nest) {
    for (std::size_t i = 0; i < nest.depth; ++i) {
      const auto extent = static_cast<std::uint32_t>(nest.loops[i].extent);
      extents_[i] = extent;
      shifts_[i] = static_cast<std::uint32_t>(std::bit_width(extent - 1));
      multipliers_[i] = static_cast<std::uint32_t>((((std::uint64_t{1} << shifts_[i]) - extent) << 32U) / extent + 1);
      for (std::size_t k = 0; k < max_gpu_operands; ++k)
        steps_[k * levels + i] = static_cast<std::int32_t>(nest.loops[i].steps[k]);
    }
  }

  /// Unrolled: one run-time index into a kernel's members makes each thread copy them all to local memory.
  template <std::size_t Operands>
  TESSERA_HOST_DEVICE void advance(std::uint32_t index, Offsets& at) const {
    TESSERA_UNROLL
    for (std::size_t i = 0; i < levels; ++i) {
      const auto high = static_cast<std::uint32_t>((std::uint64_t{index} * multipliers_[i]) >> 32U);
      const std::uint32_t quotient = i + 1 < levels ? (high + index) >> shifts_[i] : 0;
      const auto own = static_cast<std::int32_t>(index - quotient * extents_[i]);
      TESSERA_UNROLL
      for (std::size_t k = 0; k < Operands; ++k) at[k] += own * steps_[k * levels + i];
      index = quotient;
    }
  }

  void compare(const auto& note) const { note(extents_, steps_); }

 private:
  // Past the last loop the index is 0, whatever these hold.
  std::array<std::uint32_t, levels> extents_{};
  std::array<std::uint32_t, levels> multipliers_{};
  std::array<std::uint32_t, levels> shifts_{};
  std::array<std::int32_t, max_gpu_operands * levels> steps_{};
};

/// 16 bytes of the largest element among `Cursors`, and at most 8 elements. A kernel that takes a `Counter` computes or
/// gathers, which goes best with one element a thread.
template <class... Cursors>
inline constexpr std::size_t pack_width =
    16 / std::max({std::size_t{2}, (std::is_pointer_v<Cursors> ? sizeof(std::remove_pointer_t<Cursors>) : 16)...});

/// Input `Index` of a kernel, read in packs if `wide`. Otherwise all lanes get the one element.
template <std::size_t Index, class Cursor, std::size_t Width>
struct PackReader {
  using Pack = WidePack<std::remove_cvref_t<decltype(Cursor{}[0])>, Width>;

  Cursor first;
  bool wide;

  TESSERA_HOST_DEVICE Pack load(const Walk::Offsets& at) const {
    if constexpr (Width > 1) {
      if (wide) return Pack::load(first + at[Index]);
    }
    Pack pack;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) pack.lanes[lane] = first[at[Index]];
    return pack;
  }
};

}  // namespace tessera::detail
