#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>

// How the ranks among which a sequence is split hand its tokens on. All arrays here are [samples, heads, tokens,
// depth].

namespace tessera::detail {

/// The tokens that a rank works on, in global indices. Either run may be empty.
using TokenRuns = std::array<Range, 2>;

/// An array for each of two runs of tokens. Each is dense, and the second follows the first.
struct HeldTokens {
  const Elements* elements = nullptr;
  Dims shape{};  ///< Its tokens mean nothing.
  TokenRuns runs{};
  std::shared_ptr<Storage> memory{};

  /// Uninitialised.
  static HeldTokens make(const Elements& elements, const Dims& shape, const TokenRuns& runs) {
    HeldTokens held{&elements, shape, runs};
    held.memory = make_storage(elements.allocator, elements.bytes(held.count()));
    return held;
  }

  [[nodiscard]] Dims shape_of(std::size_t run) const { return {shape[0], shape[1], runs[run].size(), shape[3]}; }
  [[nodiscard]] std::int64_t count(std::size_t run) const { return shape_of(run).product(); }
  [[nodiscard]] std::int64_t count() const { return count(0) + count(1); }
  /// From a `sample` on.
  [[nodiscard]] View<void*> view(std::size_t run, std::int64_t sample = 0) const {
    const Dims strides = dense_strides(shape_of(run), {0, 1, 2, 3});
    return {elements->advance(memory->data(), (run > 0 ? count(0) : 0) + sample * strides[0]), strides};
  }
};

/// The ranks in the order of their shards. Each passes to the next, and the last to the first.
///
/// Under a causal mask late queries see more keys than early ones. So in a `folded` ring each rank swaps the second
/// half of its tokens with the rank at the mirrored position, and all then have the same work in every step.
class TokenRing {
 public:
  /// Tokens on their way to this rank.
  struct Arriving {
    HeldTokens tokens;
    std::shared_ptr<Request> request;

    HeldTokens wait() {
      std::exchange(request, nullptr)->wait();
      return std::move(tokens);
    }
  };

  /// The queries and the keys are split alike along `axis`, but for their extents and boundaries.
  TokenRing(std::string_view op, const Layout& queries, const Distribution& keys, int axis, bool folded)
      : mesh_(keys.mesh),
        along_(keys.splitting(axis)),
        folded_(folded),
        call_(conversion_call(Collective::exchange, op, queries, keys)) {
    call_.layout = hash_combine(call_.layout, folded ? 1 : 0);
  }

  [[nodiscard]] std::size_t size() const { return group().size(); }

  /// Takes this rank's runs from the shards `parts`, each of `shape` and cut at `cuts`. It stacks them as samples.
  template <class = OnDemand>
  [[nodiscard, gnu::noinline]] HeldTokens deal(const Elements& elements, const Dims& shape, const Boundaries& cuts,
                                               std::span<const View<const void*>> parts) const {
    const Dims stacked{shape[0] * std::ssize(parts), shape[1], 0, shape[3]};
    const HeldTokens held = HeldTokens::make(elements, stacked, runs_at(cuts, group().self));
    const HeldTokens away = HeldTokens::make(elements, stacked, {Range{}, given_away(cuts)});
    std::int64_t sample = 0;
    for (const View<const void*>& part : parts) {
      for_each_run(held, away, cuts, [&](const HeldTokens& to, std::size_t run, std::int64_t token) {
        elements.copy({shape[0], shape[1], to.runs[run].size(), shape[3]}, to.view(run, sample),
                      {elements.advance(part.first, token * part.strides[2]), part.strides});
      });
      sample += shape[0];
    }
    swap_with_mirror(away, held);
    return held;
  }

  /// The inverse of `deal`. Parts that are null are left out.
  template <class = OnDemand>
  [[gnu::noinline]] void collect(const HeldTokens& held, const Boundaries& cuts,
                                 std::span<const View<void*>> parts) const {
    const Elements& elements = *held.elements;
    const HeldTokens away = HeldTokens::make(elements, held.shape, {Range{}, given_away(cuts)});
    swap_with_mirror(held, away);
    const std::int64_t samples = held.shape[0] / std::ssize(parts);
    std::int64_t sample = 0;
    for (const View<void*>& part : parts) {
      for_each_run(held, away, cuts, [&](const HeldTokens& from, std::size_t run, std::int64_t token) {
        if (part.first == nullptr) return;
        const View<void*> source = from.view(run, sample);
        elements.copy({samples, held.shape[1], from.runs[run].size(), held.shape[3]},
                      {elements.advance(part.first, token * part.strides[2]), part.strides},
                      {source.first, source.strides});
      });
      sample += samples;
    }
  }

  /// Starts to pass on tokens that have made `hops` so far. They must not change until those that follow have arrived.
  [[nodiscard, gnu::noinline]] Arriving pass(const HeldTokens& held, const Boundaries& cuts, std::size_t hops) const {
    const std::size_t self = group().self, before = (self + size() - 1) % size(), after = (self + 1) % size();
    const HeldTokens next =
        HeldTokens::make(*held.elements, held.shape, runs_at(cuts, (before + size() - hops) % size()));
    List<Transfer> transfers(size());
    transfers[after].send = held.memory->data(), transfers[after].send_count = held.count();
    transfers[before].receive = next.memory->data(), transfers[before].receive_count = next.count();
    return {next, communicator_of(*mesh_, call_.origin)
                      .start(group(), call_for(held),
                             Payload::exchange(transfers).keeping(held.memory).keeping(next.memory))};
  }

 private:
  [[nodiscard]] const Group& group() const { return mesh_->group(along_); }
  [[nodiscard]] std::size_t mirror(std::size_t position) const { return size() - 1 - position; }
  [[nodiscard]] bool swaps() const { return folded_ && mirror(group().self) != group().self; }

  [[nodiscard]] TokenRuns runs_at(const Boundaries& cuts, std::size_t position) const {
    if (!folded_) return {Range{cuts[position], cuts[position + 1]}, Range{}};
    const auto half = [&](std::size_t at, int which) { return balanced_part({cuts[at], cuts[at + 1]}, 2, which); };
    return {half(position, 0), half(mirror(position), 1)};
  }

  [[nodiscard]] Range given_away(const Boundaries& cuts) const {
    return swaps() ? runs_at(cuts, mirror(group().self))[1] : Range{};
  }

  /// Calls `visit(array, run, first token in the shard)` for where each part of this rank's shard is held.
  template <class Visit>
  void for_each_run(const HeldTokens& held, const HeldTokens& away, const Boundaries& cuts, const Visit& visit) const {
    for (const std::size_t run : {0, 1}) {
      const HeldTokens& array = run == 1 && swaps() ? away : held;
      if (array.count(run) > 0) visit(array, run, array.runs[run].begin - cuts[group().self]);
    }
  }

  /// Of the second runs.
  void swap_with_mirror(const HeldTokens& sent, const HeldTokens& received) const {
    if (!folded_) return;
    List<Transfer> transfers(size());
    if (swaps())
      transfers[mirror(group().self)] = {sent.view(1).first, sent.count(1), received.view(1).first, received.count(1)};
    communicator_of(*mesh_, call_.origin).exchange(group(), call_for(sent), transfers);
  }

  [[nodiscard]] Call call_for(const HeldTokens& held) const {
    Call call = call_;
    call.elements = held.elements;
    return call;
  }

  MeshPtr mesh_;
  AxisSet along_;
  bool folded_;
  Call call_;
};

}  // namespace tessera::detail
