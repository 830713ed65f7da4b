// Trains a ResNet-8 on Fashion-MNIST. This is one-device code: only the types below say that batches are split.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tessera/data/idx.hpp>
#include <tessera/io/safetensors.hpp>
#include <tessera/models/resnet.hpp>
#include <tessera/tessera.hpp>
#ifdef WITH_MPI
#include <tessera/mpi.hpp>  // Under mpirun, each process is a rank.
#endif

#include "device.hpp"
#include "progress.hpp"

using namespace tessera;

using Images = Tensor<Device, Real, ChannelsLast<4>, Split<0>>;
using Labels = Tensor<Device, std::int64_t, Contiguous<1>, Split<0>>;

struct ResNet8 : nn::Module<Device> {
  nn::Conv2d<Device, Real> conv;
  nn::BatchNorm<Device, Real> norm;
  std::vector<models::ResidualBlock<Device, Real>> blocks;
  nn::Linear<Device, Real> classifier;

  explicit ResNet8(const Placement<1>& all)
      : conv(all, 1, 16, 3, {.padding = 1, .bias = false}),
        norm(all, 16),
        blocks{{all, 16, 16}, {all, 16, 32, {.stride = 2}}, {all, 32, 64, {.stride = 2}}},
        classifier(all, 64, 10) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("conv", conv);
    members.child("norm", norm);
    members.child("blocks", blocks);
    members.child("classifier", classifier);
  }

  auto operator()(const Images& images) const {
    Images x = norm.relu(conv(images));
    for (const auto& block : blocks) x = block(x);
    return classifier(global_avg_pool(x));
  }
};

/// Grey images and their labels, in host memory.
class Dataset {
 public:
  /// It keeps the first `limit` of them.
  Dataset(const std::string& images_file, const std::string& labels_file, std::size_t limit)
      : images_(data::read_idx(images_file)), labels_(data::read_idx(labels_file)) {
    require(labels_.shape.size() == 1 && size() > 0, labels_file, ": expected a list of labels, but found ",
            labels_.shape.size(), " axes with ", size(), " values");
    require(images_.shape == std::vector<std::int64_t>{size(), 28, 28}, images_file, ": expected ", size(),
            " images of 28 x 28, one for each label, but found ", images_.values.size(), " pixels in rows of ",
            images_.shape.back());
    for (std::size_t i = 0; i < labels_.values.size(); ++i)
      require(labels_.values[i] < 10, labels_file, ": label ", labels_.values[i], " of sample ", i,
              " is not from 0 to 9");
    labels_.values.resize(std::min(limit, labels_.values.size()));
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(labels_.values); }

  /// Every rank names the whole batch and keeps its own share.
  [[nodiscard]] std::pair<Images, Labels> batch(const Placement<1>& all, std::span<const std::size_t> samples) const {
    constexpr std::size_t area = 28 * 28;
    std::vector<float> pixels;
    std::vector<std::uint8_t> labels;
    for (const std::size_t sample : samples) {
      const auto image = std::span(images_.values).subspan(sample * area, area);
      pixels.insert(pixels.end(), image.begin(), image.end());
      labels.push_back(labels_.values[sample]);
    }
    const auto grey = from_values<Images>(all, {samples.size(), 1, 28, 28}, pixels);
    return {(grey - 72.9F) / 90.0F, from_values<Labels>(all, {samples.size()}, labels)};
  }

  /// Calls `visit(images, labels)` for each batch, in random order if given a generator. The last may be smaller.
  void for_each_batch(const Placement<1>& all, std::size_t batch_size, std::mt19937* random, const auto& visit) const {
    std::vector<std::size_t> order(labels_.values.size());
    std::iota(order.begin(), order.end(), 0);
    if (random != nullptr) std::shuffle(order.begin(), order.end(), *random);
    for (std::size_t first = 0; first < order.size(); first += batch_size) {
      const auto [images, labels] =
          batch(all, std::span(order).subspan(first, std::min(batch_size, order.size() - first)));
      visit(images, labels);
    }
  }

