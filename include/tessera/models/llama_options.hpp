#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/ops/rotary_embedding.hpp>

namespace tessera::models {

/// The default sizes are those of Llama 2 with 7 billion parameters.
struct LlamaOptions {
  std::int64_t vocabulary = 32000;  ///< Tokens are numbered from 0 up to this.
  std::int64_t context = 4096;      ///< The most tokens of a sequence.
  std::int64_t width = 4096;        ///< The features of a token.
  std::int64_t hidden = 11008;      ///< The features within a block's perceptron.
  std::int64_t layers = 32;         ///< Blocks: at least one for each stage.
  std::int64_t heads = 32;          ///< Of the queries, in each block.
  std::int64_t key_heads = 0;       ///< Of the keys and values: a divisor of `heads`, or 0 for as many.
  std::int64_t depth = 0;           ///< The features of a head, or 0 for `width / heads`.
  double eps = 1e-5;                ///< Of the norms.
  RotaryOptions rotary{};           ///< Of the queries and keys.
  /// A token sees only so many last tokens, itself included, as in Mistral.
  std::optional<std::int64_t> window{};
  std::int64_t layers_without_window = 0;  ///< So many first blocks see all tokens even so, as in Qwen 2.
  bool query_key_value_bias = false;       ///< Qwen 2 has them.
  bool attention_output_bias = false;      ///< Of `o_proj`.
  bool mlp_bias = false;                   ///< Of all three layers of a perceptron.
  bool tied = false;                       ///< Whether the output layer is the token embedding's weight.
  double attention_dropout = 0;            ///< Of the attention weights, while training.
  bool recompute = false;                  ///< Keep only each block's input, and run the block again in backward.
  /// A JSON object with the settings of a config.json that the model has no use for, such as `eos_token_id`.
  /// `save_pretrained` writes them back.
  std::string other_settings = "{}";
};

/// \cond
namespace llama_parts {

/// With `key_heads` and `depth` filled in.
inline LlamaOptions completed(LlamaOptions options) {
  LlamaOptions& o = options;
  require(o.vocabulary > 0 && o.context > 0 && o.width > 0 && o.hidden > 0 && o.layers > 0 && o.heads > 0,
          "Llama: the vocabulary is ", o.vocabulary, ", the context ", o.context, ", the width ", o.width,
          ", the hidden features ", o.hidden, ", the layers ", o.layers, " and the heads ", o.heads,
          ". Give 1 or more for each");
  if (o.key_heads == 0) o.key_heads = o.heads;
  require(o.key_heads > 0 && o.heads % o.key_heads == 0, "Llama: ", o.heads, " heads cannot share ", o.key_heads,
          " key heads equally. Give a divisor");
  require(o.depth != 0 || o.width % o.heads == 0, "Llama: a width of ", o.width, " does not make ", o.heads,
          " equal heads. Give a multiple, or a depth");
  if (o.depth == 0) o.depth = o.width / o.heads;
  require(o.depth > 0 && o.depth % 2 == 0, "Llama: a head has ", o.depth,
          " features, which rotary embeddings cannot pair. Give an even depth");
  require(o.window.value_or(1) > 0, "Llama: the window is ", o.window.value_or(1), ". Give 1 or more, or none");
  require(o.attention_dropout >= 0 && o.attention_dropout <= 1, "Llama: attention_dropout is ", o.attention_dropout,
          ". Give a chance from 0 to 1");
  return options;
}

/// The multiplications for each token, over the width. The output layer counts with the last block.
inline std::vector<double> block_costs(const LlamaOptions& o) {
  const std::int64_t block = 2 * (o.heads + o.key_heads) * o.depth + 3 * o.hidden;
  std::vector<double> costs(static_cast<std::size_t>(o.layers), static_cast<double>(block));
  costs.back() += static_cast<double>(o.vocabulary);
  return costs;
}

}  // namespace llama_parts
/// \endcond

}  // namespace tessera::models
