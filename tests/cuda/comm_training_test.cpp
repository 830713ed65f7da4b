// Training on several GPUs: gradients travel while backward runs, and replicas stay equal.

#include <doctest/doctest.h>

#include <cstddef>
#include <string>

#include <tessera/cuda.hpp>

#include "cuda/ranks.hpp"
#include "support/overlap.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/cudnn.hpp>
#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_comm_training {

using cuda_ranks::Floats, cuda_ranks::On, cuda_ranks::Vector, cuda_ranks::on_gpus;
using overlap::Chain, overlap::on_backward, overlap::SmallBuckets, overlap::train_unevenly;

TEST_CASE_FIXTURE(SmallBuckets, "minimize reduces each gradient once, however the ranks' graphs differ") {
  on_gpus(2, [](World& world) {
    for (const bool split_state : {false, true})
      CHECK(train_unevenly<Cuda>(world, split_state) == train_unevenly<Cpu>(world, split_state));
  });
}

#ifdef TESSERA_TEST_DOUBLES

using doubles::NcclFault;

TEST_CASE_FIXTURE(SmallBuckets, "buckets are in NCCL's stream while backward's kernels still run") {
  const doubles::Machine machine({.gpus = 2});
  bool split_state = false;
  SUBCASE("data parallelism") {}
  SUBCASE("ZeRO-1") { split_state = true; }
  on_ranks(2, [&](World& world) {
    const Chain<Cuda> chain(world.placement());
    optim::Sgd<Cuda> optimizer(chain.parameters, {.lr = 1, .split_state = split_state});
    std::size_t started = 0;
    const auto look = [&] {
      Cuda::synchronize();  // Backward's kernels so far end, although no bucket can.
      started = doubles::nccl_log().size();
      doubles::set_nccl_fault(NcclFault::none);
    };
    const auto x = on_backward(chain.through({0}, full<Vector>({Chain<Cuda>::width}, 1 + world.rank())), look);
    doubles::nccl_log().clear();
    doubles::set_nccl_fault(NcclFault::stall);
    optimizer.minimize(sum(chain.through({1, 2, 3, 4}, x)));
    CHECK(started == (split_state ? 2 : 4));  // A flat bucket is one call.
    CHECK(doubles::nccl_log().size() == (split_state ? 4 : 5));
    for (const auto& weight : chain.weights) CHECK(to_vector(weight) == Floats(Chain<Cuda>::width, -2));
  });
}

TEST_CASE("a convolution that ranks repeat takes an engine that repeats, so replicas cannot drift apart") {
  on_ranks(2, [](World& world) {
    using Whole = On<Cuda, ChannelsLast<4>, Broadcast>;
    const auto all = world.placement();
    const auto weight = nn::parameter(ones<Whole>(all, {2, 2, 1, 1}));
    const auto engines_for = [&](const auto& x) {
      const auto transposed = conv_transpose2d(x, weight);
      const std::string first = doubles::cudnn_log().last_engine;
      const auto y = conv2d(x, weight);
      backward(y, ones<typename decltype(y)::Gradient>(all, y.shape()));
      return first + " " + doubles::cudnn_log().last_engine;
    };
    CHECK(engines_for(ones<On<Cuda, ChannelsLast<4>, Split<0>>>(all, {2, 2, 3, 3})) == "atomic atomic");
    Cuda::set_options({.benchmark = true});
    CHECK(engines_for(ones<Whole>(all, {2, 2, 3, 3})) == "roomy roomy");
  });
}

#endif

}  // namespace tessera::test::cuda_comm_training
