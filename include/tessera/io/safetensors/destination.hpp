#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include <tessera/io/files/replacement.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/safetensors/index.hpp>
#include <tessera/io/safetensors/shard_files.hpp>

namespace tessera::detail {

/// Where a save goes: one file, or several and their index. Until `commit`, what was at the path still opens.
class SaveDestination {
 public:
  SaveDestination(const std::filesystem::path& path, std::size_t files) : main_(path) {
    if (is_stored_index(path)) files_.emplace(path, files);
  }
  SaveDestination(const SaveDestination&) = delete;
  SaveDestination& operator=(const SaveDestination&) = delete;
  ~SaveDestination() {
    if (files_ && !main_.committed()) files_->discard_new();
  }

  /// Starts the next file, whose data `write` then adds.
  void start(std::span<const StoredEntry> entries, const io::Metadata& metadata) {
    if (files_) {
      if (shard_) shard_->commit();
      const std::string& name = files_->name(started_++);
      shard_.emplace(files_->path_of(name));
      for (const StoredEntry& entry : entries) index_[entry.name] = name;
      for (const StoredEntry& entry : entries) total_bytes_ += entry.bytes.size();
    }
    write_text(files_ ? *shard_ : main_, stored_header_bytes(entries, metadata));
  }

  void write(std::span<const std::byte> data) { (files_ ? *shard_ : main_).write(data.data(), data.size()); }

  void commit() {
    if (files_) {
      shard_->commit();
      write_text(main_, stored_index_text(index_, total_bytes_));
    }
    main_.commit();
    if (files_) files_->discard_old();
  }

 private:
  static void write_text(ReplacementFile& file, const std::string& content) {
    file.write(content.data(), content.size());
  }

  ReplacementFile main_;
  std::optional<ShardFiles> files_;  // Only with an index.
  std::size_t started_ = 0;
  std::optional<ReplacementFile> shard_;
  StoredIndex index_;
  std::int64_t total_bytes_ = 0;
};

}  // namespace tessera::detail
