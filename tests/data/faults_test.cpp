// No photo is dropped and no label shifts without an error, be it in the listing or through a fault of the machine.
#include <doctest/doctest.h>
#include <png.h>
#include <sys/fsuid.h>
#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include <tessera/data/image_folder.hpp>

#include "data/expected.hpp"
#include "data/fixtures.hpp"
#include "data/limits.hpp"

namespace tessera::test::data_faults {
namespace {

namespace fs = std::filesystem;
using pillow::samples;

/// Empty if `action` throws an error that says `words` and that `.skip_bad` does not pass over.
std::string unless_fatal(detail::FunctionRef<void()> action, std::string_view words) {
  return unless_refused(
      [&] {
        try {
          action();
        } catch (const data::BadSample&) {
          throw Error("a BadSample");
        }
      },
      words);
}

TEST_CASE("photos are found by content, and the rest is counted") {
  const TemporaryFolder folder;
  const fs::path cats = folder.path / "cats";
  for (const char* name : {"a.jpg_large", "b.jif", "c", "d.jpg?w=300"}) write_photo(cats / name, 5, 6);
  fs::copy_file(samples / "rgba.png", cats / "e.bin");
  fs::copy_file(samples / "lossy.webp", cats / "f");
  put_bytes(cats / "README", "RIFF");
  put_bytes(cats / "empty", "");
  put_bytes(cats / "sound.wav", "RIFF....WAVEfmt ");
  REQUIRE(mkfifo((cats / "pipe").c_str(), 0600) == 0);

  const data::ImageFolder photos(folder.path);
  REQUIRE(photos.size() == 6);
  data::Random random;
  for (std::int64_t i = 0; i < 4; ++i) CHECK(photos.read(i, random).input.size() == data::Size{5, 6});
  CHECK(photos.read(4, random).input.size() == data::Size{8, 16});
  CHECK(photos.left_out() ==
        std::vector<std::string>{cats / "README", cats / "empty", cats / "pipe", cats / "sound.wav"});

  const detail::WebpHook hook = std::exchange(detail::webp_hook, nullptr);
  CHECK(unless_fatal([&] { photos.read(5, random); },
                     "cats/f: it is a WebP, and this program was built without libwebp") == "");
  detail::webp_hook = hook;
}

TEST_CASE("a link that cannot be followed may be a class or its photos") {
  const TemporaryFolder folder;
  write_photo(folder.path / "dogs/1.jpg", 5, 6);
  const auto check = [&](const char* link, const char* target, const char* words) {
    fs::create_symlink(target, folder.path / link);
    CHECK_REFUSED(words, data::ImageFolder(folder.path));
    CHECK_REFUSED(words, data::ImageFolder(folder.path, {}, {.classes = {"cats", "dogs"}}));
    fs::remove(folder.path / link);
  };
  check("cats", "nowhere", "cats, which may be a class: No such file");
  check("St. Bernard", "nowhere", "St. Bernard, which may be a class");
  check("cats", "cats", "cats, which may be a class: Too many levels");
  check("cats", ".", "cats is a link that leads back up");
  check("dogs/2019", "nowhere", "dogs/2019, which may be photos");
}

TEST_CASE("a validation folder does not number its classes otherwise than the training folder beside it") {
  const TemporaryFolder folder;
  const auto photos = [&](const char* part, const std::vector<const char*>& classes) {
    for (const char* name : classes) write_photo(folder.path / part / name / "1.jpg", 5, 6);
    return folder.path / part;
  };
  const data::ImageFolder training(photos("Train", {"b", "c", "d"}));
  const fs::path lacking = photos("val", {"b", "d"});
  CHECK_REFUSED("\"d\" would be label 1 in " + lacking.string() + " but is 2 in", data::ImageFolder(lacking / ""));
  CHECK(data::ImageFolder(lacking, {}, {.classes = training.classes()}).label(1) == 2);
  CHECK_REFUSED("\"b\" would be label 1", data::ImageFolder(photos("Testing", {"a", "b"})));
  CHECK(data::ImageFolder(photos("test_first", {"b", "c"})).label(1) == 1);
  CHECK(data::ImageFolder(photos("test_unseen", {"x", "y"})).label(1) == 1);
  CHECK(data::ImageFolder(photos("train_small", {"b", "d"})).label(1) == 1);
  CHECK(data::ImageFolder(lacking).label(1) == 1);
}

TEST_CASE("what may not be read is an error") {
  const TemporaryFolder folder;
  for (const char* name : {"a/1.jpg", "a/2", "a/more/3.jpg"}) write_photo(folder.path / name, 5, 6);
  for (const char* name : {"", "a", "a/1.jpg", "a/2", "a/more"}) fs::permissions(folder.path / name, fs::perms::all);
  const auto check = [&](const char* name, const char* words) {
    fs::permissions(folder.path / name, fs::perms::none);
    const int user = setfsuid(65534);  // Root may read anything. For others this does nothing.
    data::Random random;
    CHECK(unless_fatal([&] { data::ImageFolder(folder.path).read(0, random); }, words) == "");
    setfsuid(user);
    fs::permissions(folder.path / name, fs::perms::all);
  };
  check("a", "/a: Permission denied");
  check("a/more", "more: Permission denied");
  check("a/2", "2 may be a photo, but cannot open it: Permission denied");
  check("a/1.jpg", "1.jpg: cannot open it: Permission denied");
}

TEST_CASE("a fault of the machine is no BadSample") {
  const TemporaryFolder folder;
  write_photo(folder.path / "a/1.jpg", 5, 6);
  const data::ImageFolder photos(folder.path);
  data::Random random;
  const auto read = [&] { photos.read(0, random); };
  const auto read_without_descriptors = [&] {
    const ScopedLimit limit(RLIMIT_NOFILE, 0);
    read();
  };
  CHECK(unless_fatal(read_without_descriptors, "1.jpg: cannot open it: Too many open files. Raise ulimit") == "");
  fs::remove(photos.path(0));
  CHECK(unless_refused<data::BadSample>(read, "No such file") == "");
  fs::remove(folder.path / "a");
  CHECK(unless_fatal(read, "/a has gone since it was listed") == "");
}

TEST_CASE("nor is a lack of memory, wherever it strikes") {
  const TemporaryFolder folder;
  benchmark::write_jpeg(folder.path / "large.jpg", data::Image({4000, 4000}),
                        {.across = 1, .down = 1, .progressive = true});
  check_reading_without_memory(folder.path / "large.jpg");

  png_image wide{};  // libpng's own buffers are rows.
  wide.version = PNG_IMAGE_VERSION, wide.width = 1'000'000, wide.height = 9, wide.format = PNG_FORMAT_LINEAR_RGB;
  const std::vector<std::uint8_t> black(PNG_IMAGE_SIZE(wide));
  REQUIRE(png_image_write_to_file(&wide, (folder.path / "wide.png").c_str(), 0, black.data(), 0, nullptr) != 0);
  check_reading_without_memory(folder.path / "wide.png");
}

}  // namespace
}  // namespace tessera::test::data_faults
