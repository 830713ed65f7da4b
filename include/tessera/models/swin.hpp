#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <tessera/models/vit.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/ops/pad.hpp>
#include <tessera/ops/roll.hpp>
#include <tessera/ops/sum.hpp>

// The Swin transformer (Liu et al., 2021) with timm's structure, names and initialisation. Tokens are pixels in
// row-major order, and each attends to those of its window.

namespace tessera::models {

/// How a `SwinBlock` cuts its pixels into windows.
struct SwinWindows {
  PerAxis<2> image = 56;  ///< The height and width. Where windows do not fill them, zeros do.
  PerAxis<2> size = 7;    ///< Those of a window.
  PerAxis<2> shift = 0;   ///< The image is rolled back by so much first.

  /// The windows along an axis.
  [[nodiscard]] std::int64_t count(int axis) const { return (image[axis] + size[axis] - 1) / size[axis]; }
  /// The pixels of a window.
  [[nodiscard]] std::int64_t area() const { return size[0] * size[1]; }
};

/// \cond
namespace swin_parts {

/// For each pair of a window's pixels, the row of the bias table for the step from one to the other.
inline std::vector<std::int64_t> relative_positions(const SwinWindows& windows) {
  const std::int64_t height = windows.size[0], width = windows.size[1];
  std::vector<std::int64_t> rows;
  for (std::int64_t from = 0; from < windows.area(); ++from)
    for (std::int64_t to = 0; to < windows.area(); ++to)
      rows.push_back((from / width - to / width + height - 1) * (2 * width - 1) + from % width - to % width + width -
                     1);
  return rows;
}

/// For each window and pair of its pixels, whether they were neighbours before the roll.
inline std::vector<std::uint8_t> unparted_pairs(const SwinWindows& windows) {
  const auto wrapped = [&](int axis, std::int64_t window, std::int64_t index) {
    return window + 1 == windows.count(axis) && index >= windows.size[axis] - windows.shift[axis];
  };
  std::vector<std::uint8_t> allowed;
  for (std::int64_t window = 0; window < windows.count(0) * windows.count(1); ++window) {
    const auto region = [&](std::int64_t pixel) {
      return std::pair(wrapped(0, window / windows.count(1), pixel / windows.size[1]),
                       wrapped(1, window % windows.count(1), pixel % windows.size[1]));
    };
    for (std::int64_t from = 0; from < windows.area(); ++from)
      for (std::int64_t to = 0; to < windows.area(); ++to) allowed.push_back(region(from) == region(to) ? 1 : 0);
  }
  return allowed;
}

/// [N, H, W, C] padded with zeros or cropped, below and to the right, to the given size.
template <class X>
X padded_to(const X& x, std::int64_t height, std::int64_t width) {
  if (height == x.shape()[1] && width == x.shape()[2]) return x;
  return pad(x, {0, 0, 0, width - x.shape()[2], 0, height - x.shape()[1]});
}

}  // namespace swin_parts
/// \endcond

/// A `VitBlock` whose attention stays within windows, and has a learned bias for each step within one.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class SwinBlock : public VitBlock<D, T, S> {
  using Whole = typename vit_parts::Whole<typename S::Batch>::Type;
  using Index = Tensor<D, std::int64_t, Contiguous<1>, Whole>;
  using Mask = Tensor<D, bool, Contiguous<4>, Whole>;

 public:
  using Activations = typename VitBlock<D, T, S>::Activations;  ///< [batch, height * width, features].
  using Table = Tensor<D, T, Contiguous<2>, Whole>;             ///< [steps, heads].

  Table relative_position_bias_table;  ///< Named as a member of "attn".

  /// With timm's initial weights.
  SwinBlock(const PlacementFor<Whole>& placement, const VitBlockOptions& options, const SwinWindows& windows)
      : VitBlock<D, T, S>(placement, options),
        relative_position_bias_table(nn::parameter(zeros<Table>(placement, {steps(windows), options.heads}))),
        windows_(windows),
        index_(
            from_values<Index>(placement, {windows.area() * windows.area()}, swin_parts::relative_positions(windows))) {
    nn::init::trunc_normal_(relative_position_bias_table, vit_parts::initial);
    if (windows.shift == 0) return;
    const Shape<4> pairs{windows.count(0) * windows.count(1), 1, windows.area(), windows.area()};
    mask_.emplace(from_values<Mask>(placement, pairs, swin_parts::unparted_pairs(windows)));
  }

  void describe(nn::Members<D>& members) const override {
    VitBlock<D, T, S>::describe(members);
    members.parameter("attn.relative_position_bias_table", relative_position_bias_table);
  }

