// Decoding, transforms and folders. make_images.py writes the files and the expected results.
#include <doctest/doctest.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include <tessera/data/image/values.hpp>
#include <tessera/data/image_folder.hpp>
#include <tessera/data/transforms.hpp>

#include "data/expected.hpp"
#include "data/fixtures.hpp"

namespace tessera::test::data_images {
namespace {

using namespace pillow;
using data::Image;
using data::Interpolation;
using data::Size;
using detail::text;
namespace fs = std::filesystem;

const fs::path public_images = std::getenv("TESSERA_TEST_IMAGES") ? std::getenv("TESSERA_TEST_IMAGES") : "";

Image reference(const std::string& name) { return expected(name).at(""); }

Image apply(const data::Transform& transform, Image image, std::int64_t sample = 0) {
  data::Random random(0, 0, sample);
  transform(image, random);
  return image;
}

/// In the order H, W, C.
std::vector<float> floats_of(const Image& image) {
  std::vector<float> values(static_cast<std::size_t>(image.height() * image.width() * 3));
  detail::write_values(image, values.data(), {1, 3 * image.width(), 3});
  return values;
}

/// Undoes ImageNet's normalisation, and marks values that are no level as make_images.py marks erased pixels.
Image levels_of(const Image& image) {
  const std::array<double, 3> mean{0.485, 0.456, 0.406}, deviation{0.229, 0.224, 0.225};
  const std::vector<float> values = floats_of(image);
  const float* next = values.data();
  Image levels(image.size());
  detail::for_each_pixel(levels, [&](data::Pixel& pixel) {
    double off = 0;
    for (std::size_t c = 0; c < 3; ++c) {
      const double level = (*next++ * deviation[c] + mean[c]) * 255;
      off = std::max(off, std::abs(level - std::round(level)));
      pixel[c] = static_cast<std::uint8_t>(std::lround(level));
    }
    if (off > 1e-3) pixel = {255, 0, 254};
  });
  return levels;
}

Size size_named(const std::string& name) { return {std::stoi(name), std::stoi(name.substr(name.find('x') + 1))}; }

TEST_CASE("every kind of file decodes to Pillow's RGB, upright") {
  for (const auto& entry : expected("file/")) {
    INFO(entry.first);
    CHECK(distance(data::read_image(samples / entry.first), entry.second) <= 1);
  }
  CHECK(data::read_image(samples / "exif_6.jpg").size() == Size{16, 8});
  for (const char* name : {"exif_6.jpg", "exif_8.png", "xmp.jpg", "raw_profile.png"})
    CHECK(data::read_image(samples / name, {}, {.exif_orientation = false}).size() == Size{8, 16});
}

TEST_CASE("jpegsuite and PngSuite decode as in Pillow") {
  if (!fs::exists(public_images)) {
    MESSAGE("skipped: TESSERA_TEST_IMAGES names no folder");
    return;
  }
  for (const auto& entry : expected("public/")) {
    INFO(entry.first);
    const Image image = data::read_image(public_images / entry.first);
    Image diagonal({1, image.width()});
    for (std::int64_t i = 0; i < image.width(); ++i) diagonal.row(0)[i] = image.row(i)[i];
    CHECK(distance(diagonal, entry.second) <= 2);
  }
  CHECK_REFUSED("dnl.jpg: broken or unsupported", data::read_image(public_images / "jpeg/baseline_32x32x8_dnl.jpg"));
}

TEST_CASE("decoding only a crop gives the pixels of decoding all") {
  const TemporaryFolder folder;
  std::vector<fs::path> files;
  for (const auto& entry : expected("file/")) files.push_back(samples / entry.first);
  for (const auto& [across, down] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 2}, {4, 1}})
    for (const bool progressive : {false, true})
      write_photo(files.emplace_back(folder.path / text(across, down, progressive)), 67, 53, 0,
                  {.across = across, .down = down, .progressive = progressive});
  const std::array crops{data::random_resized_crop({.size = 9, .scale = {0, 0.6}, .ratio = {0.1, 10}}),
                         data::center_crop({70, 3}), data::center_crop({2, 56})};
  for (const fs::path& file : files) {
    const Image whole = data::read_image(file);
    int most = 0;
    for (int sample = 0; sample < 100; ++sample) {
      const data::Transform& crop = crops[sample < 3 ? sample : 0];
      data::Random random(0, 0, sample);
      most = std::max(most, distance(data::read_image(file, crop, random), apply(crop, whole, sample)));
    }
    CHECK_MESSAGE(most == 0, file.string());
  }
}

