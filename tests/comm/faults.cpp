// Jobs of three ranks, or as many as mpirun starts, that go wrong, one for each name. fault.cmake runs them on threads
// and under mpirun, and checks how they end.
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <thread>

#include <tessera/nn/linear.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/optim/sgd.hpp>
#include <tessera/tensor/collectives_async.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/transports.hpp"

namespace {

using namespace tessera;
using Vector = Tensor<Cpu, float, Contiguous<1>, Local>;
using Integers = Tensor<Cpu, std::int32_t, Contiguous<1>, Local>;

void hang() { std::this_thread::sleep_for(std::chrono::hours(1)); }

/// Rank 1 does something else than the all-reduce of the others.
void stray(std::string_view fault, const World& world) {
  const auto all = world.placement();
  if (fault == "throws") throw std::runtime_error("disk full");
  if (fault == "out_of_memory") (void)ones<Vector>({std::int64_t{1} << 50});
  if (fault == "killed") std::raise(SIGKILL);
  if (fault == "exits") std::exit(EXIT_SUCCESS);
  if (fault == "never_arrives") hang();
  if (fault == "other_collective") comm::barrier(all);
  if (fault == "other_reduction") (void)comm::all_reduce(ones<Vector>({4}), all, ReduceOp::max);
  if (fault == "other_dtype") (void)comm::all_reduce(ones<Integers>({4}), all);
  if (fault == "other_shape") (void)comm::all_reduce(ones<Vector>({5}), all);
  if (fault == "other_group") comm::barrier(world.placement({0, 1}));
  if (fault == "other_mode") (void)comm::all_reduce_async(ones<Vector>({4}), all).wait();
}

void train(std::string_view fault, const World& world) {
  const auto all = world.placement();
  nn::Linear<Cpu, float> model(all, 2, 1);
  optim::Sgd optimizer(model.parameters(), {.lr = 0.1});
  const auto batch = ones<Tensor<Cpu, float, Contiguous<2>, Split<0>>>(all, {6, 2});
  for (int step = 0; step < (fault == "extra_step" && world.rank() == 0 ? 3 : 2); ++step)
    optimizer.minimize(sum(model(batch)));
  if (fault == "lone_evaluation" && world.rank() == 0) (void)to_global<Broadcast>(sum(model(batch)));
}

void run(std::string_view fault, const World& world) {
  const int rank = world.rank();
  const int next = (rank + 1) % 3;
  const auto x = ones<Vector>({4});
  if (fault == "extra_step" || fault == "lone_evaluation") {
    train(fault, world);
  } else if (fault == "throws_beside_work") {
    if (rank == 1) throw std::runtime_error("disk full");
    for (;;) (void)sum(x);
  } else if (fault == "circle_of_groups") {
    comm::barrier(world.placement({rank, next}));
    comm::barrier(world.placement({(rank + 2) % 3, rank}));
  } else if (fault == "circle_beside_work") {
    if (rank != 2) (void)comm::recv<Vector>(1 - rank);
    for (;;) (void)sum(x);
  } else if (fault == "unreceived") {
    if (rank == 0) comm::send(x, 1);
  } else if (fault == "other_message") {
    if (rank == 0) comm::send(x, 1);
    if (rank == 1) (void)comm::recv<Integers>(0);
  } else if (fault == "other_async_shape") {
    (void)comm::all_reduce_async(ones<Vector>({rank == 1 ? 5 : 4}), world.placement());
  } else if (rank == 1) {
    stray(fault, world);
  } else {
    (void)comm::all_reduce(x, world.placement());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view fault = argc > 1 ? argv[1] : "";
  const char* process = std::getenv("OMPI_COMM_WORLD_RANK");
  const bool is_second = process != nullptr && std::string_view(process) == "1";
  if (fault == "asks_for_threads") launch({.ranks = 2}, [](World&) {});
  if (fault == "other_seed") launch({.seed = is_second ? 7U : 0U}, [](World&) {});
  if (fault == "never_launches" && is_second) hang();
  if (fault == "never_launches") launch({.timeout = 1}, [](World&) {});
  const int ranks = test::under_mpirun() ? static_cast<int>(detail::find_launcher().processes) : 3;
  test::on_ranks(ranks, [](World&) {});
  if (fault == "exits_between_launches" && is_second) return EXIT_SUCCESS;
  test::on_ranks(ranks, [&](World& world) { run(fault, world); }, {.timeout = fault == "never_arrives" ? 1.5 : 1800});
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
