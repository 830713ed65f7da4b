#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include <tessera/comm/mpi/handshake.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/memory/storage.hpp>

// Collectives in which each rank sends straight to each other. In a small group that is as fast as MPI's own, and it
// gives the bits that thread ranks get.

namespace tessera::detail {

/// What moves the data of a call once its ranks have met.
class MpiWork {
 public:
  explicit MpiWork(MpiHandshake& handshake) : handshake_(&handshake) {}
  MpiWork(const MpiWork&) = delete;
  MpiWork& operator=(const MpiWork&) = delete;
  virtual ~MpiWork() = default;

  /// Posts the next messages, once the earlier steps' are complete. Says whether another step follows.
  virtual bool step() = 0;

  /// All that this rank gives to an all-reduce, if that is one run of memory.
  [[nodiscard]] virtual const void* flat_input() const { return nullptr; }

 protected:
  [[nodiscard]] MpiHandshake& handshake() const { return *handshake_; }
  [[nodiscard]] std::size_t size() const { return handshake_->size(); }
  [[nodiscard]] std::size_t self() const { return handshake_->self(); }
  [[nodiscard]] const Elements& elements() const { return handshake_->elements(); }
  /// Ranks begin with different peers.
  [[nodiscard]] std::size_t peer_at(std::size_t distance) const { return (self() + distance) % size(); }

  /// The most that a rank combines at a time: small enough to stay in cache, and large enough to hide a latency.
  [[nodiscard]] std::int64_t share_limit() const {
    return static_cast<std::int64_t>(std::clamp<std::size_t>((1U << 24U) / size(), 1U << 16U, 1U << 19U) /
                                     elements().size);
  }

 private:
  MpiHandshake* handshake_;
};

/// Any pattern without a reduction.
class MpiExchange final : public MpiWork {
 public:
  MpiExchange(MpiHandshake& handshake, const Payload& payload) : MpiWork(handshake), payload_(&payload) {}

  bool step() override {
    if (payload_->counts_only) return false;
    for (std::size_t distance = 1; distance < size(); ++distance) {
      const std::size_t peer = peer_at(distance);
      const Transfer each = payload_->between(elements(), self(), peer);
      if (!handshake().encloses(each.receive_count)) {
        handshake().receive(peer, each.receive, each.receive_count);
      } else if (each.receive_count > 0) {
        std::memcpy(each.receive, handshake().enclosed(peer), elements().bytes(each.receive_count));
      }
      if (!handshake().encloses(each.send_count)) handshake().send(peer, each.send, each.send_count);
    }
    payload_->copy_own_part(elements(), self());
    return false;
  }

 private:
  const Payload* payload_;
};

/// A receive, which learns the shape from the sender's header.
class MpiReceive final : public MpiWork {
 public:
  MpiReceive(MpiHandshake& handshake, Buffer& buffer) : MpiWork(handshake), buffer_(&buffer) {}

  bool step() override {
    const Dims shape = handshake().call_of(0).shape;
    *buffer_ = {shape, make_storage(elements().allocator, elements().bytes(shape.product()))};
    handshake().receive(0, buffer_->storage->data(), shape.product());
    return false;
  }

 private:
  Buffer* buffer_;
};

/// Piece by piece, each rank collects its part from all ranks and combines it.
class MpiReduceScatter final : public MpiWork {
 public:
  MpiReduceScatter(MpiHandshake& handshake, ReduceOp op, const Payload& payload)
      : MpiWork(handshake), op_(op), payload_(&payload), terms_(size()), width_(piece_of(self(), 0)) {
    if (!is_enclosed(self())) landing_.emplace(elements().allocator(), elements().bytes(width_) * (size() - 1));
  }

  bool step() override {
    if (const std::int64_t begin = done_ - share_limit(); begin >= 0 && piece_of(self(), begin) > 0)
      elements().combine(op_, elements().advance(payload_->out, begin), terms_, piece_of(self(), begin));
    bool more = piece_of(self(), done_) > 0;
    if (more) terms_[self()] = input_for(self());
    for (std::size_t distance = 1; distance < size(); ++distance) {
      const std::size_t peer = peer_at(distance);
      if (is_enclosed(self())) {
        terms_[peer] = handshake().enclosed(peer);
      } else {
        void* term = elements().advance(landing_->data(), width_ * static_cast<std::int64_t>(distance - 1));
        terms_[peer] = term;
        handshake().receive(peer, term, piece_of(self(), done_));
      }
      if (is_enclosed(peer) || piece_of(peer, done_) == 0) continue;
      handshake().send(peer, input_for(peer), piece_of(peer, done_));
      more = true;
    }
    done_ += share_limit();
    return more;
  }

 private:
  [[nodiscard]] bool is_enclosed(std::size_t part) const { return handshake().encloses(payload_->parts.size(part)); }
  [[nodiscard]] std::int64_t piece_of(std::size_t part, std::int64_t begin) const {
    return std::clamp<std::int64_t>(payload_->parts.size(part) - begin, 0, share_limit());
  }
  [[nodiscard]] const void* input_for(std::size_t part) const {
    return elements().advance(payload_->in, payload_->parts.begin(part) + done_);
  }

