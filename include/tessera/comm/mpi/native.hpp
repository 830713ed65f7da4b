#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <tessera/comm/mpi/algorithms.hpp>
#include <tessera/comm/mpi/groups.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/device/memory/elements.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// A collective of a large group, as MPI's own call. All calls of one collective are posted in its first step, so they
/// keep one order on every rank.
class MpiNative final : public MpiWork {
 public:
  MpiNative(MpiHandshake& handshake, MpiGroups& groups, MPI_Comm comm, const Call& call, const Payload& payload)
      : MpiWork(handshake),
        groups_(&groups),
        comm_(comm),
        op_(call.op),
        payload_(&payload),
        widens_(elements().wide != nullptr && !(call.keeps_width && op_ == ReduceOp::sum)) {}

  /// MPI counts parts in `int`. An all-reduce and a broadcast have none, and go in pieces.
  static bool fits(const Elements& elements, std::size_t ranks, const Payload& payload) {
    const std::int64_t count = std::max(payload.parts.begin(ranks), payload.received.begin(ranks));
    return payload.pattern == Pattern::broadcast || elements.bytes(count) <= std::numeric_limits<int>::max();
  }

  bool step() override {
    if (std::exchange(posted_, true)) {
      if (payload_->reduces()) finish_reduction();
      return false;
    }
    switch (payload_->pattern) {
      case Pattern::all_gather: all_gather(); break;
      case Pattern::broadcast: broadcast(); break;
      case Pattern::all_to_all: all_to_all(); break;
      default: reduce();
    }
    return true;
  }

 private:
  /// Open MPI's non-blocking gathers and scatters send to each peer in turn. Up to this size, which is all latency, the
  /// tree of an all-reduce does their job.
  static constexpr std::size_t short_bytes = std::size_t{1} << 16U;

  struct Counts {
    std::vector<int> sizes;
    std::vector<int> offsets;
  };

  [[nodiscard]] const Elements& wire() const { return widens_ ? *elements().wide : elements(); }
  [[nodiscard]] MPI_Request* request() const { return handshake().messages().add(MpiMessages::any_peer); }
  [[nodiscard]] std::int64_t whole() const { return payload_->parts.begin(size()); }

  [[nodiscard]] Counts counts_of(const Parts& parts, std::size_t unit) const {
    Counts counts;
    for (std::size_t peer = 0; peer < size(); ++peer) {
      counts.sizes.push_back(static_cast<int>(static_cast<std::size_t>(parts.size(peer)) * unit));
      counts.offsets.push_back(static_cast<int>(static_cast<std::size_t>(parts.begin(peer)) * unit));
    }
    return counts;
  }

