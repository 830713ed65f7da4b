// Prints the five likeliest classes of each photo, by a ResNet, Swin or ViT with weights from PyTorch or finetune.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include <tessera/data/loader.hpp>
#include <tessera/data/read_image.hpp>
#include <tessera/data/transforms.hpp>
#include <tessera/io/safetensors.hpp>
#include <tessera/tessera.hpp>
#ifdef WITH_MPI
#include <tessera/mpi.hpp>
#endif

#include "device.hpp"
#include "photos.hpp"

using namespace tessera;

struct Settings {
  std::string weights;
  std::vector<std::string> photos;
  std::string labels;
  std::string logits;
  data::ImagenetEvalOptions view;
  std::vector<double> mean;
  std::vector<double> std;
};

/// A data set of the files named.
struct Photos {
  std::vector<std::string> files;
  data::Transform transform;

  [[nodiscard]] std::int64_t size() const { return std::ssize(files); }
  data::Sample operator[](std::int64_t index) const {
    return {data::read_image(files[static_cast<std::size_t>(index)], transform), 0};
  }
};

std::vector<std::string> class_names(const std::string& labels, std::int64_t classes) {
  std::vector<std::string> names;
  std::ifstream file(labels);
  for (std::string line; std::getline(file, line);) names.push_back(line);
  while (labels.empty() && std::ssize(names) < classes) names.push_back("class " + std::to_string(names.size()));
  require(std::ssize(names) == classes, labels, " has ", names.size(), " lines, but the model has ", classes,
          " classes. Give one name a line");
  return names;
}

template <DevicePolicy Device>
void classify(const World& world, const Settings& settings) {
  const auto all = world.placement();
  // [load]
  const io::Reader weights(settings.weights);
  const Architecture found = architecture_of(weights);
  const std::int64_t classes = classes_of(weights);
  auto model = nn::skip_init([&] { return Classifier<Device, float>(all, found, classes, settings.view.crop); });
  model.load(weights);
  // [load]
  model.eval();

  const std::vector<std::string> names = class_names(settings.labels, classes);
  const std::int64_t shown = std::min<std::int64_t>(5, classes);
  const auto& [resize, crop, interpolation] = settings.view;
  const auto normalize = settings.mean.empty() ? normalization_of(found) : data::normalize(settings.mean, settings.std);
  const Photos photos{settings.photos,
                      data::compose({data::resize(resize, interpolation), data::center_crop(crop), normalize})};
  const NoGrad no_grad;
  auto file = photos.files.begin();
  std::vector<float> all_logits;
  for (const auto& batch : data::loader<PhotoBatch<Device>>(photos, all, {.batch = 32})) {
    const auto logits = to_global<Broadcast>(model(batch.inputs));
    if (!settings.logits.empty())
      for (const float logit : to_vector(logits)) all_logits.push_back(logit);
    const auto top = topk<1>(softmax<1>(logits), shown);
    const std::vector<float> chances = to_vector(top.values);
    const std::vector<std::int64_t> labels = to_vector(top.indices);
    for (std::size_t i = 0; world.rank() == 0 && i < labels.size(); ++i) {
      if (i % static_cast<std::size_t>(shown) == 0) std::printf("%s\n", file++->c_str());
      std::printf("  %5.1f%%  %s\n", 100 * chances[i], names[static_cast<std::size_t>(labels[i])].c_str());
    }
  }
  if (settings.logits.empty()) return;
  using Logits = Tensor<Cpu, float, Contiguous<2>, Broadcast>;
  io::save(settings.logits, {{"logits", from_values<Logits>(all, {photos.size(), classes}, all_logits)}});
}

int main(int argc, char** argv) try {
  Settings settings;
  std::optional<int> ranks;
  std::optional<std::int64_t> resize;
  CLI::App flags("Prints the five likeliest classes of each photo.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("weights", settings.weights, "A safetensors file, index or folder")->required();
  flags.add_option("photos", settings.photos, "JPEG, PNG or WebP files")->required();
  flags.add_option("--labels", settings.labels, "Class names, one a line; if left out, labels.txt beside the weights")
      ->check(CLI::ExistingFile);
  flags.add_option("--size", settings.view.crop, "Side of the centre crop")->check(CLI::Range(1, 4096));
  flags.add_option("--resize", resize, "Shorter side before the crop; if left out, 8/7 of --size")
      ->check(CLI::Range(1, 8192));
  flags.add_flag_callback(
      "--bicubic", [&] { settings.view.interpolation = data::Interpolation::bicubic; },
      "Resize as most of timm's weights expect; torchvision's and finetune's expect bilinear");
  auto* mean = flags.add_option("--mean", settings.mean, "Of R,G,B; if left out, 0.5 for a ViT and else ImageNet's");
  auto* deviation = flags.add_option("--std", settings.std, "Their deviations")->needs(mean);
  for (CLI::Option* each : {mean->needs(deviation), deviation}) each->delimiter(',')->allow_extra_args(false);
  flags.add_option("--logits", settings.logits, "A safetensors file to write the logits to");
  flags.add_option("--ranks", ranks, "Ranks as threads; if left out, 1, or those of mpirun")
      ->check(CLI::Range(1, 4096));
  add_device_flag(flags, argv);
  CLI11_PARSE(flags, argc, argv);

  settings.view.resize = resize.value_or(settings.view.crop * 8 / 7);
  const std::filesystem::path beside = io::Reader(settings.weights).path().parent_path() / "labels.txt";
  if (settings.labels.empty() && exists(beside)) settings.labels = beside;
  launch({.ranks = ranks}, [&](World& world) {
    use_tensor_cores();
    classify<Device>(world, settings);
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "classify: %s\n", error.what());
  return 1;
}
