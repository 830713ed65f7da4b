#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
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

  ///@{
  /// Errors call the file `name`.
  void write(const std::filesystem::path& name, std::int64_t offset, const void* data, std::size_t bytes) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::pwrite(number_, static_cast<const std::byte*>(data) + done,
                                     std::min(bytes - done, longest_call), offset + static_cast<off_t>(done));
      if (count < 0 && errno == EINTR) continue;
      check_file_call(count >= 0, name, "write it");
      done += static_cast<std::size_t>(count);
    }
  }
  void flush(const std::filesystem::path& name) const { check_file_call(::fsync(number_) == 0, name, "write it"); }
  ///@}

  /// A private file stays private. File systems without permissions refuse this, which is harmless.
  void take_permissions_of(const std::filesystem::path& replaced) const {
    if (struct stat old{}; ::stat(replaced.c_str(), &old) == 0) ::fchmod(number_, (old.st_mode & 0777U) | S_IWUSR);
  }

 private:
  int number_;
};

inline void flush_folder(const std::filesystem::path& folder) {
  const Descriptor opened(folder.empty() ? "." : folder, O_RDONLY, "open it");
  check_file_call(::fsync(opened.number()) == 0 || errno == EINVAL, folder, "write it");  // Not all systems can.
}

/// NFS remembers that a name was absent until its folder is opened, so another machine's new file would stay unseen.
inline void refresh_folders_above(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.parent_path();
  if (folder == path) return;
  refresh_folders_above(folder);
  const int opened = ::open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (opened >= 0) ::close(opened);
}

/// The next content of `path`. It is written to `path`.partial, and `commit` moves it into place in one step, so that
/// after a crash or a power cut `path` holds all of the old content or all of the new. The partial file has a fixed
/// name, so kills do not fill the disk, and is locked, so two writers cannot mix their bytes.
class ReplacementFile {
 public:
  explicit ReplacementFile(const std::filesystem::path& path)
      : path_(prepared(path)),
        partial_(path_.native() + ".partial"),
        descriptor_(partial_, O_WRONLY | O_CREAT | O_NOFOLLOW, "create it") {
    require(lock(), path_.native(), ": another job is writing it. Give each job a path of its own");
    check_file_call(::ftruncate(descriptor_.number(), 0) == 0, partial_, "empty it");
    descriptor_.take_permissions_of(path_);
  }
  ReplacementFile(const ReplacementFile&) = delete;
  ReplacementFile& operator=(const ReplacementFile&) = delete;
  ~ReplacementFile() {
    if (!committed_) ::unlink(partial_.c_str());
  }

  /// Whether the new content is in place, which it can be although `commit` threw.
  [[nodiscard]] bool committed() const { return committed_; }

  /// Call it once.
  void write(const void* data, std::size_t bytes) { descriptor_.write(path_, 0, data, bytes); }

  void commit() {
    descriptor_.flush(path_);
    check_file_call(std::rename(partial_.c_str(), path_.c_str()) == 0, path_, "replace it");
    committed_ = true;
    flush_folder(path_.parent_path());
  }

 private:
  static void make_folder(const std::filesystem::path& folder) {
    if (folder.empty() || ::access(folder.c_str(), F_OK) == 0) return;
    make_folder(folder.parent_path());
    check_file_call(::mkdir(folder.c_str(), 0777) == 0 || errno == EEXIST, folder, "create this folder");
    flush_folder(folder.parent_path());
  }

  static std::filesystem::path prepared(const std::filesystem::path& path) {
    struct stat old{};
    require(path.has_filename() && (::stat(path.c_str(), &old) != 0 || S_ISREG(old.st_mode)), "\"", path.native(),
            "\" is not a regular file. Give the name of one, such as model.safetensors");
    make_folder(path.parent_path());
    return absolute(path);  // The program may change its folder during a save.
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
