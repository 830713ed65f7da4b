// WebP, against Pillow. make_images.py writes the files and the expected results.
#include <doctest/doctest.h>
#include <webp/encode.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <tessera/data/read_image.hpp>
#include <tessera/data/transforms/geometry.hpp>
#include <tessera/data/webp.hpp>

#include "data/expected.hpp"
#include "data/fixtures.hpp"
#include "data/limits.hpp"

namespace tessera::test::data_webp {
namespace {

using namespace pillow;

TEST_CASE("every kind of WebP decodes to Pillow's RGB, upright") {
  const data::Transform crop = data::random_resized_crop({.size = 5});
  for (auto& entry : expected("webp/")) {
    INFO(entry.first);
    CHECK(distance(data::read_image(samples / entry.first), entry.second) == 0);
    data::Random random(1), same(1);
    crop(entry.second, same);
    CHECK(distance(data::read_image(samples / entry.first, crop, random), entry.second) == 0);
  }
  for (const char* name : {"exif.webp", "xmp.webp"})
    CHECK(data::read_image(samples / name, {}, {.exif_orientation = false}).size() == data::Size{7, 13});
}

TEST_CASE("a broken WebP is a BadSample") {
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path / "photo";
  const auto check = [&](const std::string& contents, const char* words, const data::DecodeOptions& options = {}) {
    put_bytes(path, contents);
    CHECK(unless_refused<data::BadSample>([&] { data::read_image(path, {}, options); }, words) == "");
  };
  for (const char* name : {"lossy.webp", "lossless.webp", "animated.webp"}) {
    const std::string whole = bytes_in(samples / name);
    for (std::size_t size = whole.size() - 1; size >= 12; size -= 7)
      check(whole.substr(0, size), "the file is cut off");
    check(whole, "it is 7 x 13, and the limit is 90 pixels", {.max_pixels = 90});
  }
  check(bytes_in(samples / "lossless.webp").replace(25, 40, 40, '\xff'), "broken or unsupported WebP");
}

TEST_CASE("a lack of memory for a WebP is no BadSample") {
  constexpr int side = 3000;
  const std::vector<std::uint8_t> black(std::size_t{3} * side * side);
  std::uint8_t* file = nullptr;
  const std::size_t size = WebPEncodeLosslessRGB(black.data(), side, side, 3 * side, &file);
  const TemporaryFolder folder;
  put_bytes(folder.path / "large.webp", {reinterpret_cast<const char*>(file), size});
  WebPFree(file);
  check_reading_without_memory(folder.path / "large.webp");
}

}  // namespace
}  // namespace tessera::test::data_webp
