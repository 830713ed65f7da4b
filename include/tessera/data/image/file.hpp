#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>

namespace tessera::detail {

/// Why this machine cannot read a file that may well be good. Unlike a `BadSample`, it is never skipped.
class MachineFault : public Error {
 public:
  using Error::Error;
};

enum class ImageFormat : std::uint8_t { unknown, jpeg, png, webp };

/// From the first 12 bytes of a file.
inline ImageFormat image_format(std::string_view start) {
  if (start.starts_with("\xff\xd8\xff")) return ImageFormat::jpeg;
  if (start.starts_with("\x89PNG\r\n\x1a\n")) return ImageFormat::png;
  if (start.starts_with("RIFF") && start.size() >= 12 && start.substr(8, 4) == "WEBP") return ImageFormat::webp;
  return ImageFormat::unknown;
}

/// An open file. One that is missing, or is no regular file, is a `BadSample`. Other errors are a `MachineFault`.
class ImageFile {
 public:
  explicit ImageFile(const std::filesystem::path& path) {
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0) fail_from_errno("cannot open it");
    require_good(S_ISREG(status.st_mode), "cannot open it: it is not a regular file");  // A pipe could block.
    size_ = static_cast<std::size_t>(status.st_size);
    descriptor_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor_ < 0) fail_from_errno("cannot open it");
  }
  ImageFile(const ImageFile&) = delete;
  ImageFile& operator=(const ImageFile&) = delete;
  ~ImageFile() { ::close(descriptor_); }

  /// Enough for `image_format`.
  [[nodiscard]] std::string start() const { return first(12); }
  [[nodiscard]] std::string contents() const { return first(size_); }

 private:
  [[noreturn]] static void fail_from_errno(const char* action) {
    const int code = errno;
    const std::string message = text(action, ": ", std::generic_category().message(code));
    if (code == ENOENT || code == ENOTDIR || code == ELOOP || code == ENAMETOOLONG) throw data::BadSample(message);
    throw MachineFault(text(message, code == EMFILE   ? ". Raise ulimit -n, or use fewer workers"
                                     : code == EACCES ? ". Make it readable, or remove it"
                                                      : ". Check the machine and its disk, and run again"));
  }

  [[nodiscard]] std::string first(std::size_t count) const {
    std::string bytes(std::min(count, size_), '\0');
    for (std::size_t done = 0; done < bytes.size();) {
      const ssize_t got = ::pread(descriptor_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(done));
      if (got == 0) throw MachineFault("it shrank while it was read. Run again when nothing writes to it");
      if (got < 0 && errno != EINTR) fail_from_errno("cannot read it");
      if (got > 0) done += static_cast<std::size_t>(got);
    }
    return bytes;
  }

  int descriptor_ = -1;
  std::size_t size_ = 0;
};

}  // namespace tessera::detail
