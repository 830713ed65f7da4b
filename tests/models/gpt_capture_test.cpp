// Every strategy's step may be captured.

#include <doctest/doctest.h>

#include <cstdint>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/transports.hpp"

namespace tessera::test::models_gpt_capture {

using Tokens = Matrix<Broadcast, std::int64_t>;

/// `Layout` has the layouts of `S`, which spares an instantiation.
template <nn::Strategy S, nn::Strategy Layout = S>
void check_strategy(bool recompute, int chunks = 1) {
  std::vector<std::vector<float>> losses(2);
  for (const int captures : {0, 1}) {
    on_ranks(2, [&](World& world) {
      const auto all = world.placement();
      const auto stages = S::place(world).interleaved(chunks);
      const models::Gpt<Device, float, Layout> model(stages, {.vocabulary = 6,
                                                              .context = 3,
                                                              .width = 8,
                                                              .layers = 2 * chunks,
                                                              .heads = 2,
                                                              .dropout = 0.2,
                                                              .recompute = recompute});
      optim::AdamW optimizer(model.parameters(), {.lr = 0.01, .split_state = S::split_state});
      optimizer.set_max_grad_norm(0.5);
      const auto train = [&](const Tokens& tokens) {
        return optimizer.minimize(stages, 2, [&](int i) {
          const Tokens part = slice<0>(tokens, 2 * i, 2 * i + 2);
          return model.loss(part, part);
        });
      };
      const auto step = capture(train);
      for (int i = 0; i < 6; ++i) {
        const Tokens tokens = argmax<2>(rand<Tensor<Device, float, Contiguous<3>, Broadcast>>(all, {4, 3, 6}));
        const float loss = item(to_global<Broadcast>(captures == 1 ? step(tokens) : train(tokens), all));
        if (world.rank() == 0) losses[captures].push_back(loss);
      }
      INFO(step.why_eager());
      if (on_doubles && captures == 1) CHECK(step.replays() == 3);
    });
  }
  CHECK(losses[0] == losses[1]);
}

TEST_CASE("a captured GPT has the losses of one that is not, under each strategy") {
  check_strategy<nn::Zero1, nn::DataParallel>(true);
  check_strategy<nn::Pipeline, nn::DataParallel>(false);
  check_strategy<nn::Pipeline, nn::DataParallel>(false, 2);
  check_strategy<nn::Zero3>(false);
  check_strategy<nn::TensorParallel>(false);
}

}  // namespace tessera::test::models_gpt_capture
