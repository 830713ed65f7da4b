#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/io/files/open_file.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/safetensors/index.hpp>
#include <tessera/io/stored_tensor.hpp>

namespace tessera::io {

/// The tensors of a file by name, checked but not yet read. `take` and `put` rearrange them for `io::load`, and leave
/// the file as it is. A reader never communicates, and works outside `launch` too.
class Reader {
 public:
  /// `path` is a safetensors file, the .json index of several, or a folder with model.safetensors or its index.
  explicit Reader(const std::filesystem::path& path) : path_(located(path)) {
    if (!detail::is_stored_index(path_)) {
      tensors_ = open(path_);
      return;
    }
    std::map<std::string, Map> files;
    for (const auto& [name, file] : detail::read_stored_index(path_)) {
      if (!files.contains(file)) files[file] = open(path_.parent_path() / file);
      require(tensors_.insert(files[file].extract(name)).inserted, path_.native(), ": malformed: the index puts \"",
              name, "\" in ", file, ", which lacks it");
    }
  }

  /// The file or the index.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The texts of the file, or of all files of an index.
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

  ///@{
  /// Pairs of a name and a `StoredTensor`, in order of name.
  [[nodiscard]] auto begin() const { return tensors_.begin(); }
  [[nodiscard]] auto end() const { return tensors_.end(); }
  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  ///@}
  /// Whether a tensor is listed under `name`.
  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }

  /// An unknown name is an error.
  [[nodiscard]] StoredTensor operator[](const std::string& name) const {
    require(contains(name), path_.native(), ": none of its ", size(), " tensors is named \"", name,
            "\". Iterate over the reader to see the names");
    return tensors_.at(name);
  }

  /// Removes a tensor from the list, and returns it.
  StoredTensor take(const std::string& name) {
    StoredTensor taken = (*this)[name];
    tensors_.erase(name);
    return taken;
  }

  /// Lists a tensor, of this file or another, under `name`, in place of any that had it.
  void put(const std::string& name, StoredTensor tensor) { tensors_.insert_or_assign(name, std::move(tensor)); }

 private:
  using Map = std::map<std::string, StoredTensor>;

  static std::filesystem::path located(const std::filesystem::path& path) {
    detail::refresh_folders_above(path / "model.safetensors");
    std::error_code left_to_open;
    if (!is_directory(path, left_to_open)) return path;
    std::filesystem::path single = path / "model.safetensors";
    std::filesystem::path index = path / "model.safetensors.index.json";
    const bool has_index = exists(index, left_to_open);
    if (!exists(single, left_to_open)) {
      require(has_index, path.native(),
              ": a folder with neither model.safetensors nor model.safetensors.index.json. Name the file");
      return index;
    }
    for (const auto& [name, file] : has_index ? detail::read_stored_index(index) : detail::StoredIndex{})
      require(file == "model.safetensors", path.native(), ": a folder with both model.safetensors and ",
              "model.safetensors.index.json, which lists ", file, ". Name the one to load");
    return single;
  }

  Map open(const std::filesystem::path& path) {
    const auto file = std::make_shared<const detail::OpenFile>(path);
    const std::int64_t length = detail::stored_header_length(
        file->name(), file->read_text(0, std::min<std::int64_t>(file->size(), 8)), file->size());
    const std::int64_t data = 8 + length;
    detail::StoredHeader header =
        detail::StoredHeaderParser::parse(file->name(), file->read_text(8, length), file->size() - data);
    metadata_.merge(header.metadata);
    for (const auto& [key, value] : header.metadata)  // Those that an earlier file had too.
      require(!key.starts_with("tessera.") || metadata_[key] == value, path_.native(),
              ": its files are from different ", "saves: ", file->name(), " has another ", key,
              ". Copy all the files of one save again");
    Map tensors;
    for (detail::StoredEntry& entry : header.entries) {
      std::vector<std::int64_t> strides(entry.shape.size());
      std::int64_t stride = entry.dtype->bits / 8;
      for (std::size_t axis = strides.size(); axis-- > 0;)
        strides[axis] = std::exchange(stride, stride * entry.shape[axis]);
      tensors.emplace(entry.name, detail::StoredView{file, entry.name, entry.dtype, data + entry.bytes.begin,
                                                     std::move(entry.shape), std::move(strides)});
    }
    return tensors;
  }

  std::filesystem::path path_;
  Metadata metadata_;
  Map tensors_;
};

}  // namespace tessera::io
