#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <string>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/mpi/channel.hpp>
#include <tessera/comm/mpi/handshake.hpp>

namespace tessera::detail {

/// Finds ranks that wait for each other in a circle, by edge chasing (Chandy, Misra and Haas).
///
/// A rank that has waited long sends a probe to a rank that it misses. The receiver reads it only while it waits too,
/// and passes it on only if it has not yet made the call that the sender waits for. So a probe that comes home during
/// the same wait proves a deadlock, and the last rank to join a circle always sends such a probe.
class DeadlockProbes {
 public:
  explicit DeadlockProbes(MpiChannel& channel)
      : channel_(&channel), sending_(channel), sent_(static_cast<std::size_t>(channel.size())) {}

  /// Call it now and then while `handshake` is this rank's wait number `wait`. Probes go out only if `suspicious`.
  void poll(const MpiHandshake& handshake, std::uint64_t wait, bool suspicious) {
    const int missing = handshake.missing().front();
    if (suspicious && (wait != probed_wait_ || missing != probed_rank_)) {
      probed_wait_ = wait;
      probed_rank_ = missing;
      pass_on({.home = channel_->rank(), .wait = wait}, "", handshake, missing);
    }
    for (MPI_Status status; arrived(status);) {
      const std::string bytes = take(status);
      Probe probe;
      std::memcpy(&probe, bytes.data(), sizeof(probe));
      if (channel_->calls(status.MPI_SOURCE, probe.lane) > probe.call) continue;
      const std::string trail = bytes.substr(sizeof(probe));
      if (probe.home == channel_->rank() && probe.wait == wait)
        end_mpi_job(text("deadlock: ", trail, same_calls_remedy));
      if (probe.home != channel_->rank() && probe.hops < channel_->size())
        pass_on(probe, trail + "; ", handshake, missing);
    }
    sending_.test();
    if (sending_.done()) buffers_.clear();
  }

  /// Leaves no probe in flight. Collective, for when every rank has announced its shutdown and so sends no more.
  void drain() {
    const std::int64_t expected = channel_->total_for_this_rank(sent_);
    for (MPI_Status status; taken_ < expected || !sending_.done(); sending_.test())
      if (arrived(status)) take(status);
  }

 private:
  /// Followed by the waits along its way, as text.
  struct Probe {
    int home = 0;
    std::uint64_t wait = 0;
    int hops = 0;
    Lane lane = Lane::blocking;  ///< Where the sender expects call number `call` from the receiver.
    std::uint64_t call = 0;
  };

  void pass_on(Probe probe, const std::string& trail, const MpiHandshake& handshake, int to) {
    ++probe.hops;
    probe.lane = counterpart(handshake.lane());
    probe.call = handshake.number_with(to);
    std::string& bytes = buffers_.emplace_back(text(std::string(sizeof(probe), ' '), trail, handshake));
    std::memcpy(bytes.data(), &probe, sizeof(probe));
    sending_.send(to, MpiChannel::probe_tag, bytes.data(), bytes.size());
    ++sent_[static_cast<std::size_t>(to)];
  }

  bool arrived(MPI_Status& status) const {
    int found = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MpiChannel::probe_tag, channel_->comm(), &found, &status), "MPI_Iprobe");
    return found != 0;
  }

  std::string take(const MPI_Status& status) {
    int size = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &size), "MPI_Get_count");
    std::string bytes(static_cast<std::size_t>(size), ' ');
    check_mpi(MPI_Recv(bytes.data(), size, MPI_BYTE, status.MPI_SOURCE, MpiChannel::probe_tag, channel_->comm(),
                       MPI_STATUS_IGNORE),
              "MPI_Recv");
    ++taken_;
    return bytes;
  }

  MpiChannel* channel_;
  MpiMessages sending_;
  std::list<std::string> buffers_;
  std::vector<std::int64_t> sent_;  // By rank.
  std::int64_t taken_ = 0;
  std::uint64_t probed_wait_ = 0;
  int probed_rank_ = -1;
};

}  // namespace tessera::detail
