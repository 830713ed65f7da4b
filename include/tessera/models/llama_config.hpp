#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/io/read_text.hpp>
#include <tessera/io/rename.hpp>
#include <tessera/models/llama_options.hpp>

// Between `LlamaOptions` and Hugging Face's config.json. Link `tessera::io`.

namespace tessera::models {

/// \cond
namespace llama_parts {

/// A JSON object from which settings are taken one by one, so that what is left over is what nothing has read.
class Settings {
 public:
  /// Errors start with `where`.
  Settings(nlohmann::json values, std::string where) : values_(std::move(values)), where_(std::move(where)) {
    require(values_.is_object(), where_, " is not a JSON object");
  }

  [[nodiscard]] bool has(const char* key) const { return values_.contains(key); }
  [[nodiscard]] const nlohmann::json& left() const { return values_; }

  /// Nothing if it is missing or null.
  template <class Value>
  std::optional<Value> take(const char* key) {
    const nlohmann::json value = values_.value(key, nlohmann::json());
    values_.erase(key);
    if (value.is_null()) return std::nullopt;
    const auto check = [&](bool fits, const char* kind) {
      require(fits, where_, ": ", key, " is ", value.dump(), ". Give ", kind);
    };
    if constexpr (std::same_as<Value, bool>) check(value.is_boolean(), "true or false");
    if constexpr (std::same_as<Value, double>) check(value.is_number() && value >= 0, "a number from 0 up");
    if constexpr (std::same_as<Value, std::string>) check(value.is_string(), "a string");
    if constexpr (std::same_as<Value, std::int64_t>)
      check(value.is_number_unsigned() && value < 1 << 30, "a whole number from 0 up to 2^30");
    return value.get<Value>();
  }

  template <class Value>
  Value need(const char* key) {
    const std::optional<Value> value = take<Value>(key);
    require(value.has_value(), where_, " lacks ", key, ". Use the config.json that came with the weights");
    return *value;
  }

  /// It is one of `known`, and by default the first.
  std::string choose(const char* key, std::initializer_list<std::string> known) {
    const std::string value = take<std::string>(key).value_or(*known.begin());
    require(std::count(known.begin(), known.end(), value) > 0, where_, ": ", key, " is \"", value,
            "\", but Llama implements only ", nlohmann::json(known).dump());
    return value;
  }

  /// Refuses what is left, unless it is switched off or matches one of `harmless`.
  void refuse_the_rest(std::initializer_list<std::string_view> harmless) const {
    for (const auto& each : values_.items()) {
      const auto is_it = [&](std::string_view pattern) { return io::matches(pattern, each.key()); };
      const bool off = each.value().is_null() || each.value() == false || each.value() == nlohmann::json::object();
      require(off || std::any_of(harmless.begin(), harmless.end(), is_it), where_, ": ", each.key(), " is ",
              each.value().dump(), ", which Llama does not implement. If the model computes the same without it, ",
              "remove it from the file");
    }
  }

  /// Takes the object `key`, which may be missing.
  Settings within(const char* key) {
    return {take<nlohmann::json>(key).value_or(nlohmann::json::object()), where_ + ": " + key};
  }

  [[nodiscard]] const std::string& where() const { return where_; }

