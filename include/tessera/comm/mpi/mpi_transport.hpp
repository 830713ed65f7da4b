#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/comm/mpi/channel.hpp>
#include <tessera/comm/mpi/groups.hpp>
#include <tessera/comm/mpi/handshake.hpp>
#include <tessera/comm/mpi/mailbox.hpp>
#include <tessera/comm/mpi/operation.hpp>
#include <tessera/comm/mpi/probes.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// Ranks as the processes of an MPI communicator. It uses only calls that do not block, and polls them itself: that
/// is how a wait can time out, give up its core, and move other operations along.
class MpiTransport final : public Transport {
 public:
  /// Collective over `parent`.
  explicit MpiTransport(MPI_Comm parent)
      : channel_(parent), mailbox_(channel_), groups_(channel_), probes_(channel_), shutdown_messages_(channel_) {}

  [[nodiscard]] int rank() const { return channel_.rank(); }
  [[nodiscard]] int size() const { return channel_.size(); }

  [[nodiscard]] Group everyone() const {
    Group group{std::vector<int>(static_cast<std::size_t>(size())), static_cast<std::size_t>(rank())};
    std::iota(group.ranks.begin(), group.ranks.end(), 0);
    return group;
  }

  /// `spin` says whether this rank has a core to itself.
  void set_waiting(double timeout, bool spin) {
    timeout_ = Seconds(timeout);
    groups_.timeout = timeout;
    spin_ = spin;
  }

  [[nodiscard]] bool joins_processes() const override { return true; }

  void run(const Group& group, const Call& call, const Payload& payload) override {
    check_device(call);
    if (++handshakes % 64 == 0) forget_old_letters();
    MpiOperation operation =
        guarded([&] { return MpiOperation(mailbox_, groups_, Lane::blocking, group, call, payload); });
    await(operation);
    require(operation.handshake().mismatch().empty(), operation.handshake().mismatch());
  }

  /// A user's all-reduce may pass blocking calls, so it cannot wait here for its group to get communicators.
  std::shared_ptr<Request> start(const Group& group, const Call& call, Payload payload) override {
    check_device(call);
    const bool may_block = payload.pattern != Pattern::all_reduce || call.is_in_lockstep;
    if (group.size() > small_group && may_block && introduced_.insert(group.ranks).second)
      run(group, call, Payload::exchange());
    auto task = std::make_shared<Task>(*this, Buffer{}, std::move(payload));
    guarded([&] { task->operation.emplace(mailbox_, groups_, Lane::background, group, call, task->payload); });
    background_.push_back(task);
    advance_background();
    return task;
  }

  std::shared_ptr<Request> start_message(const Group& pair, const Call& call, std::shared_ptr<Storage> input) override {
    check_device(call);
    auto task = std::make_shared<Task>(*this, Buffer{call.shape, std::move(input)}, Payload());
    guarded([&] { task->operation.emplace(mailbox_, pair, call, task->buffer).advance(); });
    background_.push_back(task);
    return task;
  }

  void pass(const Group& group, const Call& call) override {
    for (const int peer : group.ranks) ++channel_.passed(peer);
    last_passed_.emplace(call, 0);
  }

  void check_alive() const override {
    if (!background_.empty()) poll();
    // Even a send that has completed may wait in MPI's buffers for the next call.
    if (Clock::now() - watched_ < Seconds(0.01)) return;
    watched_ = Clock::now();
    poll();
    end_job_if_left_behind();
  }

  void fail(const std::string& message) override { end_mpi_job(message); }
  void keep_to_the_end(std::shared_ptr<void> resource) override { kept_.push_back(std::move(resource)); }

  /// Tells every rank that this one makes no more calls, and waits for all to do so. That has no time-out: the last
  /// rank may have much left to do. `how` is a verb, such as "returned".
  void leave(std::string_view how) {
    announce_shutdown(how);
    std::int64_t news = -1;
    bool all_left = false;
    for (Clock::time_point moved = Clock::now();; pause(Clock::now() - moved, false)) {
      if (const bool sent = shutdown_messages_.test(); poll() || sent) moved = Clock::now();
      if (news != mailbox_.news()) all_left = have_all_left(how);
      news = mailbox_.news();
      if (all_left && background_.empty() && shutdown_messages_.done()) break;
    }
    for (int peer = 0; peer < size(); ++peer) mailbox_.shutdowns(peer).erase(mailbox_.shutdowns(peer).begin());
    shutdown_letters_.clear();
    mailbox_.drain();
    probes_.drain();
    kept_.clear();
  }

