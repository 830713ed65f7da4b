#pragma once

#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <tessera/core/host_device.hpp>

namespace tessera {

/// The threads of a warp.
inline constexpr int warp_size = 32;

namespace detail {

/// A block's shared memory starts with a slot for each warp, for `ThreadBlock::reduce`. The kernel's own follows.
inline constexpr std::size_t warp_slot_bytes = 32;
inline constexpr std::size_t reserved_shared_bytes = warp_size * warp_slot_bytes;

extern __shared__ uint4 block_memory[];  // NOLINT(modernize-avoid-c-arrays): CUDA's spelling.

TESSERA_DEVICE std::byte* shared_memory_at(std::size_t offset) {
  return reinterpret_cast<std::byte*>(block_memory) + offset;
}

struct Plus {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

}  // namespace detail

/// What a thread of `launch_blocks` sees of the GPU.
///
/// All threads of the block must make the same calls of `sync`, `any`, `reduce`, `sum` and `is_last`, and all threads
/// of a warp the same calls of the other functions that exchange values. So a thread that has no work does not return
/// before them, but takes part with a neutral value.
class ThreadBlock {
 public:
  /// `launch_blocks` makes it. The memory that is sized at launch starts `dynamic_offset` bytes into the block's.
  TESSERA_DEVICE explicit ThreadBlock(std::size_t dynamic_offset) : dynamic_offset_(dynamic_offset) {}

  // NOLINTBEGIN(readability-convert-member-functions-to-static)
  /// This block's number, below `blocks()`.
  [[nodiscard]] TESSERA_DEVICE std::int64_t index() const { return blockIdx.x; }
  /// The blocks of the launch.
  [[nodiscard]] TESSERA_DEVICE std::int64_t blocks() const { return gridDim.x; }
  /// This thread's number, below `threads()`.
  [[nodiscard]] TESSERA_DEVICE int thread() const { return static_cast<int>(threadIdx.x); }
  /// The threads of the block.
  [[nodiscard]] TESSERA_DEVICE int threads() const { return static_cast<int>(blockDim.x); }
  /// This thread's number in its warp.
  [[nodiscard]] TESSERA_DEVICE int lane() const { return static_cast<int>(threadIdx.x % warp_size); }
  /// This warp's number, below `warps()`.
  [[nodiscard]] TESSERA_DEVICE int warp() const { return static_cast<int>(threadIdx.x / warp_size); }
  /// The warps of the block.
  [[nodiscard]] TESSERA_DEVICE int warps() const { return static_cast<int>(blockDim.x / warp_size); }

  /// The block's `BlockGrid::shared_bytes`, uninitialised and aligned to 16 bytes.
  template <class T>
  [[nodiscard]] TESSERA_DEVICE T* shared() const {
    return reinterpret_cast<T*>(detail::shared_memory_at(dynamic_offset_));
  }

  /// Waits for all threads of the block, which then see each other's writes.
  [[gnu::always_inline]] TESSERA_DEVICE void sync() const { __syncthreads(); }

  /// The same for the threads of the warp.
  TESSERA_DEVICE void sync_warp() const { __syncwarp(); }

  /// A `sync` that tells whether `holds` in any thread.
  [[nodiscard, gnu::always_inline]] TESSERA_DEVICE bool any(bool holds) const {
    return __syncthreads_or(holds ? 1 : 0) != 0;
  }

  /// Bit i is set if `holds` in lane i of the warp.
  [[nodiscard]] TESSERA_DEVICE std::uint32_t ballot(bool holds) const { return __ballot_sync(~0U, holds ? 1 : 0); }

  /// The `value` of lane `from` of the warp.
  template <class T>
  [[nodiscard]] TESSERA_DEVICE T shuffle(const T& value, int from) const {
    return by_words(value, [from](unsigned word) { return __shfl_sync(~0U, word, from); });
  }

  /// The `value` of the lane whose number is `lane() ^ mask`.
  template <class T>
  [[nodiscard]] TESSERA_DEVICE T shuffle_xor(const T& value, int mask) const {
    return by_words(value, [mask](unsigned word) { return __shfl_xor_sync(~0U, word, mask); });
  }

  /// Adds to a counter in shared or global memory that other threads add to as well.
  TESSERA_DEVICE void add(unsigned* counter, unsigned amount) const { atomicAdd(counter, amount); }
  // NOLINTEND(readability-convert-member-functions-to-static)

  /// Combines the values of each `lanes` neighbouring lanes, a power of two, in a fixed tree. All of them get the
  /// result.
  template <class T, class Combine>
  [[nodiscard]] TESSERA_DEVICE T warp_reduce(T value, const Combine& combine, int lanes = warp_size) const {
    for (int mask = 1; mask < lanes; mask *= 2) {
      const T other = shuffle_xor(value, mask);
      const bool first = (lane() & mask) == 0;
      value = combine(first ? value : other, first ? other : value);
    }
    return value;
  }

  /// Combines the values of each `group` neighbouring threads in a fixed order. All of them get the result. A group is
  /// a power of two up to a warp, or else whole warps that divide the block; by default it is the block.
  template <class T, class Combine>
  [[nodiscard]] TESSERA_DEVICE T reduce(T value, const Combine& combine, int group = 0) const {
    static_assert(sizeof(T) <= detail::warp_slot_bytes,
                  "A block reduces values of up to 32 bytes. Reduce it in parts.");
    if (group == 0) group = threads();
    value = warp_reduce(value, combine, group < warp_size ? group : warp_size);
    if (group <= warp_size) return value;
    T* slots = reinterpret_cast<T*>(detail::shared_memory_at(0));
    if (lane() == 0) slots[warp()] = value;
    sync();
    const int count = group / warp_size;
    slots += warp() / count * count;
    value = slots[0];
    TESSERA_ROLLED
    for (int i = 1; i < count; ++i) value = combine(value, slots[i]);
    sync();
    return value;
  }

  /// `reduce` with addition.
  template <class T>
  [[nodiscard]] TESSERA_DEVICE T sum(T value, int group = 0) const {
    return reduce(value, detail::Plus{}, group);
  }

  /// Whether this is the last to arrive of the `count` blocks that call it with `counter`, one of `arrival_counters()`.
  /// That block sees what the others wrote before their calls, so it can merge their results in a fixed order.
  [[nodiscard]] TESSERA_DEVICE bool is_last(unsigned* counter, std::int64_t count) const {
    const auto others = static_cast<unsigned>(count - 1);
    __threadfence();
    sync();
    bool last = false;
    if (thread() == 0) {
      __threadfence();
      last = atomicInc(counter, others) == others;  // The last one leaves it at 0.
      __threadfence();
    }
    return any(last);
  }

 private:
  template <class T, class Exchange>
  TESSERA_DEVICE static T by_words(const T& value, const Exchange& exchange) {
    static_assert(std::is_trivially_copyable_v<T>, "Threads exchange plain bytes.");
    std::array<unsigned, (sizeof(T) + 3) / 4> words{};
    memcpy(words.data(), &value, sizeof(T));
    TESSERA_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = exchange(words[i]);
    T result = value;
    memcpy(static_cast<void*>(&result), words.data(), sizeof(T));
    return result;
  }

  std::size_t dynamic_offset_;
};

}  // namespace tessera
