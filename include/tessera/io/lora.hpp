#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tessera/io/load.hpp>
#include <tessera/io/read_text.hpp>
#include <tessera/io/save.hpp>
#include <tessera/io/write_text.hpp>
#include <tessera/nn/lora.hpp>

// LoRA's adapters in a folder of PEFT's: adapter_config.json and adapter_model.safetensors.

namespace tessera {
namespace detail {

inline constexpr const char* peft_prefix = "base_model.model.";
inline constexpr const char* peft_config = "adapter_config.json";
inline constexpr const char* peft_tensors = "adapter_model.safetensors";

/// Whether a setting leaves what an adapter computes as it is, or is one that we read.
inline bool is_plain_lora(const std::string& key, const nlohmann::json& value) {
  if (key == "peft_type") return value == "LORA";
  // The others change the model's own weights.
  if (key == "init_lora_weights") return value.is_boolean() || value == "gaussian" || value == "orthogonal";
  for (const char* known :
       {"r", "lora_alpha", "lora_dropout", "alpha_pattern", "rank_pattern", "use_rslora", "target_modules",
        "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type", "inference_mode",
        "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"})
    if (key == known) return true;
  return value.empty() || value == false || value == "none";
}

/// The options of the adapter of `layer`, whose factors have `rank`.
inline nn::LoraOptions peft_options(const nlohmann::json& config, const AdaptableLayer& layer, std::int64_t rank) {
  nn::LoraOptions options{rank, config.value("lora_alpha", 8.0), config.value("lora_dropout", 0.0)};
  const nlohmann::json alphas = config.value("alpha_pattern", nlohmann::json());
  for (const auto& each : alphas.items()) {
    require(each.key().find_first_of("^$*+?|\\()[]{}") == std::string::npos, "alpha_pattern has the expression \"",
            each.key(), "\". Write out the names that it matches");
    if (layer.is_named(each.key())) options.alpha = each.value();
  }
  if (config.value("use_rslora", false)) options.alpha *= std::sqrt(static_cast<double>(rank));
  return options;
}

inline nlohmann::json read_peft_config(const std::filesystem::path& file) {
  nlohmann::json config = nlohmann::json::parse(io::read_text(file));
  for (const auto& each : config.items())
    require(is_plain_lora(each.key(), each.value()), file.native(), ": ", each.key(), " is ", each.value().dump(),
            ", which is not implemented. Merge this adapter with PEFT, and load the merged model");
  return config;
}

template <class D>
io::Tensors peft_factors(const nn::Module<D>& model) {
  io::Tensors factors;
  for (const NamedTensor<D>& each : model.tensors())
    if (is_lora_factor(each)) factors.add("base_model.model", each);
  return factors;
}

}  // namespace detail

namespace io {

/// For `save_lora`.
struct SaveLoraOptions {
  std::string base_model{};  ///< Its name or folder, by which PEFT's `AutoPeftModel` finds it.
  std::string task_type{};   ///< As PEFT names it, such as "CAUSAL_LM".
};

/// What `save_lora` takes: those of a model, or factors under the names that their layers have in PyTorch.
class Adapters {
 public:
  Adapters() = default;
  /// Of all the `nn::LoraLinear` layers that have one.
  template <DevicePolicy D>
  Adapters(const nn::Module<D>& model) : tensors_(detail::peft_factors(model)) {
    for (const detail::AdaptableLayer& each : detail::adaptable_layers(model))
      if (each.layer->adapter()) layers_.emplace_back(each.name, *each.layer->adapter());
  }

  /// `a` is [rank, in_features], and `b` [out_features, rank].
  template <AnyTensor A, AnyTensor B>
  void add(const std::string& layer, const A& a, const B& b, const nn::LoraOptions& options) {
    layers_.emplace_back(layer, options);
    tensors_.add(detail::peft_prefix + layer + ".lora_A.weight", a);
    tensors_.add(detail::peft_prefix + layer + ".lora_B.weight", b);
  }

 private:
  friend void save_lora(const std::filesystem::path& folder, const Adapters& adapters, const SaveLoraOptions& options);

  std::vector<std::pair<std::string, nn::LoraOptions>> layers_;
  Tensors tensors_;
};

/// Writes a folder that `load_lora` and PEFT's `PeftModel.from_pretrained` read. Every rank calls it. PEFT has one
/// dropout for all layers, which is the first's.
inline void save_lora(const std::filesystem::path& folder, const Adapters& adapters,
                      const SaveLoraOptions& options = {}) {
  require(!adapters.layers_.empty(),
          "save_lora: there are no adapters. Call nn::add_lora first, and save before "
          "nn::merge_lora");
  const nn::LoraOptions& first = adapters.layers_[0].second;
  nlohmann::json config{{"peft_type", "LORA"}, {"r", first.rank}, {"lora_alpha", first.alpha}};
  config["lora_dropout"] = first.dropout;
  if (!options.base_model.empty()) config["base_model_name_or_path"] = options.base_model;
  if (!options.task_type.empty()) config["task_type"] = options.task_type;
  for (const auto& [name, each] : adapters.layers_) {
    config["target_modules"].push_back(name);
    if (each.rank != first.rank) config["rank_pattern"][name] = each.rank;
    if (each.alpha != first.alpha) config["alpha_pattern"][name] = each.alpha;
  }
  save(folder / detail::peft_tensors, adapters.tensors_);
  write_text(folder / detail::peft_config, config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

/// Gives `model`, which has no adapters yet, those of a folder that `save_lora` or PEFT wrote, and freezes its other
/// parameters. Every rank calls it. After an error the model is as it was.
template <DevicePolicy D>
void load_lora(const std::filesystem::path& folder, nn::Module<D>& model) {
  const detail::List<detail::AdaptableLayer> layers = detail::adaptable_layers(model);
  for (const detail::AdaptableLayer& each : layers)
    require(!each.layer->adapter(), "load_lora: \"", each.name, "\" has an adapter already. Call nn::merge_lora first");
  try {
    std::optional<Reader> file;
    detail::AllRanks("io::load_lora").run([&] {
      file.emplace(folder / detail::peft_tensors);
      try {
        const nlohmann::json config = detail::read_peft_config(folder / detail::peft_config);
        for (const detail::AdaptableLayer& each : layers) {
          const std::string a = detail::peft_prefix + each.name + ".lora_A.weight";
          if (file->contains(a) && !(*file)[a].shape().empty() && !each.layer->adapter())
            each.layer->add_adapter(detail::peft_options(config, each, (*file)[a].shape()[0]));
        }
      } catch (const nlohmann::json::exception& error) {
        detail::fail((folder / detail::peft_config).native(),
                     " is not the configuration of an adapter: ", error.what());
      }
    });
    load(*file, detail::peft_factors(model));
  } catch (...) {
    for (const detail::AdaptableLayer& each : layers) each.layer->remove_adapter();
    throw;
  }
  detail::freeze_all_but_adapters(model);
}

}  // namespace io
}  // namespace tessera
