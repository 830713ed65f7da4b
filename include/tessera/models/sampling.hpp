#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/philox.hpp>

// How `generate` picks a token from its logits, on the host.

/// \cond
namespace tessera::models::generation {

/// The first of the largest.
template <class T>
std::int64_t likeliest(std::span<const T> logits) {
  Wide<T> best = -std::numeric_limits<Wide<T>>::infinity();
  std::size_t found = 0;
  for (std::size_t i = 0; i < logits.size(); ++i) {
    const auto logit = static_cast<Wide<T>>(logits[i]);
    if (logit <= best) continue;
    best = logit;
    found = i;
    if (std::isnan(logit)) break;
  }
  require(std::isfinite(best), "generate: the logit of token ", found, " is ", best,
          ". The model's weights are not finite, or its activations overflow: in Half, try BFloat16 or float");
  return static_cast<std::int64_t>(found);
}

struct Candidate {
  double weight;
  std::int64_t token;

  /// The likelier comes first.
  bool operator<(const Candidate& other) const {
    return weight != other.weight ? weight > other.weight : token < other.token;
  }
};

/// Keeps the `top_k` likeliest, and of those the fewest that have `top_p` of their weight.
inline void narrow_down(std::vector<Candidate>& candidates, std::int64_t top_k, double top_p) {
  if (top_k > 0 && top_k < std::ssize(candidates)) {
    std::nth_element(candidates.begin(), candidates.begin() + top_k, candidates.end());
    candidates.resize(static_cast<std::size_t>(top_k));
  }
  if (top_p == 1) return;
  double total = 0;
  for (const Candidate& each : candidates) total += each.weight;
  // All that weigh less than this are together within the share that is left out, so they need no sorting.
  const double least = (1 - top_p) * total / static_cast<double>(2 * candidates.size());
  std::erase_if(candidates, [&](const Candidate& each) { return each.weight < least; });
  std::sort(candidates.begin(), candidates.end());
  std::size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < top_p * total; ++kept) sum += candidates[kept].weight;
  candidates.resize(kept);
}

struct Sampler {
  double temperature;
  std::int64_t top_k;
  double top_p;
  kit::RandomDraw draw;

  /// Each candidate waits for a random time, shorter as it is likelier, and the first wins. Unlike a search in the sums
  /// of the weights, that picks the same token from logits that differ by rounding, unless two nearly tie. It takes a
  /// random number for each token, from number `first` of the draw on.
  template <class T>
  [[nodiscard]] std::int64_t pick(std::span<const T> logits, std::int64_t first) const {
    std::int64_t winner = likeliest(logits);
    if (temperature == 0) return winner;
    const auto logit = [&](std::int64_t token) {
      return static_cast<Wide<T>>(logits[static_cast<std::size_t>(token)]);
    };
    std::vector<Candidate> candidates(logits.size());
    for (std::int64_t token = 0; Candidate & each : candidates) {
      each = {std::exp((double{logit(token)} - logit(winner)) / temperature), token};
      ++token;
    }
    narrow_down(candidates, top_k, top_p);
    double soonest = std::numeric_limits<double>::infinity();
    for (const auto& [weight, token] : candidates) {
      const auto chance = draw.uniform<double>(first + token);
      if (weight == 0 || chance >= soonest * weight) continue;  // The wait is at least `chance / weight`.
      if (const double wait = -std::log1p(-chance) / weight; wait < soonest) {
        soonest = wait;
        winner = token;
      }
    }
    return winner;
  }
};

}  // namespace tessera::models::generation
/// \endcond
