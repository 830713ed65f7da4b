#pragma once

#include <array>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/device/cpu/cpu.hpp>
#include <tessera/models/key_value_cache.hpp>
#include <tessera/nn/embedding.hpp>
#include <tessera/nn/layer_norm.hpp>
#include <tessera/nn/lora_linear.hpp>
#include <tessera/nn/transformer.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/attention.hpp>
#include <tessera/ops/cast.hpp>
#include <tessera/ops/cross_entropy.hpp>
#include <tessera/ops/dropout.hpp>
#include <tessera/ops/gelu.hpp>
#include <tessera/ops/linear_cross_entropy.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/parallel/strategy.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/recompute.hpp>
#include <tessera/tensor/reuse.hpp>

// GPT-2 (Radford et al., 2019), written once for every strategy: a strategy only says how the weights and the batch
// lie.
//
// Under tensor parallelism each pair of layers ends in a partial sum, which `to_global` all-reduces. The gradient of
// that conversion is an all-reduce too, and nothing else in a block communicates. That is Megatron-LM's scheme.

namespace tessera::models {

/// The defaults are those of the smallest GPT-2.
struct GptOptions {
  std::int64_t vocabulary = 50257;  ///< Tokens are numbered from 0 up to this.
  std::int64_t context = 1024;      ///< The most tokens of a sequence.
  std::int64_t width = 768;         ///< The features of a token: a multiple of the heads.
  std::int64_t layers = 12;         ///< Blocks: at least one for each stage.
  std::int64_t heads = 12;          ///< Of attention, in each block.
  double dropout = 0;  ///< Of the embeddings, the attention weights and each branch of a block, while training.
  double eps = 1e-5;   ///< Of the layer norms.
  /// Keep only each block's input, and run the block again in backward.
  bool recompute = false;
};

/// \cond
namespace gpt_parts {

inline GptOptions checked_gpt_options(const GptOptions& options) {
  const auto& [vocabulary, context, width, layers, heads, dropout, eps, recompute] = options;
  require(vocabulary > 0 && context > 0 && width > 0 && layers > 0 && heads > 0, "Gpt: the vocabulary is ", vocabulary,
          ", the context ", context, ", the width ", width, ", the layers ", layers, " and the heads ", heads,
          ". Give 1 or more for each");
  require(width % heads == 0, "Gpt: a width of ", width, " does not make ", heads, " equal heads. Give a multiple");
  require(dropout >= 0 && dropout <= 1, "Gpt: dropout is ", dropout, ". Give a chance from 0 to 1");
  return options;
}

/// Whether ranks compute with their own part of a `weight`, which they do where the `samples` are not split.
constexpr bool is_used_in_parts(const MeshSbp& weight, const MeshSbp& samples) {
  return (kit::axes_splitting(weight, ~kit::AxisSet{0}) & kit::broadcast_axes(samples)) != 0;
}

/// The multiplications for each token, over the width. The output layer counts with the last block.
inline std::vector<double> block_costs(const GptOptions& options) {
  std::vector<double> costs(static_cast<std::size_t>(options.layers),
                            static_cast<double>(12 * options.width + options.context));
  costs.back() += static_cast<double>(options.vocabulary);
  return costs;
}

inline constexpr double gpt_std = 0.02;

/// For each token, its position in its sequence.
template <class D>
struct Positions {
  using Tokens = Shard<D, std::int64_t, Contiguous<2>>;
  static constexpr std::string_view name = "positions";
  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({2}); }
  static Shape<2> shape(const Shape<2>& tokens) { return tokens; }
  static void forward(const OpContext& /*context*/, Tokens& y, const Tokens& /*tokens*/) {
    kit::copy_into(y, y.positions(axis_set(1)));
  }
};

}  // namespace gpt_parts
/// \endcond