 private:
  nlohmann::json values_;
  std::string where_;
};

/// Before version 5, `transformers` kept `rope_theta` beside `rope_scaling`. Now both are in `rope_parameters`.
inline RotaryOptions take_rotary(Settings& config) {
  RotaryOptions rotary{.theta = config.take<double>("rope_theta").value_or(10000)};
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    Settings rope = config.within(key);
    rotary.theta = rope.take<double>("rope_theta").value_or(rotary.theta);
    const std::string old_name = rope.choose("type", {"default", "llama3"});
    if ((rope.has("rope_type") ? rope.choose("rope_type", {"default", "llama3"}) : old_name) == "llama3")
      rotary.scaling = {rope.need<double>("factor"), rope.need<double>("low_freq_factor"),
                        rope.need<double>("high_freq_factor"),
                        rope.need<std::int64_t>("original_max_position_embeddings")};
    if (rope.left().value("partial_rotary_factor", nlohmann::json()) == 1) rope.take<double>("partial_rotary_factor");
    rope.refuse_the_rest({});
  }
  return rotary;
}

inline nlohmann::json layer_types(const LlamaOptions& options) {
  nlohmann::json types;
  for (std::int64_t i = 0; i < options.layers; ++i)
    types.push_back(options.window && i >= options.layers_without_window ? "sliding_attention" : "full_attention");
  return types;
}

inline void take_window(Settings& config, const std::string& family, LlamaOptions& options) {
  if (family != "llama")
    options.window = config.has("sliding_window") ? config.take<std::int64_t>("sliding_window") : 4096;
  if (family == "qwen2") {
    options.layers_without_window = config.take<std::int64_t>("max_window_layers").value_or(28);
    if (!config.take<bool>("use_sliding_window").value_or(false)) options.window.reset();
  }
  const auto types = config.take<nlohmann::json>("layer_types");
  if (types && family == "qwen2")
    options.layers_without_window = std::count(types->begin(), types->end(), "full_attention");
  require(!types || *types == layer_types(options), config.where(), ": layer_types is ", types.value_or(0).dump(),
          ", but Llama implements only full_attention in the first layers, and in the others the sliding_window");
  if (options.layers_without_window >= options.layers) options.window.reset();
  if (!options.window) options.layers_without_window = 0;
}

/// The config.json of the first of the three families that can express `given`.
inline nlohmann::json config_of(const LlamaOptions& given) {
  const LlamaOptions o = completed(given);
  nlohmann::json config = nlohmann::json::parse(o.other_settings, nullptr, false);
  require(config.is_object(), "save_pretrained: other_settings is ", o.other_settings, ". Give a JSON object");
  const bool was_mistral = config.value("model_type", nlohmann::json()) == "mistral";
  const bool other_biases = o.attention_output_bias || o.mlp_bias;
  const nlohmann::json window = o.window ? nlohmann::json(*o.window) : nlohmann::json();
  if ((o.window || was_mistral) && o.layers_without_window == 0 && !o.query_key_value_bias && !other_biases) {
    config.update({{"model_type", "mistral"}, {"architectures", {"MistralForCausalLM"}}, {"sliding_window", window}});
  } else if (!o.window && o.query_key_value_bias == o.attention_output_bias) {
    config.update({{"model_type", "llama"},
                   {"architectures", {"LlamaForCausalLM"}},
                   {"attention_bias", o.query_key_value_bias},
                   {"mlp_bias", o.mlp_bias}});
  } else {
    require(o.query_key_value_bias && !other_biases,
            "save_pretrained: no Llama, Mistral or Qwen 2 of transformers has ",
            "these biases with this window. Save the weights with io::save");
    config.update({{"model_type", "qwen2"},
                   {"architectures", {"Qwen2ForCausalLM"}},
                   {"sliding_window", window},
                   {"use_sliding_window", o.window.has_value()},
                   {"max_window_layers", o.layers_without_window}});
  }
  require(!o.rotary.interleaved, "save_pretrained: transformers has no interleaved rotary embeddings for this model. ",
          "Save the weights with io::save");
  config.update({{"vocab_size", o.vocabulary},
                 {"max_position_embeddings", o.context},
                 {"hidden_size", o.width},
                 {"intermediate_size", o.hidden},
                 {"num_hidden_layers", o.layers},
                 {"num_attention_heads", o.heads},
                 {"num_key_value_heads", o.key_heads},
                 {"head_dim", o.depth},
                 {"rms_norm_eps", o.eps},
                 {"hidden_act", "silu"},
                 {"rope_theta", o.rotary.theta},
                 {"tie_word_embeddings", o.tied},
                 {"attention_dropout", o.attention_dropout}});
  if (const auto& scaling = o.rotary.scaling)
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", scaling->factor},
                              {"low_freq_factor", scaling->low_freq_factor},
                              {"high_freq_factor", scaling->high_freq_factor},
                              {"original_max_position_embeddings", scaling->original_max_position_embeddings}};
  return config;
}

