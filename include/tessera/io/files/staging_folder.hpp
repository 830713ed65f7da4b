#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/io/files/replacement.hpp>

namespace tessera::detail {

/// Where the ranks put the files of one save together: `path`.partial.d/`id`. Each save has an id of its own, so a rank
/// that sees the folder shares rank 0's disk, and a rank that outlives its job cannot write into a later save.
class StagingFolder {
 public:
  /// How many ranks have said that their parts are on the disk, and how many that they never will be.
  struct Reports {
    int written = 0;
    int failed = 0;
  };

  StagingFolder(std::filesystem::path path, std::int64_t id)
      : path_(std::move(path)), folder_(text((std::filesystem::current_path() / path_).native(), ".partial.d/", id)) {}

  /// Of the save.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path file(std::size_t number) const { return folder_ / text(number); }

  ///@{
  /// For the holder of the path's lock. Both remove what a save that was killed has left.
  void create() const {
    remove();
    std::filesystem::create_directories(folder_ / reports_name);
  }
  void remove() const {
    std::error_code only_wastes_space;
    std::filesystem::remove_all(folder_.parent_path(), only_wastes_space);
  }
  ///@}

  [[nodiscard]] bool is_visible() const {
    refresh_folders_above(folder_);
    return ::access(file(0).c_str(), W_OK) == 0;
  }

  void report(int rank, bool written) const {
    const Descriptor made(folder_ / reports_name / text(written ? "written." : "failed.", rank), O_WRONLY | O_CREAT,
                          "create it");
  }

  [[nodiscard]] Reports reports() const {
    Reports found;
    for (const auto& entry : std::filesystem::directory_iterator(folder_ / reports_name))
      ++(entry.path().stem() == "written" ? found.written : found.failed);
    return found;
  }

 private:
  static constexpr const char* reports_name = "reports";

  std::filesystem::path path_;
  std::filesystem::path folder_;
};

/// Writes one rank's bytes into the staged files, which have their full sizes already.
class StagedWriter {
 public:
  /// Rank 0 need not flush: it does so when it commits.
  StagedWriter(const StagingFolder& folder, bool flushes) : folder_(&folder), flushes_(flushes) {}

  void write(std::size_t file, std::int64_t offset, std::span<const std::byte> data) {
    if (!open_ || file != file_) {
      finish();
      // Were it readable, NFS would fetch whole pages and write them back over the bytes of other ranks.
      open_.emplace(folder_->file(file), O_WRONLY, "open it");
      file_ = file;
    }
    open_->write(folder_->path(), offset, data.data(), data.size());
  }

  void finish() {
    if (open_ && flushes_) open_->flush(folder_->path());
    open_.reset();
  }

 private:
  const StagingFolder* folder_;
  bool flushes_;
  std::size_t file_ = 0;
  std::optional<Descriptor> open_;
};

}  // namespace tessera::detail
