#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tessera/io/lora.hpp>
#include <tessera/models/generate.hpp>
#include <tessera/models/llama_pretrained.hpp>
#include <tessera/nn/deep_copy.hpp>
#include <tessera/optim/adam.hpp>

#include "io/folders.hpp"
#include "models/language_checks.hpp"

namespace tessera::test::models_llama {

using io_folders::check_refused, io_folders::in_folder, language::Expected, language::Tokens, models::Sequences;
using Path = std::filesystem::path;
using Model = models::Llama<Device, float, nn::TensorParallel>;

/// What llama.py writes: 2 blocks of 6 heads, a context of 32, and 29 tokens.
const Path tiny = Path(TESSERA_TEST_DIR) / "models" / "llama";

/// Trains PEFT's adapters as PEFT did, and gives the largest difference of the losses.
template <class Llama>
double train_adapters(Llama& model, const Path& folder, const Placement<1>& all) {
  const Expected expected(all, folder);
  const io::Reader theirs(folder / "lora" / "losses.safetensors");
  io::load_lora(folder / "lora", model);
  optim::AdamW optimizer(nn::lora_parameters(model), {.lr = item(io::read<Of<0, B>>(all, theirs["lr"]))});
  double largest = 0;
  for (const double loss : values_of(io::read<Of<1, B>>(all, theirs["losses"])).data) {
    const auto ours =
        optimizer.minimize(model.stages(), 1, [&](int) { return model.loss(expected.tokens, expected.labels); });
    largest = detail::Combine<ReduceOp::max, double>{}(largest, std::abs(values_of(ours).data[0] - loss));
  }
  return largest;
}

/// Qwen 2 is tied, and has biases and a window. Mistral is not tied, and has one key head.
template <nn::Strategy S>
void check_strategy(const World& world, const nn::StagesFor<S>& stages) {
  using Llama = models::Llama<Device, float, S>;
  expect(Expected(world.placement(), tiny / "mistral").check(Llama::from_pretrained(stages, tiny / "mistral")) < 1e-4);
  Llama model = Llama::from_pretrained(stages, tiny / "qwen2");
  expect(Expected(world.placement(), tiny / "qwen2").check(model) < 1e-4);
  model.set_recompute(world.size() > 2);
  expect(train_adapters(model, tiny / "qwen2", world.placement()) < 1e-4);

  // Each text of a packed row is read as if it were alone.
  const auto loss = [&](const Shape<2>& shape, const auto&... documents) {
    const auto tokens = from_values<Tokens>(world.placement(), shape, {3, 1, 4, 1, 5, 9});
    const auto labels = from_values<Tokens>(world.placement(), shape, {1, 4, 7, 5, 9, 2});
    optim::AdamW optimizer(nn::lora_parameters(model));
    return values_of(optimizer.backward(stages, 1, [&](int) { return model.loss(tokens, labels, documents...); }));
  };
  expect(compare(loss({1, 6}, from_values<Tokens>(world.placement(), {1, 6}, {0, 0, 0, 1, 1, 1})), loss({2, 3}), 1e-5));
}

TEST_CASE("each family gives the logits, loss and tokens of transformers, also after it is saved") {
  for (const int ranks : {1, 3}) {
    if (on_doubles && ranks > 1) continue;  // They are slow, and the next case has several ranks.
    in_folder(ranks, [](World& world, const Path& temporary) {
      for (const char* family : {"llama2", "llama3", "smollm2", "qwen2", "mistral"}) {
        const Expected expected(world.placement(), tiny / family);
        const Path saved = language::kept_or(temporary) / family;
        const Model original = Model::from_pretrained(world.placement(), tiny / family);
        original.save_pretrained(saved, family == std::string("llama3") ? std::optional(10'000) : std::nullopt);
        expect(expected.check(world.size() == 1 ? original : Model::from_pretrained(world.placement(), saved)) < 1e-4);
        expect(models::stop_tokens(saved) == std::vector<std::int64_t>{2});
        language::save_logits(saved, original, expected.tokens);
      }
    });
  }
}

TEST_CASE("Llama and its adapters follow transformers and PEFT under tensor parallelism, and in stages") {
  on_ranks(2, [](World& world) { check_strategy<nn::TensorParallel>(world, world.placement()); });
  on_ranks(4, [](World& world) { check_strategy<nn::TensorParallel>(world, nn::Pipeline::place(world, 2)); });
}

#ifndef TESSERA_TEST_QUICK
TEST_CASE("Llama and its adapters follow them under ZeRO-3 across rows that are tensor parallel") {
  using Hybrid = nn::Hybrid<nn::Zero3, nn::TensorParallel>;
  on_ranks(4, [](World& world) { check_strategy<Hybrid>(world, Hybrid::place(world)); });
}
#endif

TEST_CASE("a pretrained Llama follows transformers and PEFT" * doctest::skip(std::getenv("TESSERA_LLAMA") == nullptr)) {
  for (const int ranks : {1, 3}) {
    double logits = 0, losses = 0;
    on_ranks(ranks, [&](World& world) {
      const Path folder = std::getenv("TESSERA_LLAMA");
      Model model = Model::from_pretrained(world.placement(), folder);
      const double of_logits = Expected(world.placement(), folder).check(model);
      const double of_losses = train_adapters(model, folder, world.placement());
      if (world.rank() == 0) logits = of_logits, losses = of_losses;
    });
    MESSAGE("on ", ranks, " ranks the largest errors are ", logits, " of a logit and ", losses, " of a loss");
    CHECK((logits < 1e-3 && losses < 1e-3));
  }
}

TEST_CASE("a block all-reduces twice for a token, and a cache continues in runs of any lengths") {
  on_ranks(2, [](World& world) {
    const Path folder = tiny / "qwen2";
    // [load]
    using Llama = models::Llama<Device, float, nn::TensorParallel>;
    const auto model = Llama::from_pretrained(world.placement(), folder);
    // [load]
    // [cache]
    auto cache = model.make_cache(/*batch=*/2, /*capacity=*/8);
    model.next_logits({{3}, {2, 7, 1}}, cache);
    model.next_logits({{1, 4, 1, 5}, {}}, cache);
    const auto logits = model.next_logits({{9}, {8}}, cache);
    // [cache]
    auto whole = model.make_cache(2, 6);
    expect(compare(values_of(logits), values_of(model.next_logits({{3, 1, 4, 1, 5, 9}, {2, 7, 1, 8}}, whole)), 1e-5));
    expect(cache.lengths() == std::vector<std::int64_t>{6, 4});
    const Traffic sent = traffic_of(world, [&] { model.next_logits({{2}, {6}}, cache); });
    expect(consists_of(sent, 5, Collective::all_reduce, 5 * 2 * 24 * 4));
  });
}

TEST_CASE("generate draws the same text on any number of ranks, streams it, and stops") {
  const Sequences prompts{{5, 6, 7}, {8}, std::vector<std::int64_t>(30, 4)};
  Sequences alone;
  on_ranks({1, 3}, [&](World& world) {
    const Model model = Model::from_pretrained(world.placement(), tiny / "smollm2");
    Sequences streamed(3);
    const auto note = [&](std::size_t prompt, std::int64_t token) { streamed[prompt].push_back(token); };
    const Sequences drawn = models::generate(model, prompts, {.max_new_tokens = 9, .top_p = 0.9, .on_token = note});
    if (world.size() == 1) alone = drawn;
    expect(drawn == streamed && (drawn == alone || under_mpirun()) && drawn[0].size() == 9 && drawn[2].size() == 3);
    expect(models::generate(model, prompts, {.max_new_tokens = 9, .top_p = 0.9}) != drawn);

    models::GenerateOptions options{.max_new_tokens = 9, .temperature = 2, .seed = 5};
    Sequences seeded = models::generate(model, prompts, options);
    options.stop_tokens = {seeded[0][2]};
    for (auto& text : seeded) {
      const auto stop = std::find(text.begin(), text.end(), options.stop_tokens[0]);
      if (stop != text.end()) text.erase(stop + 1, text.end());
    }
    expect(models::generate(model, prompts, options) == seeded);
    expect(models::generate(model, prompts, {.max_new_tokens = 4, .top_k = 1}) ==
           models::generate(model, prompts, {.max_new_tokens = 4}));
    expect(models::generate(model, {}).empty() && models::generate(model, {{1}}, {.max_new_tokens = 0})[0].empty());
  });
}

TEST_CASE("tokens are drawn with the chances that temperature, top-k and top-p leave") {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), -std::numeric_limits<float>::infinity(),
                                  std::log(0.2F), std::log(0.3F)};
  const auto shares = [&](double temperature, std::int64_t top_k, double top_p) {
    const models::generation::Sampler sampler{temperature, top_k, top_p, {.seed = 1}};
    Values found{{5}, std::vector<double>(5)};
    for (int i = 0; i < 20'000; ++i) found.data[static_cast<std::size_t>(sampler.pick<float>(logits, 5 * i))] += 5e-5;
    return found;
  };
  CHECK(compare(shares(1, 0, 1), {{5}, {0.1, 0.4, 0, 0.2, 0.3}}, 0.012));
  CHECK(compare(shares(0.5, 9, 1), {{5}, {1. / 30, 16. / 30, 0, 4. / 30, 9. / 30}}, 0.012));
  CHECK(compare(shares(1, 0, 0.75), {{5}, {0, 4. / 9, 0, 2. / 9, 3. / 9}}, 0.012));
  CHECK(compare(shares(1, 3, 0.75), {{5}, {0, 4. / 7, 0, 0, 3. / 7}}, 0.012));
  const std::vector<float> spoiled{1, std::nanf(""), 2};
  check_refused([&] { models::generation::likeliest<float>(spoiled); }, {"the logit of token 1 is nan"});
}

TEST_CASE("adapters are saved, loaded and merged, and a load that fails changes nothing") {
  in_folder(2, [](World& world, const Path& temporary) {
    const Path folder = tiny / "qwen2", saved = language::kept_or(temporary) / "qwen2_lora";
    const auto tokens = Expected(world.placement(), folder).tokens;
    Model model = Model::from_pretrained(world.placement(), folder), again = nn::deep_copy(model);
    io::load_lora(folder / "lora", model);
    io::save_lora(saved, model);
    language::save_logits(saved, model, tokens);
    io::load_lora(saved, again);
    expect(compare(values_of(again(tokens)), values_of(model(tokens))));
    const auto refusal = [](detail::FunctionRef<void()> work) { return detail::failure_of(work).value_or(""); };
    expect(refusal([&] { again.save_pretrained(temporary); }).find("Call nn::merge_lora") != std::string::npos);
    nn::merge_lora(again);
    expect(compare(values_of(again(tokens)), values_of(model(tokens)), 1e-5));

    Model other = Model::from_pretrained(world.placement(), tiny / "mistral");
    expect(refusal([&] { io::load_lora(saved, other); }).find("k_proj.lora_B.weight") != std::string::npos);
    io::save_lora(temporary, model);
    io::write_text(temporary / "adapter_config.json", R"({"use_dora": true})");
    expect(refusal([&] { io::load_lora(temporary, other); }).find("use_dora is true") != std::string::npos);
    expect(nn::lora_parameters(other).size() == 0 && other.norm.weight.requires_grad());
  });
}

TEST_CASE("Llama and generate refuse what they cannot do, by name") {
  const auto refuses = [](const std::string& message, const Sequences& prompts,
                          const models::GenerateOptions& options) {
    return fails_with(message, 2, [&](World& world) {
      models::generate(Model::from_pretrained(world.placement(), tiny / "smollm2"), prompts, options);
    });
  };
  CHECK(refuses("prompt 1 has 33 tokens, but the model's context is 32", {{1}, std::vector<std::int64_t>(33)}, {}));
  CHECK(refuses("prompt 0 is empty", Sequences(1), {}));
  CHECK(refuses("prompt 0 has the token 29", {{29}}, {}));
  CHECK(refuses("top_p is 0", {{1}}, {.top_p = 0}));
  CHECK(refuses("the temperature is -1", {{1}}, {.temperature = -1}));

  const TemporaryFolder folder;
  std::ofstream(folder.path / "pytorch_model.bin") << "PK";
  CHECK(fails_with("only as pytorch_model.bin", 1,
                   [&](World& world) { Model::from_pretrained(world.placement(), folder.path); }));
  const auto with = [&](const char* changes) {
    nlohmann::json config = nlohmann::json::parse(io::read_text(tiny / "smollm2" / "config.json"));
    config.merge_patch(nlohmann::json::parse(changes));
    std::ofstream(folder.path / "config.json") << config;
    return models::llama_options(folder.path);
  };
  CHECK(with(R"({"rope_parameters": null, "rope_theta": 7, "rope_interleaved": false})").rotary.theta == 7);
  CHECK(with(R"({"model_type": "mistral", "num_beams": 1, "length_penalty": 1.0})").window == 4096);
  for (const auto& [changes, message] : std::vector<std::pair<const char*, std::string>>{
           {R"({"model_type": "gemma"})", R"(model_type is "gemma")"},
           {R"({"hidden_act": "gelu"})", R"(hidden_act is "gelu")"},
           {R"({"rope_scaling": {"type": "yarn", "factor": 4}})", R"(rope_scaling: type is "yarn")"},
           {R"({"rope_parameters": {"rope_type": "llama3"}})", "rope_parameters lacks factor"},
           {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
           {R"({"quantization_config": {"bits": 4}})", "quantization_config is"},
           {R"({"sliding_window": 8})", "sliding_window is 8"},
           {R"({"layer_types": ["sliding_attention", "full_attention"]})", "layer_types is"},
           {R"({"architectures": ["LlamaForSequenceClassification"]})", "architectures has"},
           {R"({"hidden_size": -1})", "hidden_size is -1"},
           {R"({"vocab_size": null})", "lacks vocab_size"},
           {R"({"num_key_value_heads": 4})", "6 heads cannot share 4 key heads"}})
    check_refused([&, patch = changes] { with(patch); }, {message});
}

}  // namespace tessera::test::models_llama