inline nlohmann::json read_json(const std::filesystem::path& file) {
  try {
    return nlohmann::json::parse(io::read_text(file));
  } catch (const nlohmann::json::exception& error) {
    kit::fail(file.native(), " is not JSON: ", error.what());
  }
}

}  // namespace llama_parts
/// \endcond

/// The options in `folder`'s config.json, whose `model_type` is "llama", "mistral" or "qwen2". What it leaves out is as
/// in `transformers`. A setting that `Llama` does not implement is an error that names it.
inline LlamaOptions llama_options(const std::filesystem::path& folder) {
  using Count = std::int64_t;
  const std::filesystem::path file = folder / "config.json";
  llama_parts::Settings config(llama_parts::read_json(file), file.native());
  const std::string family = config.choose("model_type", {"llama", "mistral", "qwen2"});
  const bool llama = family == "llama", mistral = family == "mistral";
  config.choose("hidden_act", {"silu", "swish"});
  for (const nlohmann::json& name : config.take<nlohmann::json>("architectures").value_or(nlohmann::json()))
    require(io::matches("*ForCausalLM\"", name.dump()), file.native(), ": architectures has ", name.dump(),
            ", but Llama is a language model. Use one whose name ends in ForCausalLM");
  const Count default_key_heads = llama || config.has("num_key_value_heads") ? 0 : mistral ? 8 : 32;
  const bool attention_bias = llama && config.take<bool>("attention_bias").value_or(false);
  LlamaOptions options{.vocabulary = config.need<Count>("vocab_size"),
                       .context = config.take<Count>("max_position_embeddings")
                                      .value_or(llama     ? 2048
                                                : mistral ? 131072
                                                          : 32768),
                       .width = config.need<Count>("hidden_size"),
                       .hidden = config.need<Count>("intermediate_size"),
                       .layers = config.need<Count>("num_hidden_layers"),
                       .heads = config.need<Count>("num_attention_heads"),
                       .key_heads = config.take<Count>("num_key_value_heads").value_or(default_key_heads),
                       .depth = config.take<Count>("head_dim").value_or(0),
                       .eps = config.take<double>("rms_norm_eps").value_or(1e-6),
                       .rotary = llama_parts::take_rotary(config),
                       .query_key_value_bias = attention_bias || family == "qwen2",
                       .attention_output_bias = attention_bias,
                       .mlp_bias = llama && config.take<bool>("mlp_bias").value_or(false),
                       .tied = config.take<bool>("tie_word_embeddings").value_or(false),
                       .attention_dropout = config.take<double>("attention_dropout").value_or(0)};
  llama_parts::take_window(config, family, options);
  if (config.left().value("partial_rotary_factor", nlohmann::json()) == 1) config.take<double>("partial_rotary_factor");
  // Names, records of how the file was made, and defaults for training or for generating.
  config.refuse_the_rest({"_*",
                          "*_token_id",
                          "*_version",
                          "*dtype",
                          "transformers.js_config",
                          "unsloth_*",
                          "is_llama_config",
                          "use_cache",
                          "initializer_range",
                          "pretraining_tp",
                          "return_dict",
                          "output_*s",
                          "id2label",
                          "label2id",
                          "tokenizer_class",
                          "gradient_checkpointing",
                          "attn_implementation",
                          "max_length",
                          "max_sequence_length",
                          "do_sample",
                          "temperature",
                          "top_k",
                          "top_p",
                          "typical_p",
                          "min_length",
                          "*_penalty",
                          "*no_repeat_ngram_size",
                          "num_beam*",
                          "num_return_sequences",
                          "cache_implementation",
                          "chunk_size_feed_forward"});
  nlohmann::json others = config.left();
  others["model_type"] = family;
  options.other_settings = others.dump();
  return llama_parts::completed(options);
}

}  // namespace tessera::models
