#include <doctest/doctest.h>

#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::optim_micro_batches {

TEST_CASE("micro-batches on a placement give the mean of their losses and gradients") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto w = nn::parameter(ones<Vector<Broadcast>>(world.placement(), {1}));
    const auto loss_of = [&](int micro_batch) { return sum(w * (micro_batch + 1)); };
    optim::Sgd optimizer({w}, {.lr = 1});
    expect(compare(values_of(optimizer.backward(world.placement(), 4, loss_of)), {{}, {2.5}}));
    expect(compare(values_of(optimizer.minimize(world.placement(), 2, loss_of)), {{}, {1.5}}));
    expect(compare(values_of(w), {{1}, {1 - 2.5 - 1.5}}));
  }));
}

TEST_CASE("a pipeline carries several tensors, whether or not gradients return for them") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const auto gradient_on = [&](const Stages<1>& stages) {
      const auto w = nn::parameter(ones<Vector<Broadcast>>(stages.first(), {2}));
      optim::Sgd({w}).backward(stages, 4, [&](int micro_batch) {
        auto a = w * (micro_batch + 1), b = w * w, unused = w * 3, constant = detach(a);
        for (int block = 0; block < 3; ++block) {
          const Placement<1>& here = stages.of_block(block, 3);
          a = to_stage(a, here) * 2;
          unused = to_stage(unused, here);
          constant = to_stage(constant, here);
          b = to_stage(b, here) * constant + a;
        }
        return sum(a * b);
      });
      return values_of(w.grad());
    };
    expect(compare(gradient_on(nn::Pipeline::place(world)), gradient_on(world.placement({1})), 1e-12));
  }));
}

TEST_CASE("a pipeline refuses no micro-batches, and moves that its schedule cannot make") {
  if (under_mpirun()) return;
  const auto pipeline_of = [](int micro_batches, const auto& move) {
    return [=](World& world) {
      const Stages<1> stages = nn::Pipeline::place(world);
      const auto w = nn::parameter(ones<Vector<Broadcast>>(stages.first(), {1}));
      optim::Sgd({w}).minimize(stages, micro_batches, [&](int) { return sum(move(w, stages.last())); });
    };
  };
  const auto by_stage = [](const auto& x, const auto& to) { return to_stage(x, to); };
  CHECK(fails_with("micro-batches: there are 0", 2, pipeline_of(0, by_stage)));
  CHECK(fails_with("moves from one stage to the next, not from rank 0 to rank 2", 3, pipeline_of(2, by_stage)));
  CHECK(fails_with("Move activations with to_stage", 2,
                   pipeline_of(2, [](const auto& x, const auto& to) { return to_global<Broadcast>(x, to); })));
}

}  // namespace tessera::test::optim_micro_batches
