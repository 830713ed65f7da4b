#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/comm/mpi/algorithms.hpp>
#include <tessera/comm/mpi/channel.hpp>
#include <tessera/comm/mpi/operation.hpp>
#include <tessera/comm/mpi/probes.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// Ranks as the processes of an MPI communicator. It uses only messages that do not block, and polls them itself: that
/// is how a wait can time out, give up its core, and move other operations along.
class MpiTransport final : public Transport {
 public:
  /// Collective over `parent`.
  explicit MpiTransport(MPI_Comm parent) : channel_(parent), probes_(channel_) {}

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
    spin_ = spin;
  }

  void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) override {
    run<MpiExchange>(call, channel_, group, call, transfers);
  }

  void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) override {
    run<MpiAllReduce>(call, channel_, Lane::blocking, group, call, segments);
  }

  std::shared_ptr<Request> start(const Group& group, const Call& call, std::shared_ptr<Storage> input) override {
    auto task = std::make_shared<Task>(*this, Buffer{call.shape, std::move(input)});
    if (call.kind == Collective::all_reduce) {
      const std::int64_t count = call.shape.product();
      auto output = make_storage(call.elements->allocator, call.elements->bytes(count));
      task->input = std::exchange(task->buffer.storage, std::move(output));
      const Segment whole{task->input->data(), task->buffer.storage->data(), count};
      task->operation = begin<MpiAllReduce>(call, channel_, Lane::background, group, call, std::span(&whole, 1));
    } else {
      task->operation = begin<MpiMessage>(call, channel_, group, call, task->buffer);
    }
    background_.push_back(task);
    guarded([&] { return task->operation->advance(); });
    return task;
  }

  void check_alive() const override {
    if (!background_.empty()) advance_background();
  }

  void fail(const std::string& message) override { end_mpi_job(message); }
  void keep_to_the_end(std::shared_ptr<void> resource) override { kept_.push_back(std::move(resource)); }

  /// Tells every rank, in every lane, that this one makes no more calls. `how` is a verb, such as "returned".
  void announce_shutdown(std::string_view how) {
    Group listeners = everyone();  // This rank too: it may have sent to itself.
    listeners.self = listeners.size();
    listeners.ranks.push_back(rank());
    for (const Lane lane : all_lanes) {
      background_.push_back(std::make_shared<Task>(*this, Buffer{}));
      background_.back()->operation = std::make_unique<MpiOperation>(
          channel_, lane, listeners, Call{Collective::none, how, &elements_of<Cpu, std::int64_t>});
    }
  }

  /// Announces the shutdown, and waits for all ranks to. That has no time-out: the last rank may have much left to do.
  void leave(std::string_view how) {
    announce_shutdown(how);
    for (Clock::time_point moved = Clock::now(); !background_.empty(); pause(Clock::now() - moved, false))
      if (advance_background()) moved = Clock::now();
    probes_.drain();
    kept_.clear();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  struct Task final : Request {
    Task(MpiTransport& transport, Buffer buffer) : transport(&transport), buffer(std::move(buffer)) {}

    Buffer wait() override {
      transport->await(*operation);
      return buffer;
    }

    MpiTransport* transport;
    Buffer buffer;
    std::shared_ptr<Storage> input;
    std::unique_ptr<MpiOperation> operation;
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

  template <class Operation, class... Arguments>
  std::unique_ptr<MpiOperation> begin(const Call& call, Arguments&&... arguments) {
    check_device(call);
    return guarded([&] { return std::make_unique<Operation>(std::forward<Arguments>(arguments)...); });
  }

  template <class Operation, class... Arguments>
  void run(const Call& call, Arguments&&... arguments) {
    const auto operation = begin<Operation>(call, std::forward<Arguments>(arguments)...);
    await(*operation);
    require(operation->mismatch().empty(), operation->mismatch());
  }

  bool advance_background() const {
    bool moved = false;
    std::vector<const MpiOperation*> unmet;
    for (const auto& task : background_) {
      MpiOperation& operation = *task->operation;
      const auto holds_it_up = [&](const MpiOperation* older) { return operation.queues_behind(*older); };
      if (!operation.met() && std::any_of(unmet.begin(), unmet.end(), holds_it_up)) continue;
      moved = guarded([&] { return operation.advance(); }) || moved;
      if (!operation.met()) unmet.push_back(&operation);
    }
    std::erase_if(background_, [](const auto& task) { return task->operation->done(); });
    return moved;
  }

  void await(MpiOperation& operation) {
    const std::uint64_t wait = ++waits_;
    Clock::time_point since = Clock::now();  // Of the wait for ranks, or for the next of their data.
    Clock::time_point moved = since;
    for (bool first = true;; first = false) {
      const bool advanced = guarded([&] { return operation.advance(); });
      const bool others_advanced = advance_background();
      if (operation.done()) return;
      const Clock::time_point now = Clock::now();
      if (advanced || others_advanced) moved = now;
      if (advanced && operation.met()) since = now;
      if (now - since > timeout_)
        end_mpi_job(timeout_text(timeout_.count(), to_string(operation), operation.missing(), operation.met()));
      const bool suspicious = now - since > Seconds(0.5);
      // A rank that never waits long still empties its queue of probes.
      if (!operation.met() && (suspicious || (first && wait % 64 == 0))) probes_.poll(operation, wait, suspicious);
      pause(now - moved, operation.met());
    }
  }

  /// Between two polls, after nothing has moved for `quiet`. MPI carries data only while it is polled, so a transfer
  /// is left alone only when it has stalled. Sleeping lengthens a wait by a few percent at most.
  void pause(Seconds quiet, bool transferring) const {
    for (const auto& task : background_) transferring = transferring || task->operation->met();
    if (quiet > Seconds(transferring ? 1 : (spin_ ? 2e-3 : 2e-4))) {
      std::this_thread::sleep_for(std::min<Seconds>(quiet / 32, Seconds(2e-3)));
    } else if (!spin_ || quiet > Seconds(1e-4)) {
      std::this_thread::yield();
    }
  }

  MpiChannel channel_;
  DeadlockProbes probes_;
  mutable std::vector<std::shared_ptr<Task>> background_;
  std::vector<std::shared_ptr<void>> kept_;
  std::uint64_t waits_ = 0;
  Seconds timeout_{};
  bool spin_ = false;
};

}  // namespace tessera::detail