TEST_CASE("a broken or unsupported file is a BadSample that names it") {
  const TemporaryFolder folder;
  const fs::path path = folder.path / "a photo.jpg";
  const auto check = [&](const std::string& cause, const data::Transform& transform = {},
                         const data::DecodeOptions& options = {}) {
    CHECK(unless_refused<data::BadSample>([&] { data::read_image(path, transform, options); },
                                          text("read_image: ", path.string(), ": ", cause)) == "");
  };
  check("cannot open it: No such file");
  REQUIRE(mkfifo(path.c_str(), 0600) == 0);
  check("cannot open it");
  fs::remove(path);
  put_bytes(path, "");
  check("the file is empty");
  put_bytes(path, "GIF89a");
  check("it is neither a JPEG nor a PNG");

  for (const char* name : {"exif_6.jpg", "progressive.jpg", "palette.png"}) {
    const std::string whole = bytes_in(samples / name);
    for (std::size_t size = whole.size() - 1; size >= 8; size -= 7) {
      put_bytes(path, whole.substr(0, size));
      check("the file is cut off");
    }
  }
  write_photo(path, 200, 64);
  const std::string jpeg = bytes_in(path);
  put_bytes(path, jpeg.substr(0, jpeg.size() * 9 / 10));
  check("the file is cut off", data::center_crop(4));
  put_bytes(path, jpeg.substr(0, jpeg.size() / 2) + "\xff\xd9");
  check("broken or unsupported JPEG: Corrupt JPEG data");
  std::string png = bytes_in(samples / "rgba.png");
  png[png.size() / 2] ^= 1;
  put_bytes(path, png);
  check("broken or unsupported PNG");

  put_bytes(path, std::string(jpeg).replace(jpeg.find("\xff\xc0") + 5, 4, "\xea\x60\xea\x60"));
  check("it is 60000 x 60000, and the limit is 178956970 pixels");
  put_bytes(path, bytes_in(samples / "rgba.png"));
  check("it is 8 x 16, and the limit is 127 pixels", {}, {.max_pixels = 127});
  put_bytes(path, bytes_in(samples / "progressive.jpg"));
  check("it has over 9 scans", {}, {.max_scans = 9});
  CHECK_NOTHROW(data::read_image(path, {}, {.max_pixels = 128, .max_scans = 10}));
  write_photo(path, 1, 3000);
  check("resize: an image of 1 x 3000 would become 256 x 768000", data::imagenet_eval());

  put_bytes(path, std::string(jpeg).insert(jpeg.find("\xff\xc0"), "stray") + "a video after the photo");
  CHECK(data::read_image(path).size() == Size{200, 64});
}

TEST_CASE("damaged EXIF data means upright") {
  const std::string turned{'M', 'M', 0, 42, 0, 0, 0, 8, 0, 1, 1, 0x12, 0, 3, 0, 0, 0, 1, 0, 6};
  const auto turns = [](const std::string& exif) { return detail::ImageMetadata{exif}.orientation().transposition; };
  CHECK(turns(turned));
  for (std::size_t size = 0; size < turned.size(); ++size) CHECK(!turns(turned.substr(0, size)));
  for (const std::size_t at : {0, 4, 7, 13, 19}) CHECK(!turns(std::string(turned).replace(at, 1, "\xff")));
}

