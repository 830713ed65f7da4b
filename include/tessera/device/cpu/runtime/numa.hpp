#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include <tessera/device/cpu/runtime/control_group.hpp>

// On a machine with several NUMA nodes, a page lies on the node whose core first writes it. A rank has a memory pool of
// its own, so it is enough to keep its threads on one node.

namespace tessera::detail {

#ifdef __linux__
/// Reads a file such as "0-3,8".
[[gnu::cold]] inline cpu_set_t listed_in(const char* folder, const char* name) {
  cpu_set_t set;
  CPU_ZERO(&set);
  auto list = start_of_file(folder, name);
  for (char* at = list.data(); *at >= '0' && *at <= '9'; at += *at == ',' ? 1 : 0) {
    const long first = std::strtol(at, &at, 10), last = *at == '-' ? std::strtol(at + 1, &at, 10) : first;
    for (long i = first; i <= last && i < CPU_SETSIZE; ++i) CPU_SET(i, &set);
  }
  return set;
}

/// The cores, among the `allowed`, for one of a machine's `ranks` with `threads` each. Neighbouring ranks share a node,
/// or each has whole nodes. If that would not come out even, or would crowd some cores, it gives all that are allowed.
[[gnu::cold]] inline cpu_set_t cores_near_memory(int rank, int ranks, int threads, const cpu_set_t& allowed,
                                                 const char* folder) {
  std::array<cpu_set_t, 64> nodes;
  int count = 0;
  const cpu_set_t online = listed_in(folder, "online");
  for (int node = 0; node < CPU_SETSIZE && count < static_cast<int>(nodes.size()); ++node) {
    if (!CPU_ISSET(node, &online)) continue;
    std::array<char, 32> name{};
    std::snprintf(name.data(), name.size(), "node%d/cpulist", node);
    cpu_set_t& cores = nodes.data()[count] = listed_in(folder, name.data());
    CPU_AND(&cores, &cores, &allowed);
    if (CPU_COUNT(&cores) > 0) ++count;
  }
  const int groups = std::min(count, ranks);
  if (groups < 2 || count % groups != 0 || ranks % groups != 0) return allowed;
  cpu_set_t own = allowed;
  for (int group = 0; group < groups; ++group) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int i = 0; i < count / groups; ++i) CPU_OR(&cores, &cores, nodes.data() + group * (count / groups) + i);
    if (CPU_COUNT(&cores) / (ranks / groups) < threads) return allowed;
    if (group == rank / (ranks / groups)) own = cores;
  }
  return own;
}
#endif

/// Keeps the calling thread, and those that it starts, on the cores that `cores_near_memory` gives.
[[gnu::cold]] inline void stay_near_memory([[maybe_unused]] int rank, [[maybe_unused]] int ranks,
                                           [[maybe_unused]] int threads,
                                           [[maybe_unused]] const char* folder = "/sys/devices/system/node") {
#ifdef __linux__
  cpu_set_t allowed;
  if (ranks == 1 || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  const cpu_set_t own = cores_near_memory(rank, ranks, threads, allowed, folder);
  if (!CPU_EQUAL(&own, &allowed)) sched_setaffinity(0, sizeof(own), &own);  // If it fails, the rank is only slower.
#endif
}

}  // namespace tessera::detail
