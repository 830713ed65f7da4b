#pragma once

#include <sys/file.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include <tessera/core/error.hpp>

/// Keeps other jobs out of a folder while it lives, or until its process ends in any way. Use it on one rank.
class FolderLock {
 public:
  /// Makes the folder if need be. It fails at once if another job has it.
  explicit FolderLock(const std::filesystem::path& folder) {
    create_directories(folder);
    file_.reset(std::fopen((folder / ".lock").c_str(), "ae"));
    const char* reason = file_ ? "" : std::strerror(errno);
    tessera::require(file_ != nullptr, "cannot write in ", folder.string(), ": ", reason);
    // Some network file systems have no locks, and fail with another reason.
    const bool taken = flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    tessera::require(!taken, "another job is running in ", folder.string(), ". Stop it, or give another --out");
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::unique_ptr<std::FILE, Close> file_;
};