  void all_gather() {
    auto* out = static_cast<std::byte*>(payload_->out);
    const std::size_t bytes = elements().bytes(whole());
    const std::size_t begin = elements().bytes(payload_->parts.begin(self()));
    const std::size_t end = elements().bytes(payload_->parts.begin(self() + 1));
    if (bytes == 0) return;
    if (end > begin && payload_->in != out + begin) std::memcpy(out + begin, payload_->in, end - begin);
    if (bytes <= short_bytes) {
      std::memset(out, 0, begin);
      std::memset(out + end, 0, bytes - end);
      check_mpi(MPI_Iallreduce(MPI_IN_PLACE, out, static_cast<int>(bytes), MPI_BYTE, MPI_BOR, comm_, request()),
                "MPI_Iallreduce");
    } else if (payload_->parts.is_even()) {
      check_mpi(
          MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, out, static_cast<int>(end - begin), MPI_BYTE, comm_, request()),
          "MPI_Iallgather");
    } else {
      received_ = counts_of(payload_->parts, elements().size);
      check_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, out, received_.sizes.data(), received_.offsets.data(),
                                MPI_BYTE, comm_, request()),
                "MPI_Iallgatherv");
    }
  }

  void broadcast() {
    payload_->copy_own_part(elements(), self());
    const std::size_t bytes = elements().bytes(payload_->parts.each);
    for (std::size_t at = 0; at < bytes; at += mpi_message_limit) {
      const auto piece = static_cast<int>(std::min(bytes - at, mpi_message_limit));
      check_mpi(MPI_Ibcast(static_cast<std::byte*>(payload_->out) + at, piece, MPI_BYTE,
                           static_cast<int>(payload_->root), comm_, request()),
                "MPI_Ibcast");
    }
  }

  void all_to_all() {
    payload_->copy_own_part(elements(), self());
    sent_ = counts_of(payload_->parts, elements().size);
    received_ = counts_of(payload_->received, elements().size);
    sent_.sizes[self()] = received_.sizes[self()] = 0;
    // MPI refuses equal buffers even where they are empty.
    const void* in = whole() > 0 ? payload_->in : &sent_;
    void* out = payload_->received.begin(size()) > 0 ? payload_->out : &received_;
    check_mpi(MPI_Ialltoallv(in, sent_.sizes.data(), sent_.offsets.data(), MPI_BYTE, out, received_.sizes.data(),
                             received_.offsets.data(), MPI_BYTE, comm_, request()),
              "MPI_Ialltoallv");
  }

  /// The inputs end to end, in the dtype that travels. Returns where they are.
  const void* pack(std::span<const Segment> inputs, std::int64_t count) {
    void* next = packed_.emplace(elements().allocator(), wire().bytes(count)).data();
    // -0 is what leaves every term as it is.
    if (widens_) std::fill_n(static_cast<float*>(next), count, -0.0F);
    for (const Segment& each : inputs) {
      if (each.count > 0 && widens_) elements().add_to_wide(next, each.in, each.count);
      if (each.count > 0 && !widens_) std::memcpy(next, each.in, elements().bytes(each.count));
      next = wire().advance(next, each.count);
    }
    return packed_->data();
  }

  void reduce() {
    const bool scatters = payload_->pattern == Pattern::reduce_scatter;
    const std::int64_t count = scatters ? whole() : payload_->total();
    if (count == 0) return;
    const Segment all{payload_->in, nullptr, count};
    const std::span<const Segment> inputs =
        scatters ? std::span(&all, 1) : std::span<const Segment>(payload_->segments);
    const MpiReduction how = groups_->reduction(wire().dtype, op_ == ReduceOp::mean ? ReduceOp::sum : op_);
    if (scatters && wire().bytes(count) > short_bytes) {
      const void* in = widens_ ? pack(inputs, count) : payload_->in;
      result_ = part_.emplace(elements().allocator(), wire().bytes(payload_->parts.size(self()) + 1)).data();
      sent_ = counts_of(payload_->parts, 1);
      return check_mpi(MPI_Ireduce_scatter(in, result_, sent_.sizes.data(), how.type, how.op, comm_, request()),
                       "MPI_Ireduce_scatter");
    }
    const bool packs = scatters || widens_ || inputs.size() > 1;
    const void* in = packs ? pack(inputs, count) : inputs[0].in;
    void* out = packs ? packed_->data() : inputs[0].out;
    result_ = wire().advance(out, scatters ? payload_->parts.begin(self()) : 0);
    const auto most = static_cast<std::int64_t>(mpi_message_limit / wire().size);
    for (std::int64_t at = 0; at < count; at += most) {
      check_mpi(MPI_Iallreduce(in == out ? MPI_IN_PLACE : wire().advance(in, at), wire().advance(out, at),
                               static_cast<int>(std::min(most, count - at)), how.type, how.op, comm_, request()),
                "MPI_Iallreduce");
    }
  }

  void finish_reduction() {
    void* next = result_;
    const auto deliver = [&](void* out, std::int64_t count) {
      if (count == 0) return;
      if (op_ == ReduceOp::mean) divide(next, count);
      if (widens_) elements().round_from_wide(out, next, count);
      if (!widens_ && out != next) std::memcpy(out, next, elements().bytes(count));
      next = wire().advance(next, count);
    };
    if (payload_->pattern == Pattern::reduce_scatter) deliver(payload_->out, payload_->parts.size(self()));
    for (const Segment& each : payload_->segments) deliver(each.out, each.count);
  }

  void divide(void* sums, std::int64_t count) const {
    const auto divide_as = [&]<class T>(T) {
      T* values = static_cast<T*>(sums);
      if (wire().dtype == dtype_id<T>)
        std::transform(values, values + count, values, DivideBy<T>{static_cast<std::int64_t>(size())});
    };
    divide_as(float{});
    divide_as(double{});
    divide_as(std::int32_t{});
    divide_as(std::int64_t{});
  }

  MpiGroups* groups_;
  MPI_Comm comm_;
  ReduceOp op_;
  const Payload* payload_;
  bool widens_;
  bool posted_ = false;
  Counts sent_;
  Counts received_;
  std::optional<Storage> packed_;
  std::optional<Storage> part_;
  void* result_ = nullptr;
};

}  // namespace tessera::detail
