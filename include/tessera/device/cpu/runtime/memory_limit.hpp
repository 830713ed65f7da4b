#pragma once

#ifdef __linux__
#include <sys/sysinfo.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdio>

#include <tessera/device/cpu/runtime/control_group.hpp>

// Linux grants more memory than it has, and kills the process that touches too much. So a pool asks here first.

namespace tessera::detail {

/// An upper bound on the bytes that this process can still touch. It knows nothing of other processes.
[[gnu::cold]] inline std::size_t memory_headroom() {
#ifdef __linux__
  struct sysinfo machine{};
  if (sysinfo(&machine) != 0) return no_limit;
  static const std::size_t group_limit =
      cgroup_memory_limit(start_of_file("/proc/self", "cgroup").data(), "/sys/fs/cgroup");
  const std::size_t unit = machine.mem_unit;
  const std::size_t limit = std::min(group_limit, machine.totalram * unit) + machine.totalswap * unit;

  std::size_t resident = 0;
  std::size_t of_files = 0;
  if (std::sscanf(start_of_file("/proc/self", "statm").data(), "%*s %zu %zu", &resident, &of_files) != 2) return limit;
  return limit - std::min(limit, (resident - of_files) * static_cast<std::size_t>(sysconf(_SC_PAGESIZE)));
#else
  return no_limit;
#endif
}

}  // namespace tessera::detail
