#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

#include <tessera/core/error.hpp>

namespace tessera::detail {

/// Throws with the reason in `errno` unless a system call `succeeded`.
inline void check_file_call(bool succeeded, const std::filesystem::path& path, std::string_view action) {
  const int code = errno;
  if (!succeeded) fail(path.native(), ": cannot ", action, ": ", std::generic_category().message(code));
}

/// Owns a file descriptor.
class Descriptor {
 public:
  /// The most bytes to ask of one system call.
  static constexpr std::size_t longest_call = std::size_t{1} << 30U;

  /// Never waits, as opening a named pipe would.
  Descriptor(const std::filesystem::path& path, int flags, std::string_view action)
      : number_(::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
    check_file_call(number_ >= 0, path, action);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { ::close(number_); }

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

/// The next content of `path`. It is written to `path`.partial, and `commit` moves it into place in one step, so that
/// after a crash or a power cut `path` holds all of the old content or all of the new. The partial file has a fixed
/// name, so kills do not fill the disk, and is locked, so two writers cannot mix their bytes.
class ReplacementFile {
 public:
  explicit ReplacementFile(const std::filesystem::path& path)
      : path_(prepared(path)),
        partial_(partial_of(path_)),
        descriptor_(partial_, O_WRONLY | O_CREAT | O_NOFOLLOW, "create it") {
    require(lock(), path_.native(), ": another job is writing it. Give each job a path of its own");
    check_file_call(::ftruncate(descriptor_.number(), 0) == 0, partial_, "empty it");
    // A private file stays private. File systems without permissions refuse this, which is harmless.
    if (struct stat old{}; ::stat(path_.c_str(), &old) == 0)
      ::fchmod(descriptor_.number(), (old.st_mode & 0777U) | S_IWUSR);
  }
  ReplacementFile(const ReplacementFile&) = delete;
  ReplacementFile& operator=(const ReplacementFile&) = delete;
  ~ReplacementFile() {
    if (!committed_) ::unlink(partial_.c_str());
  }

  static std::filesystem::path partial_of(const std::filesystem::path& path) { return path.native() + ".partial"; }

  /// Whether the new content is in place, which it can be although `commit` threw.
  [[nodiscard]] bool committed() const { return committed_; }

  void write(const void* data, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::write(descriptor_.number(), static_cast<const std::byte*>(data) + done,
                                    std::min(bytes - done, Descriptor::longest_call));
      if (count < 0 && errno == EINTR) continue;
      check_file_call(count >= 0, path_, "write it");
      done += static_cast<std::size_t>(count);
    }
  }

  void commit() {
    check_file_call(::fsync(descriptor_.number()) == 0, path_, "write it");
    check_file_call(std::rename(partial_.c_str(), path_.c_str()) == 0, path_, "replace it");
    committed_ = true;
    sync_folder(path_.parent_path());
  }

 private:
  static void sync_folder(const std::filesystem::path& folder) {
    const Descriptor opened(folder.empty() ? "." : folder, O_RDONLY, "open it");
    check_file_call(::fsync(opened.number()) == 0 || errno == EINVAL, folder, "write it");  // Not all systems can.
  }

  static void make_folder(const std::filesystem::path& folder) {
    if (folder.empty() || ::access(folder.c_str(), F_OK) == 0) return;
    make_folder(folder.parent_path());
    check_file_call(::mkdir(folder.c_str(), 0777) == 0 || errno == EEXIST, folder, "create this folder");
    sync_folder(folder.parent_path());
  }

  static std::filesystem::path prepared(const std::filesystem::path& path) {
    struct stat old{};
    require(path.has_filename() && (::stat(path.c_str(), &old) != 0 || S_ISREG(old.st_mode)), "\"", path.native(),
            "\" is not a regular file. Give the name of one, such as model.safetensors");
    make_folder(path.parent_path());
    return path;
  }

  /// False too if the last writer moved the file away between our opening and locking it.
  [[nodiscard]] bool lock() const {
    if (::flock(descriptor_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
    struct stat opened{};
    struct stat named{};
    return ::fstat(descriptor_.number(), &opened) == 0 && ::stat(partial_.c_str(), &named) == 0 &&
           opened.st_ino == named.st_ino;
  }

  std::filesystem::path path_;
  std::filesystem::path partial_;
  Descriptor descriptor_;
  bool committed_ = false;
};

}  // namespace tessera::detail
