// The messages that a rank sends, as Open MPI's monitoring counts them: ours, and those inside MPI's own collectives.
// attach.cpp has the program's `main`.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include <tessera/mpi.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera::test::comm_messages {

class MessageCounter {
 public:
  MessageCounter() {
    int level = 0;
    int index = 0;
    int peers = 0;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_T_init_thread(MPI_THREAD_FUNNELED, &level);
    REQUIRE_MESSAGE(MPI_T_pvar_get_index("pml_monitoring_messages_count", MPI_T_PVAR_CLASS_SIZE, &index) == MPI_SUCCESS,
                    "Run this under Open MPI with OMPI_MCA_pml_monitoring_enable=1");
    MPI_T_pvar_session_create(&session_);
    MPI_T_pvar_handle_alloc(session_, index, static_cast<void*>(&world), &handle_, &peers);
    MPI_T_pvar_start(session_, handle_);
    by_peer_.resize(static_cast<std::size_t>(peers));
  }
  MessageCounter(const MessageCounter&) = delete;
  MessageCounter& operator=(const MessageCounter&) = delete;
  ~MessageCounter() {
    MPI_T_pvar_handle_free(session_, &handle_);
    MPI_T_pvar_session_free(&session_);
    MPI_T_finalize();
  }

  /// The fewest of several runs: ranks that outnumber the cores may stall, and then swap headers.
  double count(detail::FunctionRef<void()> call) {
    std::size_t fewest = SIZE_MAX;
    for (int run = 0; run < 3; ++run) {
      const std::size_t before = total();
      call();
      fewest = std::min(fewest, total() - before);
    }
    return static_cast<double>(fewest);
  }

 private:
  std::size_t total() {
    MPI_T_pvar_read(session_, handle_, by_peer_.data());
    return std::accumulate(by_peer_.begin(), by_peer_.end(), std::size_t{0});
  }

  MPI_T_pvar_session session_{};
  MPI_T_pvar_handle handle_{};
  std::vector<std::size_t> by_peer_;
};

TEST_CASE("a small collective takes a rank at most 3 log2(n) messages, checks included") {
  MessageCounter counter;
  launch({.threads = 1}, [&](World& world) {
    const auto all = world.placement();
    const int n = world.size();
    const auto check = [&](const char* name, detail::FunctionRef<void()> call) {
      const double messages = counter.count(call);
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
