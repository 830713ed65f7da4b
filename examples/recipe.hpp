#pragma once

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <tessera/io/reader.hpp>
#include <tessera/tessera.hpp>

#include "photo_sets.hpp"

// What a run is trained on, as texts in its checkpoint, so that no other run takes that checkpoint for its own.

/// Tells long inputs apart in eight letters.
class Checksum {
 public:
  void add(std::string_view bytes) {
    sum_ = crc32_z(sum_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    sum_ = crc32_z(sum_, reinterpret_cast<const Bytef*>(""), 1);  // So that "ab", "c" is not "a", "bc".
  }
  void add(const std::vector<float>& values) {
    add({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }

  [[nodiscard]] std::string text() const {
    std::array<char, 32> letters{};
    std::snprintf(letters.data(), letters.size(), "checksum %08lx", sum_);
    return letters.data();
  }

 private:
  uLong sum_ = 0;
};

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

/// By the values of a network's layers before its classifier, wherever the file is and however it is cut up.
inline std::string describe_weights(const tessera::io::Reader& weights) {
  using namespace tessera;
  Checksum sum;
  for (const auto& [name, stored] : weights) {
    if (name.starts_with("fc.") || name.starts_with("head.") || name.starts_with("classifier.")) continue;
    if (stored.shape().size() == 1) sum.add(to_vector(io::read<Tensor<Cpu, float, Contiguous<1>, Local>>(stored)));
    if (stored.shape().size() == 2) sum.add(to_vector(io::read<Tensor<Cpu, float, Contiguous<2>, Local>>(stored)));
    if (stored.shape().size() == 4) sum.add(to_vector(io::read<Tensor<Cpu, float, Contiguous<4>, Local>>(stored)));
  }
  return "a file with " + sum.text();
}

/// Fails, with each difference, unless `checkpoint` has the texts of `recipe`. False if it has none of them.
inline bool check_recipe(const tessera::io::Reader& checkpoint, const tessera::io::Metadata& recipe) {
  bool has_any = false;
  std::string differences;
  for (const auto& [name, now] : recipe) {
    const auto saved = checkpoint.metadata().find(name);
    if (saved == checkpoint.metadata().end()) continue;
    has_any = true;
    if (saved->second != now)
      differences.append("\n  " + name + ": ").append(saved->second).append(" then, " + now + " now");
  }
  tessera::require(differences.empty(), checkpoint.path().string(), " is from another run:", differences,
                   "\nTo go on with that run, give what it had. To start a new one, give another --out");
  return has_any;
}
