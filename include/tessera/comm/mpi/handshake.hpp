#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/mpi/channel.hpp>
#include <tessera/comm/mpi/mailbox.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/function_ref.hpp>

namespace tessera::detail {

/// How the ranks of a call learn that all have come and agree, in steps that never block. No rank's output is touched
/// before that.
///
/// In a small group each rank sends its header to every other, with its data if that is short. In a large one they
/// merge digests by recursive doubling, and send headers only if the digests differ or the wait grows long.
class MpiHandshake {
 public:
  MpiHandshake(MpiMailbox& mailbox, Lane lane, const Group& group, const Call& call)
      : mailbox_(&mailbox),
        lane_(lane),
        elements_(call.elements),
        self_(group.self),
        peers_(group.size()),
        messages_(channel()) {
    std::uint64_t members = 0;
    for (const int rank : group.ranks) members = hash_combine(members, rank);
    own_ = CallHeader(call, members);
    for (std::size_t i = 0; i < size(); ++i) {
      peers_[i].rank = group.ranks[i];
      if (i != self_) peers_[i].number = channel().calls(group.ranks[i], lane)++;
    }
  }
  MpiHandshake(const MpiHandshake&) = delete;
  MpiHandshake& operator=(const MpiHandshake&) = delete;
  ~MpiHandshake() = default;

  /// Sends the first letters. `with(peer)` gives the counts to compare, and the data that a header may take along.
  void open(FunctionRef<Transfer(std::size_t)> with, bool can_be_native) {
    for (std::size_t distance = 1; distance < size(); ++distance) {
      Peer& peer = peers_[(self_ + distance) % size()];
      const Transfer transfer = with((self_ + distance) % size());
      peer.send_count = transfer.send_count;
      peer.receive_count = transfer.receive_count;
      if (!is_large()) tell(peer, encloses(transfer.send_count) ? transfer.send : nullptr);
    }
    if (is_large()) begin_digests(can_be_native);
  }

  /// Looks at the letters that have come, and says whether any was for this call.
  bool advance() {
    bool moved = false;
    if (news_ != mailbox_->news()) moved = read_headers();
    if (is_large()) moved = merge_digests() || moved;
    if (round_ < rounds_.size()) return moved;
    if (is_large() && digest_.agrees()) return met_ = true;
    show_headers();
    if (heard_ + 1 < size()) return moved;
    compare_headers();
    return met_ = true;
  }

  /// Tells every rank of a large group that this one is here, and with what call.
  void show_headers() {
    if (!is_large() || std::exchange(shown_, true)) return;
    for (std::size_t i = 0; i < size(); ++i)
      if (i != self_) tell(peers_[i], nullptr);
  }

  [[nodiscard]] bool met() const { return met_; }
  /// Empty if the ranks agree.
  [[nodiscard]] const std::string& mismatch() const { return mismatch_; }
  [[nodiscard]] bool is_large() const { return size() > small_group; }
  [[nodiscard]] bool is_native() const { return digest_.native; }
  [[nodiscard]] Lane lane() const { return lane_; }
  [[nodiscard]] std::size_t size() const { return peers_.size(); }
  [[nodiscard]] std::size_t self() const { return self_; }
  [[nodiscard]] const Elements& elements() const { return *elements_; }
  [[nodiscard]] Call call_of(std::size_t peer) const {
    return peer == self_ ? own_.call() : peers_[peer].heard->header.call();
  }
  [[nodiscard]] MpiMessages& messages() { return messages_; }
  [[nodiscard]] const MpiMessages& messages() const { return messages_; }

  [[nodiscard]] std::vector<int> ranks() const {
    std::vector<int> found(size());
    for (std::size_t i = 0; i < size(); ++i) found[i] = peers_[i].rank;
    return found;
  }

  /// The ranks that hold the call up. In a large group that is known only some time after `show_headers`.
  [[nodiscard]] std::vector<int> missing() const {
    std::vector<int> found = met_ ? messages_.awaited() : std::vector<int>();
    for (std::size_t i = 0; i < size() && !met_; ++i)
      if (i != self_ && !peers_[i].heard) found.push_back(peers_[i].rank);
    if (found.empty() && round_ < rounds_.size()) found.push_back(peers_[rounds_[round_].peer].rank);
    return found;
  }

