#pragma once

#ifdef __linux__
#include <sys/sysinfo.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>

// Linux grants more memory than it has, and kills the process that touches too much. So a pool asks here first.

namespace tessera::detail {

inline constexpr std::size_t no_memory_limit = std::numeric_limits<std::size_t>::max();

/// The start of a file as text, which is empty if there is no such file.
[[gnu::cold]] inline std::array<char, 4096> start_of_file(const char* path) {
  std::array<char, 4096> start{};
  if (std::FILE* file = std::fopen(path, "re")) {
    start[std::fread(start.data(), 1, start.size() - 1, file)] = '\0';
    std::fclose(file);
  }
  return start;
}

/// The least memory limit of a process's control group and those above it, as containers and Slurm set them.
/// `membership` is the text of /proc/self/cgroup, of either version.
[[gnu::cold]] inline std::size_t cgroup_memory_limit(const char* membership, const char* root) {
  const char* first_version = std::strstr(membership, ":memory:/");
  const char* entry = first_version != nullptr ? first_version : std::strstr(membership, "::/");
  if (entry == nullptr) return no_memory_limit;
  const char* group = std::strchr(entry, '/');
  std::size_t least = no_memory_limit;
  const auto whole = static_cast<int>(std::strcspn(group, "\n"));
  for (int length = whole; length >= 0; --length) {
    if (length < whole && group[length] != '/') continue;
    std::array<char, 4096> path{};
    const int needed =
        std::snprintf(path.data(), path.size(), "%s%s%.*s/memory.%s", root, first_version ? "/memory" : "", length,
                      group, first_version ? "limit_in_bytes" : "max");
    if (static_cast<std::size_t>(needed) >= path.size()) continue;
    const std::size_t limit = std::strtoull(start_of_file(path.data()).data(), nullptr, 10);  // 0 for "max".
    if (limit > 0) least = std::min(least, limit);
  }
  return least;
}

/// An upper bound on the bytes that this process can still touch. It knows nothing of other processes.
[[gnu::cold]] inline std::size_t memory_headroom() {
#ifdef __linux__
  struct sysinfo machine{};
  if (sysinfo(&machine) != 0) return no_memory_limit;
  static const std::size_t group_limit =
      cgroup_memory_limit(start_of_file("/proc/self/cgroup").data(), "/sys/fs/cgroup");
  const std::size_t unit = machine.mem_unit;
  const std::size_t limit = std::min(group_limit, machine.totalram * unit) + machine.totalswap * unit;

  std::size_t resident = 0;
  std::size_t of_files = 0;
  if (std::sscanf(start_of_file("/proc/self/statm").data(), "%*s %zu %zu", &resident, &of_files) != 2) return limit;
  return limit - std::min(limit, (resident - of_files) * static_cast<std::size_t>(sysconf(_SC_PAGESIZE)));
#else
  return no_memory_limit;
#endif
}

}  // namespace tessera::detail
