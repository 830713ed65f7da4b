#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <tessera/models/gpt_pretrained.hpp>
#include <tessera/nn/skip_init.hpp>
#include <tessera/optim/sgd.hpp>

#include "io/folders.hpp"
#include "models/language_checks.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::models_gpt {

using Path = std::filesystem::path;
using Model = models::Gpt<Device, float, nn::TensorParallel>;
using Tokens = Of<2, B, std::int64_t>;

static_assert(Same<Model::Logits, Of<3, S2, float>> && Same<Model::Loss, Of<0, P, float>>);

/// What gpt2.py writes: 2 blocks, and 3 heads of 4.
const Path tiny = Path(TESSERA_TEST_DIR) / "models" / "gpt2";

double largest_difference(const Values& a, const Values& b) {
  expect(a.shape == b.shape);
  double largest = 0;
  for (std::size_t i = 0; i < a.data.size(); ++i)
    largest = detail::Combine<ReduceOp::max, double>{}(largest, std::abs(a.data[i] - b.data[i]));
  return largest;
}

/// The largest error of the logits against those of `transformers`. It also checks the loss, and any gradients.
double error_of(const Path& folder, int ranks) {
  double error = 0;
  on_ranks(ranks, [&](World& world) {
    const auto all = world.placement();
    // [load]
    using Gpt = models::Gpt<Device, float, nn::TensorParallel>;
    auto model = nn::skip_init([&] { return Gpt(all, models::gpt2_options(folder)); });
    models::load_gpt2(folder, model);
    model.eval();
    // [load]
    const io::Reader expected(folder / "expected.safetensors");
    const auto tokens = io::read<Tokens>(all, expected["tokens"]);
    const Values logits = values_of(model(tokens));
    const Values wanted = values_of(io::read<Of<3, B, float>>(all, expected["logits"]));
    if (world.rank() == 0) error = largest_difference(logits, wanted);

    const Model::Loss loss = model.loss(tokens, io::read<Tokens>(all, expected["labels"]));
    expect(compare(values_of(loss), values_of(io::read<Of<0, B, float>>(all, expected["loss"])), 1e-5));
    if (!exists(folder / "gradients.safetensors")) return;
    backward(loss);
    const Model gradients(all, model.options());
    models::load_gpt2(folder / "gradients.safetensors", gradients);
    for (const NamedTensor<Device>& each : model.parameters())
      expect(compare(whole_values(variable_of(each)->node->gradient.value()),
                     whole_values(variable_of(gradients.parameters()[each.name()])->array), 1e-5));
  });
  return error;
}

TEST_CASE("GPT-2 gives the logits, loss and gradients of transformers, with even, uneven and no heads on a rank") {
  for (const int ranks : {1, 2, 3, 4}) CHECK(error_of(tiny, ranks) < 1e-4);
}

#ifndef TESSERA_TEST_QUICK
TEST_CASE("GPT-2 loads into a Half model on several stages, which gives the loss of transformers and learns") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const auto stages = nn::Pipeline::place(world);
    models::Gpt<Device, Half, nn::Zero1> model(stages, models::gpt2_options(tiny));
    models::load_gpt2(tiny, model);
    model.eval();
    const io::Reader expected(tiny / "expected.safetensors");
    const auto tokens = io::read<Tokens>(all, expected["tokens"]), labels = io::read<Tokens>(all, expected["labels"]);
    optim::Sgd optimizer(model.parameters(), {.lr = 0.02});
    expect(optimizer.options().split_state);
    optimizer.set_loss_scaling({.init_scale = 256});
    const auto step = [&] {
      return values_of(optimizer.minimize(stages, 1, [&](int) { return model.loss(tokens, labels); }));
    };
    const Values first = step();
    expect(compare(first, values_of(io::read<Of<0, B, float>>(all, expected["loss"])), 2e-3));
    expect(step().data[0] < first.data[0] - 0.05 && optimizer.skipped_steps() == 0);
  });
}
#endif

TEST_CASE("a pretrained GPT-2 gives the logits of transformers" *
          doctest::skip(std::getenv("TESSERA_GPT2") == nullptr)) {
  const double error = error_of(std::getenv("TESSERA_GPT2"), 2);
  MESSAGE("the largest error is ", error);
  CHECK(error < 1e-3);
}

TEST_CASE("a pretrained GPT-2 writes the tokens of transformers" *
          doctest::skip(std::getenv("TESSERA_GPT2_TOKENS") == nullptr)) {
  for (const int ranks : {1, 3}) {
    double error = 0;
    on_ranks(ranks, [&](World& world) {
      const Path folder = std::getenv("TESSERA_GPT2_TOKENS");
      auto model = nn::skip_init([&] { return Model(world.placement(), models::gpt2_options(folder)); });
      models::load_gpt2(folder, model);
      model.eval();
      const double own = language::Expected(world.placement(), folder).check(model);
      if (world.rank() == 0) error = own;
    });
    MESSAGE("on ", ranks, " ranks the largest error is ", error);
    CHECK(error < 1e-3);
  }
}