/// Causal self-attention, then a two-layer perceptron; each reads a layer norm of `x` and adds to it.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class GptBlock : public nn::ParallelModule<D, S> {
  using Batch = typename S::Batch;
  using Norm = nn::LayerNorm<D, T, typename S::Weight>;
  using Column = nn::LoraLinear<D, T, typename S::Column>;
  using Row = nn::LoraLinear<D, T, typename S::Row>;
  using Cached = typename KeyValueCache<D, T, S>::Activations;

  GptOptions options_;

 public:
  /// [batch, tokens, width].
  using Activations = Tensor<D, T, Contiguous<3>, Batch>;

  Norm attention_norm;   ///< GPT-2's `ln_1`.
  Column query;          ///< The first third of `attn.c_attn`.
  Column key;            ///< The second.
  Column value;          ///< The third.
  Row attention_output;  ///< `attn.c_proj`.
  Norm mlp_norm;         ///< `ln_2`.
  Column mlp_input;      ///< `mlp.c_fc`, to four times the width.
  Row mlp_output;        ///< `mlp.c_proj`.

  /// With GPT-2's initial weights, whose scale depends on `options.layers`.
  GptBlock(const PlacementFor<Batch>& placement, const GptOptions& options)
      : options_(gpt_parts::checked_gpt_options(options)),
        attention_norm(placement, options.width, {.eps = options.eps}),
        query(placement, options.width, options.width, whole_heads(0)),
        key(placement, options.width, options.width, whole_heads(0)),
        value(placement, options.width, options.width, whole_heads(0)),
        attention_output(placement, options.width, options.width, whole_heads(1)),
        mlp_norm(placement, options.width, {.eps = options.eps}),
        mlp_input(placement, options.width, 4 * options.width),
        mlp_output(placement, 4 * options.width, options.width) {
    for (Column* layer : std::array{&query, &key, &value, &mlp_input}) initialise(*layer, gpt_parts::gpt_std);
    // The branches of all blocks add up.
    for (Row* layer : std::array{&attention_output, &mlp_output})
      initialise(*layer, gpt_parts::gpt_std / std::sqrt(static_cast<double>(2 * options.layers)));
  }

  void describe(nn::Members<D>& members) const override {
    members.child("attention_norm", attention_norm);
    members.child("query", query);
    members.child("key", key);
    members.child("value", value);
    members.child("attention_output", attention_output);
    members.child("mlp_norm", mlp_norm);
    members.child("mlp_input", mlp_input);
    members.child("mlp_output", mlp_output);
  }

  /// `x` lies on this block's placement.
  Activations operator()(const Activations& x) const { return forward(x); }
  /// The same code for `plan_of`.
  template <PlaceholderFor<Activations> X>
  auto operator()(const X& x) const {
    return forward(x);
  }

  /// For tokens that continue a cache, without dropout.
  Cached operator()(const Cached& x, CachePass<D, T, S>& pass) const {
    const Cached input = attention_norm(x);
    const auto q = query(input), k = key(input), v = value(input);
    const auto attended = attention_output(pass.attend(q, k, v, options_.heads));
    const auto [mixed, normed] = mlp_norm(x, to_global<nn::SamplesOf<S>>(attended));
    return mixed + to_global<nn::SamplesOf<S>>(nn::gelu_mlp<GeluForm::tanh>(normed, mlp_input, mlp_output));
  }

 private:
  [[nodiscard]] nn::LinearOptions whole_heads(int axis) const {
    const bool splits_heads = gpt_parts::is_used_in_parts(S::Column::value, nn::SamplesOf<S>::value);
    return {.split_multiple = splits_heads ? options_.width / options_.heads : 1, .split_multiple_axis = axis};
  }

  static void initialise(auto& layer, double std) {
    nn::init::normal_(layer.weight, {.std = std});
    nn::init::constant_(*layer.bias, 0);
  }

  [[nodiscard]] auto forward(const AnyTensor auto& x) const {
    const double p = this->is_training() ? options_.dropout : 0;
    const auto [mixed, normed] = mlp_norm(x, dropout(to_global<Batch>(attend(attention_norm(reuse(x)), p)), p));
    const auto branch = nn::gelu_mlp<GeluForm::tanh>(nn::for_columns<S>(normed), mlp_input, mlp_output);
    return reuse(mixed) + dropout(to_global<Batch>(branch), p);
  }

  [[nodiscard]] auto attend(const AnyTensor auto& x, double p) const {
    return attention_output(nn::self_attention(nn::for_columns<S>(x), query, key, value, options_.heads,
                                               {.dropout_p = p, .is_causal = true}));
  }
};

