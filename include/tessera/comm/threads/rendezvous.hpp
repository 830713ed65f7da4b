#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/transport.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shared.hpp>

namespace tessera::detail {

/// One asynchronous operation among threads. It owns all the memory concerned, so that ranks need not stay for it.
struct PendingCall {
  struct Part {
    bool present = false;
    Call call;
    Payload payload;      ///< A message's has only the memory.
    std::mutex working;   ///< Held by whichever rank does this part's share of the work.
    bool worked = false;  ///< Guarded by `working`.
  };

  explicit PendingCall(std::size_t ranks) : parts(ranks), absent(ranks) {}

  List<Part> parts;
  std::size_t absent;
};

/// Where the ranks of one group meet: a barrier, a slot for each to show its buffers, and the pending calls.
struct Rendezvous {
  struct alignas(64) Slot {
    const Call* call = nullptr;
    const Payload* payload = nullptr;
    std::atomic<std::uint64_t> entries = 0;  ///< The collectives that this rank has entered.
  };

  [[gnu::cold]] explicit Rendezvous(std::vector<int> members) : ranks(std::move(members)), slots(ranks.size()) {}

  static constexpr std::uint64_t one_round = std::uint64_t{1} << 32U;
  [[nodiscard]] std::uint64_t round() const { return state.load() / one_round; }

  /// Takes back an arrival in `round`, unless the group is complete: then peers are about to read this rank's buffers.
  bool withdraw(std::uint64_t round) {
    std::uint64_t seen = state.load();
    while (seen / one_round == round && seen % one_round < ranks.size())
      if (state.compare_exchange_weak(seen, seen - 1)) return true;
    return false;
  }

  std::vector<int> ranks;
  List<Slot> slots;
  alignas(64) std::atomic<std::uint64_t> state = 0;  ///< Completed rounds, times `one_round`, plus the ranks waiting.
  std::atomic<int> sleepers = 0;
  std::atomic<int> last_core = -1;  ///< Of the rank that completed the round, if ranks have cores of their own.
  std::condition_variable wake;
  /// The collectives and the messages that lack a rank, oldest first. Guarded by the job's mutex.
  std::array<List<Shared<PendingCall>>, 2> open;
};

/// What a sleeping rank waits for: a pending call, or else the others' entry into a collective.
struct Wait {
  Rendezvous* place = nullptr;
  std::size_t self = 0;
  const PendingCall* pending = nullptr;

  [[nodiscard]] const Call& call() const {
    return pending != nullptr ? pending->parts[self].call : *place->slots[self].call;
  }

  [[nodiscard, gnu::cold]] std::vector<int> missing() const {
    std::vector<int> found;
    for (std::size_t peer = 0; place != nullptr && peer < place->ranks.size(); ++peer)
      if (pending != nullptr ? !pending->parts[peer].present : place->slots[peer].entries < place->slots[self].entries)
        found.push_back(place->ranks[peer]);
    return found;
  }

  [[gnu::cold]] friend std::string to_string(const Wait& wait) {
    return waiting_text(wait.place->ranks[wait.self], wait.place->ranks, wait.call());
  }
};

}  // namespace tessera::detail
