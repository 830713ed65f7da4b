#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/mpi/channel.hpp>
#include <tessera/comm/transport.hpp>

namespace tessera::detail {

/// A call as it travels. A call of kind `none` is a shutdown, whose origin says how the rank left.
struct CallHeader {
  CallHeader() = default;
  CallHeader(const Call& call, std::uint64_t group)
      : shape(call.shape),
        layout(hash_combine(call.layout, static_cast<std::int64_t>(group))),
        from(call.from),
        to(call.to),
        root(call.root),
        kind(call.kind),
        op(call.op) {
    call.dtype().copy(dtype.data(), dtype.size() - 1);
    call.device().copy(device.data(), device.size() - 1);
    call.origin.copy(origin.data(), origin.size() - 1);
  }

  /// The call, which points into this header.
  [[nodiscard]] Call call(const Elements* elements) const {
    return {kind, origin.data(), elements, shape, op, from, to, layout, root, dtype.data(), device.data()};
  }

  Dims shape;
  std::uint64_t layout = 0;
  std::int64_t send_count = 0;
  std::int64_t receive_count = 0;
  MeshSbp from;
  MeshSbp to;
  int root = -1;
  Collective kind = Collective::none;
  ReduceOp op = ReduceOp::sum;
  std::array<char, 10> dtype{};
  std::array<char, 8> device{};
  std::array<char, 64> origin{};
};

static_assert(std::is_trivially_copyable_v<CallHeader>);

/// One rank's part in a call, as steps that never block. First the ranks show each other their headers, which tells
/// each of them who is missing or disagrees. No data is received before they agree.
class MpiOperation {
 public:
  /// `transfers`, if given, are checked against the peers'.
  MpiOperation(MpiChannel& channel, Lane lane, const Group& group, const Call& call,
               std::span<const Transfer> transfers = {})
      : channel_(&channel),
        lane_(lane),
        elements_(call.elements),
        self_(group.self),
        peers_(group.size()),
        headers_(channel),
        messages_(channel) {
    for (const int rank : group.ranks) members_ = hash_combine(members_, rank);
    const CallHeader header(call, members_);
    for (std::size_t i = 0; i < size(); ++i) {
      Peer& peer = peers_[i];
      peer.rank = group.ranks[i];
      peer.told = peer.heard = header;
      if (i == self_) continue;
      if (!transfers.empty()) peer.told.send_count = transfers[i].send_count;
      if (!transfers.empty()) peer.told.receive_count = transfers[i].receive_count;
      peer.number = channel.calls(peer.rank, lane)++;
      messages_.send(peer.rank, MpiChannel::header_tag(lane), &peer.told, sizeof(CallHeader));
      headers_.receive(peer.rank, MpiChannel::header_tag(counterpart(lane)), &peer.heard, sizeof(CallHeader));
    }
  }
  MpiOperation(const MpiOperation&) = delete;
  MpiOperation& operator=(const MpiOperation&) = delete;
  virtual ~MpiOperation() = default;

  /// Does what can be done without waiting, and says whether that was anything.
  bool advance() {
    bool moved = false;
    if (!met_) {
      moved = headers_.test();
      if (moved) end_job_if_deserted();
      if (!headers_.done()) return moved;
      met_ = true;
      compare_headers();
      more_ = mismatch_.empty() && step();
    }
    for (moved = messages_.test() || moved; more_ && messages_.done(); moved = true) {
      more_ = step();
      messages_.test();
    }
    return moved;
  }

  /// Whether every rank has arrived.
  [[nodiscard]] bool met() const { return met_; }
  [[nodiscard]] bool done() const { return met_ && !more_ && messages_.done(); }
  [[nodiscard]] bool is_shutdown() const { return peers_[self_].told.kind == Collective::none; }
  /// Empty if the ranks agree.
  [[nodiscard]] const std::string& mismatch() const { return mismatch_; }
  [[nodiscard]] std::vector<int> missing() const { return (met_ ? messages_ : headers_).awaited(); }
  [[nodiscard]] Lane lane() const { return lane_; }

