#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/io/files/replacement.hpp>

namespace tessera::detail {

/// A growing list of token ids in a temporary file, which has no name and so never outlives the process. Once it is
/// written, any thread may read it.
class TokenFile {
 public:
  TokenFile() {
    std::error_code error;
    folder_ = std::filesystem::temp_directory_path(error);
    require(!error, "TextDataset: there is no folder for temporary files. Name one in TMPDIR");
    std::string name = folder_ / "tessera_tokens_XXXXXX";
    number_ = ::mkostemp(name.data(), O_CLOEXEC);
    check_file_call(number_ >= 0, folder_, "keep tokens there (TMPDIR names another folder)");
    ::unlink(name.c_str());
  }
  TokenFile(const TokenFile&) = delete;
  TokenFile& operator=(const TokenFile&) = delete;
  ~TokenFile() { ::close(number_); }

  void append(std::span<const std::int32_t> ids) {
    for (auto rest = std::as_bytes(ids); !rest.empty();)
      rest = rest.subspan(moved(::write(number_, rest.data(), rest.size())));
  }

  [[nodiscard]] std::vector<std::int64_t> read(std::int64_t first, std::int64_t count) const {
    std::vector<std::int32_t> ids(static_cast<std::size_t>(count));
    const off_t end = (first + count) * 4;
    for (auto rest = std::as_writable_bytes(std::span(ids)); !rest.empty();)
      rest = rest.subspan(moved(::pread(number_, rest.data(), rest.size(), end - static_cast<off_t>(rest.size()))));
    return {ids.begin(), ids.end()};
  }

 private:
  /// The bytes that a call has read or written.
  [[nodiscard]] std::size_t moved(ssize_t result) const {
    if (result < 0 && errno == EINTR) return 0;
    check_file_call(result > 0, folder_, "keep tokens there (TMPDIR names another folder)");
    return static_cast<std::size_t>(result);
  }

  std::filesystem::path folder_;
  int number_ = -1;
};

}  // namespace tessera::detail
