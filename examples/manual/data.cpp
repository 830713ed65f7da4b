// The programs that docs/data.md quotes.
#include <cstdint>
#include <filesystem>
#include <ostream>
#include <string>
#include <vector>

#include <tessera/data/image_folder.hpp>
#include <tessera/data/loader.hpp>
#include <tessera/data/transforms.hpp>

#include "../../tests/data/fixtures.hpp"
#include "manual.hpp"

using namespace tessera;

namespace {

void photos(World& world, std::ostream& out) {
  const test::TemporaryFolder temporary;
  const std::filesystem::path& folder = temporary.path;
  for (int i = 0; i < 5; ++i)
    test::write_photo(folder / (i < 3 ? "cats" : "dogs") / (std::to_string(i) + ".jpg"), 9, 9);

  // [photos]
  using Images = Tensor<Cpu, float, ChannelsLast<4>, Split<0>>;
  const data::ImageFolder training(folder, data::swin_train({.size = 224}));
  out << training.size() << " photos, " << training.left_out().size() << " files left out\n";
  auto loader = data::loader<Images>(training, world.placement(), {.batch = 4, .shuffle = true, .workers = 2});
  while (loader.epoch() < 2)
    for (const auto& [images, labels] : loader) out << to_string(images.shape()) << to_string(labels.shape()) << '\n';
  // [photos]

  // [transform]
  const data::Transform drop_blue = [](data::Image& image, data::Random& random) {
    if (!random.chance(0.1)) return;
    for (std::int64_t y = 0; y < image.height(); ++y)
      for (std::int64_t x = 0; x < image.width(); ++x) image.row(y)[x][2] = 0;
  };
  const auto transform = data::compose({data::random_resized_crop({.size = 64}), drop_blue, data::normalize()});
  // [transform]
  out << to_string(data::read_image(training.path(0), transform).size()) << '\n';
}

void collation(World& world, std::ostream& out) {
  // [collation]
  using Tokens = Tensor<Cpu, std::int64_t, Contiguous<1>, Local>;
  const std::vector<std::vector<int>> sentences{{1, 2, 3}, {4}, {5, 6}};
  const auto pack = [](const std::vector<std::vector<int>>& share) {
    std::vector<int> tokens;
    for (const auto& sentence : share) tokens.insert(tokens.end(), sentence.begin(), sentence.end());
    return from_values<Tokens>({tokens.size()}, tokens);
  };
  for (const Tokens& tokens : data::loader(sentences, world.placement(), {.batch = 3}, pack))
    out << tokens.shape()[0] << " tokens\n";
  // [collation]
}

}  // namespace

int main() {
  run_example("photos", photos);
  run_example("collation", collation);
}
