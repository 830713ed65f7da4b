// What collectives and steady steps ask of the hosts and the GPUs, on few ranks and on many.

#include <doctest/doctest.h>

#ifdef TESSERA_TEST_DOUBLES

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <tessera/cuda.hpp>
#include <tessera/data/loader.hpp>

#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>

#include "cuda/ranks.hpp"
#include "support/eventually.hpp"

namespace tessera::test::cuda_comm_steps {

using cuda_ranks::Floats, cuda_ranks::message_of, cuda_ranks::On;
template <class S>
using Matrix = On<Cuda, Contiguous<2>, S>;

TEST_CASE("a conversion is one of NCCL's collectives, and its launches do not grow with the ranks") {
  std::vector<std::int64_t> on_fewest;
  for (const int ranks : {4, 16, 64}) {
    const doubles::Machine machine({.gpus = ranks});
    std::vector<std::int64_t> launches;
    on_ranks(ranks, [&](World& world) {
      const auto rows = ones<Matrix<Split<0>>>(world.placement(), {2 * ranks - 1, ranks + 2});  // Uneven both ways.
      const auto columns = ones<Matrix<Split<1>>>(world.placement(), rows.shape());
      const auto terms = ones<Matrix<PartialSum>>(world.placement(), rows.shape());
      const auto count = [&](const char* function, const auto& convert) {
        const doubles::Counts before = doubles::counts();
        doubles::nccl_log().clear();
        const Floats got = to_vector(to_local(convert()));
        if (world.rank() == 0)
          launches.push_back(doubles::counts().launches + doubles::counts().copies - before.launches - before.copies);
        CHECK(got == Floats(got.size(), 1));
        if (function != nullptr)
          CHECK((doubles::nccl_log().size() == 1 && doubles::nccl_log()[0].function == function));
      };
      count("ncclAllReduce", [&] { return to_global<Broadcast>(terms); });
      count("ncclAllGather", [&] { return to_global<Broadcast>(columns); });
      count("ncclReduceScatter", [&] { return to_global<Split<1>>(terms); });
      count(nullptr, [&] { return to_global<Split<1>>(rows); });  // One group of sends and receives.
    });
    if (ranks == 4) on_fewest = launches;
    if (!under_mpirun()) CHECK(launches == on_fewest);
  }
}

TEST_CASE("a rank's kernels wait for a collective only once it is awaited") {
  const doubles::Machine machine({.gpus = 2});
  on_ranks(2, [](World& world) {
    const auto mine = full<On<Cuda>>({2}, world.rank()), all = zeros<On<Cuda>>({4});
    const detail::Array &in = detail::array_of(mine), &out = detail::array_of(all);
    doubles::set_nccl_fault(doubles::NcclFault::stall);
    const auto request = detail::current<detail::Communicator>()->start(
        mesh_of(world.placement())->group(), {Collective::all_gather, "test", &in.elements()},
        detail::Payload::all_gather(in.data(), out.data(), {2}).keeping(in.storage).keeping(out.storage));
    CHECK(item(full<On<Cuda>>({1}, 3)) == 3);
    doubles::set_nccl_fault(doubles::NcclFault::none);
    request->wait();
    CHECK(to_vector(all) == Floats{0, 0, 1, 1});
  });
}

/// It notes the last sample that a worker has begun.
struct Samples {
  std::shared_ptr<std::atomic<std::int64_t>> begun = std::make_shared<std::atomic<std::int64_t>>(-1);

  static std::int64_t size() { return 1 << 20; }
  std::pair<std::array<float, 2>, std::int64_t> operator[](std::int64_t index) const {
    *begun = index;
    return {{static_cast<float>(index % 7), 1}, index % 3};
  }
};

/// A layer and a synchronised batch norm, with gradients that start during backward.
struct Training {
  explicit Training(const World& world) : layer(world.placement(), 2, 3), norm(world.placement(), 3) {
    optimizer.add_group(norm.parameters(), {.lr = 0.1});
  }

  void step(const Matrix<Split<0>>& x) { optimizer.minimize(sum(relu(norm(layer(x))))); }

