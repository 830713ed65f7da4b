#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <set>
#include <sstream>
#include <string>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include <tessera/comm/together.hpp>
#include <tessera/io/files/open_file.hpp>
#include <tessera/io/files/replacement.hpp>
#include <tessera/io/safetensors/index.hpp>

namespace tessera::detail {

/// The names of the files that a save puts beside its index, and the removal of those that it leaves over.
///
/// New files take only names that are free, since a file that this index does not list may belong to one that was
/// renamed or moved. So that kills still do not fill the disk, a save first lists its new and its old files in
/// `path`.pending, and the next save removes those of them that no index in the folder uses.
class ShardFiles {
 public:
  /// The caller has locked `path`.
  ShardFiles(std::filesystem::path path, std::size_t count)
      : path_(std::move(path)), pending_(path_.native() + ".pending") {
    if (const auto failure = failure_of([&] { add_files_of(path_, old_); }))
      require(!exists(path_), *failure, ". It is not ours to replace: remove it, or save elsewhere");
    Names used = used_by_others();
    used.insert(old_.begin(), old_.end());
    discard(left_pending(), used);

    const auto is_taken = [&](const std::string& name) {
      return used.contains(name) || exists(symlink_status(path_of(name)));
    };
    for (int series = 1; new_.empty() || std::any_of(new_.begin(), new_.end(), is_taken); ++series) {
      new_.clear();
      for (std::size_t i = 1; i <= count; ++i)
        new_.push_back(text(stem(), padded(i), "-of-", padded(count), series > 1 ? text(".", series) : "", ending));
    }

    std::string list;
    for (const std::string& name : new_) list += name + '/';
    for (const std::string& name : old_) list += name + '/';
    ReplacementFile file(pending_);
    file.write(list.data(), list.size());
    file.commit();
  }

  [[nodiscard]] const std::string& name(std::size_t file) const { return new_[file]; }
  [[nodiscard]] std::filesystem::path path_of(const std::string& name) const { return path_.parent_path() / name; }

  /// One of these two ends a save: the first if the index was replaced, and the second if not.
  void discard_old() const { discard(old_, used_by_others()); }
  void discard_new() const { discard({new_.begin(), new_.end()}, {}); }

 private:
  using Names = std::set<std::string>;
  static constexpr const char* ending = ".safetensors";

  static void add_files_of(const std::filesystem::path& index, Names& names) {
    for (const auto& [tensor, file] : read_stored_index(index)) names.insert(file);
  }

  /// Spares us reading the large files of a folder. A safetensors file has zero bytes among its first eight.
  static bool starts_as_index(const std::filesystem::path& path) {
    const OpenFile file(path);
    const std::string start = file.read_text(0, std::min<std::int64_t>(file.size(), 8));
    const std::size_t first = start.find_first_not_of(" \t\r\n");
    return start.find('\0') == std::string::npos && (first == std::string::npos || start[first] == '{');
  }

  static std::string padded(std::size_t number) {
    const std::string digits = text(number);
    return std::string(5 - std::min<std::size_t>(digits.size(), 5), '0') + digits;
  }

  /// "model-" for model.safetensors.index.json.
  [[nodiscard]] std::string stem() const {
    std::filesystem::path name = path_.filename();
    for (const char* each : {".json", ".index", ending})
      if (name.extension() == each) name = name.stem();
    return name.native() + '-';
  }

  /// By the folder's other indexes, whatever their names.
  [[nodiscard]] Names used_by_others() const {
    Names used;
    for (const auto& entry : std::filesystem::directory_iterator(absolute(path_).parent_path())) {
      const std::filesystem::path name = entry.path().filename();
      if (name == path_.filename()) continue;
      std::ignore = failure_of([&] {  // It need not be an index.
        if (entry.is_regular_file() && starts_as_index(entry.path())) add_files_of(entry.path(), used);
      });
    }
    return used;
  }

  /// By a save that was killed. Each name ends in a slash, which none can contain.
  [[nodiscard]] Names left_pending() const {
    Names names;
    if (!exists(pending_)) return names;
    const OpenFile file(pending_);
    std::istringstream list(file.read_text(0, file.size()));
    for (std::string name; std::getline(list, name, '/');) names.insert(name);
    return names;
  }

  /// Removes those of `names` that a save could have made and that are not `used`, and then the list.
  void discard(const Names& names, const Names& used) const {
    std::error_code only_wastes_space;
    for (const std::string& name : names) {
      if (used.contains(name) || !name.starts_with(stem() + '0') || !name.ends_with(ending)) continue;
      std::filesystem::remove(path_of(name), only_wastes_space);
    }
    std::filesystem::remove(pending_, only_wastes_space);
  }

  std::filesystem::path path_;
  std::filesystem::path pending_;
  Names old_;
  std::vector<std::string> new_;
};

}  // namespace tessera::detail
