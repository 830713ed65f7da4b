// Between processes, gradients travel while backward runs. Ranks that are threads send them after it.

#include <doctest/doctest.h>

#include <chrono>
#include <cstddef>
#include <thread>
#include <vector>

#include <tessera/tessera.hpp>

#include "support/overlap.hpp"
#include "support/transports.hpp"

namespace tessera::test::optim_overlap {

using overlap::Chain, overlap::on_backward, overlap::SmallBuckets, overlap::train_unevenly;
using Line = overlap::Line<Cpu>;

TEST_CASE("early buckets change no result and no byte count, however the ranks' graphs differ") {
  for (const bool split_state : {false, true}) {
    for (const int ranks : {2, 11}) {
      std::vector<std::vector<float>> late(static_cast<std::size_t>(ranks));
      const auto own = [&](const World& world) -> auto& { return late[static_cast<std::size_t>(world.rank())]; };
      on_ranks(ranks, [&](World& world) { own(world) = train_unevenly<Cpu>(world, split_state); });
      const SmallBuckets small;
      on_ranks(ranks, [&](World& world) { CHECK(train_unevenly<Cpu>(world, split_state) == own(world)); });
    }
  }
}

TEST_CASE_FIXTURE(SmallBuckets, "under MPI a bucket's sum arrives while backward only computes") {
  on_ranks({2, 11}, [](World& world) {
    const Chain<Cpu> chain(world.placement());
    optim::Sgd<Cpu> optimizer(chain.parameters, {.lr = 1});
    const auto total = static_cast<float>(world.size());
    const float* gradient = nullptr;  // Of the last weight, which is reduced in place.
    const auto find = [&] {
      gradient = static_cast<const float*>(variable_of(chain.weights[4])->node->gradient.rounded()->data());
    };
    bool arrived = false;
    const auto compute = [&] {
      arrived = gradient[0] == total && gradient[Chain<Cpu>::width - 1] == total;
      if (!arrived && under_mpirun()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    };
    Line x = chain.through({0, 1, 2}, ones<Line>({Chain<Cpu>::width}));
    for (int node = 0; node < 2000; ++node) x = on_backward(x, compute);
    optimizer.minimize(sum(chain.through({4}, on_backward(chain.through({3}, x), find))));
    CHECK(arrived == under_mpirun());
    for (const auto& weight : chain.weights) CHECK(to_vector(weight) == std::vector(Chain<Cpu>::width, 1 - total));
  });
}

}  // namespace tessera::test::optim_overlap