  /// The same without waiting. MPI may then still use this object.
  void abandon(std::string_view how) {
    announce_shutdown(how);
    mailbox_.close();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  struct Task final : Request {
    Task(MpiTransport& transport, Buffer buffer, Payload payload)
        : transport(&transport), buffer(std::move(buffer)), payload(std::move(payload)) {}

    Buffer wait() override {
      if (operation) transport->await(*operation);
      transport->forget_finished();
      operation.reset();
      payload = {};
      return buffer;
    }

    MpiTransport* transport;
    Buffer buffer;
    Payload payload;
    std::optional<MpiOperation> operation;
  };

  static void check_device(const Call& call) {
    require(call.elements->device == Cpu::name, call, ": MPI carries tensors on the Cpu only");
  }

  /// MPI writes to an operation's memory from its first line on, so nothing may unwind it: an error there, which can
  /// only be a lack of memory, ends the job.
  template <class Work>
  std::invoke_result_t<Work> guarded(const Work& work) const {
    try {
      return work();
    } catch (const std::exception& error) {
      end_mpi_job(text("a collective failed on rank ", rank(), ": ", error.what()));
    }
  }

  /// This rank too: it may have sent to itself.
  void announce_shutdown(std::string_view how) {
    Envelope envelope{Envelope::Kind::shutdown};
    how.copy(envelope.header.origin.data(), envelope.header.origin.size() - 1);
    for (int peer = 0; peer < size(); ++peer) {
      const MpiChannel::Calls& calls = channel_.calls(peer);
      envelope.passed = channel_.passed(peer);
      mailbox_.send(shutdown_messages_, peer, shutdown_letters_.emplace_back(envelope, calls.data(), sizeof(calls)));
    }
  }

  /// Ends the job if a rank waits for this one, or has left in another way.
  bool have_all_left(std::string_view how) {
    bool all = true;
    for (int peer = 0; peer < size(); ++peer) {
      for (const Lane lane : all_lanes)
        if (const Letter* waiting = mailbox_.ahead(peer, lane))
          end_mpi_job(departure_text(rank(), how, text("rank ", peer, " waits for ", (*waiting)->header.call())));
      const std::vector<Letter>& shutdowns = mailbox_.shutdowns(peer);
      all = all && !shutdowns.empty();
      if (shutdowns.empty()) continue;
      if (const std::string_view theirs = shutdowns.front()->header.origin.data(); theirs != how)
        end_mpi_job(text("rank ", peer, " ", theirs));
    }
    return all;
  }

  /// A rank that waits for a handshake where this one has gone on would wait for ever, and this one's device for it. So
  /// would the device for a rank that has left.
  void end_job_if_left_behind() const {
    if (!last_passed_) return;
    for (int peer = 0; peer < size(); ++peer) {
      if (const Letter* waiting = mailbox_.ahead(peer, Lane::blocking);
          waiting != nullptr && (*waiting)->passed < channel_.passed(peer))
        end_mpi_job(left_schedule_text(peer, (*waiting)->header.call(), rank()));
      if (const std::vector<Letter>& shutdowns = mailbox_.shutdowns(peer);
          !shutdowns.empty() && shutdowns.front()->passed < channel_.passed(peer))
        end_mpi_job(departure_text(peer, shutdowns.front()->header.origin.data(),
                                   text("rank ", rank(), " has gone on with the calls of its earlier steps, as far as ",
                                        last_passed_->call())));
    }
  }

  void forget_old_letters() {
    mailbox_.forget_old(Lane::blocking);
    if (background_.empty()) mailbox_.forget_old(Lane::background);
  }

  void forget_finished() const {
    std::erase_if(background_, [](const auto& task) { return task->operation->done(); });
  }

  /// Takes the letters that have come, and says whether anything has moved.
  bool poll() const {
    bool moved = false;
    while (guarded([&] { return mailbox_.poll(); })) moved = true;
    return advance_background() || moved;
  }

  bool advance_background() const {
    bool moved = false;
    std::vector<const MpiHandshake*> unmet;
    for (const auto& task : background_) {
      const MpiHandshake& handshake = task->operation->handshake();
      const auto holds_it_up = [&](const MpiHandshake* older) { return handshake.queues_behind(*older); };
      if (!handshake.met() && std::any_of(unmet.begin(), unmet.end(), holds_it_up)) continue;
      moved = guarded([&] { return task->operation->advance(); }) || moved;
      if (!handshake.met()) unmet.push_back(&handshake);
    }
    forget_finished();
    return moved;
  }

  /// The oldest call that `handshake` queues behind, or else itself.
  MpiHandshake& first_in_line(MpiHandshake& handshake) const {
    for (const auto& task : background_)
      if (MpiHandshake& older = task->operation->handshake();
          !handshake.met() && !older.met() && handshake.queues_behind(older))
        return older;
    return handshake;
  }

  void await(MpiOperation& operation) {
    const std::uint64_t wait = ++waits_;
    const MpiHandshake& handshake = operation.handshake();
    Clock::time_point since = Clock::now();  // Of the wait for ranks, or for the next of their data.
    Clock::time_point moved = since;
    for (bool first = true;; first = false) {
      const bool may_advance = &first_in_line(operation.handshake()) == &handshake;
      const bool advanced = may_advance && guarded([&] { return operation.advance(); });
      if (operation.done()) return;
      const bool others_advanced = guarded([&] { return mailbox_.poll(); }) || advance_background();
      const Clock::time_point now = Clock::now();
      if (advanced || others_advanced) moved = now;
      if (advanced && handshake.met()) since = now;
      const bool suspicious = now - since > std::min(Seconds(0.5), timeout_ / 2);
      // A rank that never waits long still empties its queue of probes.
      if (suspicious || (first && wait % 64 == 0)) look_for_faults(operation, wait, now - since, suspicious);
      if (!advanced && !others_advanced) pause(now - moved, handshake.met());
    }
  }

  void look_for_faults(MpiOperation& operation, std::uint64_t wait, Seconds waited, bool suspicious) {
    MpiHandshake& handshake = first_in_line(operation.handshake());
    if (waited > timeout_ && !operation.done())
      end_mpi_job(timeout_text(timeout_.count(), to_string(handshake), handshake.missing(), handshake.met()));
    if (handshake.met()) return;
    if (suspicious) guarded([&] { handshake.show_headers(); });
    if (suspicious) end_job_if_left_behind();
    if (!handshake.missing().empty()) probes_.poll(handshake, wait, suspicious);
  }

  /// Between two polls, after nothing has moved for `quiet`. MPI carries data only while it is polled, so a transfer
  /// is left alone only when it has stalled. Sleeping lengthens a wait by a few percent at most.
  void pause(Seconds quiet, bool transferring) const {
    for (const auto& task : background_) transferring = transferring || task->operation->handshake().met();
    if (quiet > Seconds(transferring ? 1 : (spin_ ? 2e-3 : 2e-4))) {
      std::this_thread::sleep_for(std::min<Seconds>(quiet / 32, Seconds(2e-3)));
    } else if (!spin_ || quiet > Seconds(1e-4)) {
      std::this_thread::yield();
    }
  }

  mutable MpiChannel channel_;
  mutable MpiMailbox mailbox_;
  MpiGroups groups_;
  DeadlockProbes probes_;
  std::vector<Letter> shutdown_letters_;
  MpiMessages shutdown_messages_;
  std::set<std::vector<int>> introduced_;  // The large groups that have met before a call in the background.
  mutable std::vector<std::shared_ptr<Task>> background_;
  mutable Clock::time_point watched_;
  std::optional<CallHeader> last_passed_;
  std::vector<std::shared_ptr<void>> kept_;
  std::uint64_t waits_ = 0;
  Seconds timeout_{};
  bool spin_ = false;
};

}  // namespace tessera::detail
