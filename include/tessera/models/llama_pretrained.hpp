#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include <tessera/io/load.hpp>
#include <tessera/io/save.hpp>
#include <tessera/io/write_text.hpp>
#include <tessera/models/llama.hpp>
#include <tessera/models/llama_config.hpp>
#include <tessera/nn/lora.hpp>
#include <tessera/nn/skip_init.hpp>

// `Llama` from and to a folder in Hugging Face's format. Link `tessera::io`.

namespace tessera::models {

/// \cond
template <DevicePolicy D, FloatDtype T, nn::Strategy S>
auto Llama<D, T, S>::from_pretrained(const nn::StagesFor<S>& stages, const std::filesystem::path& folder) {
  const auto has = [&](const std::string& name) {
    return exists(folder / name) || exists(folder / (name + ".index.json"));
  };
  require(has("model.safetensors") || !has("pytorch_model.bin"), "from_pretrained: ", folder.native(),
          " has its weights only as pytorch_model.bin. To convert them, run ",
          "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder) in Python");
  Llama model = nn::skip_init([&] { return Llama(stages, llama_options(folder)); });
  io::Tensors tensors(model);
  if (!model.lm_head) tensors.add("lm_head.weight", model.embed_tokens.weight);  // Some files repeat it.
  io::load(folder, tensors, {.skip = {"*.rotary_emb.inv_freq"}});
  model.eval();
  return model;
}

template <DevicePolicy D, FloatDtype T, nn::Strategy S>
auto Llama<D, T, S>::save_pretrained(const std::filesystem::path& folder,
                                     std::optional<std::int64_t> max_shard_bytes) const {
  require(nn::lora_parameters(*this).size() == 0,
          "save_pretrained: the model has adapters. Call nn::merge_lora first, ",
          "or save them alone with io::save_lora");
  nlohmann::json config = llama_parts::config_of(options_);
  config["dtype"] = config["torch_dtype"] = std::same_as<T, BFloat16> ? "bfloat16"
                                            : sizeof(T) == 2          ? "float16"
                                            : sizeof(T) == 4          ? "float32"
                                                                      : "float64";
  const std::filesystem::path single = folder / "model.safetensors", index = folder / "model.safetensors.index.json";
  const bool indexed = max_shard_bytes || exists(index);
  require(!indexed || !exists(single), "save_pretrained: transformers would go on reading ", single.native(),
          ", and not the new files. Remove it, or save to another folder");
  io::save(indexed ? index : single, *this, {.max_shard_bytes = max_shard_bytes});
  io::write_text(folder / "config.json", config.dump(2) + '\n');
}
/// \endcond

/// The tokens that end a text, for `GenerateOptions::stop_tokens`: the `eos_token_id` of `folder`'s
/// generation_config.json, or else of its config.json. It serves for GPT-2 too.
inline std::vector<std::int64_t> stop_tokens(const std::filesystem::path& folder) {
  std::vector<std::int64_t> tokens;
  for (const std::filesystem::path& file : {folder / "generation_config.json", folder / "config.json"}) {
    if (!tokens.empty() || (file.filename() != "config.json" && !exists(file))) continue;
    llama_parts::Settings config(llama_parts::read_json(file), file.native());
    for (const nlohmann::json& token : config.take<nlohmann::json>("eos_token_id").value_or(nlohmann::json())) {
      require(token.is_number_unsigned(), file.native(), ": eos_token_id has ", token.dump(), ". Give token ids");
      tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace tessera::models
