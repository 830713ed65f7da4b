#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/device/cpu/cpu.hpp>
#include <tessera/nn/convolution.hpp>
#include <tessera/nn/dropout.hpp>
#include <tessera/nn/layer_norm.hpp>
#include <tessera/nn/multihead_attention.hpp>
#include <tessera/nn/transformer.hpp>
#include <tessera/nn/trunc_normal.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/cat.hpp>
#include <tessera/ops/expand.hpp>
#include <tessera/ops/permute.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/parallel/strategy.hpp>

// The vision transformer (Dosovitskiy et al., 2021) with timm's structure, names and initialisation, and the block that
// it shares with Swin. As in GPT-2, a strategy only says how the weights and the batch lie.

namespace tessera::models {

/// \cond
namespace vit_parts {

/// `Broadcast` on a mesh with the axes of `S`.
template <class S>
struct Whole {
  using Type = Broadcast;
};
template <class... Axes>
struct Whole<Nd<Axes...>> {
  using Type = Nd<std::conditional_t<true, Broadcast, Axes>...>;
};

inline constexpr nn::init::TruncNormalOptions initial{.std = 0.02};

void initialise(auto& layer) {
  nn::init::trunc_normal_(layer.weight, initial);
  if (layer.bias) nn::init::constant_(*layer.bias, 0);
}

/// The chance rises evenly from 0 in the first block to `last`.
inline double drop_path_of(std::int64_t block, std::int64_t blocks, double last) {
  return blocks > 1 ? last * (static_cast<double>(block) / static_cast<double>(blocks - 1)) : 0;
}

/// [N, C, H, W] gives [N, patches, width].
template <class Batch, class Conv, class X>
auto embed_patches(const char* model, const Conv& conv, const X& images, const PerAxis<2>& size) {
  static_assert(X::axes == 4, "A vision transformer takes images [N, C, H, W]. Use unsqueeze<0>(image) for one.");
  require(images.shape()[2] == size[0] && images.shape()[3] == size[1], model, ": the images are ", images.shape(),
          ", but the model's image_size is ", size, ". Resize them, or make the model for their size");
  const auto maps = conv(to_format<ChannelsLast<4>>(to_stage<Batch>(images, conv.weight.placement())));
  return flatten<1, 2>(permute<0, 2, 3, 1>(to_global<Batch>(maps)));
}

/// Attention under timm's names.
template <class D, class T, class S>
struct Attention : nn::MultiheadAttention<D, T, typename S::Column, typename S::Row> {
  using nn::MultiheadAttention<D, T, typename S::Column, typename S::Row>::MultiheadAttention;

  void describe(nn::Members<D>& members) const override {
    members.parameter("qkv.weight", this->in_proj_weight);
    members.parameter("qkv.bias", this->in_proj_bias);
    members.child("proj", this->out_proj);
  }
};

}  // namespace vit_parts
/// \endcond

/// For `VitBlock`.
struct VitBlockOptions {
  std::int64_t width = 768;  ///< The features of a token: a multiple of the heads.
  std::int64_t heads = 12;   ///< Of attention.
  double mlp_ratio = 4;      ///< The perceptron's hidden features, over the width.
  double drop_path = 0;      ///< The chance that a sample skips each branch, while training.
  double eps = 1e-6;         ///< Of the layer norms.
};

/// Self-attention, then a two-layer perceptron; each reads a layer norm of `x` and adds to it.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class VitBlock : public nn::ParallelModule<D, S> {
 public:
  /// [batch, tokens, width].
  using Activations = Tensor<D, T, Contiguous<3>, typename S::Batch>;

  nn::LayerNorm<D, T, typename S::Weight> norm1;  ///< Before `attn`.
  vit_parts::Attention<D, T, S> attn;             ///< An `nn::MultiheadAttention`, named "qkv" and "proj".
  nn::LayerNorm<D, T, typename S::Weight> norm2;  ///< Before `fc1`.
  nn::Linear<D, T, typename S::Column> fc1;       ///< "mlp.fc1".
  nn::Linear<D, T, typename S::Row> fc2;          ///< "mlp.fc2".
  nn::DropPath<D> drop_path;                      ///< Of both branches.

  /// With timm's initial weights.
  VitBlock(const PlacementFor<typename S::Batch>& placement, const VitBlockOptions& options)
      : norm1(placement, options.width, {.eps = options.eps}),
        attn(placement, options.width, options.heads),
        norm2(placement, options.width, {.eps = options.eps}),
        fc1(placement, options.width, hidden(options)),
        fc2(placement, hidden(options), options.width),
        drop_path(options.drop_path) {
    nn::init::trunc_normal_(*attn.in_proj_weight, vit_parts::initial);
    vit_parts::initialise(attn.out_proj);
    vit_parts::initialise(fc1);
    vit_parts::initialise(fc2);
  }

  /// Under timm's names.
  void describe(nn::Members<D>& members) const override {
    members.child("norm1", norm1);
    members.child("attn", attn);
    members.child("norm2", norm2);
    members.child("mlp.fc1", fc1);
    members.child("mlp.fc2", fc2);
    members.child("drop_path", drop_path);
  }

  /// `x` lies on this block's placement.
  Activations operator()(const Activations& x) const { return finish(x, to_global<typename S::Batch>(attn(norm1(x)))); }

