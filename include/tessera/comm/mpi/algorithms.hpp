#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <tessera/comm/mpi/operation.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

class MpiExchange final : public MpiOperation {
 public:
  MpiExchange(MpiChannel& channel, const Group& group, const Call& call, std::span<const Transfer> transfers)
      : MpiOperation(channel, Lane::blocking, group, call, transfers), transfers_(transfers) {}

 private:
  bool step() override {
    for (std::size_t distance = 1; distance < size(); ++distance) {  // Ranks begin with different peers.
      const std::size_t peer = (self() + distance) % size();
      receive(peer, transfers_[peer].receive, transfers_[peer].receive_count);
      send(peer, transfers_[peer].send, transfers_[peer].send_count);
    }
    return false;
  }

  std::span<const Transfer> transfers_;
};

/// A send, whose data leaves at once, or a receive, which learns the shape from the sender's header.
class MpiMessage final : public MpiOperation {
 public:
  MpiMessage(MpiChannel& channel, const Group& group, const Call& call, Buffer& buffer)
      : MpiOperation(channel, group.self == 0 ? Lane::send : Lane::recv, group, call), buffer_(&buffer) {
    if (lane() == Lane::send) send(1, buffer.storage->data(), call.shape.product());
  }

 private:
  bool step() override {
    if (lane() == Lane::send) return false;
    const Dims shape = call_of(0).shape;
    *buffer_ = {shape, make_storage(elements().allocator, elements().bytes(shape.product()))};
    receive(0, buffer_->storage->data(), shape.product());
    return false;
  }

  Buffer* buffer_;
};

/// Piece by piece, each rank collects one share from all ranks, combines it and hands it back.
///
/// This sends no more than `MPI_Allreduce` does, and unlike it, it gives the bits that thread ranks get, takes every
/// dtype, lets a NaN win `min` and `max`, and needs no communicator for each group.
class MpiAllReduce final : public MpiOperation {
 public:
  MpiAllReduce(MpiChannel& channel, Lane lane, const Group& group, const Call& call, std::span<const Segment> segments)
      : MpiOperation(channel, lane, group, call), op_(call.op), terms_(size()) {
    std::int64_t packed_count = 0;
    for (const Segment& segment : segments) {
      if (segments.size() == 1 || elements().bytes(segment.count) > small_bytes) {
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
    landing_.emplace(elements().allocator(), elements().bytes(largest_share_) * size());
  }

 private:
  /// Segments up to this size travel together.
  static constexpr std::size_t small_bytes = std::size_t{1} << 16U;

  /// One piece goes back while the next comes in.
  bool step() override {
    if (next_ > pieces_.size()) return unpack();
    if (next_ > 0) combine_and_return(pieces_[next_ - 1]);
    if (next_ < pieces_.size()) collect(pieces_[next_]);
    ++next_;
    return true;
  }

  /// Shares are small enough to stay in cache, and large enough to hide a message's latency.
  void cut_into_pieces(const Segment& segment) {
    const std::size_t bytes = size() * std::clamp<std::size_t>((1U << 24U) / size(), 1U << 16U, 1U << 19U);
    const auto most = static_cast<std::int64_t>(bytes / elements().size);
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
      const std::size_t peer = (self() + distance) % size();
      const Range theirs = share_of(piece, peer);
      void* term = elements().advance(landing_->data(), largest_share_ * static_cast<std::int64_t>(peer));
      terms_[peer] = term;
      receive(peer, term, own.size());
      send(peer, elements().advance(piece.in, theirs.begin), theirs.size());
    }
  }

  void combine_and_return(const Segment& piece) {
    const Range own = share_of(piece, self());
    void* result = elements().advance(piece.out, own.begin);
    elements().combine(op_, result, terms_, own.size());
    for (std::size_t distance = 1; distance < size() && !is_short(piece); ++distance) {
      const std::size_t peer = (self() + distance) % size();
      const Range theirs = share_of(piece, peer);
      receive(peer, elements().advance(piece.out, theirs.begin), theirs.size());
      send(peer, result, own.size());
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
  std::vector<Segment> small_;
  std::vector<Segment> pieces_;
  std::optional<Storage> packed_;
  std::optional<Storage> landing_;
  std::int64_t largest_share_ = 0;
  std::size_t next_ = 0;
};

}  // namespace tessera::detail