TEST_CASE("with its cache and adapters, GPT-2 writes what whole passes give, until its context is full") {
  io_folders::in_folder(2, [](World& world, const Path& temporary) {
    Model model(world.placement(), models::gpt2_options(tiny));
    models::load_gpt2(tiny, model);
    nn::add_lora(model, {.rank = 2, .alpha = 3, .dropout = 0.5}, {"query", "value", "mlp_input"});
    for (auto& block : model.blocks)
      for (auto* layer : {&block.query, &block.value, &block.mlp_input}) nn::init::normal_(*layer->lora_b);
    const models::Sequences prompts{{3, 1, 4, 1, 5}, {9}}, written = models::generate(model, prompts);
    expect(model.is_training() && written[0].size() == 4 && written[1].size() == 8);

    model.eval();
    std::vector<std::int64_t> texts, wanted;
    for (std::size_t i = 0; i < 2; ++i) {
      texts.insert(texts.end(), prompts[i].begin(), prompts[i].end());
      texts.insert(texts.end(), written[i].begin(), written[i].end() - 1);
    }
    const auto tokens = from_values<Tokens>(world.placement(), {2, 8}, texts);
    const Values logits = values_of(model(tokens));
    for (auto row = logits.data.begin(); row != logits.data.end(); row += 11)
      wanted.push_back(std::max_element(row, row + 11) - row);
    expect(written == models::Sequences{{&wanted[4], &wanted[8]}, {wanted.begin() + 8, wanted.end()}});

    const Path saved = language::kept_or(temporary) / "gpt2_lora";
    models::save_gpt2_lora(saved, model);
    language::save_logits(saved, model, tokens);
    const io::Reader file(saved / "adapter_model.safetensors");
    expect(file.size() == 8);
    expect(file["base_model.model.transformer.h.1.attn.c_attn.lora_B.weight"].shape() ==
           std::vector<std::int64_t>{36, 4});
    nn::merge_lora(model);
    expect(compare(values_of(model(tokens)), logits, 1e-4));
  });
}

TEST_CASE("a tensor-parallel block all-reduces its activations twice in each direction, and moves nothing else") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const models::GptBlock<Device, float, nn::TensorParallel> block(all, {.width = 12, .heads = 3, .dropout = 0.1});
    expect(block.key.weight.local_shape()[0] == (world.rank() == 0 ? 8 : 4));
    auto x = leaf<Model::Activations>(world, sample({2, 5, 12}));
    const std::int64_t bytes = x.shape().numel() * 4;
    const NoImplicitCommunication guard;
    expect(consists_of(traffic_of(world, [&] { x = block(x); }), 2, Collective::all_reduce, 2 * bytes));
    expect(consists_of(traffic_of(world, [&] { backward_ones(x); }), 2, Collective::all_reduce, 2 * bytes));
  });
}

TEST_CASE("Gpt refuses sizes and files that do not fit") {
  const auto refuses = [](const std::string& message, std::int64_t layers, std::int64_t heads, std::int64_t tokens) {
    return fails_with(message, 2, [&](World& world) {
      const Model model(world.placement(),
                        {.vocabulary = 11, .context = 8, .width = 12, .layers = layers, .heads = heads});
      models::load_gpt2(tiny, model);
      model(zeros<Tokens>(world.placement(), {1, tokens}));
    });
  };
  CHECK(refuses("Gpt: a width of 12 does not make 5 equal heads", 2, 5, 8));
  CHECK(refuses("the heads 0. Give 1 or more", 2, 0, 8));
  CHECK(refuses("missing: blocks.2.attention_norm.weight", 3, 3, 8));
  CHECK(refuses("extra: blocks.1.attention_norm.bias", 1, 3, 8));
  CHECK(refuses("Gpt: the tokens [1, 9] are longer than the context of 8", 2, 3, 9));

  const TemporaryFolder folder;
  const auto refuses_config = [&](const std::string& json, const std::string& message) {
    std::ofstream(folder.path / "config.json") << json;
    io_folders::check_refused([&] { models::gpt2_options(folder.path); }, {"config.json", message});
  };
  refuses_config(R"({"model_type": "bert"})", R"(model_type is "bert")");
  refuses_config(R"({"activation_function": "relu"})", R"(activation_function is "relu")");
  refuses_config(R"({"n_embd": 12})", "vocab_size");
  refuses_config("[", "is not the configuration of a GPT-2");
}

}  // namespace tessera::test::models_gpt