  /// `x` lies on this block's placement.
  Activations operator()(const Activations& x) const {
    const auto& [image, size, shift] = windows_;
    const std::int64_t batch = x.shape()[0], width = x.shape()[2];
    const std::int64_t rows = windows_.count(0), columns = windows_.count(1), area = windows_.area();
    const auto bias = unflatten<1>(permute<1, 0>(index_select<0>(relative_position_bias_table, index_)), {area, area});

    auto maps = reshape(this->norm1(x), {batch, image[0], image[1], width});
    if (mask_) maps = roll<1, 2>(maps, {-shift[0], -shift[1]});
    maps = swin_parts::padded_to(maps, rows * size[0], columns * size[1]);
    const auto cut = permute<0, 1, 3, 2, 4, 5>(reshape(maps, {batch, rows, size[0], columns, size[1], width}));
    const auto attended = to_global<typename S::Batch>(
        this->attn(reshape(cut, {batch * rows * columns, area, width}), {}, {.mask = mask_, .bias = bias}));

    const auto joined = permute<0, 1, 3, 2, 4, 5>(reshape(attended, {batch, rows, columns, size[0], size[1], width}));
    maps = swin_parts::padded_to(reshape(joined, maps.shape()), image[0], image[1]);
    if (mask_) maps = roll<1, 2>(maps, {shift[0], shift[1]});
    return this->finish(x, reshape(maps, x.shape()));
  }

 private:
  static std::int64_t steps(const SwinWindows& windows) {
    for (const int axis : {0, 1})
      require(windows.image[axis] >= 1 && windows.shift[axis] >= 0 && windows.shift[axis] < windows.size[axis],
              "SwinBlock: the image is ", windows.image, ", a window ", windows.size, " and the shift ", windows.shift,
              ". Give sizes of 1 or more, and a shift from 0 up to the window's size");
    return (2 * windows.size[0] - 1) * (2 * windows.size[1] - 1);
  }

  SwinWindows windows_;
  Index index_;
  std::optional<Mask> mask_;
};

/// Joins each 2 x 2 pixels into one with twice the features.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class PatchMerging : public nn::ParallelModule<D, S> {
 public:
  using Activations = typename VitBlock<D, T, S>::Activations;  ///< [batch, height * width, features].

  nn::LayerNorm<D, T, typename S::Weight> norm;    ///< Of the four pixels side by side.
  nn::Linear<D, T, typename S::Weight> reduction;  ///< It has no bias.

  /// For an `image` of that height and width, with `width` features.
  PatchMerging(const PlacementFor<typename S::Batch>& placement, std::int64_t width, const PerAxis<2>& image)
      : norm(placement, 4 * width), reduction(placement, 4 * width, 2 * width, {.bias = false}), image_(image) {
    vit_parts::initialise(reduction);
  }

  void describe(nn::Members<D>& members) const override {
    members.child("norm", norm);
    members.child("reduction", reduction);
  }

  /// An odd side is padded with zeros.
  Activations operator()(const Activations& x) const {
    const std::int64_t batch = x.shape()[0], width = x.shape()[2];
    const std::int64_t rows = (image_[0] + 1) / 2, columns = (image_[1] + 1) / 2;
    const auto maps = swin_parts::padded_to(reshape(x, {batch, image_[0], image_[1], width}), 2 * rows, 2 * columns);
    const auto fours = permute<0, 1, 3, 4, 2, 5>(reshape(maps, {batch, rows, 2, columns, 2, width}));
    return to_global<typename S::Batch>(reduction(norm(reshape(fours, {batch, rows * columns, 4 * width}))));
  }

 private:
  PerAxis<2> image_;
};

/// With timm's defaults.
struct SwinOptions {
  std::int64_t classes = 1000;   ///< The outputs of `head`.
  double drop_path = 0.1;        ///< Of the last block, while training. It rises evenly from 0 in the first.
  PerAxis<2> image_size = 224;   ///< The height and width of the images.
  std::int64_t in_channels = 3;  ///< Of the images.
  std::int64_t patch_size = 4;   ///< The side of a patch, which is a pixel of the first layer.
  std::int64_t window_size = 7;  ///< A layer with fewer pixels than that a side has one smaller window, and no shift.
  double mlp_ratio = 4;          ///< The perceptrons' hidden features, over the width.
};

/// How wide and deep a Swin is. Each layer after the first halves the image and doubles the width.
struct SwinSize {
  std::int64_t width = 96;                        ///< The features of the first layer.
  std::vector<std::int64_t> depths{2, 2, 6, 2};   ///< The blocks of each layer.
  std::vector<std::int64_t> heads{3, 6, 12, 24};  ///< Those of each layer's attention.
};

