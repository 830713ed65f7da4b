#pragma once

#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/core/error.hpp>

namespace tessera::detail {

/// The most bytes in one message. MPI counts in `int`, so longer arrays go in several.
inline std::size_t mpi_message_limit = std::size_t{1} << 26U;

/// MPI cannot take back a message in flight, nor finalise one rank alone: a failure ends every process.
[[noreturn]] inline void end_mpi_job(const std::string& message) {
  print_last_words(message);
  // MPICH's launcher drops what it has not yet read of a process's output when the job is aborted.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

inline void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  int rank = 0;
  MPI_Error_string(status, reason.data(), &length);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  end_mpi_job(text(function, " failed on rank ", rank, " of MPI_COMM_WORLD: ", std::string(reason.data())));
}

inline bool mpi_has_ended() {
  int finalized = 0;
  return MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0;
}

/// Calls between two ranks are matched in order, in each lane by itself. A `send` meets a `recv`.
enum class Lane : std::uint8_t { blocking, background, send, recv };
inline constexpr std::array<Lane, 4> all_lanes{Lane::blocking, Lane::background, Lane::send, Lane::recv};

constexpr Lane counterpart(Lane lane) {
  return lane == Lane::send ? Lane::recv : (lane == Lane::recv ? Lane::send : lane);
}

/// A private duplicate of a communicator, and the tags on it.
class MpiChannel {
 public:
  static constexpr int letter_tag = 0;
  static constexpr int group_tag = 1;
  static constexpr int probe_tag = 2;

  using Calls = std::array<std::uint64_t, all_lanes.size()>;

  /// Collective over `parent`.
  explicit MpiChannel(MPI_Comm parent) {
    check_mpi(MPI_Comm_dup(parent, &comm_), "MPI_Comm_dup");
    check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
    int* largest_tag = nullptr;
    int found = 0;
    check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found),
              "MPI_Comm_get_attr");
    tags_per_lane_ = static_cast<std::uint64_t>((found != 0 ? *largest_tag : 32767) - probe_tag) / 3;
    calls_.resize(static_cast<std::size_t>(size_));
    passed_.resize(calls_.size());
  }
  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;
  ~MpiChannel() {
    if (!mpi_has_ended()) check_mpi(MPI_Comm_free(&comm_), "MPI_Comm_free");
  }

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// How many calls this rank has begun with `peer` in `lane`.
  std::uint64_t& calls(int peer, Lane lane) {
    return calls_[static_cast<std::size_t>(peer)][static_cast<std::size_t>(lane)];
  }

  [[nodiscard]] const Calls& calls(int peer) const { return calls_[static_cast<std::size_t>(peer)]; }

  /// How many calls with `peer` this rank has made without a handshake. See `Transport::pass`.
  std::uint64_t& passed(int peer) { return passed_[static_cast<std::size_t>(peer)]; }

  /// The sum of this rank's entries in all ranks' lists. Collective.
  [[nodiscard]] std::int64_t total_for_this_rank(const std::vector<std::int64_t>& by_rank) const {
    std::int64_t total = 0;
    check_mpi(MPI_Reduce_scatter_block(by_rank.data(), &total, 1, MPI_INT64_T, MPI_SUM, comm_),
              "MPI_Reduce_scatter_block");
    return total;
  }

  /// For the data of call number `call`. Calls that are under way together have different tags.
  [[nodiscard]] int data_tag(Lane lane, std::uint64_t call) const {
    return probe_tag + 1 + 3 * static_cast<int>(call % tags_per_lane_) + static_cast<int>(std::min(lane, Lane::send));
  }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  std::uint64_t tags_per_lane_ = 1;
  std::vector<Calls> calls_;
  std::vector<std::uint64_t> passed_;
};

/// Sends and receives in flight. Their memory must stay until `test` has seen them complete.
class MpiMessages {
 public:
  static constexpr int any_peer = -1;

  explicit MpiMessages(const MpiChannel& channel) : comm_(channel.comm()) {}

  void send(int peer, int tag, const void* data, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += mpi_message_limit)
      check_mpi(
          MPI_Isend(static_cast<const char*>(data) + at, chunk(bytes - at), MPI_BYTE, peer, tag, comm_, add(peer)),
          "MPI_Isend");
  }

  void receive(int peer, int tag, void* data, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += mpi_message_limit)
      check_mpi(MPI_Irecv(static_cast<char*>(data) + at, chunk(bytes - at), MPI_BYTE, peer, tag, comm_, add(peer)),
                "MPI_Irecv");
  }

  /// Where to start a further request.
  MPI_Request* add(int peer) {
    ++pending_;
    peers_.push_back(peer);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  /// Lets MPI work, and says whether a message has completed.
  bool test() {
    if (done()) return false;
    int completed = 0;
    indices_.resize(requests_.size());
    check_mpi(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &completed, indices_.data(),
                           MPI_STATUSES_IGNORE),
              "MPI_Testsome");
    pending_ -= completed;
    if (done()) requests_.clear();
    if (done()) peers_.clear();
    return completed > 0;
  }

  [[nodiscard]] bool done() const { return pending_ == 0; }

  /// The peers of the messages that are still in flight, in the order of their first ones.
  [[nodiscard]] std::vector<int> awaited() const {
    std::vector<int> found;
    for (std::size_t i = 0; i < requests_.size(); ++i)
      if (requests_[i] != MPI_REQUEST_NULL && peers_[i] != any_peer &&
          std::find(found.begin(), found.end(), peers_[i]) == found.end())
        found.push_back(peers_[i]);
    return found;
  }

 private:
  static int chunk(std::size_t left) { return static_cast<int>(std::min(left, mpi_message_limit)); }

  MPI_Comm comm_;
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
  std::vector<int> indices_;
  int pending_ = 0;
};

}  // namespace tessera::detail
