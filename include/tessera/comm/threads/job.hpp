#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>  // With the durations that it waits for. All of <chrono> is slow to compile.
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/threads/rendezvous.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/device/cpu/runtime/thread_pool.hpp>

namespace tessera::detail {

/// What the ranks of one process share. It knows what each is doing, so it can tell when a wait cannot end.
/// Times are in seconds.
class ThreadJob {
 public:
  [[gnu::cold]] ThreadJob(int ranks, double timeout, bool spin)
      : statuses_(static_cast<std::size_t>(ranks)), running_(ranks), timeout_(timeout), spin_(spin) {}

  [[gnu::cold]] Rendezvous& rendezvous(const std::vector<int>& ranks) {
    const std::scoped_lock lock(mutex_);
    List<Shared<Rendezvous>>& places = status(ranks.front()).places;
    for (const auto& known : places)
      if (known->ranks == ranks) return *known;
    return *places.push_back(Shared<Rendezvous>::make(ranks));
  }

  /// Waits for the whole group to arrive. Either all its ranks return, or none does and the job has failed.
  void enter(Rendezvous& place, std::size_t self) {
    std::atomic<std::uint64_t>& entries = place.slots[self].entries;
    entries.store(entries.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    meet(place, {&place, self});
  }

  /// Waits until no rank of the group reads another's buffers. All are on their way, so this cannot fail.
  void leave(Rendezvous& place) { meet(place, {}); }

  /// Adds a rank's part to the oldest pending call that lacks it.
  Shared<PendingCall> join(Rendezvous& place, std::size_t self, const Call& call, Payload payload) {
    const std::scoped_lock lock(mutex_);
    auto& open = place.open[call.is_message() ? 1 : 0];
    const std::size_t next = open.partition_point([&](const auto& each) { return each->parts[self].present; });
    auto pending = next < open.size() ? open[next] : open.push_back(Shared<PendingCall>::make(place.ranks.size()));
    PendingCall::Part& part = pending->parts[self];
    part.present = true;
    part.call = call;
    part.payload = std::move(payload);
    if (--pending->absent > 0) return pending;
    open.erase(0);
    for (std::size_t peer = 1; peer < place.ranks.size(); ++peer)
      if (const Call& other = pending->parts[peer].call; !agree(pending->parts[0].call, other))
        fail_locked(mismatch_text(place.ranks[0], pending->parts[0].call, place.ranks[peer], other));
    place.wake.notify_all();
    return pending;
  }

  /// Waits for every rank to join `wait.pending`.
  void await(const Wait& wait) {
    std::unique_lock lock(mutex_);
    sleep(lock, wait, [&] { return wait.pending->absent == 0; });
    check_alive();
  }

  void check_alive() const {
    if (failed_.load(std::memory_order_acquire)) throw Error(failure_);
  }

  /// Ends the job, unless an earlier failure has.
  [[gnu::cold]] void fail(std::string message, std::exception_ptr cause = nullptr) {
    const std::scoped_lock lock(mutex_);
    fail_locked(std::move(message), std::move(cause));
  }

  [[gnu::cold]] void keep(std::shared_ptr<void> resource) {
    const std::scoped_lock lock(mutex_);
    kept_.push_back(std::move(resource));
  }

  [[gnu::cold]] void finish(int rank) {
    const std::scoped_lock lock(mutex_);
    status(rank).finished = true;
    for (const Status& each : statuses_) fail_if_deserted(each.wait);
    if (--running_ > 0) return;
    for (const Status& each : statuses_)
      for (const auto& place : each.places)
        for (const auto& open : place->open)
          for (std::size_t self = 0; !open.empty() && self < place->ranks.size(); ++self)
            if (open[0]->parts[self].present) fail_if_deserted({place.get(), self, open[0].get()});
    changed_.notify_all();
  }

  /// Waits until every rank has finished, or for `grace` past a failure. Returns the ranks that still run.
  [[gnu::cold]] std::vector<int> await_ranks(double grace) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failed_ || running_ == 0; });
    wait_for(changed_, lock, grace, [&] { return running_ == 0; });
    std::vector<int> running;
    for (int rank = 0; rank < ranks(); ++rank)
      if (!status(rank).finished) running.push_back(rank);
    return running;
  }

  [[nodiscard]] bool failed() const { return failed_; }
  [[nodiscard]] const std::string& failure() const { return failure_; }
  [[nodiscard]] const std::exception_ptr& cause() const { return cause_; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Condition = FunctionRef<bool()>;

  struct Status {
    bool finished = false;
    Wait wait;                        ///< Empty unless the rank sleeps.
    List<Shared<Rendezvous>> places;  ///< Of the groups in which it is first.
  };

  Status& status(int rank) { return statuses_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] int ranks() const { return static_cast<int>(statuses_.size()); }

  [[gnu::noinline]] static bool wait_for(std::condition_variable& signal, Lock& lock, double limit,
                                         Condition condition) {
    const auto end =
        std::chrono::steady_clock::now() + std::chrono::nanoseconds(static_cast<std::int64_t>(limit * 1e9));
    return signal.wait_until(lock, end, condition);
  }

  /// A barrier. With an empty `wait` it ignores failure.
  void meet(Rendezvous& place, const Wait& wait) {
    const std::uint64_t before = place.state.fetch_add(1);
    const std::uint64_t round = before / Rendezvous::one_round;
    if (before % Rendezvous::one_round + 1 == place.ranks.size()) {
      if (spin_) place.last_core.store(current_core(), std::memory_order_relaxed);
      place.state.store((round + 1) * Rendezvous::one_round);
      if (place.sleepers.load() == 0) return;
      const std::scoped_lock lock(mutex_);
      return place.wake.notify_all();
    }
    const auto released = [&place, round] { return place.round() != round; };
    if (!spin_ || !spin_until(released)) sleep_through(place, round, wait);
    step_off(place.last_core.load(std::memory_order_relaxed));
  }

  void sleep_through(Rendezvous& place, std::uint64_t round, const Wait& wait) {
    const auto released = [&] { return place.round() != round; };
    Lock lock(mutex_);
    ++place.sleepers;
    if (wait.place != nullptr) sleep(lock, wait, released);
    const bool withdrawn = wait.place != nullptr && place.withdraw(round);
    if (!withdrawn) place.wake.wait(lock, released);
    --place.sleepers;
    if (withdrawn) throw Error(failure_);
  }

  /// Returns when the job has failed or no rank is missing. Most sleeps end before it is worth looking for a cause.
  void sleep(Lock& lock, const Wait& wait, Condition complete) {
    const auto over = [&] { return complete() || failed_; };
    const double nap = std::min(timeout_, 0.05);
    Status& own = status(wait.place->ranks[wait.self]);
    own.wait = wait;
    if (!wait_for(wait.place->wake, lock, nap, over)) {
      fail_if_deserted(wait);
      fail_if_deadlocked();
      if (!wait_for(wait.place->wake, lock, timeout_ - nap, over))
        if (const std::vector<int> missing = wait.missing(); !missing.empty())
          fail_locked(timeout_text(timeout_, to_string(wait), missing));
    }
    own.wait = {};
    // The last rank has entered, and is about to release the others.
    wait.place->wake.wait(lock, over);
  }

  [[gnu::cold]] void fail_if_deserted(const Wait& wait) {
    for (const int peer : wait.missing())
      if (status(peer).finished) return fail_locked(departure_text(peer, "returned", to_string(wait)));
  }

  /// Finds the largest set of ranks of which each waits for another. The ranks outside it may still be running.
  [[gnu::cold]] void fail_if_deadlocked() {
    List<int> stuck(statuses_.size(), 1);
    for (bool shrunk = true; std::exchange(shrunk, false);) {
      for (std::size_t rank = 0; rank < stuck.size(); ++rank) {
        if (stuck[rank] == 0) continue;
        bool held = false;
        for (const int peer : statuses_[rank].wait.missing()) held = held || stuck[static_cast<std::size_t>(peer)] != 0;
        stuck[rank] = held ? 1 : 0;
        shrunk = shrunk || !held;
      }
    }
    std::string waits;
    for (std::size_t rank = 0; rank < stuck.size(); ++rank)
      if (stuck[rank] != 0) append_all(waits, {waits.empty() ? "" : "; ", statuses_[rank].wait});
    if (!waits.empty()) fail_locked(text("deadlock: ", waits, same_calls_remedy));
  }

  [[gnu::cold]] void fail_locked(std::string message, std::exception_ptr cause = nullptr) {
    if (failed_) return;
    failure_ = std::move(message);
    cause_ = std::move(cause);
    failed_ = true;
    for (const Status& each : statuses_)
      for (const auto& place : each.places) place->wake.notify_all();
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  List<Status> statuses_;
  List<std::shared_ptr<void>> kept_;
  int running_;
  double timeout_;
  bool spin_;
  std::atomic<bool> failed_ = false;
  std::string failure_;  // Written once, before `failed_`.
  std::exception_ptr cause_;
};

}  // namespace tessera::detail
