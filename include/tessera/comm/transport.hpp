#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/elements.hpp>
#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// The ranks that take part in a collective, as one of them sees it.
struct Group {
  std::vector<int> ranks;
  std::size_t self = 0;                     ///< This rank's position in `ranks`.
  mutable std::shared_ptr<void> channel{};  ///< Whatever the transport keeps for this group.

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
};

/// "rank 2" or "ranks [0, 1]".
inline std::string ranks_text(const std::vector<int>& ranks) {
  return ranks.size() == 1 ? text("rank ", ranks[0]) : text("ranks ", list_text(ranks));
}

/// What a rank believes a collective to be. All ranks of the group must agree on every field.
struct Call {
  Collective kind = Collective::none;
  std::string_view origin{};  ///< The function that the user called.
  const Elements* elements = nullptr;
  Dims shape{};
  ReduceOp op = ReduceOp::sum;
  MeshSbp from{};
  MeshSbp to{};
  std::uint64_t layout = 0;  ///< A hash of what else must agree, such as formats and boundaries.

  friend bool operator==(const Call& a, const Call& b) {
    return a.kind == b.kind && a.origin == b.origin && a.elements->dtype == b.elements->dtype &&
           a.elements->device == b.elements->device && a.shape == b.shape && a.op == b.op && a.from == b.from &&
           a.to == b.to && a.layout == b.layout;
  }

  friend std::string to_string(const Call& call) {
    const bool reduces = call.kind == Collective::all_reduce || call.kind == Collective::reduce_scatter ||
                         call.kind == Collective::reduce;
    return text(call.kind, reduces ? text(" (", call.op, ")") : "", " of ", call.elements->dtype, " ", call.shape,
                call.from.is_local() ? "" : text(" from ", call.from, " to ", call.to), " in ", call.origin);
  }
};

/// The error for two ranks whose calls differ.
[[noreturn]] inline void fail_mismatch(int rank, const std::string& call, int other_rank, const std::string& other) {
  fail("ranks disagree: rank ", rank, " calls ", call, ", but rank ", other_rank, " calls ", other,
       call == other ? " with another format, placement or set of boundaries" : "",
       ". Every rank must make the same calls in the same order");
}

constexpr std::uint64_t hash_combine(std::uint64_t hash, std::int64_t value) {
  return (hash ^ static_cast<std::uint64_t>(value)) * 0x100000001b3U + 1;
}

/// What goes to one peer and what comes from it, in elements.
struct Transfer {
  const void* send = nullptr;
  std::int64_t send_count = 0;
  void* receive = nullptr;
  std::int64_t receive_count = 0;
};

/// One dense array of an all-reduce. `out` may be `in`.
struct Segment {
  const void* in = nullptr;
  void* out = nullptr;
  std::int64_t count = 0;
};

/// How one rank reaches the others. No call waits for ever: ranks that disagree on the call, have ended or do not
/// arrive in time give an `Error` that names them.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Carries out `transfers[i]` with `group.ranks[i]`. The entry for this rank itself is ignored.
  virtual void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) = 0;

  /// Combines each segment over the group by `call.op`. Every rank gets the same bits.
  virtual void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) = 0;

  /// Throws if another rank has failed. Every op asks, so that a rank which only computes ends promptly too.
  virtual void check_alive() const = 0;
};

}  // namespace tessera::detail
