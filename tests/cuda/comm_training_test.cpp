// Training on several GPUs: gradients travel while backward runs, and replicas stay equal.

#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <tessera/cuda.hpp>

#include "cuda/ranks.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/cudnn.hpp>
#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_comm_training {

using cuda_ranks::Floats, cuda_ranks::On, cuda_ranks::Vector, cuda_ranks::on_gpus, cuda_ranks::tensor_of;

/// `x`, with a call of `action` when backward gets there.
template <class X, class Action>
X on_backward(const X& x, const Action& action) {
  return X(detail::record_unary("probe", variable_of(x)->array, *variable_of(x), [action](detail::ArrayPtr gradient) {
    action();
    return gradient;
  }));
}

/// Two of a `Chain`'s weights fill the first bucket.
struct SmallBuckets {
  std::size_t usual = std::exchange(detail::first_bucket_bytes, 300);
  ~SmallBuckets() { detail::first_bucket_bytes = usual; }
};

/// Weights in a chain of products.
template <class D>
struct Chain {
  using Weight = On<D, Contiguous<1>, Broadcast>;
  static constexpr std::int64_t width = 44;

  explicit Chain(const Placement<1>& placement) {
    for (int i = 0; i < 5; ++i) {
      weights.push_back(full<Weight>(placement, {width}, 1));
      weights.back().set_requires_grad(true);
      parameters.add(weights.back());
    }
  }

  On<D> through(const std::vector<int>& layers, const On<D>& x) const {
    On<D> y = x;
    for (const int layer : layers) y = y * weights[static_cast<std::size_t>(layer)];
    return y;
  }

  std::vector<Weight> weights;
  Parameters<D> parameters;
};

/// Weight 4 is never used. Returns the weights after each step, and the bytes of its reductions.
template <class D>
Floats train_unevenly(World& world, bool split_state) {
  const Chain<D> chain(world.placement());
  optim::Sgd<D> optimizer(chain.parameters, {.lr = 0.25, .weight_decay = 0.5, .split_state = split_state});
  const bool first = world.rank() == 0;
  const auto x = tensor_of<On<D>>(world.rank(), {Chain<D>::width});
  const auto loss = [&](const std::vector<int>& layers) { return sum(chain.through(layers, x)); };
  const auto barrier = [&] { comm::barrier(world.placement()); };  // Stands for the collective of a batch norm.
  Floats results;
  for (int step = 0; step < 6; ++step) {
    const Traffic before = world.traffic();
    if (step == 0) {
      backward(loss({0, 1}));  // An earlier micro-batch.
      optimizer.minimize(loss({0, 1, 2, 3, 1}));
    } else if (step == 1) {  // Other heads on one trunk.
      const On<D> trunk = on_backward(chain.through({0, 1}, x), barrier);
      optimizer.minimize(sum(first ? chain.through({2, 3, 2}, trunk) : trunk));
    } else if (step == 2) {  // Other trunks under one head.
      optimizer.minimize(sum(chain.through(
          {2, 3}, on_backward(chain.through(first ? std::vector{0, 1, 1} : std::vector{1}, x), barrier))));
    } else if (step == 3) {
      if (first) optimizer.minimize(loss({0, 1, 2, 3}));
      if (!first) optimizer.step();
      optimizer.zero_grad();
    } else if (step == 4) {  // As many nodes, with the collective at another place among them.
      const auto met = [&](const On<D>& y, bool here) { return here ? on_backward(y, barrier) : y; };
      optimizer.minimize(sum(met(chain.through({1, 2, 3}, met(chain.through({0}, x), first)), !first)));
    } else {  // A backward within a node adds to a weight that is on its way.
      optimizer.minimize(
          sum(chain.through({1, 2, 3}, on_backward(chain.through({0}, x), [&] { backward(loss({3})); }))));
    }
    const Collective kind = split_state ? Collective::reduce_scatter : Collective::all_reduce;
    if (step < 5) results.push_back(static_cast<float>((world.traffic() - before).bytes(kind)));
    for (const auto& weight : chain.weights) {
      const Floats values = to_vector(weight);
      results.insert(results.end(), values.begin(), values.end());
      const NoGrad unrecorded;
      auto handle = weight;
      fill_(handle, 1);  // Keeps the numbers exact.
    }
  }
  return results;
}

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
