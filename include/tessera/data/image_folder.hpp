#pragma once

#include <algorithm>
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
#include <tessera/data/image/listing.hpp>
#include <tessera/data/image/splits.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/read_image.hpp>
#include <tessera/data/transform.hpp>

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
  /// It opens only files whose extension does not say whether they are images. A root without any image is an error,
  /// and so is a folder or a link that it cannot look into, or a validation folder whose labels would differ from those
  /// of the training folder beside it.
  explicit ImageFolder(const std::filesystem::path& root, Transform transform = {}, ImageFolderOptions options = {})
      : transform_(std::move(transform)), options_(std::move(options)) {
    const detail::FolderListing top(root, true, left_out_);
    if (options_.classes.empty()) {
      detail::check_against_training(root, top.folders);
      options_.classes = top.folders;
    }
    std::map<std::string_view, std::int64_t> labels;
    for (const std::string& name : options_.classes)
      require(labels.emplace(name, std::ssize(labels)).second, "ImageFolder: .classes has \"", name, "\" twice");

    for (const std::string& name : top.folders) {
      std::map<std::string, std::vector<std::string>> found;
      detail::find_images(root / name, {detail::real_folder(root)}, found, left_out_);
      require(!found.empty(), "ImageFolder: the class folder ", (root / name).string(),
              " is a link that leads back up. Point it at that class's photos, or remove it");
      for (auto& [folder, images] : found) {
        if (images.empty()) continue;
        require(labels.contains(name), "ImageFolder: ", root.string(), " has images of \"", name,
                "\", which is not among the ", labels.size(), " given classes. Rename or remove that folder");
        for (std::string& image : images) files_.push_back({std::move(image), folders_.size()});
        folders_.push_back({folder, labels[name]});
      }
    }
    std::sort(left_out_.begin(), left_out_.end());
    require(!files_.empty(), "ImageFolder: ", root.string(),
            " has no images in class folders. Put each class in a folder of its own, as in cats/1.jpg");
  }

  /// The number of images.
  [[nodiscard]] std::int64_t size() const { return std::ssize(files_); }
  /// The names of labels 0, 1, ...
  [[nodiscard]] const std::vector<std::string>& classes() const { return options_.classes; }
  /// The paths that are not among the samples, sorted: files that are no images or lie in no class, hidden names, and
  /// links that lead back up. A folder that was not entered counts once.
  [[nodiscard]] const std::vector<std::string>& left_out() const { return left_out_; }
  ///@{
  /// Of sample `index`, without opening its file.
  [[nodiscard]] std::int64_t label(std::int64_t index) const { return folders_[file(index).folder].label; }
  [[nodiscard]] std::filesystem::path path(std::int64_t index) const {
    return std::filesystem::path(folders_[file(index).folder].path) / file(index).name;
  }
  ///@}

  /// Decodes and transforms an image. A broken one is a `BadSample`.
  Sample read(std::int64_t index, Random& random) const {
    try {
      return {read_image(path(index), transform_, random, options_.decode), label(index)};
    } catch (const BadSample&) {
      const std::string& folder = folders_[file(index).folder].path;
      std::error_code error;
      require(std::filesystem::is_directory(folder, error), "ImageFolder: ", folder,
              " has gone since it was listed. Restore it, or mount its disk again");
      throw;
    }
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
  std::vector<std::string> left_out_;
};

}  // namespace tessera::data
