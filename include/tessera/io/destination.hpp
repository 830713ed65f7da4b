#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include <tessera/comm/together.hpp>
#include <tessera/io/file.hpp>
#include <tessera/io/header.hpp>
#include <tessera/io/index.hpp>

namespace tessera::detail {

/// Where a save goes: one file, or several and their index. Until `commit`, what was at the path still opens, because
/// the new files take names that the old index does not use.
class SaveDestination {
 public:
  SaveDestination(const std::filesystem::path& path, std::size_t files)
      : path_(path), main_(path), indexed_(is_stored_index(path)) {
    if (!indexed_) return;
    StoredIndex old;
    if (const auto failure = failure_of([&] { old = read_stored_index(path); }))
      require(!exists(path), *failure, ". It is not ours to replace: remove it, or save elsewhere");
    for (const auto& [tensor, file] : old) old_.insert(file);
    for (const char* ending : {".safetensors", ".b.safetensors"}) {
      names_.clear();
      for (std::size_t i = 1; i <= files; ++i) names_.push_back(text(stem(), padded(i), "-of-", padded(files), ending));
      if (std::none_of(names_.begin(), names_.end(), [&](const auto& name) { return old_.contains(name); })) return;
    }
    fail(path.native(), ": the index uses the names that its new files need. Save elsewhere");
  }
  SaveDestination(const SaveDestination&) = delete;
  SaveDestination& operator=(const SaveDestination&) = delete;
  ~SaveDestination() {
    for (std::size_t i = 0; i < started_ && !main_.committed(); ++i) discard(names_[i]);
  }

  /// Starts the next file, whose data `write` then adds.
  void start(std::span<const StoredEntry> entries, const io::Metadata& metadata) {
    if (indexed_) {
      if (shard_) shard_->commit();
      shard_.emplace(path_.parent_path() / names_[started_]);
      for (const StoredEntry& entry : entries) index_[entry.name] = names_[started_];
      for (const StoredEntry& entry : entries) total_bytes_ += entry.bytes.size();
      ++started_;
    }
    write_text(indexed_ ? *shard_ : main_, stored_header_bytes(entries, metadata));
  }

  void write(std::span<const std::byte> data) { (indexed_ ? *shard_ : main_).write(data.data(), data.size()); }

  void commit() {
    if (indexed_) {
      shard_->commit();
      write_text(main_, stored_index_text(index_, total_bytes_));
    }
    main_.commit();
    for (const std::string& name : old_)
      if (name.starts_with(stem() + '0') && name.ends_with(".safetensors")) discard(name);
  }

 private:
  static void write_text(ReplacementFile& file, const std::string& content) {
    file.write(content.data(), content.size());
  }

  static std::string padded(std::size_t number) {
    const std::string digits = text(number);
    return std::string(5 - std::min<std::size_t>(digits.size(), 5), '0') + digits;
  }

  /// "model-" for model.safetensors.index.json.
  [[nodiscard]] std::string stem() const {
    std::filesystem::path name = path_.filename();
    for (const char* ending : {".json", ".index", ".safetensors"})
      if (name.extension() == ending) name = name.stem();
    return name.native() + '-';
  }

  void discard(const std::string& name) const {
    std::error_code only_wastes_space;
    std::filesystem::remove(path_.parent_path() / name, only_wastes_space);
  }

  std::filesystem::path path_;
  ReplacementFile main_;
  bool indexed_;
  std::set<std::string> old_;
  std::vector<std::string> names_;
  std::size_t started_ = 0;
  std::optional<ReplacementFile> shard_;
  StoredIndex index_;
  std::int64_t total_bytes_ = 0;
};

}  // namespace tessera::detail
