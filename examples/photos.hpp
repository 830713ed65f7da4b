#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <variant>

#include <tessera/data/transforms.hpp>
#include <tessera/io/safetensors.hpp>
#include <tessera/models/resnet.hpp>
#include <tessera/models/vision_pretrained.hpp>

// What classify and finetune share.

template <class Device, class T = float>
using PhotoBatch = tessera::Tensor<Device, T, tessera::ChannelsLast<4>, tessera::Split<0>>;

/// Which ResNet: the blocks in each stage, and their kind.
struct ResNetSize {
  std::array<int, 4> depths{};
  bool bottleneck = false;
};

using SwinShape = std::pair<tessera::models::SwinSize, tessera::models::SwinOptions>;
using Architecture = std::variant<ResNetSize, SwinShape, tessera::models::VitOptions>;

/// Tells the network from the names of its weights, as torchvision, timm and Hugging Face give them.
inline Architecture architecture_of(const tessera::io::Reader& weights) {
  if (weights.contains("patch_embed.norm.weight")) return tessera::models::swin_options(weights);
  if (weights.contains("cls_token") || weights.contains("vit.embeddings.cls_token"))
    return tessera::models::vit_options(weights);
  ResNetSize found{.bottleneck = weights.contains("layer1.0.conv3.weight")};
  for (std::size_t stage = 0; stage < found.depths.size(); ++stage) {
    int& depth = found.depths[stage];
    const std::string layer = "layer" + std::to_string(stage + 1) + ".";
    while (weights.contains(layer + std::to_string(depth) + ".conv1.weight")) ++depth;
    tessera::require(depth > 0, weights.path().string(), " has no ", layer,
                     "0.conv1.weight. Give the weights of a ResNet, a Swin or a ViT");
  }
  return found;
}

/// The outputs of the classifier in `weights`.
inline std::int64_t classes_of(const tessera::io::Reader& weights) {
  for (const char* name : {"head.fc.weight", "head.weight", "classifier.weight"})
    if (weights.contains(name)) return weights[name].shape().at(0);
  return weights["fc.weight"].shape().at(0);
}

/// ViTs are trained on values from -1 to 1, and the others by ImageNet's statistics.
inline tessera::data::Transform normalization_of(const Architecture& architecture) {
  const bool is_vit = std::holds_alternative<tessera::models::VitOptions>(architecture);
  return is_vit ? tessera::data::normalize({0.5}, {0.5}) : tessera::data::normalize();
}

/// Any of the three networks, under its own names.
template <class Device, class T>
class Classifier : public tessera::nn::Module<Device> {
  using ResNet = tessera::models::ResNet<Device, T>;
  using Swin = tessera::models::Swin<Device, T>;
  using Vit = tessera::models::Vit<Device, T>;
  using Network = std::variant<ResNet, Swin, Vit>;

 public:
  /// For images of `size` a side. A ResNet has no `drop_path`.
  Classifier(const tessera::Placement<1>& all, const Architecture& architecture, std::int64_t classes,
             std::int64_t size, double drop_path = 0)
      : network_(make(all, architecture, classes, size, drop_path)) {}

  void describe(tessera::nn::Members<Device>& members) const override {
    std::visit([&](const auto& network) { network.describe(members); }, network_);
  }

  auto operator()(const PhotoBatch<Device, T>& images) const {
    return std::visit([&](const auto& network) { return network(images); }, network_);
  }

  void load(const tessera::io::Reader& weights, tessera::io::LoadOptions options = {}) const {
    options.skip.insert(options.skip.end(), {"*.attn_mask", "*.relative_position_index"});  // Some of Swin's files.
    if (const Vit* vit = std::get_if<Vit>(&network_)) return tessera::models::load_vit(weights, *vit, options);
    tessera::io::load(weights, *this, options);
  }

  /// With what `architecture_of` cannot see in the weights.
  void save(const std::filesystem::path& path) const {
    tessera::io::Metadata metadata;
    if (const Vit* vit = std::get_if<Vit>(&network_))
      metadata = {{"num_attention_heads", tessera::kit::text(vit->options().heads)},
                  {"layer_norm_eps", tessera::kit::text(vit->options().eps)}};
    tessera::io::save(path, *this, {.metadata = metadata});
  }

 private:
  static Network make(const tessera::Placement<1>& all, const Architecture& architecture, std::int64_t classes,
                      std::int64_t size, double drop_path) {
    const auto adapted = [&](auto options) {
      options.classes = classes;
      options.image_size = size;
      options.drop_path = drop_path;
      return options;
    };
    if (const auto* swin = std::get_if<SwinShape>(&architecture)) return Swin(all, swin->first, adapted(swin->second));
    if (const auto* vit = std::get_if<tessera::models::VitOptions>(&architecture)) {
      tessera::require(vit->image_size == size, "this ViT takes images of ", vit->image_size, ". Give that --size");
      return Vit(all, adapted(*vit));
    }
    tessera::require(drop_path == 0, "a ResNet has no drop path. Leave out --drop-path");
    const auto& [depths, bottleneck] = std::get<ResNetSize>(architecture);
    return ResNet(all, depths, bottleneck, {.classes = classes});
  }

  Network network_;
};