  nn::Linear<Cuda, float> layer;
  nn::BatchNorm<Cuda, float> norm;
  optim::Sgd<Cuda> optimizer{layer.parameters(), {.lr = 0.1}};
};

struct SmallBuckets {
  std::size_t usual = std::exchange(detail::first_bucket_bytes, 20);
  ~SmallBuckets() { detail::first_bucket_bytes = usual; }
};

/// Threads also wait until all have launched each collective or graph, which processes need not.
std::int64_t handshakes_in(const World& world, bool is_graph, detail::FunctionRef<void()> step) {
  const detail::Communicator& communicator = *detail::current<detail::Communicator>();
  const std::int64_t before = communicator.handshakes();
  const Traffic earlier = world.traffic();
  step();
  const Traffic used = world.traffic() - earlier;
  const std::int64_t collectives = used.calls() - used.calls(Collective::metadata);
  CHECK(collectives >= 3);
  return communicator.handshakes() - before - (under_mpirun() ? 0 : (is_graph ? 1 : collectives));
}

TEST_CASE_FIXTURE(SmallBuckets, "the hosts meet once in a steady data-parallel step, with its loader") {
  for (const int ranks : {2, 4, 16, 64}) {
    const doubles::Machine machine({.gpus = ranks});
    on_ranks(ranks, [&](World& world) {
      Training training(world);
      const Samples samples;
      auto batches = data::loader<Matrix<Split<0>>>(samples, world.placement(), {.batch = 2 * ranks, .workers = 1});
      auto batch = batches.begin();
      for (std::int64_t step = 0; step < 3; ++step) {
        CHECK(eventually([&] { return *samples.begun >= (step + 2) * 2 * ranks; }));  // So the next batch is ready.
        const std::int64_t handshakes = handshakes_in(world, false, [&] {
          const auto& [x, labels] = *batch;
          training.step(x);
          ++batch;
        });
        CHECK((handshakes == 1) == (step == 2));
      }
    });
  }
}

TEST_CASE_FIXTURE(SmallBuckets, "and once in the replay of a captured step") {
  const doubles::Machine machine({.gpus = 2});
  on_ranks(2, [](World& world) {
    Training training(world);
    auto step = capture([&](const Matrix<Split<0>>& x) { training.step(x); });
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {4, 2});
    for (int i = 0; i < 5; ++i) step(x);
    const std::int64_t replays = step.replays();
    CHECK(handshakes_in(world, true, [&] { step(x); }) == 1);
    CHECK(step.replays() == replays + 1);
  });
}

/// After steady steps, `ranks_that_leave` make another call than before, and every rank waits for its GPU.
void leave_the_schedule(const World& world, int ranks_that_leave) {
  Training training(world);
  const auto x = randn<Matrix<Split<0>>>(world.placement(), {4, 2});
  for (int step = 0; step < 6; ++step) {
    const bool leaves = step == 4 && world.rank() >= world.size() - ranks_that_leave;
    CHECK(item(comm::all_reduce(ones<On<Cuda>>({1}), world.placement(), leaves ? ReduceOp::max : ReduceOp::mean)) == 1);
    training.step(x);
  }
}

TEST_CASE("ranks may leave the calls of earlier steps together, and one that does so alone is named") {
  const doubles::Machine machine({.gpus = 2});
  on_ranks(2, [](World& world) { leave_the_schedule(world, 2); });
  if (under_mpirun()) return;
  CHECK(message_of([] { on_ranks(2, [](World& world) { leave_the_schedule(world, 1); }); }) ==
        doctest::Contains("rank 1 calls all_reduce (max) of float [1] on Cuda in comm::all_reduce"));
}

TEST_CASE("fault: a process that leaves the schedule alone ends the job" * doctest::skip()) {
  const doubles::Machine machine({.gpus = 16});
  launch({.threads = 1}, [](World& world) { leave_the_schedule(world, 1); });
}

TEST_CASE("fault: a rank returns before a repeated call, whose result the other reads" * doctest::skip()) {
  const doubles::Machine machine({.gpus = 16});
  launch({.threads = 1}, [](World& world) {
    Training training(world);
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {4, 2});
    for (int step = 0; step < 5 - world.rank(); ++step) {
      CHECK(item(comm::all_reduce(ones<On<Cuda>>({1}), world.placement())) == 2);
      training.step(x);
    }
  });
}

}  // namespace tessera::test::cuda_comm_steps

#endif