  ReduceOp op_;
  const Payload* payload_;
  std::vector<const void*> terms_;
  std::int64_t width_;
  std::optional<Storage> landing_;
  std::int64_t done_ = 0;  // Of each part.
};

/// Piece by piece, each rank collects one share from all ranks, combines it and hands it back.
class MpiAllReduce final : public MpiWork {
 public:
  MpiAllReduce(MpiHandshake& handshake, ReduceOp op, const Payload& payload)
      : MpiWork(handshake), op_(op), terms_(size()), is_enclosed_(handshake.encloses(payload.total())) {
    std::int64_t packed_count = 0;
    for (const Segment& segment : payload.segments) {
      if (payload.segments.size() == 1 || elements().bytes(segment.count) > small_bytes) {
        cut_into_pieces(segment);
      } else if (segment.count > 0) {
        small_.push_back(segment);
        packed_count += segment.count;
      }
    }
    if (packed_count > 0) {
      void* end = packed_.emplace(elements().allocator(), elements().bytes(packed_count)).data();
      cut_into_pieces({end, end, packed_count});
      for (const Segment& segment : small_)
        end = elements().advance(std::memcpy(end, segment.in, elements().bytes(segment.count)), segment.count);
    }
    for (const Segment& piece : pieces_) largest_share_ = std::max(largest_share_, share_of(piece, self()).size());
    if (!is_enclosed_) landing_.emplace(elements().allocator(), elements().bytes(largest_share_) * size());
  }

  [[nodiscard]] const void* flat_input() const override { return pieces_.size() == 1 ? pieces_[0].in : nullptr; }

  /// One piece goes back while the next comes in.
  bool step() override {
    if (next_ > pieces_.size()) return unpack();
    if (next_ > 0) combine_and_return(pieces_[next_ - 1]);
    if (next_ < pieces_.size()) collect(pieces_[next_]);
    ++next_;
    return true;
  }

 private:
  /// Segments up to this size travel together.
  static constexpr std::size_t small_bytes = std::size_t{1} << 16U;
  static_assert(Letter::capacity * (small_group - 1) <= small_bytes, "What is enclosed must be one short piece.");

  void cut_into_pieces(const Segment& segment) {
    const std::int64_t most = share_limit() * static_cast<std::int64_t>(size());
    for (std::int64_t begin = 0; begin < segment.count; begin += most)
      pieces_.push_back({elements().advance(segment.in, begin), elements().advance(segment.out, begin),
                         std::min(most, segment.count - begin)});
  }

  /// Every rank combines all of a short piece, which saves the way back.
  [[nodiscard]] bool is_short(const Segment& piece) const {
    return elements().bytes(piece.count) * (size() - 1) <= small_bytes;
  }

  [[nodiscard]] Range share_of(const Segment& piece, std::size_t peer) const {
    if (is_short(piece)) return {0, piece.count};
    return balanced_part({0, piece.count}, static_cast<std::int64_t>(size()), static_cast<std::int64_t>(peer));
  }

  void collect(const Segment& piece) {
    const Range own = share_of(piece, self());
    terms_[self()] = elements().advance(piece.in, own.begin);
    for (std::size_t distance = 1; distance < size(); ++distance) {
      const std::size_t peer = peer_at(distance);
      if (is_enclosed_) {
        terms_[peer] = handshake().enclosed(peer);
        continue;
      }
      const Range theirs = share_of(piece, peer);
      void* term = elements().advance(landing_->data(), largest_share_ * static_cast<std::int64_t>(peer));
      terms_[peer] = term;
      handshake().receive(peer, term, own.size());
      handshake().send(peer, elements().advance(piece.in, theirs.begin), theirs.size());
    }
  }

  void combine_and_return(const Segment& piece) {
    const Range own = share_of(piece, self());
    void* result = elements().advance(piece.out, own.begin);
    elements().combine(op_, result, terms_, own.size());
    for (std::size_t distance = 1; distance < size() && !is_short(piece); ++distance) {
      const std::size_t peer = peer_at(distance);
      const Range theirs = share_of(piece, peer);
      handshake().receive(peer, elements().advance(piece.out, theirs.begin), theirs.size());
      handshake().send(peer, result, own.size());
    }
  }

  bool unpack() {
    std::int64_t at = 0;
    for (const Segment& segment : small_) {
      std::memcpy(segment.out, elements().advance(packed_->data(), at), elements().bytes(segment.count));
      at += segment.count;
    }
    return false;
  }

  ReduceOp op_;
  std::vector<const void*> terms_;
  bool is_enclosed_;
  std::vector<Segment> small_;
  std::vector<Segment> pieces_;
  std::optional<Storage> packed_;
  std::optional<Storage> landing_;
  std::int64_t largest_share_ = 0;
  std::size_t next_ = 0;
};

}  // namespace tessera::detail
