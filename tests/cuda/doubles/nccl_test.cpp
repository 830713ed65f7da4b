// Plants each kind of mistake that the NCCL double is there to catch, beside the same code done right.

#include <doctest/doctest.h>
#include <nccl.h>

#include <array>
#include <functional>
#include <string>
#include <thread>
#include <tuple>

#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>

namespace tessera::test::nccl_double {

using doctest::Contains;

/// One of two ranks, which this thread drives together. Its buffer counts from 10 times its rank.
struct Rank {
  int index = 0;
  std::array<ncclComm_t, 2> comms{};
  cudaStream_t stream = nullptr;
  float* data = nullptr;

  [[nodiscard]] ncclResult_t settle(int comm = 0) const {
    ncclResult_t status = ncclInProgress;
    while (status == ncclInProgress && ncclCommGetAsyncError(comms.at(comm), &status) == ncclSuccess)
      std::this_thread::yield();
    return status;
  }

  void all_reduce(std::size_t count, int comm = 0) const {
    ncclAllReduce(data, data, count, ncclFloat32, ncclSum, comms.at(comm), stream);
    std::ignore = settle(comm);
  }
};

struct Outcome {
  doctest::String violations;
  bool stuck = false;
  ncclResult_t set_up = ncclSuccess;
  std::array<float, 4> values{};  ///< Rank 0's.
};

/// Runs `body` on two threads, and looks at their streams when both have returned.
Outcome run(const std::function<void(const Rank&)>& body, int gpus = 2) {
  const doubles::Machine machine({.gpus = gpus});
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
  std::array<Rank, 2> ranks{Rank{0}, Rank{1}};
  Outcome outcome;
  const auto rank_main = [&](Rank* rank) {
    cudaSetDevice(rank->index % gpus);
    cudaStreamCreateWithFlags(&rank->stream, cudaStreamNonBlocking);
    cudaMalloc(reinterpret_cast<void**>(&rank->data), sizeof(outcome.values));
    const auto first = static_cast<float>(10 * rank->index);
    const std::array<float, 4> values{first, first + 1, first + 2, first + 3};
    cudaMemcpyAsync(rank->data, values.data(), sizeof(values), cudaMemcpyHostToDevice, rank->stream);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (int comm = 0; comm < 2; ++comm) {
      ncclCommInitRankConfig(&rank->comms.at(comm), 2, ids.at(comm), rank->index, &config);
      if (const ncclResult_t status = rank->settle(comm); rank->index == 0) outcome.set_up = status;
    }
    body(*rank);
  };
  outcome.violations = doubles::violations_of([&] {
                         const std::jthread first(rank_main, &ranks.front());
                         const std::jthread second(rank_main, &ranks.back());
                       }).c_str();
  std::ignore = cudaStreamQuery(ranks[0].stream);
  outcome.stuck = cudaStreamQuery(ranks[0].stream) != cudaSuccess;
  for (const Rank& rank : ranks)
    for (ncclComm_t comm : rank.comms) ncclCommAbort(comm);
  cudaStreamSynchronize(ranks[0].stream);
  cudaMemcpy(outcome.values.data(), ranks[0].data, sizeof(outcome.values), cudaMemcpyDeviceToHost);
  for (const Rank& rank : ranks) {
    cudaStreamDestroy(rank.stream);
    cudaFree(rank.data);
  }
  return outcome;
}

bool gives(const Outcome& outcome, const std::array<float, 4>& values) {
  return outcome.violations == "" && !outcome.stuck && outcome.values == values;
}

TEST_CASE("the NCCL double: collectives must match, in one order over all communicators") {
  CHECK(gives(run([](const Rank& r) { r.all_reduce(3); }), {10, 12, 14, 3}));
  CHECK(run([](const Rank& r) { r.all_reduce(3 + r.index); }).violations == Contains("ranks disagree"));
  CHECK(run([](const Rank& r) { r.all_reduce(r.index == 0 ? 3 : 0); }).stuck);
  CHECK(run([](const Rank& r) {
          r.all_reduce(3, r.index);
          r.all_reduce(3, 1 - r.index);
        }).violations == Contains("in the order over all communicators"));
  CHECK(run([](const Rank&) {}, 1).set_up == ncclInvalidUsage);
}

TEST_CASE("the NCCL double: sends wait for their receives, empty ones too, unless they are grouped") {
  const auto swap = [](bool grouped, std::size_t sent, std::size_t received) {
    return run([&](const Rank& r) {
      if (grouped) ncclGroupStart();
      ncclSend(r.data, sent, ncclFloat32, 1 - r.index, r.comms[0], r.stream);
      std::ignore = r.settle();
      if (received > 0) ncclRecv(r.data + 2, received, ncclFloat32, 1 - r.index, r.comms[0], r.stream);
      if (grouped) ncclGroupEnd();
      std::ignore = r.settle();
    });
  };
  CHECK(gives(swap(true, 2, 2), {0, 1, 10, 11}));
  CHECK(swap(false, 2, 2).stuck);
  CHECK(swap(true, 0, 0).stuck);
  CHECK(swap(true, 2, 1).violations == Contains("ranks disagree"));
  CHECK(run([](const Rank& r) { ncclSend(r.data, 1, ncclFloat32, r.index, r.comms[0], r.stream); }).violations ==
        Contains("send to self"));
}

TEST_CASE("the NCCL double: buffers, streams and calls in progress") {
  const auto gather = [](int shift) {
    return run([&](const Rank& r) {
      ncclAllGather(r.data + shift * r.index, r.data, 2, ncclFloat32, r.comms[0], r.stream);
      std::ignore = r.settle();
    });
  };
  CHECK(gives(gather(2), {0, 1, 12, 13}));
  CHECK(gather(0).violations == Contains("in-place rule"));
  CHECK(run([](const Rank& r) { r.all_reduce(5); }).violations != "");
  CHECK(run([](Rank r) {
          static std::array<float, 4> host{};
          r.data = host.data();
          r.all_reduce(4);
        }).violations != "");
  CHECK(run([](Rank r) {
          cudaStreamCreateWithFlags(&r.stream, cudaStreamNonBlocking);  // With no event after the copy.
          r.all_reduce(4);
          cudaStreamSynchronize(r.stream);
          cudaStreamDestroy(r.stream);
        }).violations != "");
  CHECK(run([](const Rank& r) {
          ncclAllReduce(r.data, r.data, 1, ncclFloat32, ncclSum, r.comms[0], r.stream);
          ncclAllReduce(r.data, r.data, 1, ncclFloat32, ncclSum, r.comms[0], r.stream);
        }).violations == Contains("still in progress"));
  CHECK(run([](const Rank& r) {
          ncclGroupStart();
          ncclAllReduce(r.data, r.data, 1, ncclFloat32, ncclSum, r.comms[0], r.stream);
          ncclSend(r.data, 1, ncclFloat32, 2, r.comms[0], r.stream);
          CHECK(ncclGroupEnd() == ncclInvalidArgument);
        }).violations == Contains("no such rank"));
}

}  // namespace tessera::test::nccl_double