 private:
  data::IdxArray images_;
  data::IdxArray labels_;
};

void train(const World& world, ResNet8& model, const Dataset& dataset, int epochs, int batch_size) {
  const std::int64_t steps = epochs * ((dataset.size() + batch_size - 1) / batch_size);
  optim::Sgd optimizer(model.parameters(), {.lr = 0.2, .momentum = 0.9, .weight_decay = 5e-4, .nesterov = true});
  optimizer.set_schedule(optim::one_cycle({.steps = steps}));

  // On a GPU, the whole step becomes one launch.
  // [capture]
  const auto step = capture([&](const Images& images, const Labels& labels) {
    const auto loss = cross_entropy(model(images), labels, {.label_smoothing = 0.05});
    optimizer.minimize(loss);
    return to_global<Broadcast>(loss);
  });
  // [capture]

  std::mt19937 random(0);  // The same on every rank.
  Progress progress(steps, epochs);
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    const std::string label = "epoch " + std::to_string(epoch) + "/" + std::to_string(epochs);
    dataset.for_each_batch(world.placement(), batch_size, &random, [&](const Images& images, const Labels& labels) {
      const float loss = item(step(images, labels));
      if (world.rank() == 0) progress.update(optimizer.steps(), label, loss, labels.shape()[0]);
    });
  }
  if (world.rank() != 0) return;
  progress.finish();
  if (on_gpu)
    std::printf("%lld of %lld steps were replays of a CUDA graph\n", static_cast<long long>(step.replays()),
                static_cast<long long>(steps));
}

double accuracy(const World& world, ResNet8& model, const Dataset& dataset) {
  model.eval();
  const NoGrad no_grad;
  std::int64_t right = 0;
  dataset.for_each_batch(world.placement(), 256, nullptr, [&](const Images& images, const Labels& labels) {
    right += item(to_global<Broadcast>(sum(eq(argmax<1>(model(images)), labels))));
  });
  return static_cast<double>(right) / static_cast<double>(dataset.size());
}

int main(int argc, char** argv) try {
  std::optional<int> ranks;
  int epochs = 2;
  int batch_size = 128;
  std::size_t limit = SIZE_MAX;
  std::string folder = "/usr/share/datasets/fashion-mnist";
  std::string saved = "fashion_mnist.safetensors";
  CLI::App flags("Trains a small ResNet on Fashion-MNIST, with each batch split across the ranks.");
  flags.add_option("--ranks", ranks, "Ranks as threads; if left out, 1 (2 for ./dev train), or those of mpirun")
      ->check(CLI::Range(1, 4096));
  flags.add_option("--save", saved, "File for the trained weights")->capture_default_str();
  flags.add_option("--epochs", epochs, "Passes over the data")->check(CLI::Range(1, 100000))->capture_default_str();
  flags.add_option("--batch", batch_size, "Images a step, over all ranks")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  flags.add_option("--data", folder, "Folder with the four *-ubyte.gz files")->capture_default_str();
  flags.add_option("--limit", limit, "Train and test on this many images only")
      ->check(CLI::PositiveNumber.description(""));
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);

  const Dataset training_set(folder + "/train-images-idx3-ubyte.gz", folder + "/train-labels-idx1-ubyte.gz", limit);
  const Dataset test_set(folder + "/t10k-images-idx3-ubyte.gz", folder + "/t10k-labels-idx1-ubyte.gz", limit);
  launch({.ranks = ranks, .seed = 1}, [&](World& world) {
    use_tensor_cores();
    ResNet8 model(world.placement());
    train(world, model, training_set, epochs, batch_size);
    io::save(saved, model);
    if (world.rank() == 0) std::printf("saved the weights to %s\n", saved.c_str());
    const double share = accuracy(world, model, test_set);
    if (world.rank() == 0) std::printf("test accuracy: %.1f%%\n", 100 * share);
  });
} catch (const Error& error) {
  std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
  return 1;
}
