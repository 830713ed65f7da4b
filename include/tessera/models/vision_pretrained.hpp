#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include <tessera/io/load.hpp>
#include <tessera/io/read_text.hpp>
#include <tessera/io/rename.hpp>
#include <tessera/models/swin.hpp>
#include <tessera/models/vit.hpp>
#include <tessera/ops/assign.hpp>

// Tells a ViT or a Swin from its weights, and reads a ViT under Hugging Face's names. Link `tessera::io`.

namespace tessera::models {

/// \cond
namespace vit_parts {

/// The file's tensors under timm's names, but for a query, key and value that lie apart.
inline io::Reader as_timm(const io::Reader& file) {
  static const std::array<io::Rename, 13> renames{{{"vit.*", "*"},
                                                   {"embeddings.cls_token", "cls_token"},
                                                   {"embeddings.position_embeddings", "pos_embed"},
                                                   {"embeddings.patch_embeddings.projection.*", "patch_embed.proj.*"},
                                                   {"encoder.layer.*", "blocks.*"},
                                                   {"*.attention.attention.*", "*.attn.*"},
                                                   {"*.attention.output.dense.*", "*.attn.proj.*"},
                                                   {"*.layernorm_before.*", "*.norm1.*"},
                                                   {"*.layernorm_after.*", "*.norm2.*"},
                                                   {"*.intermediate.dense.*", "*.mlp.fc1.*"},
                                                   {"*.output.dense.*", "*.mlp.fc2.*"},
                                                   {"layernorm.*", "norm.*"},
                                                   {"classifier.*", "head.*"}}};
  io::Reader renamed = file;
  for (const auto& [name, tensor] : file) renamed.take(name);
  for (const auto& [stored, tensor] : file) {
    std::string name = stored;
    for (const io::Rename& rule : renames) name = io::renamed(name, rule);
    require(!renamed.contains(name), file.path().native(), " has two tensors for ", name);
    renamed.put(name, tensor);
  }
  return renamed;
}

/// An extent of a stored tensor that has `axes` axes.
inline std::int64_t extent(const io::Reader& file, const std::string& name, std::size_t axes, std::size_t axis) {
  const std::vector<std::int64_t> shape = file[name].shape();
  require(shape.size() == axes && shape[axis] > 0, file.path().native(), ": \"", name, "\" is ", kit::list_text(shape),
          ". It should have ", axes, " axes, and elements");
  return shape[axis];
}

inline std::int64_t count_blocks(const io::Reader& file, const std::string& prefix) {
  std::int64_t count = 0;
  while (file.contains(kit::text(prefix, "blocks.", count, ".norm1.weight"))) ++count;
  return count;
}

inline double mlp_ratio(const io::Reader& file, const std::string& fc1) {
  return static_cast<double>(extent(file, fc1, 2, 0)) / static_cast<double>(extent(file, fc1, 2, 1));
}

inline std::int64_t side_of(std::int64_t square) { return std::llround(std::sqrt(static_cast<double>(square))); }

}  // namespace vit_parts
/// \endcond

/// The options of the ViT for square images that `weights` holds, under timm's names or Hugging Face's. Weights do not
/// show the heads or `eps`. Those are "num_attention_heads" and "layer_norm_eps" of the file's metadata, or else of a
/// config.json beside it, or else timm's usual ones: a head for each 64 features, and 1e-6.
inline VitOptions vit_options(const io::Reader& weights) {
  using vit_parts::extent;
  const io::Reader file = vit_parts::as_timm(weights);
  const std::int64_t width = extent(file, "pos_embed", 3, 2), patch = extent(file, "patch_embed.proj.weight", 4, 2);
  const std::filesystem::path beside = file.path().parent_path() / "config.json";
  try {
    nlohmann::json config = exists(beside) ? nlohmann::json::parse(io::read_text(beside)) : nlohmann::json::object();
    for (const char* key : {"num_attention_heads", "layer_norm_eps"})
      if (file.metadata().contains(key)) config[key] = nlohmann::json::parse(file.metadata().at(key));
    require(config.value("hidden_act", "gelu") == "gelu", beside.native(), ": hidden_act is ",
            config.value("hidden_act", ""), ", but Vit computes only gelu");
    return {.classes = file.contains("head.weight") ? extent(file, "head.weight", 2, 0) : VitOptions{}.classes,
            .image_size = patch * vit_parts::side_of(extent(file, "pos_embed", 3, 1) - 1),
            .in_channels = extent(file, "patch_embed.proj.weight", 4, 1),
            .patch_size = patch,
            .width = width,
            .layers = vit_parts::count_blocks(file, ""),
            .heads = config.value("num_attention_heads", std::max<std::int64_t>(width / 64, 1)),
            .mlp_ratio = vit_parts::mlp_ratio(file, "blocks.0.mlp.fc1.weight"),
            .eps = config.value("layer_norm_eps", 1e-6)};
  } catch (const nlohmann::json::exception& error) {
    kit::fail(beside.native(), " or the weights' metadata does not describe a ViT: ", error.what());
  }
}

/// `io::load` for a file with timm's names or Hugging Face's. `options` go by timm's.
template <DevicePolicy D, FloatDtype T, nn::Strategy S>
void load_vit(const io::Reader& weights, const Vit<D, T, S>& model, const io::LoadOptions& options = {}) {
  const io::Reader file = vit_parts::as_timm(weights);
  if (!file.contains("blocks.0.attn.query.weight")) return io::load(file, model, options);

  using Attention = vit_parts::Attention<D, T, S>;
  io::Tensors tensors(model.parameters().filter([](const auto& each) { return !io::matches("*.qkv.*", each.name()); }));
  std::vector<std::pair<typename Attention::Weight, typename Attention::Bias>> thirds;
  const std::int64_t width = model.options().width;
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const auto placement = model.blocks[i].norm1.weight.placement();
    for (const char* part : {"query", "key", "value"}) {
      thirds.emplace_back(zeros<typename Attention::Weight>(placement, {width, width}),
                          zeros<typename Attention::Bias>(placement, {width}));
      tensors.add(kit::text("blocks.", i, ".attn.", part, ".weight"), thirds.back().first);
      tensors.add(kit::text("blocks.", i, ".attn.", part, ".bias"), thirds.back().second);
    }
  }
  io::load(file, tensors, options);
  const auto skips = [&](const std::string& name) {
    return std::any_of(options.skip.begin(), options.skip.end(),
                       [&](const std::string& pattern) { return io::matches(pattern, name); });
  };
  const NoGrad no_grad;
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const auto &q = thirds[3 * i], &k = thirds[3 * i + 1], &v = thirds[3 * i + 2];
    auto [weight, bias] = std::pair(*model.blocks[i].attn.in_proj_weight, *model.blocks[i].attn.in_proj_bias);
    const auto wanted = [&](const char* kind) {
      return !skips(kit::text("blocks.", i, ".attn.qkv.", kind)) &&
             !skips(kit::text("blocks.", i, ".attn.query.", kind));
    };
    if (wanted("weight")) copy_(weight, cat<0>(q.first, k.first, v.first));
    if (wanted("bias")) copy_(bias, cat<0>(q.second, k.second, v.second));
  }
}

