#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/device/cpu/cpu.hpp>
#include <tessera/models/key_value_cache.hpp>
#include <tessera/models/llama_options.hpp>
#include <tessera/nn/embedding.hpp>
#include <tessera/nn/layer_norm.hpp>
#include <tessera/nn/lora_linear.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/attention.hpp>
#include <tessera/ops/fuse.hpp>
#include <tessera/ops/linear_cross_entropy.hpp>
#include <tessera/ops/rotary_embedding.hpp>
#include <tessera/parallel/strategy.hpp>
#include <tessera/tensor/recompute.hpp>

// Llama (Touvron et al., 2023) and the models of its form, written once for every strategy. Members have the names that
// they have in Hugging Face's `transformers`, so files of weights and of adapters need no renaming.

namespace tessera::models {

/// \cond
namespace llama_parts {

struct Gate {
  static constexpr std::string_view name = "swiglu";
  template <class T>
  TESSERA_HOST_DEVICE T operator()(const T& gate, const T& x) const {
    return silu(gate) * x;
  }
};

}  // namespace llama_parts
/// \endcond

/// Causal self-attention, then a gated perceptron; each reads an RMS norm of `x` and adds to it.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class LlamaBlock : public nn::ParallelModule<D, S> {
  using Batch = typename S::Batch;
  using Norm = nn::RmsNorm<D, T, typename S::Weight>;
  using Column = nn::LoraLinear<D, T, typename S::Column>;
  using Row = nn::LoraLinear<D, T, typename S::Row>;
  using Cache = KeyValueCache<D, T, S>;

  std::int64_t heads_;
  std::int64_t key_heads_;
  RotaryOptions rotary_;
  AttentionOptions attention_;

 public:
  using Activations = Tensor<D, T, Contiguous<3>, Batch>;        ///< [batch, tokens, width].
  using Tokens = Tensor<D, std::int64_t, Contiguous<2>, Batch>;  ///< A number for each token, [batch, tokens].

  Norm input_layernorm;           ///< Before attention.
  Column q_proj;                  ///< The queries. A split keeps together the heads that share a key.
  Column k_proj;                  ///< The keys.
  Column v_proj;                  ///< The values.
  Row o_proj;                     ///< After attention.
  Norm post_attention_layernorm;  ///< Before the perceptron.
  Column gate_proj;               ///< What SiLU is applied to.
  Column up_proj;                 ///< What that is multiplied with.
  Row down_proj;                  ///< Back to the width.

  /// Block number `index` of a model. Its weights start normal with a deviation of 0.02, and its biases as zeros.
  LlamaBlock(const PlacementFor<Batch>& placement, const LlamaOptions& options, std::int64_t index = 0)
      : LlamaBlock(llama_parts::completed(options), placement, index) {}

  void describe(nn::Members<D>& members) const override {
    members.child("input_layernorm", input_layernorm);
    members.child("self_attn.q_proj", q_proj);
    members.child("self_attn.k_proj", k_proj);
    members.child("self_attn.v_proj", v_proj);
    members.child("self_attn.o_proj", o_proj);
    members.child("post_attention_layernorm", post_attention_layernorm);
    members.child("mlp.gate_proj", gate_proj);
    members.child("mlp.up_proj", up_proj);
    members.child("mlp.down_proj", down_proj);
  }

  /// Where it lies, as its inputs must.
  [[nodiscard]] PlacementFor<Batch> placement() const { return input_layernorm.weight.placement(); }

  /// With `documents`, a token sees only those of its own run of equal numbers.
  Activations operator()(const Activations& x, const std::optional<Tokens>& documents = std::nullopt) const {
    AttentionOptions options = attention_;
    if (!this->is_training()) options.dropout_p = 0;
    const auto normed = nn::for_columns<S>(input_layernorm(x));
    const auto query = rotary_embedding(q_proj(normed), heads_, rotary_);
    const auto key = rotary_embedding(k_proj(normed), key_heads_, rotary_);
    return after_attention(x,
                           multi_head_attention(query, key, v_proj(normed), heads_, options, {.documents = documents}));
  }

  /// For tokens at `positions` that continue a cache.
  typename Cache::Activations operator()(const typename Cache::Activations& x, const typename Cache::Tokens& positions,
                                         CachePass<D, T, S>& pass) const {
    const auto normed = input_layernorm(x);
    const auto query = rotary_embedding(q_proj(normed), positions, heads_, rotary_);
    const auto key = rotary_embedding(k_proj(normed), positions, key_heads_, rotary_);
    return after_attention(x, pass.attend(query, key, v_proj(normed), heads_, {.window = attention_.window}));
  }