  /// Calls of the same ranks and lane meet in order.
  [[nodiscard]] bool queues_behind(const MpiHandshake& older) const {
    return lane_ == older.lane_ && own_.members == older.own_.members;
  }

  /// Which of the calls between this rank and `rank` in the lane this is.
  [[nodiscard]] std::uint64_t number_with(int rank) const {
    for (std::size_t i = 0; i < size(); ++i)
      if (i != self_ && peers_[i].rank == rank) return peers_[i].number;
    return 0;
  }

  /// Whether so many elements travel with a header, if `open` was given their place.
  [[nodiscard]] bool encloses(std::int64_t count) const {
    const std::size_t bytes = elements_->bytes(count);
    return !is_large() && bytes <= Letter::capacity && sizeof(Envelope) + bytes <= mpi_message_limit;
  }
  [[nodiscard]] const void* enclosed(std::size_t peer) const { return peers_[peer].heard.data(); }

  void send(std::size_t peer, const void* data, std::int64_t count) {
    messages_.send(peers_[peer].rank, channel().data_tag(lane_, peers_[peer].number), data, elements_->bytes(count));
  }

  void receive(std::size_t peer, void* data, std::int64_t count) {
    messages_.receive(peers_[peer].rank, channel().data_tag(lane_, peers_[peer].number), data, elements_->bytes(count));
  }

  friend std::string to_string(const MpiHandshake& handshake) {
    return waiting_text(handshake.peers_[handshake.self_].rank, handshake.ranks(), handshake.own_.call());
  }

 private:
  struct Peer {
    int rank = 0;
    std::uint64_t number = 0;
    std::int64_t send_count = 0;
    std::int64_t receive_count = 0;
    Letter told;
    Letter heard;
  };

  struct Round {
    enum class Action : std::uint8_t { give, merge, adopt };
    std::size_t peer;
    Action action;
    Letter told{};
  };

  [[nodiscard]] MpiChannel& channel() const { return mailbox_->channel(); }
  [[nodiscard]] std::uint64_t passed(const Peer& peer) const {
    return lane_ == Lane::blocking ? channel().passed(peer.rank) : 0;
  }

  void tell(Peer& peer, const void* data) {
    Envelope envelope{Envelope::Kind::header, lane_, peer.number, passed(peer), {}, own_};
    envelope.header.send_count = peer.send_count;
    peer.told = Letter(envelope, data, data != nullptr ? elements_->bytes(peer.send_count) : 0);
    mailbox_->send(messages_, peer.rank, peer.told);
  }

  /// The ranks beyond the largest power of two leave their part to one within it.
  void begin_digests(bool can_be_native) {
    const std::uint64_t hash = fingerprint(own_.call());
    digest_ = {hash, hash, 0, can_be_native};
    const auto add = [&](std::size_t from, std::size_t to, std::uint64_t value) {
      if (value != 0) digest_.balance ^= mix_bits(mix_bits(from * size() + to + 1) + value);
    };
    for (std::size_t i = 0; i < size(); ++i) {
      if (i == self_) continue;
      add(self_, i, 2 * static_cast<std::uint64_t>(peers_[i].send_count));
      add(i, self_, 2 * static_cast<std::uint64_t>(peers_[i].receive_count));
      if (passed(peers_[i]) > 0) add(std::min(i, self_), std::max(i, self_), 2 * passed(peers_[i]) + 1);
    }
    using enum Round::Action;
    const std::size_t core = std::bit_floor(size());
    if (self_ >= core) rounds_.push_back({self_ - core, give});
    if (self_ >= core) rounds_.push_back({self_ - core, adopt});
    if (self_ + core < size()) rounds_.push_back({self_ + core, merge});
    for (std::size_t bit = 1; bit < core && self_ < core; bit *= 2) {
      rounds_.push_back({self_ ^ bit, give});
      rounds_.push_back({self_ ^ bit, merge});
    }
    if (self_ + core < size()) rounds_.push_back({self_ + core, give});
  }

