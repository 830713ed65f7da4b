#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <tessera/io/reader.hpp>

#include "photo_sets.hpp"
#include "recipe.hpp"

// The texts of a recipe that tell one set of photos, or one image network, from another.

inline std::string describe_classes(const std::vector<std::string>& classes) {
  Checksum sum;
  for (const std::string& name : classes) sum.add(name);
  return std::to_string(classes.size()) + " names with " + sum.text();
}

/// By every photo's size and its name below `root`, and by the first bytes of a thousand. Moving or copying the folder
/// changes nothing.
inline std::string describe_photos(const Subset& photos, const std::filesystem::path& root) {
  Checksum sum;
  std::string start(std::size_t{1} << 16U, '\0');
  for (std::int64_t i = 0; i < photos.size(); ++i) {
    const std::filesystem::path path = photos.path(static_cast<std::size_t>(i));
    std::error_code left_to_the_loader;
    const std::uintmax_t bytes = file_size(path, left_to_the_loader);
    sum.add(path.lexically_relative(root).native());
    sum.add(std::to_string(bytes));
    if (left_to_the_loader || i % (photos.size() / 1000 + 1) != 0) continue;
    std::ifstream file(path, std::ios::binary);
    file.read(start.data(), std::ssize(start));
    sum.add({start.data(), static_cast<std::size_t>(file.gcount())});
  }
  return std::to_string(photos.size()) + " with " + sum.text();
}

/// By a network's layers before its classifier.
inline std::string describe_backbone(const tessera::io::Reader& weights) {
  return describe_weights(weights, [](std::string_view name) {
    return !name.starts_with("fc.") && !name.starts_with("head.") && !name.starts_with("classifier.");
  });
}
