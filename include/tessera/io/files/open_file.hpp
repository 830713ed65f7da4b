#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <tessera/comm/call.hpp>
#include <tessera/core/error.hpp>
#include <tessera/io/files/replacement.hpp>

namespace tessera::detail {

/// Bounds the files that the process has open for reading, however many files and ranks there are. Ranks share the
/// descriptors that stay open. Any other is open only during a turn, of which there are few.
class DescriptorBudget {
 public:
  static DescriptorBudget& of_process() {
    static DescriptorBudget* const only = [] {
      // A forked child must not inherit a lock that another thread holds.
      ::pthread_atfork([] { of_process().lock_all(); }, [] { of_process().unlock_all(); },
                       [] { of_process().unlock_all(); });
      return new DescriptorBudget;
    }();
    return *only;
  }

  /// A thread holds one at a time.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn() { return std::unique_lock(turns_[next_++ % turns_.size()]); }

  /// The descriptor that stays open for the file called `key`: an earlier one, or `opened`, or null if there is no
  /// room.
  std::shared_ptr<const Descriptor> keep(const std::string& key, const std::shared_ptr<const Descriptor>& opened) {
    const std::scoped_lock lock(mutex_);
    if (auto earlier = kept_[key].lock()) return earlier;
    std::erase_if(kept_, [](const auto& each) { return each.second.expired(); });
    rlimit limit{};
    if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || kept_.size() >= std::min<rlim_t>(limit.rlim_cur / 4, 1024))
      return nullptr;
    kept_[key] = opened;
    return opened;
  }

 private:
  void lock_all() {
    for (std::mutex& turn : turns_) turn.lock();
    mutex_.lock();
  }
  void unlock_all() {
    mutex_.unlock();
    for (std::mutex& turn : turns_) turn.unlock();
  }

  std::array<std::mutex, 16> turns_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Descriptor>> kept_;
};

/// A file to read at any offset, from any thread. It never becomes another file: when its path is replaced it reads
/// the old content, or fails if the `DescriptorBudget` had no room to keep it open.
class OpenFile {
 public:
  /// The file, ready for a run of reads. A thread holds one at a time.
  class Access {
   public:
    explicit Access(const OpenFile& file) : file_(&file) {
      if (file.kept_) return;
      turn_ = DescriptorBudget::of_process().take_turn();
      reopened_.emplace(file.absolute_, O_RDONLY, "open it again");
      require(stamp_of(file.status_of(*reopened_)) == file.stamp_, file.name(),
              ": replaced since it was opened. Load it again when no job is saving there");
    }

    void read(std::int64_t offset, void* to, std::size_t bytes) const {
      const int number = reopened_ ? reopened_->number() : file_->kept_->number();
      for (std::size_t done = 0; done < bytes;) {
        const ssize_t count =
            ::pread(number, static_cast<std::byte*>(to) + done, std::min(bytes - done, Descriptor::longest_call),
                    offset + static_cast<off_t>(done));
        if (count < 0 && errno == EINTR) continue;
        check_file_call(count >= 0, file_->path_, "read it");
        require(count > 0, file_->name(), ": cut off since it was opened");
        done += static_cast<std::size_t>(count);
      }
    }

   private:
    const OpenFile* file_;
    std::unique_lock<std::mutex> turn_;
    std::optional<Descriptor> reopened_;
  };

  explicit OpenFile(std::filesystem::path path) : path_(std::move(path)) {
    const auto turn = DescriptorBudget::of_process().take_turn();
    const auto opened = std::make_shared<const Descriptor>(path_, O_RDONLY, "open it");
    const struct stat status = status_of(*opened);
    require(S_ISREG(status.st_mode), name(), ": not a regular file");
    absolute_ = absolute(path_);
    size_ = status.st_size;
    stamp_ = stamp_of(status);
    kept_ = DescriptorBudget::of_process().keep(text(stamp_, " ", status.st_dev, " ", absolute_.native()), opened);
  }

  [[nodiscard]] const std::string& name() const { return path_.native(); }
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Equal for one unchanged file, from whichever machine, and different for its copies.
  [[nodiscard]] const std::string& stamp() const { return stamp_; }

  [[nodiscard]] std::string read_text(std::int64_t offset, std::int64_t bytes) const {
    std::string content(static_cast<std::size_t>(bytes), '\0');
    Access(*this).read(offset, content.data(), content.size());
    return content;
  }

  /// Reads the whole file. Only the same build gives the same hash.
  [[nodiscard]] std::uint64_t hash_content(std::uint64_t hash) const {
    constexpr std::int64_t block = std::int64_t{1} << 20;
    for (std::int64_t done = 0; done < size_; done += block) {
      const std::size_t part = std::hash<std::string>{}(read_text(done, std::min(block, size_ - done)));
      hash = hash_combine(hash, static_cast<std::int64_t>(part));
    }
    return hash;
  }

 private:
  [[nodiscard]] struct stat status_of(const Descriptor& descriptor) const {
    struct stat status{};
    check_file_call(::fstat(descriptor.number(), &status) == 0, path_, "examine it");
    return status;
  }

  static std::string stamp_of(const struct stat& status) {
#ifdef __APPLE__
    const timespec written = status.st_mtimespec;
#else
    const timespec written = status.st_mtim;
#endif
    return text(status.st_ino, " ", status.st_size, " ", written.tv_sec, " ", written.tv_nsec);
  }

  std::filesystem::path path_;
  std::filesystem::path absolute_;
  std::int64_t size_ = 0;
  std::string stamp_;
  std::shared_ptr<const Descriptor> kept_;
};

}  // namespace tessera::detail