TEST_CASE("transforms give the levels of Pillow, torchvision and timm, with each instruction set") {
  const Image photo = reference("photo"), small = reference("small"), tall = reference("tall");
  const auto check_each = [](const std::string& prefix, int tolerance, const auto& compute) {
    for (const auto& entry : expected(prefix)) {
      INFO(prefix, entry.first);
      CHECK(distance(compute(entry.first), entry.second) <= tolerance);
    }
  };
  const detail::InstructionSet best = detail::instruction_set();
  for (const detail::InstructionSet set : {detail::InstructionSet::baseline, best}) {
    detail::instruction_set() = set;
    check_each("bilinear/", 0, [&](const auto& name) { return apply(data::resize(size_named(name)), photo); });
    check_each("bicubic/", 0,
               [&](const auto& name) { return apply(data::resize(size_named(name), Interpolation::bicubic), photo); });
    data::RandAugmentOptions one{.layers = 1, .magnitude = 7, .magnitude_std = 2, .probability = 0.999};
    const auto augment = [&](const auto& name) { return apply(data::rand_augment(one), small, std::stoi(name)); };
    check_each("rand_augment/", 1, augment);
    one.interpolation = Interpolation::bilinear;
    check_each("bilinear_rotation/", 1, augment);
    check_each("swin_train/", 1, [&](const auto& name) {
      return levels_of(apply(data::swin_train({.size = 18}), photo, std::stoi(name)));
    });
  }
  check_each("center_crop/", 0, [&](const auto& name) { return apply(data::center_crop(size_named(name)), photo); });
  check_each("color_jitter/", 1,
             [&](const auto& name) { return apply(data::color_jitter({0.4, 0.5, 1.2, 0.3}), small, std::stoi(name)); });
  CHECK(distance(apply(data::color_jitter({}), small), small) == 0);
  CHECK(distance(apply(data::resize(9), photo), reference("shorter_side")) == 0);
  CHECK(distance(apply(data::resize({40, 7}, Interpolation::bicubic), tall), reference("tall_bicubic")) == 0);
  CHECK(distance(apply(data::random_vertical_flip(1), small), reference("vertical_flip")) == 0);
  CHECK(distance(apply(data::random_resized_crop({.size = 8}), tall), reference("crop_fallback")) == 0);
  CHECK(distance(levels_of(apply(data::imagenet_eval({.resize = 16, .crop = 14}), photo)),
                 reference("imagenet_eval")) == 0);
}

TEST_CASE("erasing writes zeros, or standard normal noise") {
  const auto erased = [](bool noise) {
    const data::Transform erase = data::random_erasing({1, {0.25, 0.25}, {1, 1}, noise});
    std::vector<float> values =
        floats_of(apply(data::compose({data::normalize({-99}, {1}), erase}), Image({200, 200})));
    std::erase(values, 99);
    return values;
  };
  CHECK(erased(false) == std::vector<float>(30000));
  const std::vector<float> noise = erased(true);
  REQUIRE(noise.size() == 30000);
  double mean = 0, square = 0, fourth = 0, neighbours = 0;
  for (std::size_t i = 0; i < noise.size(); ++i) {
    mean += noise[i] / 3e4, square += std::pow(noise[i], 2) / 3e4, fourth += std::pow(noise[i], 4) / 3e4;
    neighbours += noise[i] * noise[(i + 1) % noise.size()] / 3e4;
  }
  CHECK(std::abs(mean) < 0.02);
  CHECK(std::abs(square - 1) < 0.03);
  CHECK(std::abs(fourth - 3) < 0.2);
  CHECK(std::abs(neighbours) < 0.02);
}

TEST_CASE("transforms take the smallest images, and refuse what makes no sense") {
  const data::Transform all = data::compose(
      {data::rand_augment({.layers = 30}), data::color_jitter({1, 1, 1, 0.5}), data::swin_train({.size = 2})});
  for (int sample = 0; sample < 36; ++sample)
    CHECK(floats_of(apply(all, Image({1 + sample % 3, 1 + sample / 3 % 3}), sample)).size() == 12);

  const Image image({4, 4});
  CHECK_REFUSED("Image: the size is 0 x 4", Image({0, 4}));
  CHECK_REFUSED("resize: the size is 0 x 0", data::resize(0));
  CHECK_REFUSED("center_crop: the size is 3 x -1", data::center_crop({3, -1}));
  CHECK_REFUSED(".scale is {0.9, 0.1}", data::random_resized_crop({.scale = {0.9, 0.1}}));
  CHECK_REFUSED(".ratio is {0, 1}", data::random_erasing({.ratio = {0, 1}}));
  CHECK_REFUSED("the probability is nan", data::random_horizontal_flip(std::nan("")));
  CHECK_REFUSED(".hue is 0.6", data::color_jitter({.hue = 0.6}));
  CHECK_REFUSED(".magnitude is 30", data::rand_augment({.magnitude = 30}));
  CHECK_REFUSED("deviations above 0", data::normalize({0.5}, {0}));
  CHECK_REFUSED("2 means", data::normalize({0, 0}, {1, 1}));
  CHECK_REFUSED("3 means for a grey image", apply(data::normalize(), Image({4, 4}, 1)));
  CHECK_REFUSED("resize: the image is normalised", apply(data::compose({data::normalize(), data::resize(2)}), image));
  CHECK_REFUSED("normalize: the image is", apply(data::compose({data::normalize(), data::normalize()}), image));
}