  /// Headers arrive in order, so this cannot meet before an `older` operation of the same ranks and lane has.
  [[nodiscard]] bool queues_behind(const MpiOperation& older) const {
    return lane_ == older.lane_ && members_ == older.members_;
  }

  /// Which of the calls between this rank and `rank` in the lane this is.
  [[nodiscard]] std::uint64_t number_with(int rank) const {
    for (std::size_t i = 0; i < size(); ++i)
      if (i != self_ && peers_[i].rank == rank) return peers_[i].number;
    return 0;
  }

  friend std::string to_string(const MpiOperation& operation) {
    std::vector<int> ranks(operation.size());
    for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i] = operation.peers_[i].rank;
    return waiting_text(ranks[operation.self_], ranks, operation.call_of(operation.self_));
  }

 protected:
  /// Posts the next messages, once the earlier steps' are complete. Says whether another step follows.
  virtual bool step() { return false; }

  [[nodiscard]] std::size_t size() const { return peers_.size(); }
  [[nodiscard]] std::size_t self() const { return self_; }
  [[nodiscard]] const Elements& elements() const { return *elements_; }
  [[nodiscard]] Call call_of(std::size_t peer) const { return peers_[peer].heard.call(elements_); }

  void send(std::size_t peer, const void* data, std::int64_t count) {
    messages_.send(peers_[peer].rank, channel_->data_tag(lane_, peers_[peer].number), data, elements_->bytes(count));
  }

  void receive(std::size_t peer, void* data, std::int64_t count) {
    messages_.receive(peers_[peer].rank, channel_->data_tag(lane_, peers_[peer].number), data, elements_->bytes(count));
  }

 private:
  struct Peer {
    int rank = 0;
    std::uint64_t number = 0;
    CallHeader told;
    CallHeader heard;
  };

  /// A rank that has left will not come, so this does not wait for the other headers.
  void end_job_if_deserted() const {
    const std::vector<int> absent = headers_.awaited();
    const Call own = call_of(self_);
    for (std::size_t i = 0; i < size(); ++i) {
      const int rank = peers_[i].rank;
      if (i == self_ || std::find(absent.begin(), absent.end(), rank) != absent.end()) continue;
      if (peers_[i].heard.kind != Collective::none && !is_shutdown()) continue;
      const Call theirs = call_of(i);
      if (!is_shutdown()) end_mpi_job(departure_text(rank, theirs.origin, to_string(*this)));
      if (theirs.kind != Collective::none)
        end_mpi_job(departure_text(channel_->rank(), own.origin, text("rank ", rank, " waits for ", theirs)));
      if (theirs.origin != own.origin) end_mpi_job(text("rank ", rank, " ", theirs.origin));
    }
  }

  void compare_headers() {
    if (is_shutdown()) return;
    const Call first = call_of(0);
    for (std::size_t i = 1; i < size() && mismatch_.empty(); ++i)
      if (const Call other = call_of(i); !agree(first, other))
        mismatch_ = mismatch_text(peers_[0].rank, first, peers_[i].rank, other);
    // Only a blocking call has a caller to throw to, and no data on its way.
    if (!mismatch_.empty() && lane_ != Lane::blocking) end_mpi_job(mismatch_);
    for (const Peer& peer : peers_)
      if (mismatch_.empty() && peer.heard.send_count != peer.told.receive_count)
        end_mpi_job(text(first, ": rank ", peer.rank, " sends ", peer.heard.send_count, " elements where rank ",
                         channel_->rank(), " expects ", peer.told.receive_count));
  }

  MpiChannel* channel_;
  Lane lane_;
  const Elements* elements_;
  std::size_t self_;
  std::vector<Peer> peers_;
  MpiMessages headers_;        // Those that come in.
  MpiMessages messages_;       // All else.
  std::uint64_t members_ = 0;  // A hash of the ranks.
  bool met_ = false;
  bool more_ = true;
  std::string mismatch_;
};

}  // namespace tessera::detail
