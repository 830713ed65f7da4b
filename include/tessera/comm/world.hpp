#pragma once

#include <concepts>
#include <exception>
#include <utility>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/comm/traffic.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/rank_devices.hpp>

namespace tessera {

class World;

namespace mpi {
class Attachment;
}

namespace detail {
/// `spin` says whether each of the rank's `threads` has a core to itself.
inline World make_world(Transport& transport, const RankContext& context, int threads, bool spin);
}  // namespace detail

/// One rank's view of the job. `launch` hands it to the body; while it lives, its thread is that rank.
class World {
 public:
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  /// Waits for the rank's device, and throws what its kernels found wrong, unless an exception is under way.
  [[gnu::cold]] ~World() noexcept(false) {
    if (std::uncaught_exceptions() == exceptions_) devices_.finish();
  }

  /// From 0 to `size() - 1`.
  [[nodiscard]] int rank() const { return context_.rank; }
  /// The number of ranks in the job.
  [[nodiscard]] int size() const { return context_.ranks; }
  /// The threads that this rank's CPU kernels run on.
  [[nodiscard]] int threads() const { return cpu_.threads().size(); }

  /// All ranks, in order.
  [[nodiscard]] Placement<1> placement() const { return Placement<1>(communicator_.world()); }

  /// The given ranks, in the given order.
  [[nodiscard]] Placement<1> placement(std::vector<int> ranks) const {
    const Shape<1> shape{ranks.size()};
    return mesh(shape, std::move(ranks));
  }

  /// All ranks as a row-major grid: `mesh(2, 4)` is two rows of four.
  template <std::integral... Extents>
  [[nodiscard]] Placement<sizeof...(Extents)> mesh(Extents... extents) const {
    return mesh(Shape<sizeof...(Extents)>{extents...}, communicator_.world()->ranks());
  }

  /// The given ranks as a row-major grid.
  template <int N>
  [[nodiscard]] Placement<N> mesh(const Shape<N>& shape, std::vector<int> ranks) const {
    return Placement<N>(communicator_.mesh(shape, std::move(ranks)));
  }

  /// This rank's communication so far.
  [[nodiscard]] Traffic traffic() const { return communicator_.traffic(); }

  /// This rank's host memory.
  [[nodiscard]] MemoryUse memory() const { return cpu_.memory()->use(); }

 private:
  friend World detail::make_world(detail::Transport& transport, const detail::RankContext& context, int threads,
                                  bool spin);
  friend class mpi::Attachment;

  struct CheckAlive {
    const detail::Communicator* communicator;
    void operator()() const { communicator->check_alive(); }
  };

  World(detail::Transport& transport, const detail::RankContext& context, int threads, bool spin)
      : context_(context), cpu_(threads, spin), communicator_(transport, context.rank, context.ranks) {}

  detail::RankContext context_;
  detail::Current<detail::RankContext> current_context_{context_};
  mutable detail::CpuRuntime cpu_;
  mutable detail::Communicator communicator_;  // Asking for a placement fills its cache.
  detail::Current<detail::Communicator> current_communicator_{communicator_};
  CheckAlive check_alive_{&communicator_};
  detail::RankDevices devices_{check_alive_};
  int exceptions_ = std::uncaught_exceptions();
};

namespace detail {
inline World make_world(Transport& transport, const RankContext& context, int threads, bool spin) {
  return World(transport, context, threads, spin);
}
}  // namespace detail

}  // namespace tessera
