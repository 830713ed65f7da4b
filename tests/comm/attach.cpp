// A program that owns MPI. It runs under mpirun on three processes, but for the case that says "alone".
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/mpi.hpp>
#include <tessera/ops/unary.hpp>
#include <tessera/tensor/collectives_async.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/from_blob.hpp>
#include <tessera/tensor/read.hpp>

namespace {

using namespace tessera;
using doctest::Contains;
using Vector = Tensor<Cpu, double, Contiguous<1>, Local>;
using Doubles = std::vector<double>;

int longest_message = 0;
int polls = 0;

int process() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

TEST_CASE("attach works on part of the processes, in the caller's buffers, apart from the caller's messages") {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, process() == 1 ? MPI_UNDEFINED : 0, -process(), &part);
  if (process() == 1) {
    CHECK_THROWS_WITH_AS((void)mpi::attach(part), Contains("MPI_COMM_NULL"), Error);
    return;
  }
  int own_message = -1;
  MPI_Request own_request = MPI_REQUEST_NULL;
  MPI_Irecv(&own_message, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, part, &own_request);
  for (int round = 0; round < 2; ++round) {
    Doubles field{1.0 * process(), 10};
    // [attach]
    const auto world = mpi::attach(part);  // Any MPI_Comm. It must go out of scope before MPI_Finalize.
    auto x = from_blob<Tensor<Cpu, double, Contiguous<1>, Local>>(field.data(), {field.size()});
    comm::all_reduce_(x, world.placement());  // Writes to `field`.
    // [attach]
    CHECK(world.size() == 2);
    CHECK(world.rank() == (process() == 2 ? 0 : 1));
    CHECK(field == Doubles{2, 20});
    // The process that stays outside has its own GPU and its own cores.
    CHECK(detail::current<detail::RankContext>()->local_rank == process());
    CHECK(world.threads() <= std::max(1, static_cast<int>(std::thread::hardware_concurrency() / 3)));
    CHECK_THROWS_WITH_AS((void)mpi::attach(part), Contains("inside another launch"), Error);
  }
  const int mine = process();
  MPI_Send(&mine, 1, MPI_INT, mine / 2, 0, part);
  MPI_Wait(&own_request, MPI_STATUS_IGNORE);
  CHECK(own_message == 2 - mine);
  MPI_Comm_free(&part);
}

TEST_CASE("attach refuses options and threads that MPI cannot serve") {
  CHECK_THROWS_WITH_AS((void)mpi::attach(MPI_COMM_WORLD, {.ranks = 3}), Contains("Leave .ranks out"), Error);
  std::thread([] {
    CHECK_THROWS_WITH_AS((void)mpi::attach(MPI_COMM_WORLD), Contains("only the thread that initialised MPI"), Error);
  }).join();
}

TEST_CASE("an exception on every rank reaches the program, which can attach again") {
  const auto attempt = [] {
    const auto world = mpi::attach(MPI_COMM_WORLD);
    (void)comm::all_reduce(ones<Vector>({world.rank()}), world.placement());
  };
  CHECK_THROWS_WITH_AS(attempt(), Contains("ranks disagree"), Error);
  const auto world = mpi::attach(MPI_COMM_WORLD);
  CHECK(item(comm::all_reduce(ones<Vector>({1}), world.placement())) == 3);
}

TEST_CASE("fault: an exception on one rank ends the job" * doctest::skip()) {
  try {
    const auto world = mpi::attach(MPI_COMM_WORLD);
    if (world.rank() == 1) throw std::runtime_error("disk full");
    comm::barrier(world.placement());
  } catch (const std::runtime_error&) {
    MPI_Barrier(MPI_COMM_WORLD);  // The others never come.
  }
}

TEST_CASE("alone: a process that has initialised MPI may run its ranks as threads" * doctest::skip()) {
  launch({.ranks = 4}, [](World& world) { CHECK(item(comm::all_reduce(ones<Vector>({1}), world.placement())) == 4); });
  launch([](World& world) { CHECK(world.size() == 1); });
}

TEST_CASE("arrays longer than the message limit go in pieces") {
  const std::size_t usual = std::exchange(detail::mpi_message_limit, 1001);
  longest_message = 0;
  launch([](World& world) {
    const auto counting = [](double factor) {
      Doubles values(30'000);
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = factor * static_cast<double>(i);
      return values;
    };
    const auto x = from_values<Vector>({30'000}, counting(world.rank()));
    CHECK(to_vector(comm::all_reduce(x, world.placement())) == counting(3));
    CHECK(to_vector(comm::all_gather(x, world.placement())[2]) == counting(2));
    comm::send(x, (world.rank() + 2) % 3);
    CHECK(to_vector(comm::recv<Vector>((world.rank() + 1) % 3)) == counting((world.rank() + 1) % 3));
  });
  CHECK(longest_message == 1001);
  detail::mpi_message_limit = usual;
}

TEST_CASE("a rank that only computes still serves an asynchronous all-reduce") {
  launch({.timeout = 60}, [](World& world) {
    auto sum = comm::all_reduce_async(ones<Vector>({500'000}), world.placement());
    if (world.rank() != 0) CHECK(to_vector(sum.wait()) == Doubles(500'000, 3));
    MPI_Request others_are_done = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &others_are_done);
    for (int done = 0; done == 0; MPI_Test(&others_are_done, &done, MPI_STATUS_IGNORE)) (void)abs(ones<Vector>({1}));
  });
}

TEST_CASE("a rank that waits for its device polls MPI now and then, although it has nothing under way") {
  launch([](World&) {
    polls = 0;
    for (int looks = 0; polls < 3 && looks < 50'000; ++looks) {
      for (int i = 0; i < 10; ++i) detail::current<detail::RankDevices>()->check_alive();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    CHECK(polls >= 3);
  });
}

TEST_CASE("Slurm's list gives the tasks of each node") {
  for (long node = 0; const long tasks : {4, 4, 3, 12, 0}) CHECK(detail::slurm_tasks_on(node++, "4(x2),3,12") == tasks);
}

TEST_CASE("ranks of a node share the cores that their affinity masks allow") {
  const auto share = [](const std::vector<detail::CpuBinding>& bindings) {
    return detail::share_of_cores(bindings[0], bindings);
  };
  CHECK(share({{0, 1, 0xff}, {0, 1, 0xff}, {0, 1, 0xff}}) == 2);
  CHECK(share({{0, 1, 0x3f}, {0, 1, 0x3f}, {0, 1, 0x3f}}) == 2);
  CHECK(share({{0, 1, 0xff}, {0, 2, 0xff}}) == 8);
  CHECK(share({{0, 1, 0x0f}, {0, 1, 0xf0}}) == 4);
  CHECK(share({{0, 1, 0x01}, {0, 1, 0x01}}) == 0);
  launch([](World& world) { CHECK(world.threads() == std::max(1, detail::available_cores() / 3)); });
  launch({.threads = 2}, [](World& world) { CHECK(world.threads() == 2); });
}

}  // namespace

// MPI's profiling interface lets a program stand between a library and MPI.
// NOLINTNEXTLINE(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm, MPI_Request* request) {
  longest_message = std::max(longest_message, count);
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}

// NOLINTNEXTLINE(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
int MPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
  ++polls;
  return PMPI_Test(request, done, status);
}

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  const int status = doctest::Context(argc, argv).run();
  MPI_Finalize();
  return status;
}
