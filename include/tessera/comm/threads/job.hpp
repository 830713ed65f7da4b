#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/transport.hpp>
#include <tessera/core/error.hpp>
#include <tessera/device/cpu/thread_pool.hpp>

namespace tessera::detail {

/// Where the ranks of one group meet: a barrier, and a slot for each to show its buffers.
struct Rendezvous {
  struct alignas(64) Slot {
    const Call* call = nullptr;
    const void* buffers = nullptr;
  };

  explicit Rendezvous(std::vector<int> members) : ranks(std::move(members)), slots(ranks.size()) {}

  static constexpr std::uint64_t one_round = std::uint64_t{1} << 32U;
  [[nodiscard]] std::uint64_t round() const { return state.load() / one_round; }

  std::vector<int> ranks;
  std::vector<Slot> slots;
  alignas(64) std::atomic<std::uint64_t> state = 0;  ///< Completed rounds, times `one_round`, plus the ranks waiting.
  std::atomic<int> sleepers = 0;
  std::condition_variable wake;
};

/// What the ranks of one process share. It knows what each is doing, so it can tell at once when a wait cannot end.
class ThreadJob {
 public:
  using Seconds = std::chrono::duration<double>;

  ThreadJob(int ranks, Seconds timeout, bool spin)
      : statuses_(static_cast<std::size_t>(ranks)), timeout_(timeout), spin_(spin) {}

  std::shared_ptr<Rendezvous> rendezvous(const std::vector<int>& ranks) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Rendezvous>& known = rendezvous_[ranks];
    if (!known) known = std::make_shared<Rendezvous>(ranks);
    return known;
  }

  /// Waits for the whole group to arrive. Either all its ranks return, or none does and the job has failed.
  void enter(Rendezvous& place, int rank, const Call& call) { meet(place, rank, &call); }

  /// Waits until no rank of the group reads another's buffers. All are on their way, so this cannot fail.
  void leave(Rendezvous& place, int rank) { meet(place, rank, nullptr); }

  void check_alive() const {
    if (failed_.load(std::memory_order_acquire)) throw Error(failure_);
  }

  /// Ends the job, unless an earlier failure has.
  void fail(std::string message, std::exception_ptr cause = nullptr) {
    const std::scoped_lock lock(mutex_);
    fail_locked(std::move(message), std::move(cause));
  }

  void finish(int rank) {
    const std::scoped_lock lock(mutex_);
    status(rank).finished = true;
    fail_if_stuck();
    changed_.notify_all();
  }

  /// Waits until every rank has finished, or for `grace` past a failure. Returns the ranks that still run.
  std::vector<int> await_ranks(Seconds grace) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failed_ || running().empty(); });
    changed_.wait_for(lock, grace, [&] { return running().empty(); });
    return running();
  }

  [[nodiscard]] bool failed() const { return failed_; }
  [[nodiscard]] const std::string& failure() const { return failure_; }
  [[nodiscard]] const std::exception_ptr& cause() const { return cause_; }

 private:
  struct Status {
    bool finished = false;
    const Call* call = nullptr;  ///< Set while the rank sleeps in `enter`.
    const Rendezvous* place = nullptr;
    std::uint64_t round = 0;

    [[nodiscard]] bool blocked() const { return call != nullptr && place->round() == round; }
  };

  Status& status(int rank) { return statuses_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] int ranks() const { return static_cast<int>(statuses_.size()); }

  std::vector<int> running() {
    std::vector<int> found;
    for (int rank = 0; rank < ranks(); ++rank)
      if (!status(rank).finished) found.push_back(rank);
    return found;
  }

  void meet(Rendezvous& place, int rank, const Call* call) {
    const std::uint64_t before = place.state.fetch_add(1);
    const std::uint64_t round = before / Rendezvous::one_round;
    if (before % Rendezvous::one_round + 1 == place.ranks.size()) {
      place.state.store((round + 1) * Rendezvous::one_round);
      if (place.sleepers.load() == 0) return;
      const std::scoped_lock lock(mutex_);
      place.wake.notify_all();
    } else if (!spin_ || !spin_until([&] { return place.round() != round; })) {
      sleep(place, rank, call, round);
    }
  }

  void sleep(Rendezvous& place, int rank, const Call* call, std::uint64_t round) {
    const auto released = [&] { return place.round() != round; };
    std::unique_lock lock(mutex_);
    ++place.sleepers;
    status(rank) = {false, call, &place, round};
    if (call != nullptr) {
      fail_if_stuck();
      if (!place.wake.wait_for(lock, timeout_, [&] { return released() || failed_; })) fail_by_timeout(rank);
    }
    const bool withdrawn = call != nullptr && withdraw(place, round);
    if (!withdrawn) place.wake.wait(lock, released);
    status(rank) = {};
    --place.sleepers;
    if (withdrawn) throw Error(failure_);
  }

  /// Takes back an arrival, unless the group is complete: then peers are about to read this rank's buffers.
  static bool withdraw(Rendezvous& place, std::uint64_t round) {
    std::uint64_t state = place.state.load();
    while (state / Rendezvous::one_round == round && state % Rendezvous::one_round < place.ranks.size())
      if (place.state.compare_exchange_weak(state, state - 1)) return true;
    return false;
  }

  void fail_if_stuck() {
    if (failed_) return;
    static constexpr const char* remedy = ". Every rank must make the same calls in the same order";
    bool any_blocked = false;
    bool any_running = false;
    bool any_finished = false;
    for (const Status& each : statuses_) {
      any_finished = any_finished || each.finished;
      any_blocked = any_blocked || each.blocked();
      any_running = any_running || !(each.finished || each.blocked());
    }
    for (int rank = 0; any_finished && rank < ranks(); ++rank) {
      if (!status(rank).blocked()) continue;
      for (const int peer : status(rank).place->ranks)
        if (status(peer).finished) return fail_locked(text("rank ", peer, " returned while ", waiting(rank), remedy));
    }
    if (!any_blocked || any_running) return;
    std::string waits;
    for (int rank = 0; rank < ranks(); ++rank)
      if (status(rank).blocked()) waits += text(waits.empty() ? "" : "; ", waiting(rank));
    fail_locked(text("deadlock: ", waits, remedy));
  }

  void fail_by_timeout(int rank) {
    std::vector<int> missing;
    for (const int peer : status(rank).place->ranks)
      if (!status(peer).blocked() || status(peer).place != status(rank).place) missing.push_back(peer);
    fail_locked(text("time-out after ", timeout_.count(), " s: ", waiting(rank), ", and ", ranks_text(missing),
                     " did not arrive. If the wait is meant to be that long, raise launch's .timeout"));
  }

  std::string waiting(int rank) {
    return text("rank ", rank, " waits among ", ranks_text(status(rank).place->ranks), " for ", *status(rank).call);
  }

  void fail_locked(std::string message, std::exception_ptr cause = nullptr) {
    if (failed_) return;
    failure_ = std::move(message);
    cause_ = std::move(cause);
    failed_ = true;
    for (const auto& [members, place] : rendezvous_) place->wake.notify_all();
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::vector<int>, std::shared_ptr<Rendezvous>> rendezvous_;
  std::vector<Status> statuses_;
  Seconds timeout_;
  bool spin_;
  std::atomic<bool> failed_ = false;
  std::string failure_;  // Written once, before `failed_`.
  std::exception_ptr cause_;
};

}  // namespace tessera::detail
