#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/read_image.hpp>
#include <tessera/data/transform.hpp>

namespace tessera::detail {

/// Formats that we cannot decode count too: such a photo must be an error, not quietly left out.
inline bool has_image_extension(const std::filesystem::path& file) {
  constexpr std::array<std::string_view, 16> extensions{".jpg",  ".jpeg", ".jpe", ".jfif", ".png",  ".webp",
                                                        ".bmp",  ".gif",  ".tif", ".tiff", ".heic", ".heif",
                                                        ".avif", ".jxl",  ".ppm", ".pgm"};
  std::string extension = file.extension().string();
  for (char& letter : extension)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  return std::find(extensions.begin(), extensions.end(), extension) != extensions.end();
}

/// The names in one folder, sorted by their bytes, without hidden ones.
struct FolderListing {
  std::vector<std::string> folders;
  std::vector<std::string> images;

  explicit FolderListing(const std::filesystem::path& folder) {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      std::string name = entry->path().filename().string();
      // macOS archives and Synology disks keep something beside each photo, and the top of an ext4 disk has the last.
      if (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "lost+found") continue;
      std::error_code dangling;
      if (entry->is_directory(dangling)) {
        folders.push_back(std::move(name));
      } else if (has_image_extension(entry->path())) {
        images.push_back(std::move(name));
      }
    }
    require(!error, "ImageFolder: cannot list ", folder.string(), ": ", error.message());
    std::sort(folders.begin(), folders.end());
    std::sort(images.begin(), images.end());
  }
};

inline std::filesystem::path real_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::path real = std::filesystem::canonical(folder, error);
  require(!error, "ImageFolder: cannot list ", folder.string(), ": ", error.message());
  return real;
}

/// Adds the images in and below `folder`, by folder. Links are followed, except to one of the real folders `above`, or
/// to a folder that holds one.
inline void find_images(const std::filesystem::path& folder, std::vector<std::filesystem::path> above,
                        std::map<std::string, std::vector<std::string>>& found) {
  const std::filesystem::path real = real_folder(folder);
  for (const std::filesystem::path& ancestor : above)
    if (std::mismatch(real.begin(), real.end(), ancestor.begin(), ancestor.end()).first == real.end()) return;
  above.push_back(real);
  FolderListing listing(folder);
  found[folder.string()] = std::move(listing.images);
  for (const std::string& name : listing.folders) find_images(folder / name, above, found);
}

}  // namespace tessera::detail

namespace tessera::data {

/// For `ImageFolder`.
struct ImageFolderOptions {
  /// The names of labels 0, 1, ...; by default the folders' names, sorted. Give a validation set `training.classes()`,
  /// and its labels agree even if it lacks a class.
  std::vector<std::string> classes{};
  DecodeOptions decode{};  ///< Passed to `read_image`.
};

/// A data set of the images in and below root/CLASS/, in torchvision's order. It lists them once, when it is made.
class ImageFolder {
 public:
  /// It opens no image yet. A folder without any is an error.
  explicit ImageFolder(const std::filesystem::path& root, Transform transform = {}, ImageFolderOptions options = {})
      : transform_(std::move(transform)), options_(std::move(options)) {
    const detail::FolderListing top(root);
    if (options_.classes.empty()) options_.classes = top.folders;
    std::map<std::string_view, std::int64_t> labels;
    for (const std::string& name : options_.classes)
      require(labels.emplace(name, std::ssize(labels)).second, "ImageFolder: .classes has \"", name, "\" twice");

    for (const std::string& name : top.folders) {
      std::map<std::string, std::vector<std::string>> found;
      detail::find_images(root / name, {detail::real_folder(root)}, found);
      for (auto& [folder, images] : found) {
        if (images.empty()) continue;
        require(labels.contains(name), "ImageFolder: ", root.string(), " has images of \"", name,
                "\", which is not among the ", labels.size(), " given classes. Rename or remove that folder");
        for (std::string& image : images) files_.push_back({std::move(image), folders_.size()});
        folders_.push_back({folder, labels[name]});
      }
    }
    require(!files_.empty(), "ImageFolder: ", root.string(),
            " has no images in class folders. Put each class in a folder of its own, as in cats/1.jpg");
  }

  /// The number of images.
  [[nodiscard]] std::int64_t size() const { return std::ssize(files_); }
  /// The names of labels 0, 1, ...
  [[nodiscard]] const std::vector<std::string>& classes() const { return options_.classes; }
  ///@{
  /// Of sample `index`, without opening its file.
  [[nodiscard]] std::int64_t label(std::int64_t index) const { return folders_[file(index).folder].label; }
  [[nodiscard]] std::filesystem::path path(std::int64_t index) const {
    return std::filesystem::path(folders_[file(index).folder].path) / file(index).name;
  }
  ///@}

  /// Decodes and transforms an image. A broken one is a `BadSample`.
  Sample read(std::int64_t index, Random& random) const {
    return {read_image(path(index), transform_, random, options_.decode), label(index)};
  }

 private:
  struct Folder {
    std::string path;
    std::int64_t label;
  };
  struct File {
    std::string name;
    std::size_t folder;
  };

  [[nodiscard]] const File& file(std::int64_t index) const {
    detail::check_sample_index("ImageFolder", index, size());
    return files_[static_cast<std::size_t>(index)];
  }

  Transform transform_;
  ImageFolderOptions options_;
  std::vector<Folder> folders_;
  std::vector<File> files_;
};

}  // namespace tessera::data
