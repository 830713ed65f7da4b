#include "blocks.hpp"

#include <device_launch_parameters.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "driver.hpp"
#include "fiber.hpp"
#include "memory.hpp"
#include "streams.hpp"

namespace doubles {
namespace {

constexpr unsigned warp_lanes = 32;
constexpr unsigned most_threads = 1024;
constexpr std::size_t shared_guard_bytes = 1024;

}  // namespace
}  // namespace doubles

// All work runs under one lock, so there is one block at a time in the process.
// NOLINTBEGIN(readability-identifier-naming, modernize-avoid-c-arrays)
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace tessera::detail {
uint4 block_memory[(doubles::most_shared_bytes + doubles::shared_guard_bytes) / sizeof(uint4)];
}
// NOLINTEND(readability-identifier-naming, modernize-avoid-c-arrays)

namespace doubles {
namespace {

/// Where a thread has stopped.
struct Stop {
  enum class Kind : std::uint8_t { ended, barrier, warp };

  Kind kind = Kind::ended;
  std::uintptr_t which = 0;  ///< A barrier's address, or a `WarpCall`.

  bool operator==(const Stop&) const = default;
};

struct RunningGrid {
  std::array<Fiber, most_threads> fibers;
  void (*thread)(const void*) = nullptr;
  const void* arguments = nullptr;
  Stop stop;
  std::string fault;
  // What threads hand in, and what they handed in at the last barrier or exchange.
  bool any = false;
  bool was_any = false;
  std::array<unsigned, warp_lanes> words{};
  std::array<unsigned, warp_lanes> were_words{};
};

RunningGrid running;

void stop_thread(Stop stop) {
  running.stop = stop;
  running.fibers[threadIdx.x].suspend();
}

void thread_entry() {
  running.thread(running.arguments);
  stop_thread({});
}

unsigned in_order(unsigned i, unsigned count, bool falling) { return falling ? count - 1 - i : i; }

void note_divergence(Stop first, Stop other) {
  const bool in_warp = first.kind == Stop::Kind::warp || other.kind == Stop::Kind::warp;
  running.fault = in_warp ? "has an exchange that not all threads of a warp reach"
                          : "has a barrier that not all threads of a block reach";
  running.fault += " (thread " + std::to_string(threadIdx.x) + " of block " + std::to_string(blockIdx.x) + ")";
}

/// Runs a warp up to its next barrier or its end.
Stop run_warp(unsigned warp, bool falling) {
  Stop first;
  do {
    for (unsigned i = 0; i < warp_lanes && running.fault.empty(); ++i) {
      threadIdx.x = warp * warp_lanes + in_order(i, warp_lanes, falling);
      running.fibers[threadIdx.x].resume();
      if (i == 0) first = running.stop;
      if (running.stop != first && running.fault.empty()) note_divergence(first, running.stop);
    }
    running.were_words = running.words;
  } while (first.kind == Stop::Kind::warp && running.fault.empty());
  return first;
}

void run_block(const Grid& grid, bool falling) {
  auto* shared = reinterpret_cast<unsigned char*>(tessera::detail::block_memory);
  const unsigned char poison = falling ? 0xFF : 0x7B;  // NaN, and a large number in every dtype.
  std::memset(shared, poison, grid.shared_bytes + shared_guard_bytes);
  for (unsigned i = 0; i < grid.threads; ++i) running.fibers[i].restart(thread_entry, i);
  const unsigned warps = grid.threads / warp_lanes;
  Stop first;
  do {
    running.was_any = std::exchange(running.any, false);
    for (unsigned i = 0; i < warps && running.fault.empty(); ++i) {
      const Stop stop = run_warp(in_order(i, warps, falling), falling);
      if (i == 0) first = stop;
      if (stop != first && running.fault.empty()) note_divergence(first, stop);
    }
  } while (first.kind == Stop::Kind::barrier && running.fault.empty());
  const unsigned char* guard = shared + grid.shared_bytes;
  if (guard[0] != poison || std::memcmp(guard, guard + 1, shared_guard_bytes - 1) != 0)
    running.fault = "writes past its shared memory";
}

void run_blocks(const Grid& grid, bool falling) {
  for (unsigned i = 0; i < grid.blocks && running.fault.empty(); ++i) {
    blockIdx.x = in_order(i, grid.blocks, falling);
    run_block(grid, falling);
  }
}

/// The shared memory that each function may have on each GPU, if it has asked.
std::map<std::pair<const void*, int>, std::size_t>& shared_limits() {
  static auto* const limits = new std::map<std::pair<const void*, int>, std::size_t>;
  return *limits;
}

}  // namespace

cudaError_t check_launch(const cudaLaunchConfig_t& config, const void* function) {
  return api("cudaLaunchKernelEx", [&] {
    const dim3 blocks = config.gridDim, threads = config.blockDim;
    if (blocks.y * blocks.z * threads.y * threads.z != 1 || threads.x % warp_lanes != 0)
      return misuse("cudaLaunchKernelEx", "the double runs one axis of whole warps", cudaErrorInvalidValue);
    if (blocks.x == 0 || blocks.x >= 1U << 31U || threads.x == 0 || threads.x > most_threads)
      return misuse("cudaLaunchKernelEx", "no GPU runs this grid", cudaErrorInvalidConfiguration);
    const auto asked = shared_limits().find({function, caller.gpu});
    if (config.dynamicSmemBytes > (asked != shared_limits().end() ? asked->second : 48 << 10))
      return misuse("cudaLaunchKernelEx", "more shared memory than the kernel may have", cudaErrorInvalidValue);
    return cudaSuccess;
  });
}

void run_grid(const Grid& grid, void (*thread)(const void*), const void* arguments) {
  running.thread = thread;
  running.arguments = arguments;
  running.fault.clear();
  gridDim = dim3(grid.blocks);
  blockDim = dim3(grid.threads);
  Pages pages;
  journal_writes(&pages);
  run_blocks(grid, false);
  for (auto& [page, kept] : pages) std::swap(*page, kept);
  run_blocks(grid, true);
  journal_writes(nullptr);
  const auto differs = [](const auto& entry) { return std::memcmp(entry.first, &entry.second, sizeof(Page)) != 0; };
  if (running.fault.empty() && std::ranges::any_of(pages, differs))
    running.fault =
        "depends on the order of its threads: it lacks a barrier, or stores what nobody wrote, such as unset shared "
        "memory or a struct's padding";
  if (!running.fault.empty()) violation(*running_work()->stamp.name + " " + running.fault);
}

[[gnu::noinline]] bool block_barrier(bool holds) {
  running.any |= holds;
  stop_thread({Stop::Kind::barrier, reinterpret_cast<std::uintptr_t>(__builtin_return_address(0))});
  return running.was_any;
}

const unsigned* warp_exchange(WarpCall call, unsigned mask, unsigned word) {
  assume(mask == ~0U, "the whole warp takes part");
  running.words[threadIdx.x % warp_lanes] = word;
  stop_thread({Stop::Kind::warp, static_cast<std::uintptr_t>(call)});
  return running.were_words.data();
}

bool is_global(const void* address) {
  const auto& shared = tessera::detail::block_memory;
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(shared) >= sizeof(shared);
}

void assume(bool holds, const char* condition) {
  if (holds) return;
  running.fault = std::string("wrongly assumes that ") + condition;
  stop_thread({});
}

// NOLINTNEXTLINE(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return api(__func__, [&] {
    const auto bytes = static_cast<std::size_t>(value);
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || bytes > most_shared_bytes)
      return cudaErrorInvalidValue;
    shared_limits()[{function, caller.gpu}] = bytes;
    return cudaSuccess;
  });
}

}  // namespace doubles
