// Fuzzes the readers of EXIF data, images and IDX files. What it finds goes into the tests beside it. Build it with
// clang++-19 -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover -Iinclude -ljpeg -lpng -lz
// -lwebpdemux -lwebp, and run:
// mkdir corpus && ./a.out -max_total_time=60 -max_len=2000 corpus tests/data/images
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <tessera/data/idx.hpp>
#include <tessera/data/read_image.hpp>
#include <tessera/data/transforms/geometry.hpp>
#include <tessera/data/webp.hpp>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer looks it up.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using namespace tessera;
  const std::string_view contents(reinterpret_cast<const char*>(bytes), size);
  const std::size_t exif = contents.find("Exif");
  detail::exif_tag(contents.substr(exif < size ? exif : 0));

  try {
    detail::png_metadata(contents);  // Checksums would keep most mutants from it.
    data::Random random(size);
    const data::Transform crop = size % 2 == 0 ? data::random_resized_crop({.size = 3}) : data::center_crop({5, 20});
    detail::decode_image(contents, crop, random, {.max_pixels = 1 << 14});
    return 0;
  } catch (const data::BadSample&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }

  static const int file = memfd_create("fuzz", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, bytes, size, 0) == static_cast<ssize_t>(size), "cannot write");
  try {
    data::read_idx("/proc/self/fd/" + std::to_string(file));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