 private:
  LlamaBlock(const LlamaOptions& o, const PlacementFor<Batch>& placement, std::int64_t index)
      : heads_(o.heads),
        key_heads_(o.key_heads),
        rotary_(o.rotary),
        attention_{.dropout_p = o.attention_dropout,
                   .is_causal = true,
                   .window = index < o.layers_without_window ? std::nullopt : o.window},
        input_layernorm(placement, o.width, {.eps = o.eps}),
        q_proj(placement, o.width, o.heads * o.depth, in_groups(0, o.query_key_value_bias, o.heads * o.depth)),
        k_proj(placement, o.width, o.key_heads * o.depth, in_groups(0, o.query_key_value_bias, o.key_heads * o.depth)),
        v_proj(placement, o.width, o.key_heads * o.depth, in_groups(0, o.query_key_value_bias, o.key_heads * o.depth)),
        o_proj(placement, o.heads * o.depth, o.width, in_groups(1, o.attention_output_bias, o.heads * o.depth)),
        post_attention_layernorm(placement, o.width, {.eps = o.eps}),
        gate_proj(placement, o.width, o.hidden, {.bias = o.mlp_bias}),
        up_proj(placement, o.width, o.hidden, {.bias = o.mlp_bias}),
        down_proj(placement, o.hidden, o.width, {.bias = o.mlp_bias}) {
    const auto initialise = [](auto& layer) {
      nn::init::normal_(layer.weight, {.std = 0.02});
      if (layer.bias) nn::init::constant_(*layer.bias, 0);
    };
    for (Column* layer : {&q_proj, &k_proj, &v_proj, &gate_proj, &up_proj}) initialise(*layer);
    for (Row* layer : {&o_proj, &down_proj}) initialise(*layer);
  }

  /// Where ranks compute with their own part of the `features` along `axis`, each part is that of whole key heads.
  [[nodiscard]] nn::LinearOptions in_groups(int axis, bool bias, std::int64_t features) const {
    constexpr bool in_parts = kit::axes_splitting(Cache::Entries::Sbp::value, axis_set(2)) != 0;
    return {.bias = bias, .split_multiple = in_parts ? features / key_heads_ : 1, .split_multiple_axis = axis};
  }

  template <class X>
  [[nodiscard]] X after_attention(const X& x, const auto& attended) const {
    const auto [mixed, normed] = post_attention_layernorm(x, to_global<typename X::Sbp>(o_proj(attended)));
    const auto input = nn::for_columns<S>(normed);
    const auto gate = gate_proj(input);
    return mixed + to_global<typename X::Sbp>(down_proj(fuse(llama_parts::Gate{}, gate, up_proj(input))));
  }
};

/// The language model of Llama 2 and 3, SmolLM2, Qwen 2 and Mistral. Every rank makes every call.
template <DevicePolicy D, FloatDtype T, nn::Strategy S = nn::DataParallel>
class Llama : public nn::ParallelModule<D, S> {
  using Batch = typename S::Batch;
  using Block = LlamaBlock<D, T, S>;
  using Table = nn::Embedding<D, T, typename S::Column>;

  LlamaOptions options_;
  nn::StagesFor<S> stages_;

 public:
  /// [batch, tokens]. Other global SBPs are converted. In a pipeline, tokens lie on the first stage and labels on the
  /// last, or both are `Broadcast` on all ranks.
  using Tokens = typename Block::Tokens;
  /// [batch, tokens, width].
  using Activations = typename Block::Activations;
  /// [batch, tokens, vocabulary], on the last stage. Under tensor parallelism the vocabulary is split.
  using Logits =
      decltype(linear(nn::for_columns<S>(std::declval<Activations>()), std::declval<typename Table::Weight>()));
  /// What `make_cache` gives.
  using Cache = KeyValueCache<D, T, S>;

  Table embed_tokens;                          ///< On the first stage, and if it is `tied` on the last too.
  std::vector<Block> layers;                   ///< Dealt to the stages by cost.
  nn::RmsNorm<D, T, typename S::Weight> norm;  ///< On the last stage.
  std::optional<Table> lm_head;                ///< Has the output layer's weight, unless that is `tied`.

  /// With random weights. `stages` may be a placement, or `S::place(world)`.
  Llama(const nn::StagesFor<S>& stages, const LlamaOptions& options)
      : options_(llama_parts::completed(options)),
        stages_(stages),
        embed_tokens(options.tied ? stages.ends() : stages.first(), options.vocabulary, options.width),
        norm(stages.last(), options.width, {.eps = options.eps}) {
    nn::init::normal_(embed_tokens.weight, {.std = 0.02});
    if (!options.tied)
      nn::init::normal_(lm_head.emplace(stages.last(), options.vocabulary, options.width).weight, {.std = 0.02});
    layers.reserve(static_cast<std::size_t>(options.layers));
    for (const auto& place : stages.balance(llama_parts::block_costs(options_)))
      layers.emplace_back(place, options_, std::ssize(layers));
  }

  /// Reads a Hugging Face folder, and gives a model in evaluation mode. Each rank reads only its own part, and converts
  /// it to `T`. Include `<tessera/models/llama_pretrained.hpp>`.
  static auto from_pretrained(const nn::StagesFor<S>& stages, const std::filesystem::path& folder);

