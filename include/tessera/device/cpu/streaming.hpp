#pragma once

#include <algorithm>
#include <cstdint>

#include <tessera/core/list.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/streaming.hpp>

namespace tessera::detail {

/// A job as blocks that are compiled for the machine's registers.
template <class Kernel>
struct StreamedBlocks {
  static constexpr std::int64_t block_size = 1 << 12;
  Job<Kernel> job;

  void operator()(std::int64_t block) const {
    const std::int64_t first = block * block_size;
    run_streaming<StreamedBlocks>(Range{first, std::min(first + block_size, job.count)}, job.kernel);
  }

  /// With `always_inline`, g++ would leave the loop outside, in baseline code.
  template <int Bytes>
  [[gnu::flatten]] static void run(Range range, const Kernel& kernel) {
    for_each_in(range, kernel);
  }
};

template <>
struct Streaming<Cpu> {
  template <class Kernel>
  static void for_each_of(const List<Job<Kernel>>& jobs) {
    if constexpr (requires { requires Kernel::is_light; }) {
      Cpu::for_each_of(jobs);
    } else {
      constexpr std::int64_t block_size = StreamedBlocks<Kernel>::block_size;
      for (const Job<Kernel>& job : jobs)
        Cpu::for_each(ceil_div(job.count, block_size), StreamedBlocks<Kernel>{job}, block_size);
    }
  }
};

}  // namespace tessera::detail
