#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/transfer.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// Runs many jobs in one launch. Each has whole warps, and a warp takes a run of indices in a few coalesced rounds.
template <class F>
struct RunJobs {
  static constexpr std::int64_t warp = 32;

  struct Entry {
    std::int64_t first_warp;
    Job<F> job;
  };

  const Entry* table;
  std::int64_t entries;
  std::int64_t rounds;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const std::int64_t own = thread / warp;
    const Entry* entry = table;
    for (std::int64_t left = entries; left > 1; left -= left / 2)
      if (entry[left / 2].first_warp <= own) entry += left / 2;
    const Job<F> job = entry->job;
    std::int64_t i = (own - entry->first_warp) * warp * rounds + thread % warp;
    for (std::int64_t round = 0; round < rounds && i < job.count; ++round, i += warp) job.kernel(i);
  }
};

/// See `DevicePolicy`.
template <class F>
void gpu_run_jobs(std::span<const Job<F>> jobs, std::int64_t cost) {
  using Entry = RunJobs<F>::Entry;
  if constexpr (requires { F::width; }) cost *= F::width / 2;  // A call takes a pack, at half the price.
  const std::int64_t rounds = ceil_div(16, cost);              // Enough work to pay for the search.
  std::vector<Entry> table;
  std::int64_t warps = 0;
  for (const Job<F>& job : jobs) {
    if (job.count > 0) table.push_back({warps, job});
    warps += ceil_div(job.count, RunJobs<F>::warp * rounds);
  }
  if (table.empty()) return;
  const std::size_t bytes = table.size() * sizeof(Entry);
  const Storage uploaded(cuda_runtime().memory(), bytes);
  gpu_upload_bytes(uploaded.data(), bytes, [&](void* staging) { std::memcpy(staging, table.data(), bytes); });
  launch_kernel(warps * RunJobs<F>::warp,
                RunJobs<F>{static_cast<const Entry*>(uploaded.data()), std::ssize(table), rounds});
}

}  // namespace tessera::detail
