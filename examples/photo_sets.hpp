#pragma once

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/image_folder.hpp>
#include <tessera/data/transforms.hpp>

// How finetune finds the photos to train on, and those to validate with.

/// The photos of a folder for whose index `keep` holds.
class Subset {
 public:
  Subset(tessera::data::ImageFolder folder, const auto& keep) : folder_(std::move(folder)) {
    for (std::int64_t i = 0; i < folder_.size(); ++i)
      if (keep(i)) kept_.push_back(i);
  }

  [[nodiscard]] const std::vector<std::string>& classes() const { return folder_.classes(); }
  [[nodiscard]] std::int64_t size() const { return std::ssize(kept_); }
  [[nodiscard]] std::filesystem::path path(std::size_t index) const { return folder_.path(kept_[index]); }
  tessera::data::Sample read(std::size_t index, tessera::data::Random& random) const {
    return folder_.read(kept_[index], random);
  }

 private:
  tessera::data::ImageFolder folder_;
  std::vector<std::int64_t> kept_;
};

/// The folders in `folder`, less hidden ones, the shortest name first.
inline std::vector<std::filesystem::path> folders_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    if (entry.is_directory() && !entry.path().filename().string().starts_with('.')) found.push_back(entry.path());
  std::ranges::sort(found, {}, [](const auto& path) { return std::pair(path.native().size(), path); });
  return found;
}

inline bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const std::filesystem::path way = path.lexically_relative(folder);
  return !way.empty() && *way.begin() != "..";
}

/// The words of a folder's name, in lower case: "seg" and "train" for Seg_Train2017.
inline std::vector<std::string> words_of(const std::filesystem::path& folder) {
  std::string name;
  for (const unsigned char letter : folder.filename().string())
    name += std::isalpha(letter) != 0 ? static_cast<char>(std::tolower(letter)) : ' ';
  std::istringstream stream(name);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

/// Those of `folders` with a word that is one of `stems`, perhaps with "set" or "data" after it.
inline std::vector<std::filesystem::path> named_as(std::vector<std::filesystem::path> folders,
                                                   const std::set<std::string>& stems) {
  std::erase_if(folders, [&](const std::filesystem::path& folder) {
    for (const std::string& word : words_of(folder))
      for (const std::string& stem : stems)
        if (word == stem || word == stem + "set" || word == stem + "data") return false;
    return true;
  });
  return folders;
}

/// Two folders of class folders.
struct PhotoFolders {
  std::filesystem::path training;
  std::optional<std::filesystem::path> validation{};
};

/// Knows train/ and val/ under their usual names, in any case, and tells them from a class such as "bullet train" by
/// the class folders in them. Photos in test/ are never used.
inline PhotoFolders photo_folders(const std::filesystem::path& root) {
  const auto all = folders_in(root);
  auto training = named_as(all, {"train", "training"});
  auto validation = named_as(all, {"val", "valid", "validation", "dev", "eval"});
  std::erase_if(validation, [&](const auto& folder) { return std::ranges::count(training, folder) > 0; });  // train_val
  const auto test = named_as(all, {"test", "testing"});
  const auto is_flat = [](const std::filesystem::path& folder) { return folders_in(folder).empty(); };
  const bool only_parts = training.size() + validation.size() + test.size() >= all.size();
  const bool has_other_part = !std::ranges::all_of(validation, is_flat) || !std::ranges::all_of(test, is_flat);
  const bool names_parts = only_parts && !training.empty() && training.size() < all.size();

  std::erase_if(training, is_flat);
  if (training.empty()) {
    tessera::require(!names_parts && !(only_parts && has_other_part), root.string(),
                     " has no training folder with class folders in it. Lay the photos out as train/cats/1.jpg");
    return {root};
  }
  const bool plainly_named = words_of(training[0]).size() == 1;
  if (!plainly_named && !only_parts && !has_other_part) return {root};
  tessera::require(training.size() == 1 || plainly_named, root.string(), " has both ", training[0].filename().string(),
                   " and ", training.back().filename().string(), ". Rename the one to train on to train");
  if (!validation.empty()) return {training[0], validation[0]};
  if (test.empty() && !only_parts) {
    const tessera::data::ImageFolder whole(root);
    for (std::int64_t i = 0; i < whole.size(); ++i)
      tessera::require(lies_in(whole.path(i), training[0]), training[0].string(),
                       " may be one class, or hold them all, ", "since there is also ", whole.path(i).string(),
                       ". If it holds them, give that folder or name ", "the other val. If it is a class, rename it");
  }
  return {training[0]};
}

inline void report_left_out(const tessera::data::ImageFolder& folder) {
  if (const auto& paths = folder.left_out(); !paths.empty())
    std::fprintf(stderr, "files left out: %zu, such as %s\n", paths.size(), paths.back().c_str());
}

/// Without a validation folder, every tenth photo is held out. `strong` adds timm's RandAugment and random erasing.
inline std::pair<Subset, Subset> training_and_validation(const PhotoFolders& folders, std::int64_t size,
                                                         const tessera::data::Transform& normalize, bool strong) {
  namespace data = tessera::data;
  const bool own = folders.validation.has_value();
  const auto crop = data::random_resized_crop({.size = size}), flip = data::random_horizontal_flip();
  const auto erase = data::random_erasing({.probability = 0.25, .noise = true});
  const auto augment = strong ? data::compose({crop, flip, data::rand_augment(), normalize, erase})
                              : data::compose({crop, flip, normalize});
  const data::ImageFolder first(folders.training, augment);
  const data::ImageFolder second(folders.validation.value_or(folders.training),
                                 data::compose({data::resize(size * 8 / 7), data::center_crop(size), normalize}),
                                 {.classes = first.classes()});
  report_left_out(first);
  if (own) report_left_out(second);
  Subset training(first, [&](std::int64_t i) { return own || i % 10 != 5; });
  Subset validation(second, [&](std::int64_t i) { return own || i % 10 == 5; });
  tessera::require(validation.size() > 0, folders.training.string(),
                   " has too few photos to hold any out. Give a folder with train/ and val/");
  return {std::move(training), std::move(validation)};
}
