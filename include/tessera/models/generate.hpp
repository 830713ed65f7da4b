#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <tessera/models/key_value_cache.hpp>
#include <tessera/models/sampling.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera::models {

/// For `generate`. With no `temperature`, `top_k` or `top_p` it takes the likeliest token.
struct GenerateOptions {
  std::int64_t max_new_tokens = 64;  ///< Of each sequence.
  /// Divides the logits, and 0 takes the likeliest token. If left out it is 0, or 1 beside `top_k` or `top_p`.
  std::optional<double> temperature{};
  std::int64_t top_k = 0;  ///< Draw only from so many likeliest tokens; 0 for all.
  double top_p = 1;        ///< Of those, draw only from the fewest whose chances add up to this.
  /// A sequence ends with any of these, which is its last token.
  std::vector<std::int64_t> stop_tokens{};
  /// If left out, the call takes the launch's next random numbers, so that each call writes another text.
  std::optional<std::uint64_t> seed{};
  /// Every rank calls it with each new token, as soon as that is picked, and with the index of its prompt.
  std::function<void(std::size_t prompt, std::int64_t token)> on_token{};
};

/// What `generate` needs of a model, as `Llama` and `Gpt` have it.
template <class Model>
concept LanguageModel = std::copy_constructible<Model> && requires(const Model& model, typename Model::Cache& cache) {
  { model.make_cache(1, 1) } -> std::same_as<typename Model::Cache>;
  { model.next_logits(Sequences{}, cache) } -> GlobalTensor;
  { model.options().context } -> std::convertible_to<std::int64_t>;
  { model.options().vocabulary } -> std::convertible_to<std::int64_t>;
  { model.stages().all() } -> std::same_as<Placement<1>>;
  { model.is_training() } -> std::same_as<bool>;
};

/// \cond
namespace generation {

inline Sampler checked_sampler(const GenerateOptions& options) {
  const double temperature = options.temperature.value_or(options.top_k > 0 || options.top_p < 1 ? 1 : 0);
  require(options.max_new_tokens >= 0, "generate: max_new_tokens is ", options.max_new_tokens, ". Give 0 or more");
  require(temperature >= 0 && std::isfinite(temperature), "generate: the temperature is ", temperature,
          ". Give a finite one, or 0 for the likeliest token");
  require(options.top_k >= 0, "generate: top_k is ", options.top_k, ". Give 1 or more, or 0 for all tokens");
  require(options.top_p > 0 && options.top_p <= 1, "generate: top_p is ", options.top_p,
          ". Give more than 0, and at most 1");
  return {temperature, options.top_k, options.top_p, {.seed = options.seed.value_or(0)}};
}

/// Gives the length of the longest.
inline std::int64_t check_prompts(const Sequences& prompts, std::int64_t context, std::int64_t vocabulary) {
  std::int64_t longest = 0;
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    require(!prompts[i].empty(), "generate: prompt ", i, " is empty. Give it at least the token that begins a text");
    require(std::ssize(prompts[i]) <= context, "generate: prompt ", i, " has ", prompts[i].size(),
            " tokens, but the model's context is ", context, ". Shorten it");
    for (const std::int64_t token : prompts[i])
      require(token >= 0 && token < vocabulary, "generate: prompt ", i, " has the token ", token,
              ", but the model has only ", vocabulary, ". Use the model's own tokenizer");
    longest = std::max<std::int64_t>(longest, std::ssize(prompts[i]));
  }
  return longest;
}

}  // namespace generation
/// \endcond

/// Continues each of `prompts`, without dropout, and gives the new tokens of each. A sequence ends with a stop token,
/// after `max_new_tokens`, or when the model's context has no room to read its last token. Every rank makes the same
/// call and gets the same result.
template <LanguageModel Model>
Sequences generate(const Model& model, const Sequences& prompts, const GenerateOptions& options = {}) {
  if (model.is_training()) {
    Model resting = model;  // It shares the weights.
    resting.eval();
    return generate(resting, prompts, options);
  }
  const std::int64_t context = model.options().context, vocabulary = model.options().vocabulary;
  generation::Sampler sampler = generation::checked_sampler(options);
  const std::int64_t longest = generation::check_prompts(prompts, context, vocabulary);
  Sequences written(prompts.size());
  if (prompts.empty() || options.max_new_tokens == 0) return written;

  const Placement<1> all = model.stages().all();
  auto cache = model.make_cache(std::ssize(prompts), longest + std::min(options.max_new_tokens, context + 1 - longest));
  Sequences unread = prompts;
  for (std::int64_t step = 0, open = std::ssize(prompts); open > 0; ++step) {
    const auto logits = to_global<Broadcast>(model.next_logits(unread, cache), all);
    if (step == 0 && sampler.temperature > 0 && !options.seed) sampler.draw = kit::next_draw(logits);
    const auto values = to_vector(logits);
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      if (unread[i].empty()) continue;
      const auto count = static_cast<std::size_t>(vocabulary);
      const std::int64_t first_draw = (static_cast<std::int64_t>(i) * context + step) * vocabulary;
      const std::int64_t token = sampler.pick(std::span(values).subspan(i * count, count), first_draw);
      written[i].push_back(token);
      if (options.on_token) options.on_token(i, token);
      const bool ended = step + 1 == options.max_new_tokens || cache.lengths()[i] == context ||
                         std::count(options.stop_tokens.begin(), options.stop_tokens.end(), token) > 0;
      unread[i].assign(ended ? 0 : 1, token);
      open -= ended ? 1 : 0;
    }
  }
  return written;
}

}  // namespace tessera::models