  /// Writes config.json and the weights, in `T`, as `transformers` loads them. Past `max_shard_bytes` they go to
  /// several files. Include `<tessera/models/llama_pretrained.hpp>`.
  auto save_pretrained(const std::filesystem::path& folder, std::optional<std::int64_t> max_shard_bytes = {}) const;

  void describe(nn::Members<D>& members) const override {
    members.child("model.embed_tokens", embed_tokens);
    members.child("model.layers", layers);
    members.child("model.norm", norm);
    members.child("lm_head", lm_head);
  }

  /// Those that it was made with, and the `key_heads` and `depth` that follow from them.
  [[nodiscard]] const LlamaOptions& options() const { return options_; }
  /// Where it lies.
  [[nodiscard]] const nn::StagesFor<S>& stages() const { return stages_; }
  /// Changes that option.
  void set_recompute(bool recompute) { options_.recompute = recompute; }

  /// For each position, the logits of the next token. Padding at the end of a sequence changes no earlier logits. If a
  /// row packs several texts, give `documents` [batch, tokens], in which each text is a run of equal numbers.
  template <GlobalTensor X, GlobalTensor... Documents>
    requires(sizeof...(Documents) <= 1)
  Logits operator()(const X& tokens, const Documents&... documents) const {
    const auto weight = output_weight();
    return linear(nn::for_columns<S>(features(tokens, documents...)), weight);
  }

  /// The mean cross-entropy of `labels` [batch, tokens], which are the next tokens, or -100 for none. It is a scalar on
  /// the last stage, and `float` for a 16-bit model. The logits exist only a few at a time.
  template <GlobalTensor X, GlobalTensor L, GlobalTensor... Documents>
    requires(sizeof...(Documents) <= 1)
  auto loss(const X& tokens, const L& labels, const Documents&... documents) const {
    require(labels.shape() == tokens.shape(), "Llama::loss: the tokens are ", tokens.shape(), ", but the labels ",
            labels.shape(), ". Give one label for each token");
    const auto weight = output_weight();
    const auto x = nn::for_columns<S>(features(tokens, documents...));
    return linear_cross_entropy(x, weight, nn::for_columns<S>(to_stage<Batch>(labels, stages_.last())));
  }

  /// An empty cache for `batch` sequences of up to `capacity` tokens.
  [[nodiscard]] Cache make_cache(std::int64_t batch, std::int64_t capacity) const {
    Cache cache(batch, capacity);
    for (const Block& block : layers) cache.add_layer(block.placement(), options_.key_heads, options_.depth);
    return cache;
  }

  /// Reads `more` tokens of each sequence into `cache`, and gives the logits after its last, [batch, 1, vocabulary].
  /// Those of a sequence that gets no token mean nothing. No gradients are recorded.
  auto next_logits(const Sequences& more, Cache& cache) const {
    const NoGrad no_grad;
    CachePass<D, T, S> pass(cache, more, options_.context);
    auto x = embed(pass.tokens(stages_.first()));
    auto positions = pass.positions(stages_.first());
    for (const Block& block : layers) {
      if (block.placement() != positions.placement()) positions = pass.positions(block.placement());
      x = block(to_stage(x, block.placement()), positions, pass);
    }
    return linear(norm(pass.finish(x)), output_weight());
  }

 private:
  /// Call it before the blocks. If the last stage must fetch parts from the first, neither then waits for the other.
  [[nodiscard]] typename Table::Weight output_weight() const {
    return lm_head ? lm_head->weight : to_stage(embed_tokens.weight, stages_.last());
  }

  template <class X>
  [[nodiscard]] WithSbp<Activations, typename X::Sbp> embed(const X& tokens) const {
    const auto table = to_stage(embed_tokens.weight, stages_.first());
    return to_global<typename X::Sbp>(embedding(nn::for_columns<S>(tokens), table));
  }

  template <class X, class... Documents>
  [[nodiscard]] Activations features(const X& tokens, const Documents&... documents) const {
    require(tokens.shape()[1] <= options_.context, "Llama: the tokens ", tokens.shape(),
            " are longer than the context of ", options_.context, ". Keep the last ", options_.context,
            " of each sequence");
    return through_layers(embed(to_stage<Batch>(tokens, stages_.first())),
                          std::optional<Tokens>(to_stage<Batch>(documents, stages_.first())...));
  }

  [[nodiscard]] Activations through_layers(Activations x, std::optional<Tokens> documents) const {
    for (const Block& block : layers) {
      x = to_stage(x, block.placement());
      if (documents) documents = to_stage(*documents, block.placement());
      const auto run = [&block, documents](const Activations& input) { return block(input, documents); };
      x = options_.recompute ? recompute(run, x) : run(x);
    }
    return norm(x);
  }
};

}  // namespace tessera::models