/// Maps images [N, in_channels, H, W] to logits [N, classes]. Every rank makes every call.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class Swin : public nn::ParallelModule<D, S> {
  using Batch = typename S::Batch;
  using Norm = nn::LayerNorm<D, T, typename S::Weight>;

  SwinOptions options_;

 public:
  using Activations = typename VitBlock<D, T, S>::Activations;  ///< [N, height * width, features].

  /// The blocks that share a resolution.
  struct Layer {
    std::optional<PatchMerging<D, T, S>> downsample;  ///< Empty in the first.
    std::vector<SwinBlock<D, T, S>> blocks;           ///< Every second one shifts its windows.
  };

  nn::Conv2d<D, T, typename S::Weight> patch_embed;  ///< "patch_embed.proj".
  Norm patch_norm;                                   ///< "patch_embed.norm".
  std::vector<Layer> layers;                         ///< Their blocks are dealt to the stages in order.
  Norm norm;                                         ///< On the last stage.
  nn::Linear<D, T, typename S::Weight> head;         ///< "head.fc", on the last stage.

  /// `stages` may be a placement, or `S::place(world)`.
  Swin(const nn::StagesFor<S>& stages, const SwinSize& size, const SwinOptions& options = {})
      : options_(checked(size, options)),
        patch_embed(stages.first(), options.in_channels, size.width, options.patch_size,
                    {.stride = options.patch_size}),
        patch_norm(stages.first(), size.width),
        layers(size.depths.size()),
        norm(stages.last(), size.width << (layers.size() - 1)),
        head(stages.last(), size.width << (layers.size() - 1), options.classes) {
    vit_parts::initialise(head);
    std::int64_t blocks = 0, block = 0;
    for (const std::int64_t depth : size.depths) blocks += depth;
    const PerAxis<2> patches{options.image_size[0] / options.patch_size, options.image_size[1] / options.patch_size};
    PerAxis<2> image = patches;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      if (i > 0) {
        layers[i].downsample.emplace(stages.of_block(block, blocks), size.width << (i - 1), image);
        image = {(image[0] + 1) / 2, (image[1] + 1) / 2};
      }
      // timm sizes its windows as if odd sides were halved downwards.
      const auto window = [&](int axis) { return std::min(patches[axis] >> i, options.window_size); };
      const auto shift = [&](int axis) {
        return patches[axis] >> i > options.window_size ? options.window_size / 2 : 0;
      };
      for (std::int64_t j = 0; j < size.depths[i]; ++j, ++block)
        layers[i].blocks.emplace_back(stages.of_block(block, blocks),
                                      VitBlockOptions{size.width << i, size.heads[i], options.mlp_ratio,
                                                      vit_parts::drop_path_of(block, blocks, options.drop_path), 1e-5},
                                      SwinWindows{image, {window(0), window(1)}, {j % 2 * shift(0), j % 2 * shift(1)}});
    }
  }

  void describe(nn::Members<D>& members) const override {
    members.child("patch_embed.proj", patch_embed);
    members.child("patch_embed.norm", patch_norm);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      members.child(kit::text("layers.", i, ".downsample"), layers[i].downsample);
      members.child(kit::text("layers.", i, ".blocks"), layers[i].blocks);
    }
    members.child("norm", norm);
    members.child("head.fc", head);
  }

  /// Those that it was made with.
  [[nodiscard]] const SwinOptions& options() const { return options_; }

  /// The last layer's pixels after the last norm, on the last stage.
  template <GlobalTensor X>
  Activations features(const X& images) const {
    Activations x = patch_norm(vit_parts::embed_patches<Batch>("Swin", patch_embed, images, options_.image_size));
    for (const auto& [downsample, blocks] : layers) {
      if (downsample) x = (*downsample)(to_stage(x, downsample->norm.weight.placement()));
      for (const SwinBlock<D, T, S>& block : blocks) x = block(to_stage(x, block.norm1.weight.placement()));
    }
    return norm(x);
  }

  /// In a pipeline the images lie on the first stage, or are `Broadcast` on all ranks, and the logits on the last.
  template <GlobalTensor X>
  Tensor<D, T, Contiguous<2>, Batch> operator()(const X& images) const {
    return to_global<Batch>(head(mean<1>(features(images))));
  }

 private:
  static SwinOptions checked(const SwinSize& size, const SwinOptions& options) {
    const std::size_t count = size.depths.size();
    require(count >= 1 && count <= 16 && size.heads.size() == count && size.width >= 1 &&
                *std::min_element(size.depths.begin(), size.depths.end()) >= 1,
            "Swin: the width is ", size.width, ", the depths ", kit::list_text(size.depths), " and the heads ",
            kit::list_text(size.heads), ". Give 1 or more of each, for 1 to 16 layers");
    const std::int64_t side = std::min(options.image_size[0], options.image_size[1]);
    require(options.patch_size >= 1 && options.window_size >= 1 && (side / options.patch_size) >> (count - 1) >= 1,
            "Swin: an image_size of ", options.image_size, " with patch_size ", options.patch_size, " and window_size ",
            options.window_size, " leaves no pixel for layer ", count, ". Give larger images");
    return options;
  }
};

///@{
/// timm's `swin_tiny_patch4_window7_224` and its `small` and `base` kin, with random weights. `io::load` reads trained
/// ones.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
Swin<D, T, S> swin_t(const nn::StagesFor<S>& stages, const SwinOptions& options = {}) {
  return {stages, {96, {2, 2, 6, 2}, {3, 6, 12, 24}}, options};
}

template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
Swin<D, T, S> swin_s(const nn::StagesFor<S>& stages, const SwinOptions& options = {}) {
  return {stages, {96, {2, 2, 18, 2}, {3, 6, 12, 24}}, options};
}

template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
Swin<D, T, S> swin_b(const nn::StagesFor<S>& stages, const SwinOptions& options = {}) {
  return {stages, {128, {2, 2, 18, 2}, {4, 8, 16, 32}}, options};
}
///@}

}  // namespace tessera::models