/// The language model. Its output layer is the token embedding's weight. Every rank makes every call.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class Gpt : public nn::ParallelModule<D, S> {
  using Batch = typename S::Batch;
  using Table = nn::Embedding<D, T, typename S::Column>;

  GptOptions options_;
  nn::StagesFor<S> stages_;

 public:
  /// [batch, tokens]. Other global SBPs are converted. In a pipeline, tokens lie on the first stage and labels on the
  /// last, or both are `Broadcast` on all ranks.
  using Tokens = Tensor<D, std::int64_t, Contiguous<2>, Batch>;
  /// [batch, tokens, width].
  using Activations = typename GptBlock<D, T, S>::Activations;
  /// [batch, tokens, vocabulary], on the last stage. Under tensor parallelism the vocabulary is split.
  using Logits =
      decltype(linear(nn::for_columns<S>(std::declval<Activations>()), std::declval<typename Table::Weight>()));
  /// A scalar on the last stage. Read it with `item(to_global<Broadcast>(loss, all))`.
  using Loss = decltype(linear_cross_entropy(nn::for_columns<S>(std::declval<Activations>()),
                                             std::declval<typename Table::Weight>(),
                                             nn::for_columns<S>(std::declval<Tokens>())));

  /// What `make_cache` gives.
  using Cache = KeyValueCache<D, T, S>;

  Table token_embedding;                               ///< GPT-2's `wte`, on the first and the last stage.
  Table position_embedding;                            ///< `wpe`, on the first stage.
  std::vector<GptBlock<D, T, S>> blocks;               ///< `h`, dealt to the stages by cost.
  nn::LayerNorm<D, T, typename S::Weight> final_norm;  ///< `ln_f`, on the last stage.

  /// `stages` may be a placement, or `S::place(world)`.
  Gpt(const nn::StagesFor<S>& stages, const GptOptions& options)
      : options_(gpt_parts::checked_gpt_options(options)),
        stages_(stages),
        token_embedding(stages.ends(), options.vocabulary, options.width),
        position_embedding(stages.first(), options.context, options.width),
        final_norm(stages.last(), options.width, {.eps = options.eps}) {
    for (Table* table : std::array{&token_embedding, &position_embedding})
      nn::init::normal_(table->weight, {.std = gpt_parts::gpt_std});
    blocks.reserve(static_cast<std::size_t>(options.layers));
    for (const auto& place : stages.balance(gpt_parts::block_costs(options))) blocks.emplace_back(place, options);
  }

  void describe(nn::Members<D>& members) const override {
    members.child("token_embedding", token_embedding);
    members.child("position_embedding", position_embedding);
    members.child("blocks", blocks);
    members.child("final_norm", final_norm);
  }

  /// Those that it was made with.
  [[nodiscard]] const GptOptions& options() const { return options_; }
  /// Where it lies.
  [[nodiscard]] const nn::StagesFor<S>& stages() const { return stages_; }

  /// For each position, the logits of the next token.
  template <GlobalTensor X>
  Logits operator()(const X& tokens) const {
    const auto weight = output_weight();
    return linear(nn::for_columns<S>(features(to_stage<Batch>(tokens, stages_.first()))), weight);
  }

  /// The mean cross-entropy of `labels` [batch, tokens], which are the next tokens, or -100 for none. Split logits are
  /// never gathered. The loss of a 16-bit model is `float`, and wider logits exist only a few at a time.
  template <GlobalTensor X, GlobalTensor L>
  Loss loss(const X& tokens, const L& labels) const {
    require(labels.shape() == tokens.shape(), "Gpt::loss: the tokens are ", tokens.shape(), ", but the labels ",
            labels.shape(), ". Give one label for each token");
    const auto weight = output_weight();
    const auto x = nn::for_columns<S>(features(to_stage<Batch>(tokens, stages_.first())));
    const auto next = nn::for_columns<S>(to_stage<Batch>(labels, stages_.last()));
    // Keeping 16-bit logits saves the product that would make them again in backward. Split tokens do not flatten.
    if constexpr (std::same_as<T, Wide<T>> || kit::axes_splitting(decltype(x)::Sbp::value, axis_set(1)) != 0) {
      return linear_cross_entropy(x, weight, next);
    } else {
      return cross_entropy<Reduction::mean, Wide<T>>(linear(flatten<0, 1>(x), weight), flatten(next));
    }
  }

  /// An empty cache for `batch` sequences of up to `capacity` tokens.
  [[nodiscard]] Cache make_cache(std::int64_t batch, std::int64_t capacity) const {
    Cache cache(batch, capacity);
    for (const GptBlock<D, T, S>& block : blocks)
      cache.add_layer(block.key.weight.placement(), options_.heads, options_.width / options_.heads);
    return cache;
  }

  /// Reads `more` tokens of each sequence into `cache`, and gives the logits after its last, [batch, 1, vocabulary].
  /// Those of a sequence that gets no token mean nothing. No gradients are recorded.
  auto next_logits(const Sequences& more, Cache& cache) const {
    const NoGrad no_grad;
    CachePass<D, T, S> pass(cache, more, options_.context);
    auto x = look_up(pass.tokens(stages_.first()), pass.positions(stages_.first()));
    for (const GptBlock<D, T, S>& block : blocks) x = block(to_stage(x, block.key.weight.placement()), pass);
    return linear(final_norm(pass.finish(x)), output_weight());
  }

 private:
  /// Call it before the blocks. If the last stage must fetch parts from the first, neither then waits for the other.
  [[nodiscard]] typename Table::Weight output_weight() const {
    return to_stage(token_embedding.weight, stages_.last());
  }

  /// The positions lie as the tokens do, so both lookups have one layout, and a partial sum of them is reduced once.
  template <class X>
  [[nodiscard]] WithSbp<Activations, typename X::Sbp> look_up(const X& tokens, const X& positions) const {
    const auto of_tokens = embedding(nn::for_columns<S>(tokens), to_stage(token_embedding.weight, stages_.first()));
    return to_global<typename X::Sbp>(of_tokens + position_embedding(nn::for_columns<S>(positions)));
  }

  [[nodiscard]] Activations embed(const Tokens& tokens) const {
    require(tokens.shape()[1] <= options_.context, "Gpt: the tokens ", tokens.shape(),
            " are longer than the context of ", options_.context, ". Keep the last ", options_.context,
            " of each sequence");
    const Tokens positions = apply(gpt_parts::Positions<D>{}, tokens);
    return dropout(look_up(tokens, positions), {.p = options_.dropout, .training = this->is_training()});
  }

  [[nodiscard]] Activations features(const Tokens& tokens) const {
    Activations x = embed(tokens);
    for (const GptBlock<D, T, S>& block : blocks) {
      x = to_stage(x, block.attention_norm.weight.placement());
      x = options_.recompute ? recompute(std::cref(block), x) : block(x);
    }
    return final_norm(x);
  }
};

}  // namespace tessera::models