TEST_CASE("a folder as people keep it") {
  const TemporaryFolder folder;
  const fs::path train = folder.path / "train", validation = folder.path / "validation";
  for (const char* name :
       {"train/a/2.JPG", "train/a/10.jpeg", "train/a/2019/été à Paris.Jpg", "train/a/._2.JPG", "train/a/notes.txt",
        "train/a/.ipynb_checkpoints/2.jpg", "train/a/@eaDir/2.JPG/thumb.jpg", "train/.DS_Store", "train/cover.jpg",
        "train/.ipynb_checkpoints/1.jpg", "train/__MACOSX/a/1.jpg", "train/c/album.jpg/1.png", "train/c/phone.HEIC",
        "elsewhere/1.jpg", "validation/a/1.jpg", "validation/c/1.jpg"})
    write_photo(folder.path / name, 5, 6);
  fs::create_directory_symlink("../elsewhere", train / "b");
  fs::create_directory_symlink("..", train / "a/2019/up");
  fs::create_directory_symlink("..", train / "c/root");
  fs::create_directory_symlink("../..", train / "c/project");  // It holds the validation set.
  fs::create_directory(train / "lost+found");
  fs::create_symlink("../a/2.JPG", train / "c/link.jpg");
  fs::create_symlink("nowhere", train / "c/dangling.jpg");

  const data::ImageFolder photos(train, data::resize(10));
  CHECK(photos.classes() == std::vector<std::string>{"a", "b", "c"});
  std::string listing;
  for (std::int64_t i = 0; i < photos.size(); ++i)
    listing += text(photos.label(i), " ", photos.path(i).lexically_relative(train).string(), "; ");
  CHECK(listing ==
        "0 a/10.jpeg; 0 a/2.JPG; 0 a/2019/été à Paris.Jpg; 1 b/1.jpg; 2 c/dangling.jpg; 2 c/link.jpg; 2 c/phone.HEIC; "
        "2 c/album.jpg/1.png; ");
  std::string left_out;
  for (const std::string& path : photos.left_out()) left_out += fs::path(path).lexically_relative(train).string() + " ";
  CHECK(left_out ==
        ".DS_Store .ipynb_checkpoints __MACOSX a/._2.JPG a/.ipynb_checkpoints a/2019/up a/@eaDir a/notes.txt c/project "
        "c/root cover.jpg lost+found ");
  data::Random random;
  CHECK(photos.read(2, random).input.size() == Size{10, 12});
  CHECK(photos.read(5, random).label == 2);
  CHECK_REFUSED("dangling.jpg: cannot open it", photos.read(4, random));
  CHECK_REFUSED("no sample 8 among 8", photos.read(8, random));
  CHECK_REFUSED("limit is 29", data::ImageFolder(train, {}, {.decode = {.max_pixels = 29}}).read(0, random));

  CHECK(data::ImageFolder(validation, {}, {.classes = photos.classes()}).label(1) == 2);
  CHECK_REFUSED("has images of \"b\", which is not among", data::ImageFolder(train, {}, {.classes = {"a", "c"}}));
  CHECK_REFUSED("\"a\" twice", data::ImageFolder(validation, {}, {.classes = {"a", "c", "a"}}));
  CHECK_REFUSED("has no images in class folders", data::ImageFolder(folder.path / "elsewhere"));
  CHECK_REFUSED("missing: No such file", data::ImageFolder(folder.path / "missing"));
}

}  // namespace
}  // namespace tessera::test::data_images
