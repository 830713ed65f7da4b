#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include <tessera/core/error.hpp>

/// A log that a resumed run continues as if it had never stopped. Use it on one rank.
class CsvLog {
 public:
  /// Keeps the first `bytes` of the file, which a checkpoint took from `sync()`, and drops the rows that came after.
  CsvLog(const std::filesystem::path& path, std::int64_t bytes, const char* header)
      : path_(path), file_(std::fopen(path.c_str(), "a")) {
    check(file_ != nullptr);
    if (static_cast<std::int64_t>(file_size(path)) > bytes) resize_file(path, static_cast<std::uintmax_t>(bytes));
    if (file_size(path) == 0) row("%s\n", header);
  }

  template <class... Values>
  void row(const char* format, Values... values) {
    check(std::fprintf(file_.get(), format, values...) >= 0 && std::fflush(file_.get()) == 0);
  }

  /// Puts the rows on the disk, and returns their bytes.
  std::int64_t sync() {
    check(fsync(fileno(file_.get())) == 0);
    return static_cast<std::int64_t>(file_size(path_));
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void check(bool succeeded) const {
    const char* reason = succeeded ? "" : std::strerror(errno);
    tessera::require(succeeded, path_.native(), ": cannot write it: ", reason);
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Close> file_;
};
