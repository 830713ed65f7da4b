#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <utility>

#include <tessera/io/files/replacement.hpp>
#include <tessera/io/files/staging_folder.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/safetensors/index.hpp>
#include <tessera/io/safetensors/shard_files.hpp>

namespace tessera::detail {

/// Where a save goes: one file, or several and their index. Rank 0 has it, and with it the path's lock. Until `commit`,
/// what was at the path still opens.
class SaveDestination {
 public:
  explicit SaveDestination(StagingFolder staging)
      : staging_(std::move(staging)), path_(std::filesystem::current_path() / staging_.path()), main_(staging_.path()) {
    staging_.create();
  }
  SaveDestination(const SaveDestination&) = delete;
  SaveDestination& operator=(const SaveDestination&) = delete;
  ~SaveDestination() {
    if (!main_.committed()) staging_.remove();
  }

  /// Stages the next file, with its header and room for its data. Returns where that starts.
  std::int64_t add_file(std::span<const StoredEntry> entries, const io::Metadata& metadata) {
    const std::string header = stored_header_bytes(entries, metadata);
    const std::int64_t bytes = entries.empty() ? 0 : entries.back().bytes.end;
    const Descriptor file(staging_.file(files_), O_WRONLY | O_CREAT | O_EXCL, "create it");
    if (!is_stored_index(path_)) file.take_permissions_of(path_);
    check_file_call(::ftruncate(file.number(), std::ssize(header) + bytes) == 0, path_, "write it");
    file.write(path_, 0, header.data(), header.size());
    for (const StoredEntry& entry : entries) file_of_[entry.name] = files_;
    total_bytes_ += bytes;
    ++files_;
    return std::ssize(header);
  }

  /// Call it once the other ranks have flushed their parts.
  void commit() {
    for (std::size_t i = 0; i < files_; ++i) Descriptor(staging_.file(i), O_WRONLY, "open it").flush(path_);
    if (!is_stored_index(path_)) {
      move(0, path_);
      return flush_folder(path_.parent_path());
    }
    const ShardFiles shards(path_, files_);
    try {
      for (std::size_t i = 0; i < files_; ++i) move(i, shards.path_of(shards.name(i)));
      flush_folder(path_.parent_path());
      StoredIndex index;
      for (const auto& [tensor, file] : file_of_) index[tensor] = shards.name(file);
      const std::string content = stored_index_text(index, total_bytes_);
      main_.write(content.data(), content.size());
      staging_.remove();  // The lock ends with the next line.
      main_.commit();
    } catch (...) {
      if (!main_.committed()) shards.discard_new();
      throw;
    }
    shards.discard_old();
  }

 private:
  void move(std::size_t file, const std::filesystem::path& to) const {
    check_file_call(std::rename(staging_.file(file).c_str(), to.c_str()) == 0, to, "replace it");
  }

  StagingFolder staging_;
  std::filesystem::path path_;
  ReplacementFile main_;  // The index. Without one, only the lock.
  std::size_t files_ = 0;
  std::map<std::string, std::size_t> file_of_;
  std::int64_t total_bytes_ = 0;
};

}  // namespace tessera::detail
