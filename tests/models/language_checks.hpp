#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include <tessera/io/reader.hpp>
#include <tessera/io/save.hpp>
#include <tessera/models/generate.hpp>

#include "support/op_checks.hpp"

// What the tests of Llama and of GPT-2 share.

namespace tessera::test::language {

using Tokens = Of<2, B, std::int64_t>;

/// The first `lengths[i]` of each row of `tokens`.
inline models::Sequences rows_of(const Tokens& tokens, const std::vector<std::int64_t>& lengths) {
  const std::vector<std::int64_t> all = to_vector(tokens);
  models::Sequences rows;
  for (const std::int64_t length : lengths) {
    const auto first = all.begin() + std::ssize(rows) * tokens.shape()[1];
    rows.emplace_back(first, first + length);
  }
  return rows;
}

/// What llama.py has had `transformers` compute with the model in `folder`.
struct Expected {
  io::Reader file;
  Tokens tokens, labels;
  models::Sequences prompts, continued;

  Expected(const Placement<1>& all, const std::filesystem::path& folder)
      : file(folder / "generated.safetensors"),
        tokens(io::read<Tokens>(all, file["tokens"])),
        labels(io::read<Tokens>(all, file["labels"])),
        prompts(rows_of(tokens, to_vector(io::read<Of<1, B, std::int64_t>>(all, file["lengths"])))),
        continued(rows_of(io::read<Tokens>(all, file["continued"]), std::vector(3, file["continued"].shape()[1]))) {}

  /// The largest error of the logits. It also checks the loss, and the tokens written for all prompts at once.
  [[nodiscard]] double check(const auto& model) const {
    const NoGrad no_grad;
    const Values loss = values_of(io::read<Of<0, B, float>>(tokens.placement(), file["loss"]));
    expect(compare(values_of(model.loss(tokens, labels)), loss, 1e-5));
    expect(models::generate(model, prompts, {.max_new_tokens = std::ssize(continued[0])}) == continued);
    const Values ours = values_of(model(tokens));
    const Values theirs = values_of(io::read<Of<3, B, float>>(tokens.placement(), file["logits"]));
    expect(ours.shape == theirs.shape);
    double largest = 0;
    for (std::size_t i = 0; i < ours.data.size(); ++i)
      largest = detail::Combine<ReduceOp::max, double>{}(largest, std::abs(ours.data[i] - theirs.data[i]));
    return largest;
  }
};

/// Where to save a model: in TESSERA_SAVED if that is set, for `llama.py --check`.
inline std::filesystem::path kept_or(const std::filesystem::path& temporary) {
  const char* kept = std::getenv("TESSERA_SAVED");
  return kept != nullptr ? kept : temporary;
}

inline void save_logits(const std::filesystem::path& folder, const auto& model, const Tokens& tokens) {
  io::save(folder / "logits.safetensors", {{"tokens", tokens}, {"logits", detach(model(tokens))}});
}

}  // namespace tessera::test::language
