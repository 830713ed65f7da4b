#pragma once

#include <doctest/doctest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include <tessera/data/read_image.hpp>
#include <tessera/data/transforms/geometry.hpp>

namespace tessera::test {

/// Lowers one of the process's limits while it lives.
class ScopedLimit {
 public:
  ScopedLimit(int resource, rlim_t most) : resource_(resource) {
    require(getrlimit(resource, &before_) == 0, "cannot read a limit");
    const rlimit lower{most, before_.rlim_max};
    require(setrlimit(resource, &lower) == 0, "cannot set a limit");
  }
  ScopedLimit(const ScopedLimit&) = delete;
  ScopedLimit& operator=(const ScopedLimit&) = delete;
  ~ScopedLimit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

/// Reads a good file, which takes over 64 MB, with ever more memory. Until that is enough, it must be an error that
/// `.skip_bad` does not pass over.
inline void check_reading_without_memory(const std::filesystem::path& path) {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t in_use = pages * static_cast<rlim_t>(getpagesize());
  if (in_use > rlim_t{1} << 40U) {
    MESSAGE("skipped: a sanitizer holds the address space");
    return;
  }
  int refusals = 0;
  for (rlim_t spare = 1 << 20; spare < 1 << 30; spare += 3 << 20) {
    try {
      const ScopedLimit limit(RLIMIT_AS, in_use + spare);
      data::read_image(path, data::center_crop(4));
      CHECK(refusals > 0);
      return;
    } catch (const Error& error) {
      const std::string message = error.what();
      REQUIRE_MESSAGE(dynamic_cast<const data::BadSample*>(&error) == nullptr, message);
      REQUIRE_MESSAGE(message.find(path.string() + ": there is no memory") != std::string::npos, message);
      ++refusals;
    }
  }
  FAIL("it was never read");
}

}  // namespace tessera::test
