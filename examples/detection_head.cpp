// A detection head that classifies rough boxes and tightens them. Each rank has an image of its own size and its own
// number of boxes, at times none, so the data is Local. Only the weights are global.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <random>
#include <utility>
#include <vector>

#include <tessera/tessera.hpp>

#include "device.hpp"

using namespace tessera;

using Image = Tensor<Device, float, ChannelsLast<4>, Local>;
using Rows = Tensor<Device, float, Contiguous<2>, Local>;
using Labels = Tensor<Device, std::int64_t, Contiguous<1>, Local>;

constexpr int classes = 3;
constexpr int cell = 24;  // Objects stand side by side, each in a square of this size.
constexpr int proposals_per_object = 4;

struct Scene {
  Image image;
  Rows proposals;  ///< Image index, x1, y1, x2, y2.
  Rows truth;      ///< For each proposal, its object's x1, y1, x2, y2, and its object's class.
  Labels labels;
};

/// Up to three rectangles, whose colours are their classes.
Scene make_scene(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  std::uniform_real_distribution<float> jitter(-3, 3);
  const int objects = between(0, 3);
  const int width = cell * objects + between(1, 8);
  std::vector<float> pixels(classes * cell * width);
  std::vector<float> proposals;
  std::vector<float> truth;
  std::vector<std::int64_t> labels;
  for (int object = 0; object < objects; ++object) {
    const int label = between(0, classes - 1);
    const int x1 = cell * object + between(4, 7), y1 = between(4, 7);
    const int x2 = cell * object + between(17, 20), y2 = between(17, 20);
    for (int y = y1; y < y2; ++y)
      for (int x = x1; x < x2; ++x) pixels[(label * cell + y) * width + x] = 1;
    for (int i = 0; i < proposals_per_object; ++i) {
      labels.push_back(label);
      proposals.push_back(0);
      for (const int edge : {x1, y1, x2, y2}) proposals.push_back(truth.emplace_back(edge) + jitter(random));
    }
  }
  const Shape<4> shape{1, classes, cell, width};
  return {from_values<Image>(shape, pixels) + 0.1F * randn<Image>(shape),
          from_values<Rows>({labels.size(), 5}, proposals), from_values<Rows>({labels.size(), 4}, truth),
          from_values<Labels>({labels.size()}, labels)};
}

struct Head : nn::Module<Device> {
  nn::Conv2d<Device, float> backbone;
  nn::Linear<Device, float> hidden, classifier, regressor;

  explicit Head(const Placement<1>& all)
      : backbone(all, classes, 8, 3, {.padding = 3, .dilation = 3}),
        hidden(all, 8 * 5 * 5, 64),
        classifier(all, 64, classes),
        regressor(all, 64, 4) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("backbone", backbone);
    members.child("hidden", hidden);
    members.child("classifier", classifier);
    members.child("regressor", regressor);
  }

  /// Each proposal's logits, and its corrected corners.
  std::pair<Rows, Rows> operator()(const Image& image, const Rows& proposals) const {
    const Image pooled = roi_align(relu(backbone(image)), proposals, {.output_size = 5, .aligned = true});
    const Rows features = relu(hidden(flatten<1>(pooled)));
    return {classifier(features), slice<1>(proposals, 1) + regressor(features)};
  }
};

/// The mean of per-box values over the boxes of all ranks.
template <LocalTensor X>
auto mean_over_ranks(const X& values, const Placement<1>& all) {
  const auto joined = to_global<Split<0>>(values, all);
  return sum(joined) / static_cast<float>(std::max<std::int64_t>(joined.shape()[0], 1));
}

int main(int argc, char** argv) try {
  CLI::App app("Trains a detection head on generated scenes, on 3 ranks. Fails if under 90% of detections are right.");
  add_device_flag(app, argv);
  CLI11_PARSE(app, argc, argv);

  double precision = 0;
  launch({.ranks = 3}, [&](World& world) {
    const auto all = world.placement();
    std::mt19937 random(world.rank());
    use_tensor_cores();
    const Head head(all);
    constexpr int steps = 600;
    optim::Sgd optimizer(head.parameters(), {.lr = 0.02, .momentum = 0.9});
    optimizer.set_schedule(optim::one_cycle({.steps = steps}));
    for (int step = 0; step < steps; ++step) {
      const Scene scene = make_scene(random);
      const auto [logits, boxes] = head(scene.image, scene.proposals);
      const auto box_losses = sum<1>(smooth_l1_loss<Reduction::none>(boxes, scene.truth));
      optimizer.minimize(mean_over_ranks(cross_entropy<Reduction::none>(logits, scene.labels) + box_losses, all));
    }

    // Suppression leaves one detection an object, which is a hit if it has the class and an IoU of 0.8 or more.
    const NoGrad no_grad;
    std::vector<float> hits;
    for (int i = 0; i < 50; ++i) {
      const Scene scene = make_scene(random);
      const auto [logits, boxes] = head(scene.image, scene.proposals);
      const auto [scores, labels] = topk<1>(softmax<1>(logits), 1);
      const Labels kept = nms(boxes, squeeze<1>(scores), 0.5);
      const auto ious = gather<1>(box_iou(index_select<0>(boxes, kept), scene.truth), unsqueeze<1>(kept));
      const auto named = index_select<0>(eq(squeeze<1>(labels), scene.labels), kept);
      for (const bool hit : to_vector(logical_and(named, squeeze<1>(ious) >= 0.8F))) hits.push_back(hit ? 1 : 0);
    }
    const auto own = from_values<Tensor<Device, float, Contiguous<1>, Local>>({hits.size()}, hits);
    const float share = item(to_global<Broadcast>(mean_over_ranks(own, all)));
    if (world.rank() == 0) precision = share;
  });
  std::printf("%.1f%% of detections have the right class and an IoU of 0.8 or more\n", 100 * precision);
  return precision >= 0.9 ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "detection_head: %s\n", error.what());
  return 1;
}
