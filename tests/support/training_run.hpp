#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/optim/adam.hpp>

#include "support/device.hpp"
#include "support/values.hpp"

// A GPT in training, with its strategy erased, so that tests sweep the strategies at run time.

namespace tessera::test {

struct RunSettings {
  models::GptOptions model;
  std::int64_t rows = 1;  ///< Of a micro-batch.
  int micro_batches = 1;
  int stages = 1;
  int chunks = 1;  ///< Of each stage.
};

struct TokenBatch {
  Values tokens;
  Values labels;
};

struct TrainingRun {
  std::shared_ptr<nn::Module<Device>> model;
  std::shared_ptr<optim::AdamW<Device>> optimizer;
  std::function<detail::ArrayPtr(const std::vector<TokenBatch>&)> step_on;  ///< Micro-batches. Returns the loss.
  RunSettings settings;

  /// It learns that each token is one more than the one before.
  detail::ArrayPtr step() const {  // NOLINT(modernize-use-nodiscard)
    const auto last = static_cast<int>(settings.model.vocabulary - 1);
    std::vector<TokenBatch> batches;
    for (int i = 0; i < settings.micro_batches; ++i) {
      const Values tokens = integers({settings.rows, settings.model.context}, 0, last, 100 * optimizer->steps() + i);
      batches.push_back({tokens, tokens});
      for (double& each : batches.back().labels.data) each = each == last ? 0 : each + 1;
    }
    return step_on(batches);
  }

  [[nodiscard]] double step_and_read() const { return whole_values(step()).data[0]; }
};

template <nn::Strategy S, class T = float>
TrainingRun gpt_run(const World& world, const nn::StagesFor<S>& stages, const RunSettings& settings,
                    bool split_state = S::split_state) {
  const auto model = std::make_shared<models::Gpt<Device, T, S>>(stages, settings.model);
  const auto optimizer = std::make_shared<optim::AdamW<Device>>(
      model->parameters(), optim::AdamWOptions{.lr = 0.01, .split_state = split_state});
  optimizer->set_max_grad_norm(0.5);
  const auto step_on = [=, all = world.placement()](const std::vector<TokenBatch>& batches) {
    const auto loss_of = [&](std::size_t i) {
      using Tokens = Matrix<Broadcast, std::int64_t>;
      return model->loss(make_tensor<Tokens>(all, batches[i].tokens), make_tensor<Tokens>(all, batches[i].labels));
    };
    return variable_of(optimizer->minimize(stages, batches.size(), loss_of))->array;
  };
  return {model, optimizer, step_on, settings};
}

inline std::vector<std::string> strategies_for(int ranks) {
  std::vector<std::string> names{"data", "zero1", "zero3", "tensor", "pipeline"};
  if (ranks % 2 == 0) names.emplace_back("hybrid");
  return names;
}

using ZeroHybrid = nn::Hybrid<nn::Zero3, nn::TensorParallel>;

/// Three of the strategies have the same layouts, so one instantiation serves them. "pipeline" has a stage for each
/// rank, and the others have `settings.stages`.
inline TrainingRun gpt_run(const std::string& strategy, const World& world, const RunSettings& settings) {
  if (strategy == "hybrid" || strategy == "zero3 hybrid") {
    const Stages<2> meshes = nn::Hybrid<>::place(world, {}, settings.stages).interleaved(settings.chunks);
    return strategy == "hybrid" ? gpt_run<nn::Hybrid<>>(world, meshes, settings)
                                : gpt_run<ZeroHybrid>(world, meshes, settings);
  }
  const Stages<1> stages =
      nn::Pipeline::place(world, strategy == "pipeline" ? world.size() : settings.stages).interleaved(settings.chunks);
  if (strategy == "zero3") return gpt_run<nn::Zero3>(world, stages, settings);
  if (strategy == "tensor") return gpt_run<nn::TensorParallel>(world, stages, settings);
  return gpt_run<nn::DataParallel>(world, stages, settings, strategy == "zero1" && nn::Zero1::split_state);
}

}  // namespace tessera::test
