#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <limits>

// The limits that containers and Slurm set through Linux's control groups, of either version. Each is the least of a
// process's own group and those above it. `membership` is the text of /proc/self/cgroup, and `root` is /sys/fs/cgroup.

namespace tessera::detail {

inline constexpr std::size_t no_limit = std::numeric_limits<std::size_t>::max();

/// The start of a file as text, which is empty if there is no such file.
[[gnu::cold]] inline std::array<char, 4096> start_of_file(const char* folder, const char* name) {
  std::array<char, 4096> path{}, start{};
  if (static_cast<std::size_t>(std::snprintf(path.data(), path.size(), "%s/%s", folder, name)) >= path.size())
    return start;
  if (std::FILE* file = std::fopen(path.data(), "re")) {
    start[std::fread(start.data(), 1, start.size() - 1, file)] = '\0';
    std::fclose(file);
  }
  return start;
}

/// `entry` is the controller's line of `membership` in the first version, or null. `limit_in` gives 0 for no limit.
[[gnu::cold]] inline std::size_t least_limit(const char* membership, const char* root, const char* entry,
                                             const char* controller,
                                             std::size_t (*limit_in)(const char* folder, bool first_version)) {
  const bool first_version = entry != nullptr;
  if (!first_version) entry = std::strstr(membership, "::/");
  const char* group = entry != nullptr ? std::strchr(entry, '/') : nullptr;
  if (group == nullptr) return no_limit;
  std::size_t least = no_limit;
  const auto whole = static_cast<int>(std::strcspn(group, "\n"));
  for (int length = whole; length >= 0; --length) {
    if (length < whole && group[length] != '/') continue;
    std::array<char, 4096> folder{};
    const int needed =
        std::snprintf(folder.data(), folder.size(), "%s/%s%.*s", root, first_version ? controller : "", length, group);
    if (static_cast<std::size_t>(needed) >= folder.size()) continue;
    if (const std::size_t limit = limit_in(folder.data(), first_version); limit > 0) least = std::min(least, limit);
  }
  return least;
}

/// In bytes.
[[gnu::cold]] inline std::size_t cgroup_memory_limit(const char* membership, const char* root) {
  const auto limit_in = [](const char* folder, bool first_version) -> std::size_t {
    const auto limit = start_of_file(folder, first_version ? "memory.limit_in_bytes" : "memory.max");
    return std::strtoull(limit.data(), nullptr, 10);  // 0 for "max".
  };
  return least_limit(membership, root, std::strstr(membership, ":memory:/"), "memory", limit_in);
}

/// The whole cores that a quota of CPU time keeps busy, and at least 1. More threads would be stopped in turn.
[[gnu::cold]] inline std::size_t cgroup_core_limit(const char* membership, const char* root) {
  const auto limit_in = [](const char* folder, bool first_version) -> std::size_t {
    auto text = start_of_file(folder, first_version ? "cpu.cfs_quota_us" : "cpu.max");
    char* rest = nullptr;
    const long long quota = std::strtoll(text.data(), &rest, 10);  // Not positive for "max" and "-1".
    const long long period =
        std::strtoll(first_version ? start_of_file(folder, "cpu.cfs_period_us").data() : rest, nullptr, 10);
    return quota > 0 && period > 0 ? static_cast<std::size_t>(std::max(quota / period, 1LL)) : 0;
  };
  const char* entry = nullptr;
  for (const char* name : {":cpu:/", ":cpu,", ",cpu:/"})
    if (entry == nullptr) entry = std::strstr(membership, name);
  return least_limit(membership, root, entry, "cpu", limit_in);
}

}  // namespace tessera::detail
