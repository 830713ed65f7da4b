// Whole models on one sample that is split across the ranks.
#include <doctest/doctest.h>

#include <cstdint>
#include <vector>

#include <tessera/inspect/plan.hpp>
#include <tessera/models/generate.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/models/llama.hpp>
#include <tessera/models/resnet.hpp>
#include <tessera/optim/sgd.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::parallel_split_sample {

/// Of four steps.
Values losses_of(const nn::Module<Device>& model, double lr, const auto& loss_of) {
  optim::Sgd optimizer(model.parameters(), {.lr = lr, .momentum = 0.9});
  Values losses{{4}, {}};
  for (int step = 0; step < 4; ++step) {
    const auto loss = loss_of();
    optimizer.minimize(loss);
    losses.data.push_back(values_of(loss).data[0]);
  }
  expect(losses.data[3] < losses.data[0] - 0.05);
  return losses;
}

TEST_CASE("a ResNet-18 split along the height follows one rank's losses") {
  Values alone;
  on_ranks({1, 3}, [&](World& world) {
    const auto all = world.placement();
    const auto model = models::resnet18<Device, float>(all, {.classes = 4});
    const auto images = make_tensor<LastOf<4, S2, float>>(all, sample({2, 3, 70, 66}));
    const auto labels = make_tensor<Of<1, B, std::int64_t>>(all, {{2}, {1, 3}});
    static_assert(Same<decltype(model.features(images)), LastOf<4, S2, float>>);
    const Values losses = losses_of(model, 1e-4, [&] { return cross_entropy(model(images), labels); });
    if (world.size() == 1) alone = losses;
    expect(compare(losses, alone, 1e-3));
  });
}

struct Run {
  Values losses;
  models::Sequences written;

  [[nodiscard]] bool follows(const Run& other) const {
    return compare(losses, other.losses, 1e-4) && written == other.written;
  }
};

/// Learns to count on one sequence, and goes on from a prompt.
template <class Model, int N>
Run learn(Model model, const Placement<N>& mesh, const auto&... documents) {
  using Tokens = typename Model::Tokens;
  const auto tokens = arange<Tokens>(mesh, {1, 13});
  const Values losses = losses_of(model, 0.3, [&] { return model.loss(tokens, tokens + 1, documents...); });
  model.eval();
  return {losses, models::generate(model, {{0, 1, 2}, {5}}, {.max_new_tokens = 4})};
}

template <nn::Strategy S>
Run llama_run(const World& world) {
  using Llama = models::Llama<Device, float, S>;
  const auto mesh = S::place(world).first();
  models::LlamaOptions options;
  options.vocabulary = 15, options.context = 16, options.width = options.hidden = 16;
  options.layers = 2, options.heads = 4, options.key_heads = 2;
  options.attention_dropout = 0.1, options.recompute = world.size() > 2;
  return learn(Llama(mesh, options), mesh, arange<typename Llama::Tokens>(mesh, {1, 13}) / 9);
}

template <nn::Strategy S>
Run gpt_run(const World& world) {
  const models::GptOptions options{
      .vocabulary = 15, .context = 16, .width = 16, .layers = 2, .heads = 4, .dropout = 0.1};
  return learn(models::Gpt<Device, float, S>(world.placement(), options), world.placement());
}

TEST_CASE("a Llama whose tokens are split follows one rank's losses, and writes its text") {
  Run alone;
  on_ranks(1, [&](World& world) { alone = llama_run<nn::ContextParallel>(world); });
  on_ranks({2, 3}, [&](World& world) { expect(llama_run<nn::ContextParallel>(world).follows(alone)); });
  on_ranks(4, [&](World& world) {
    expect(llama_run<nn::Hybrid<nn::ContextParallel, nn::SequenceParallel>>(world).follows(alone));
  });
}

TEST_CASE("so does a GPT") {
  Run alone;
  on_ranks(1, [&](World& world) { alone = gpt_run<nn::ContextParallel>(world); });
  on_ranks(3, [&](World& world) { expect(gpt_run<nn::ContextParallel>(world).follows(alone)); });
  on_ranks(3, [&](World& world) { expect(gpt_run<nn::SequenceParallel>(world).follows(alone)); });
}

using Block = models::GptBlock<Device, float, nn::SequenceParallel>;
constexpr Plan block = plan_of<decltype(std::declval<Block>()(placeholder<Block::Activations>()))>;
static_assert(block.count(Collective::all_gather) == 2 && block.count(Collective::reduce_scatter) == 2 &&
              block.collectives() == 4 && block.backward().collectives() == 4);

}  // namespace tessera::test::parallel_split_sample
