#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <system_error>

#include <tessera/core/function_ref.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/random.hpp>

#include "../../benchmarks/write_jpeg.hpp"

namespace tessera::test {

/// A new folder, removed with all in it.
struct TemporaryFolder {
  std::filesystem::path path;

  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "tessera_XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "cannot make ", name);
    path = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

/// A JPEG of seeded noise. It makes the folders above it.
inline void write_photo(const std::filesystem::path& path, std::int64_t height, std::int64_t width,
                        std::uint64_t seed = 0, const benchmark::JpegOptions& options = {}) {
  data::Image image({height, width});
  data::Random random(seed);
  detail::for_each_pixel(image, [&](data::Pixel& pixel) {
    for (std::uint64_t bits = random(); std::uint8_t& level : pixel) level = static_cast<std::uint8_t>(bits >>= 8U);
  });
  benchmark::write_jpeg(path, image, options);
}

inline std::string bytes_in(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot open ", path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void put_bytes(const std::filesystem::path& path, std::string_view contents) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << contents;
}

/// Empty if `action` throws an `E` that says `words`, and otherwise what happened instead.
template <class E = Error>
std::string unless_refused(detail::FunctionRef<void()> action, std::string_view words) {
  try {
    action();
  } catch (const E& error) {
    return std::string_view(error.what()).find(words) == std::string_view::npos ? error.what() : "";
  }
  return "no error";
}

}  // namespace tessera::test

#define CHECK_REFUSED(words, ...) CHECK(tessera::test::unless_refused([&] { (void)(__VA_ARGS__); }, words) == "")
