#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include <tessera/io/load.hpp>
#include <tessera/io/lora.hpp>
#include <tessera/io/read_text.hpp>
#include <tessera/io/rename.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/tensor/read.hpp>

// GPT-2 from a folder in Hugging Face's format: config.json and model.safetensors. Link `tessera::io`.

namespace tessera::models {

/// \cond
namespace gpt_parts {

/// The file's tensors under `Gpt`'s names and shapes. Its linear weights are [in, out], and its query, key and value
/// lie side by side in one. Those are parted here, before any rank takes its share, so each share is whole heads of all
/// three. Names that are not known stay, for the load to report.
inline io::Reader as_gpt(const io::Reader& file) {
  static const std::array<io::Rename, 9> renames{{{"transformer.*", "*"},
                                                  {"wte.*", "token_embedding.*"},
                                                  {"wpe.*", "position_embedding.*"},
                                                  {"ln_f.*", "final_norm.*"},
                                                  {"h.*.ln_1.*", "blocks.*.attention_norm.*"},
                                                  {"h.*.attn.c_proj.*", "blocks.*.attention_output.*"},
                                                  {"h.*.ln_2.*", "blocks.*.mlp_norm.*"},
                                                  {"h.*.mlp.c_fc.*", "blocks.*.mlp_input.*"},
                                                  {"h.*.mlp.c_proj.*", "blocks.*.mlp_output.*"}}};
  io::Reader renamed = file;
  for (const auto& [name, tensor] : file) renamed.take(name);
  const auto put = [&](const std::string& name, const io::StoredTensor& tensor) {
    require(!renamed.contains(name), file.path().native(), " has two tensors for ", name);
    renamed.put(name, tensor);
  };
  for (const auto& [stored_name, stored] : file) {
    std::string name = stored_name;
    for (const io::Rename& rule : renames) name = io::renamed(name, rule);
    const io::StoredTensor tensor = io::matches("*.c_*.weight", stored_name) ? stored.transpose() : stored;
    if (!io::matches("h.*.attn.c_attn.*", name) || tensor.shape().empty() || tensor.shape()[0] % 3 != 0) {
      put(name, tensor);
      continue;
    }
    const std::int64_t width = tensor.shape()[0] / 3;
    std::int64_t start = 0;
    for (const char* part : {"blocks.*.query.*", "blocks.*.key.*", "blocks.*.value.*"}) {
      put(io::renamed(name, {"h.*.attn.c_attn.*", part}), tensor.slice(0, start, start + width));
      start += width;
    }
  }
  return renamed;
}

/// The adapters of the query, the key and the value become one of `c_attn`, whose rank is the sum of theirs.
template <class Block>
void add_joined_adapter(io::Adapters& adapters, const std::string& name, const Block& block, const Placement<1>& all) {
  const std::array layers{&block.query, &block.key, &block.value};
  const std::int64_t width = block.query.weight.shape()[0];
  nn::LoraOptions joined{.rank = 0};
  for (const auto* layer : layers) joined.rank += layer->adapter() ? layer->adapter()->rank : 0;
  if (joined.rank == 0) return;
  joined.alpha = static_cast<double>(joined.rank);
  std::vector<double> a, b(static_cast<std::size_t>(3 * width * joined.rank));
  for (std::int64_t third = 0; const auto* layer : layers) {
    double* const corner = b.data() + third++ * width * joined.rank + std::ssize(a) / width;
    if (!layer->adapter()) continue;
    const auto [rank, alpha, dropout] = *layer->adapter();
    for (std::int64_t i = 0; const double value : to_vector(to_global<Broadcast>(detach(*layer->lora_b), all))) {
      corner[i / rank * joined.rank + i % rank] = value * alpha / static_cast<double>(rank);
      ++i;
    }
    for (const double value : to_vector(to_global<Broadcast>(detach(*layer->lora_a), all))) a.push_back(value);
    joined.dropout = dropout;
  }
  using Matrix = Tensor<Cpu, float, Contiguous<2>, Broadcast>;
  adapters.add(name, from_values<Matrix>(all, {joined.rank, width}, a),
               from_values<Matrix>(all, {3 * width, joined.rank}, b), joined);
}

}  // namespace gpt_parts
/// \endcond

/// The options in `folder`'s config.json. The dropout is its `resid_pdrop`, so call `eval()` on the model to predict.
inline GptOptions gpt2_options(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "config.json";
  try {
    const nlohmann::json config = nlohmann::json::parse(io::read_text(file));
    const auto demand = [&](const char* key, const nlohmann::json& wanted) {
      require(config.value(key, wanted) == wanted, file.native(), ": ", key, " is ", config.value(key, wanted).dump(),
              ", but Gpt computes only ", wanted.dump());
    };
    demand("model_type", "gpt2");
    if (config.value("activation_function", "") != "gelu_pytorch_tanh") demand("activation_function", "gelu_new");
    demand("scale_attn_weights", true);
    demand("scale_attn_by_inverse_layer_idx", false);
    return {.vocabulary = config.at("vocab_size"),
            .context = config.at("n_positions"),
            .width = config.at("n_embd"),
            .layers = config.at("n_layer"),
            .heads = config.at("n_head"),
            .dropout = config.value("resid_pdrop", 0.1),
            .eps = config.value("layer_norm_epsilon", 1e-5)};
  } catch (const nlohmann::json::exception& error) {
    kit::fail(file.native(), " is not the configuration of a GPT-2: ", error.what());
  }
}

/// Fills `model`, in whatever layout it has, as `io::load` does: every rank calls it and reads only its own part, and
/// after a mismatch nothing has changed. `path` is the folder or its safetensors file.
template <DevicePolicy D, FloatDtype T, nn::Strategy S>
void load_gpt2(const std::filesystem::path& path, const Gpt<D, T, S>& model) {
  io::Tensors tensors(model);
  tensors.add("lm_head.weight", model.token_embedding.weight);  // Some files repeat it.
  io::load([&] { return gpt_parts::as_gpt(io::Reader(path)); }, tensors,
           {.skip = {"h.*.attn.bias", "h.*.attn.masked_bias"}});  // The causal mask.
}

/// `io::save_lora` under the names that GPT-2 has in `transformers`, so that PEFT loads the folder. For
/// `io::load_lora`, save with `io::save_lora` itself.
template <DevicePolicy D, FloatDtype T, nn::Strategy S>
void save_gpt2_lora(const std::filesystem::path& folder, const Gpt<D, T, S>& model,
                    const io::SaveLoraOptions& options = {}) {
  io::Adapters adapters;
  for (int i = 0; const GptBlock<D, T, S>& block : model.blocks) {
    const std::string prefix = "transformer.h." + std::to_string(i++);
    const auto add = [&](const char* name, const auto& layer) {
      if (layer.adapter()) adapters.add(prefix + name, *layer.lora_a, *layer.lora_b, *layer.adapter());
    };
    gpt_parts::add_joined_adapter(adapters, prefix + ".attn.c_attn", block, model.stages().all());
    add(".attn.c_proj", block.attention_output);
    add(".mlp.c_fc", block.mlp_input);
    add(".mlp.c_proj", block.mlp_output);
  }
  io::save_lora(folder, adapters, options);
}

}  // namespace tessera::models
