// The messages that a rank sends, as Open MPI's monitoring counts them: ours, and those inside MPI's own collectives.
// attach.cpp has the program's `main`.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/mpi.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera::test::comm_messages {

std::int64_t messages_sent = 0;

/// The fewest of several runs: ranks that outnumber the cores may stall, and then swap headers.
double messages_of(detail::FunctionRef<void()> call) {
  std::int64_t fewest = std::numeric_limits<std::int64_t>::max();
  for (int run = 0; run < 3; ++run) {
    const std::int64_t before = messages_sent;
    call();
    fewest = std::min(fewest, messages_sent - before);
  }
  return static_cast<double>(fewest);
}

TEST_CASE("a small collective takes a rank at most 3 log2(n) messages, checks included") {
  launch({.threads = 1}, [&](World& world) {
    REQUIRE_MESSAGE(messages_sent > 0, "Give Open MPI --mca pml ob1,monitoring --mca pml_monitoring_enable 1");
    const auto all = world.placement();
    const int n = world.size();
    const auto check = [&](const char* name, detail::FunctionRef<void()> call) {
      const double messages = messages_of(call);
      CAPTURE(name);
      CHECK(messages <= 3 * std::log2(n));
      // The cost model of docs/clusters.md.
      CHECK((n <= 8 ? messages == n - 1 : messages >= std::log2(n) && messages <= 2 * std::log2(n) + 2));
    };
    const auto mine = ones<Tensor<Cpu, float, Contiguous<1>, Local>>({100});
    const auto split = ones<Tensor<Cpu, float, Contiguous<1>, Split<0>>>(all, {100});
    const auto terms = to_global<PartialSum>(split);
    check("barrier", [&] { comm::barrier(all); });
    check("all_reduce", [&] { to_global<Broadcast>(terms); });
    check("all_gather", [&] { to_global<Broadcast>(split); });
    check("reduce_scatter", [&] { to_global<Split<0>>(terms); });
    check("broadcast", [&] { (void)comm::broadcast(mine, all, 1); });

    const std::int64_t sent = world.rank();
    std::int64_t received = -1;
    std::vector<detail::Transfer> ring(static_cast<std::size_t>(n));
    ring[static_cast<std::size_t>((world.rank() + 1) % n)] = {&sent, 1};
    ring[static_cast<std::size_t>((world.rank() + n - 1) % n)] = {nullptr, 0, &received, 1};
    check("neighbours", [&] {
      detail::current<detail::Communicator>()->exchange(
          mesh_of(all)->group(), {Collective::exchange, "test", &detail::elements_of<Cpu, std::int64_t>}, ring);
    });
    CHECK(received == (world.rank() + n - 1) % n);
  });
}

}  // namespace tessera::test::comm_messages

// The monitoring calls this for every message. Open MPI 4.1 does not show its own count while the program runs.
extern "C" void mca_common_monitoring_record_pml(int /*to*/, std::size_t /*bytes*/, int /*tag*/) {
  ++tessera::test::comm_messages::messages_sent;
}