 protected:
  /// All that follows attention.
  [[nodiscard]] Activations finish(const Activations& x, const Activations& attended) const {
    const auto [mixed, normed] = norm2(x, drop_path(attended));
    return mixed + drop_path(to_global<typename S::Batch>(nn::gelu_mlp(normed, fc1, fc2)));
  }

 private:
  static std::int64_t hidden(const VitBlockOptions& options) {
    const double features = static_cast<double>(options.width) * options.mlp_ratio;
    require(features >= 1 && features < 0x1p31, "VitBlock: a width of ", options.width, " and an mlp_ratio of ",
            options.mlp_ratio, " make ", features, " hidden features. Give 1 or more");
    return static_cast<std::int64_t>(features + 1e-6);
  }
};

/// The defaults are those of timm's `vit_base_patch16_224`.
struct VitOptions {
  std::int64_t classes = 1000;   ///< The outputs of `head`.
  double drop_path = 0;          ///< Of the last block, while training. It rises evenly from 0 in the first.
  PerAxis<2> image_size = 224;   ///< The height and width of the images.
  std::int64_t in_channels = 3;  ///< Of the images.
  std::int64_t patch_size = 16;  ///< The side of a patch.
  std::int64_t width = 768;      ///< The features of a token: a multiple of the heads.
  std::int64_t layers = 12;      ///< Blocks: at least one for each stage of a pipeline.
  std::int64_t heads = 12;       ///< Of attention, in each block.
  double mlp_ratio = 4;          ///< The perceptrons' hidden features, over the width.
  double eps = 1e-6;             ///< Of the layer norms.
};

/// Maps images [N, in_channels, H, W] to logits [N, classes], by a class token. Every rank makes every call.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class Vit : public nn::ParallelModule<D, S> {
  using Batch = typename S::Batch;
  using Tokens = Tensor<D, T, Contiguous<3>, typename vit_parts::Whole<Batch>::Type>;

  VitOptions options_;

 public:
  /// [N, 1 + patches, width].
  using Activations = typename VitBlock<D, T, S>::Activations;

  Tokens cls_token;                                  ///< [1, 1, width].
  Tokens pos_embed;                                  ///< [1, 1 + patches, width].
  nn::Conv2d<D, T, typename S::Weight> patch_embed;  ///< "patch_embed.proj".
  std::vector<VitBlock<D, T, S>> blocks;             ///< Dealt to the stages in order.
  nn::LayerNorm<D, T, typename S::Weight> norm;      ///< On the last stage.
  nn::Linear<D, T, typename S::Weight> head;         ///< The classifier, on the last stage.

  /// `stages` may be a placement, or `S::place(world)`.
  explicit Vit(const nn::StagesFor<S>& stages, const VitOptions& options = {})
      : options_(options),
        cls_token(nn::parameter(zeros<Tokens>(stages.first(), {1, 1, options.width}))),
        pos_embed(nn::parameter(zeros<Tokens>(stages.first(), {1, 1 + patches(), options.width}))),
        patch_embed(stages.first(), options.in_channels, options.width, options.patch_size,
                    {.stride = options.patch_size}),
        norm(stages.last(), options.width, {.eps = options.eps}),
        head(stages.last(), options.width, options.classes) {
    nn::init::normal_(cls_token, {.std = 1e-6});
    nn::init::trunc_normal_(pos_embed, vit_parts::initial);
    vit_parts::initialise(head);
    blocks.reserve(static_cast<std::size_t>(options.layers));
    for (std::int64_t i = 0; i < options.layers; ++i)
      blocks.emplace_back(stages.of_block(i, options.layers),
                          VitBlockOptions{options.width, options.heads, options.mlp_ratio,
                                          vit_parts::drop_path_of(i, options.layers, options.drop_path), options.eps});
  }

  void describe(nn::Members<D>& members) const override {
    members.parameter("cls_token", cls_token);
    members.parameter("pos_embed", pos_embed);
    members.child("patch_embed.proj", patch_embed);
    members.child("blocks", blocks);
    members.child("norm", norm);
    members.child("head", head);
  }

  /// Those that it was made with.
  [[nodiscard]] const VitOptions& options() const { return options_; }

  /// The class token and the patches after the last norm, on the last stage.
  template <GlobalTensor X>
  Activations features(const X& images) const {
    const Activations patches = vit_parts::embed_patches<Batch>("Vit", patch_embed, images, options_.image_size);
    Activations x = cat<1>(expand(cls_token, {images.shape()[0], -1, -1}), patches) + pos_embed;
    for (const VitBlock<D, T, S>& block : blocks) x = block(to_stage(x, block.norm1.weight.placement()));
    return norm(x);
  }

  /// In a pipeline the images lie on the first stage, or are `Broadcast` on all ranks, and the logits on the last.
  template <GlobalTensor X>
  Tensor<D, T, Contiguous<2>, Batch> operator()(const X& images) const {
    return to_global<Batch>(head(squeeze<1>(slice<1>(features(images), 0, 1))));
  }

 private:
  [[nodiscard]] std::int64_t patches() const {
    const auto [side, size] = std::pair(options_.patch_size, options_.image_size);
    require(side >= 1 && size[0] >= side && size[1] >= side && options_.layers >= 1, "Vit: the image_size is ", size,
            ", the patch_size ", side, " and the layers ", options_.layers, ". Give at least one patch and one layer");
    return (size[0] / side) * (size[1] / side);
  }
};

}  // namespace tessera::models
