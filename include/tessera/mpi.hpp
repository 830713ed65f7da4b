#pragma once

// Ranks across machines. Include it in any one source file and link `tessera::mpi`: under mpirun or srun, a `launch`
// without `.ranks` then makes each process a rank. Started in any other way, the program never touches MPI.

#include <exception>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/comm/mpi/mpi_transport.hpp>
#include <tessera/comm/mpi/session.hpp>
#include <tessera/comm/world.hpp>
#include <tessera/parallel/overlap.hpp>

namespace tessera {
namespace detail {

inline const bool mpi_registered = [] {
  launch_process = &MpiProcess::launch;
  reduce_between_processes = &reduce_during_backward<>;
  return true;
}();

/// The part of an attachment that comes before its `World` and goes after it.
class MpiConnection {
 public:
  MpiConnection(const MpiConnection&) = delete;
  MpiConnection& operator=(const MpiConnection&) = delete;

 protected:
  MpiConnection(MPI_Comm comm, const LaunchOptions& options) {
    check_options("mpi::attach", options);
    require(!options.ranks, "mpi::attach: the communicator decides the ranks. Leave .ranks out");
    require(mpi_is_up("mpi::attach"), "mpi::attach: MPI is not initialised. Call MPI_Init_thread first, or use launch");
    require(comm != MPI_COMM_NULL, "mpi::attach: the communicator is MPI_COMM_NULL. Attach only on its members");
    int is_inter = 0;
    check_mpi(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
    require(is_inter == 0, "mpi::attach: this is an intercommunicator. Use MPI_Intercomm_merge first");
    transport = connect(comm, options.timeout);
    joined_as = join_job(*transport, "mpi::attach", options);
  }

  /// An exception must reach the program's own handler, so unwinding does not wait for the other ranks. They end the
  /// job unless they are unwinding too.
  ~MpiConnection() {
    if (process_.was_forked()) {  // MPI is the parent's.
      std::ignore = transport.release();
      return;
    }
    if (mpi_has_ended()) return;
    if (std::uncaught_exceptions() == exceptions_) {
      transport->leave("detached");
    } else {
      transport->abandon("threw an exception");
      static std::vector<std::unique_ptr<MpiTransport>> abandoned;  // MPI may still write to them.
      abandoned.push_back(std::move(transport));
    }
  }

  std::unique_ptr<MpiTransport> transport;
  MpiRank joined_as;

 private:
  int exceptions_ = std::uncaught_exceptions();
  OwningProcess process_;
};

}  // namespace detail

namespace mpi {

class Attachment;
inline Attachment attach(MPI_Comm comm, const LaunchOptions& options = {});

/// A `World` over a communicator of the program's. While it lives, the thread that made it is a rank.
class [[nodiscard]] Attachment : detail::MpiConnection, public World {
  friend Attachment attach(MPI_Comm comm, const LaunchOptions& options);

  Attachment(MPI_Comm comm, const LaunchOptions& options)
      : MpiConnection(comm, options), World(*transport, joined_as.context, joined_as.threads, joined_as.spin) {}
};

/// For a program that initialises and finalises MPI itself. Every process of `comm` calls it, and lets the result go
/// out of scope before `MPI_Finalize`. Messages travel on a duplicate of `comm`, so they never meet the program's.
///
///     auto world = mpi::attach(MPI_COMM_WORLD);
///     auto x = from_blob<Tensor<Cpu, double, Contiguous<1>, Local>>(field.data(), {field.size()});
///     comm::all_reduce_(x, world.placement());
inline Attachment attach(MPI_Comm comm, const LaunchOptions& options) { return {comm, options}; }

}  // namespace mpi
}  // namespace tessera
