#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>

#include <tessera/data/image.hpp>

#include "data/fixtures.hpp"

// The files and the results that make_images.py writes.

namespace tessera::test::pillow {

inline const std::filesystem::path samples = TESSERA_TEST_DIR "/data/images";

/// The expected images whose names start with `prefix`, by the rest of their names.
inline std::map<std::string, data::Image> expected(const std::string& prefix) {
  std::map<std::string, data::Image> found;
  std::istringstream file(bytes_in(samples / "expected.ppm"));
  data::Size size;
  for (std::string name, word; (file >> word >> word >> name >> size.width >> size.height >> word).ignore();) {
    data::Image image(size);
    detail::for_each_pixel(image, [&](data::Pixel& pixel) { file.read(reinterpret_cast<char*>(pixel.data()), 3); });
    if (name.starts_with(prefix)) found.emplace(name.substr(prefix.size()), image);
  }
  REQUIRE(!found.empty());
  return found;
}

/// The largest difference in levels.
inline int distance(const data::Image& a, const data::Image& b) {
  REQUIRE(to_string(a.size()) == to_string(b.size()));
  int most = 0;
  for (std::int64_t y = 0; y < a.height(); ++y)
    for (std::int64_t x = 0; x < a.width(); ++x)
      for (std::size_t c = 0; c < 3; ++c) most = std::max(most, std::abs(a.row(y)[x][c] - b.row(y)[x][c]));
  return most;
}

}  // namespace tessera::test::pillow
