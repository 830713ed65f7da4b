// The Swin training pipeline, from JPEG files to batches of 32. Prints "case<TAB>milliseconds" for 1,000 images.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/data/image_folder.hpp>
#include <tessera/data/loader.hpp>
#include <tessera/data/transforms.hpp>

#include "timing.hpp"
#include "write_jpeg.hpp"

using namespace tessera;

using Images = Tensor<Cpu, float, ChannelsLast<4>, Split<0>>;

/// Cuts `count` photos of 500 x 375 from large ones. High quality and full chroma make them slow to decode, which is
/// the part of the work that both sides share.
void cut_photos(const std::filesystem::path& source, const std::filesystem::path& folder, int count) {
  std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(source), {});
  std::sort(files.begin(), files.end());
  for (std::size_t label = 0; label < files.size(); ++label) {
    const data::Image large = data::read_image(files[label], data::resize(750));
    for (auto i = static_cast<int>(label); i < count; i += static_cast<int>(files.size())) {
      data::Random random(0, 0, i);
      const data::Size size = i % 5 == 0 ? data::Size{500, 375} : data::Size{375, 500};
      benchmark::write_jpeg(folder / files[label].stem() / (std::to_string(i) + ".jpg"),
                            detail::cropped(large, detail::random_place(large.size(), size, random)),
                            {.quality = 96, .across = 1, .down = 1});
    }
  }
}

int main(int argc, char** argv) try {
  std::string folder, source;
  std::vector<int> workers{1, 4, 8};
  int count = 512;
  CLI::App flags("Times an epoch of the Swin training pipeline, after one to warm up.");
  flags.add_option("folder", folder, "A folder of class folders")->required();
  flags.add_option("--workers", workers, "The cases")->capture_default_str();
  flags.add_option("--cut-from", source, "Only fill the folder, from these large photos")
      ->check(CLI::ExistingDirectory);
  flags.add_option("--count", count, "How many to cut")->capture_default_str();
  CLI11_PARSE(flags, argc, argv);
  if (!source.empty()) return cut_photos(source, folder, count), 0;

  const data::ImageFolder photos(folder, data::swin_train());
  if (!photos.left_out().empty()) std::fprintf(stderr, "files left out: %zu\n", photos.left_out().size());
  launch({.ranks = 1}, [&](World& world) {
    for (const int each : workers) {
      auto loader = data::loader<Images>(photos, world.placement(), {.batch = 32, .shuffle = true, .workers = each});
      const auto epoch = [&] {
        std::int64_t seen = 0;
        for (const auto& batch : loader) seen += batch.inputs.shape()[0];
        require(seen == photos.size(), "the epoch had ", seen, " of ", photos.size(), " images");
      };
      std::printf("1,000 images, workers: %d\t%.3f\n", each,
                  benchmark::median_seconds({epoch}, 1)[0] / static_cast<double>(photos.size()) * 1e6);
    }
  });
} catch (const Error& error) {
  std::fprintf(stderr, "loader: %s\n", error.what());
  return 1;
}
