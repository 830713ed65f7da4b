#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include <tessera/comm/call.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/memory/elements.hpp>
#include <tessera/device/memory/storage.hpp>

// What one rank brings to a collective. All counts are in elements, and all buffers are flat.

namespace tessera::detail {

/// What goes to one peer and what comes from it.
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

/// A buffer's parts, which lie end to end: one for each rank, in the group's order.
struct Parts {
  std::int64_t each = 0;      ///< The size of every part, unless there are `cuts`.
  List<std::int64_t> cuts{};  ///< Where the parts begin, then where the last ends.

  /// Without cuts if the parts are equal.
  static Parts cut_at(List<std::int64_t> cuts) {
    for (std::size_t i = 2; i < cuts.size(); ++i)
      if (cuts[i] - cuts[i - 1] != cuts[1]) return {0, std::move(cuts)};
    return {cuts[1]};
  }

  [[nodiscard]] bool is_even() const { return cuts.empty(); }
  [[nodiscard]] std::int64_t begin(std::size_t peer) const {
    return is_even() ? each * static_cast<std::int64_t>(peer) : cuts[peer];
  }
  [[nodiscard]] std::int64_t size(std::size_t peer) const { return is_even() ? each : cuts[peer + 1] - cuts[peer]; }

  /// Calls `visit(first, count)` for each run of neighbours whose parts are of one size, and not empty. Balanced parts
  /// make two runs at most, and one strided copy moves a run. The part `skipped` is in none.
  [[gnu::noinline]] void for_each_run(std::size_t ranks, std::size_t skipped,
                                      FunctionRef<void(std::size_t, std::int64_t)> visit) const {
    for (std::size_t first = 0, end = 1; first < ranks; first = end++) {
      if (first == skipped) continue;
      while (end < ranks && end != skipped && size(end) == size(first)) ++end;
      if (size(first) > 0) visit(first, static_cast<std::int64_t>(end - first));
    }
  }
};

/// The collectives that a transport carries out. A call's `kind` is what the user asked for, which may take several.
enum class Pattern : std::uint8_t { exchange, all_reduce, all_gather, reduce_scatter, broadcast, all_to_all };

/// A pattern with this rank's buffers.
struct Payload {
  Pattern pattern = Pattern::exchange;
  const void* in = nullptr;
  void* out = nullptr;
  Parts parts{};         ///< Of `out` in an all-gather, and otherwise of `in`.
  Parts received{};      ///< Of `out` in an all-to-all.
  std::size_t root = 0;  ///< A position in the group.
  List<Segment> segments{};
  List<Transfer> transfers{};
  bool needs_own_part = true;  ///< If not, what an all-gather leaves in this rank's part of `out` means nothing.
  bool counts_only = false;    ///< In an exchange: ranks compare their counts, and nothing moves.
  List<std::shared_ptr<Storage>> memory{};

  /// Combines each segment over the group by `call.op`. Every rank gets the same bits.
  [[gnu::noinline]] static Payload all_reduce(std::span<const Segment> segments) {
    Payload payload{Pattern::all_reduce};
    payload.segments.reserve(segments.size());
    for (const Segment& segment : segments) payload.segments.push_back(segment);
    return payload;
  }

  /// Lays the ranks' `in` end to end at `out`. `in` may be this rank's part of `out`.
  static Payload all_gather(const void* in, void* out, Parts parts) {
    return {Pattern::all_gather, in, out, std::move(parts)};
  }

  /// Combines the ranks' `in` by `call.op`, and leaves this rank's part at `out`, which may be that part of `in`.
  static Payload reduce_scatter(const void* in, void* out, Parts parts) {
    return {Pattern::reduce_scatter, in, out, std::move(parts)};
  }

  /// Copies the root's `in` to every rank's `out`, which may be `in`.
  static Payload broadcast(const void* in, void* out, std::int64_t count, std::size_t root) {
    return {Pattern::broadcast, in, out, {count}, {}, root};
  }

  /// Gives each rank its part of `in`, and lays those for this rank end to end at `out`.
  static Payload all_to_all(const void* in, Parts sent, void* out, Parts received) {
    return {Pattern::all_to_all, in, out, std::move(sent), std::move(received)};
  }

  /// Carries out `transfers[i]` with the i-th rank, but not with this one. No data passes between two ranks whose
  /// counts are 0, so this is also the exchange among neighbours. Without any transfers it is a barrier.
  [[gnu::noinline]] static Payload exchange(std::span<const Transfer> transfers = {}) {
    Payload payload;
    payload.transfers.reserve(transfers.size());
    for (const Transfer& transfer : transfers) payload.transfers.push_back(transfer);
    return payload;
  }

  /// A started collective owns the memory of its buffers, since it goes on even if its request is dropped.
  Payload&& keeping(std::shared_ptr<Storage> storage) && {
    memory.push_back(std::move(storage));
    return std::move(*this);
  }

  [[nodiscard]] bool reduces() const { return pattern == Pattern::all_reduce || pattern == Pattern::reduce_scatter; }
  /// Whether each pair of ranks has counts of its own, which the other ranks do not know.
  [[nodiscard]] bool is_pairwise() const { return pattern == Pattern::exchange || pattern == Pattern::all_to_all; }

  /// What passes between the ranks at two positions, which may be equal, if each sends straight to the other. In a
  /// reduction the terms that arrive have no place yet, and an all-reduce has only counts.
  [[nodiscard, gnu::noinline]] Transfer between(const Elements& elements, std::size_t self, std::size_t peer) const {
    switch (pattern) {
      case Pattern::exchange: return peer == self || transfers.empty() ? Transfer{} : transfers[peer];
      case Pattern::all_reduce: return {nullptr, total(), nullptr, total()};
      case Pattern::all_gather:
        return {in, parts.size(self), elements.advance(out, parts.begin(peer)), parts.size(peer)};
      case Pattern::reduce_scatter:
        return {elements.advance(in, parts.begin(peer)), parts.size(peer), nullptr, parts.size(self)};
      case Pattern::broadcast: return {in, self == root ? parts.each : 0, out, peer == root ? parts.each : 0};
      case Pattern::all_to_all: break;
    }
    return {elements.advance(in, parts.begin(peer)), parts.size(peer), elements.advance(out, received.begin(peer)),
            received.size(peer)};
  }

  /// Does the part of a pattern without a reduction that stays on this rank.
  [[gnu::noinline]] void copy_own_part(const Elements& elements, std::size_t self) const {
    const Transfer own = between(elements, self, self);
    if (!needs_own_part || own.send_count == 0 || own.send == own.receive) return;
    if (elements.copy != nullptr) return elements.copy({own.send_count}, {own.receive, {1}}, {own.send, {1}});
    std::memcpy(own.receive, own.send, elements.bytes(own.send_count));
  }

  /// The elements of all segments.
  [[nodiscard]] std::int64_t total() const {
    std::int64_t count = 0;
    for (const Segment& segment : segments) count += segment.count;
    return count;
  }

  /// Adds the sizes that all ranks must share to a call's `layout`.
  [[nodiscard, gnu::noinline]] std::uint64_t hash(std::uint64_t layout) const {
    layout = hash_combine(layout, static_cast<std::int64_t>(pattern));
    if (is_pairwise()) return layout;
    for (const Segment& segment : segments) layout = hash_combine(layout, segment.count);
    for (const std::int64_t cut : parts.cuts) layout = hash_combine(layout, cut);
    return hash_combine(hash_combine(layout, parts.each), static_cast<std::int64_t>(root));
  }
};

}  // namespace tessera::detail