  bool merge_digests() {
    const std::size_t before = round_;
    for (; round_ < rounds_.size(); ++round_) {
      Round& round = rounds_[round_];
      const Peer& peer = peers_[round.peer];
      if (round.action == Round::Action::give) {
        round.told = Letter({Envelope::Kind::digest, lane_, peer.number, 0, digest_}, nullptr, 0);
        mailbox_->send(messages_, peer.rank, round.told);
        continue;
      }
      const Letter theirs = mailbox_->take(peer.rank, lane_, peer.number, Envelope::Kind::digest);
      if (!theirs) break;
      if (round.action == Round::Action::adopt) digest_ = theirs->digest;
      if (round.action == Round::Action::merge) digest_.merge(theirs->digest);
    }
    return round_ != before;
  }

  bool read_headers() {
    news_ = mailbox_->news();
    const std::size_t before = heard_;
    for (std::size_t i = 0; i < size(); ++i) {
      Peer& peer = peers_[i];
      if (i == self_ || peer.heard) continue;
      peer.heard = mailbox_->take(peer.rank, lane_, peer.number, Envelope::Kind::header);
      if (peer.heard) ++heard_;
      if (peer.heard) end_job_if_out_of_step(i);
      if (!peer.heard) end_job_if_deserted(peer);
    }
    if (heard_ > 0) show_headers();  // A rank that shows its own wants to know who is missing.
    return heard_ != before;
  }

  /// A rank that has left will not come, so this does not wait for the others.
  void end_job_if_deserted(const Peer& peer) const {
    const std::vector<Letter>& shutdowns = mailbox_->shutdowns(peer.rank);
    if (shutdowns.empty()) return;
    MpiChannel::Calls calls{};
    std::memcpy(calls.data(), shutdowns.front().data(), sizeof(calls));
    if (calls[static_cast<std::size_t>(counterpart(lane_))] <= peer.number)
      end_mpi_job(departure_text(peer.rank, shutdowns.front()->header.origin.data(), to_string(*this)));
  }

  /// The mismatches after which ranks cannot go on.
  void end_job_if_out_of_step(std::size_t i) const {
    const Peer& peer = peers_[i];
    const int own_rank = peers_[self_].rank;
    if (peer.heard->passed < passed(peer)) end_mpi_job(left_schedule_text(peer.rank, call_of(i), own_rank));
    if (peer.heard->passed > passed(peer)) end_mpi_job(left_schedule_text(own_rank, own_.call(), peer.rank));
    if (is_large() && peer.heard->header.members != own_.members)
      end_mpi_job(mismatch_text(own_rank, own_.call(), peer.rank, call_of(i)));
  }

  void compare_headers() {
    const Call first = call_of(0);
    for (std::size_t i = 1; i < size() && mismatch_.empty(); ++i)
      if (const Call other = call_of(i); !agree(first, other))
        mismatch_ = mismatch_text(peers_[0].rank, first, peers_[i].rank, other);
    // Only a blocking call has a caller to throw to, and no data on its way.
    if (!mismatch_.empty() && lane_ != Lane::blocking) end_mpi_job(mismatch_);
    for (const Peer& peer : peers_)
      if (mismatch_.empty() && peer.heard && peer.heard->header.send_count != peer.receive_count)
        end_mpi_job(text(first, ": rank ", peer.rank, " sends ", peer.heard->header.send_count, " elements where rank ",
                         channel().rank(), " expects ", peer.receive_count));
  }

  MpiMailbox* mailbox_;
  Lane lane_;
  const Elements* elements_;
  std::size_t self_;
  CallHeader own_;
  std::vector<Peer> peers_;
  MpiMessages messages_;
  std::size_t heard_ = 0;
  std::int64_t news_ = -1;  // Of the mailbox, at the last look.
  Digest digest_;
  std::vector<Round> rounds_;
  std::size_t round_ = 0;
  bool shown_ = false;
  bool met_ = false;
  std::string mismatch_;
};

}  // namespace tessera::detail