/// The size and the options of the Swin that `weights` holds under timm's names. They do not show the `image_size`.
inline std::pair<SwinSize, SwinOptions> swin_options(const io::Reader& weights) {
  using vit_parts::extent;
  const std::string table = "blocks.0.attn.relative_position_bias_table";
  SwinSize size{extent(weights, "patch_embed.proj.weight", 4, 0), {}, {}};
  for (std::string layer = "layers.0."; weights.contains(layer + table);
       layer = kit::text("layers.", size.depths.size(), ".")) {
    size.depths.push_back(vit_parts::count_blocks(weights, layer));
    size.heads.push_back(extent(weights, layer + table, 2, 1));
  }
  return {
      size,
      {.classes = weights.contains("head.fc.weight") ? extent(weights, "head.fc.weight", 2, 0) : SwinOptions{}.classes,
       .in_channels = extent(weights, "patch_embed.proj.weight", 4, 1),
       .patch_size = extent(weights, "patch_embed.proj.weight", 4, 2),
       .window_size = (vit_parts::side_of(extent(weights, "layers.0." + table, 2, 0)) + 1) / 2,
       .mlp_ratio = vit_parts::mlp_ratio(weights, "layers.0.blocks.0.mlp.fc1.weight")}};
}

}  // namespace tessera::models
