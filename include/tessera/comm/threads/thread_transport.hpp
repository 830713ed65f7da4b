#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/threads/job.hpp>
#include <tessera/comm/threads/rendezvous.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/device/cpu/runtime.hpp>

namespace tessera::detail {

/// The work of one collective among threads, in a share for each rank. Any thread may do any share.
class SharedWork {
 public:
  using PayloadOf = FunctionRef<const Payload&(std::size_t)>;

  SharedWork(const Call& call, const std::vector<int>& ranks, PayloadOf payload_of)
      : call_(&call), ranks_(&ranks), payload_of_(payload_of) {}

  /// Fills the output of the rank at `share`; in an all-reduce, one part of every rank's.
  void run(std::size_t share) {
    const Payload& own = payload_of_(share);
    if (own.reduces()) {
      if (terms_.empty()) terms_ = List<const void*>(size());
      if (own.pattern == Pattern::reduce_scatter) return reduce_part(share);
      for (std::size_t i = 0; i < own.segments.size(); ++i) reduce_segment(share, i);
      return;
    }
    own.copy_own_part(elements(), share);
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (peer == share) continue;
      const Transfer theirs = payload_of_(peer).between(elements(), peer, share);
      const Transfer mine = own.between(elements(), share, peer);
      require(theirs.send_count == mine.receive_count, *call_, ": rank ", (*ranks_)[peer], " sends ", theirs.send_count,
              " elements where ", mine.receive_count, " are expected");
      if (mine.receive_count > 0 && !own.counts_only)
        std::memcpy(mine.receive, theirs.send, elements().bytes(mine.receive_count));
    }
  }

 private:
  [[nodiscard]] std::size_t size() const { return ranks_->size(); }
  [[nodiscard]] const Elements& elements() const { return *call_->elements; }
  /// Elements that stay in cache.
  static std::int64_t chunk() { return (std::int64_t{1} << 15U) * thread_count(); }

  void reduce_part(std::size_t share) {
    const Payload& own = payload_of_(share);
    for (std::int64_t done = 0; done < own.parts.size(share); done += chunk()) {
      for (std::size_t peer = 0; peer < size(); ++peer)
        terms_[peer] = elements().advance(payload_of_(peer).in, own.parts.begin(share) + done);
      elements().combine(call_->op, elements().advance(own.out, done), terms_,
                         std::min(chunk(), own.parts.size(share) - done));
    }
  }

  /// In a large group the parts of a short segment would be single elements, so fewer ranks take longer ones.
  void reduce_segment(std::size_t share, std::size_t index) {
    const auto segment_of = [&](std::size_t peer) { return payload_of_(peer).segments[index]; };
    const Segment own = segment_of(share);
    const std::int64_t workers = std::min(std::ssize(terms_), ceil_div(own.count, 256));
    const auto turn = static_cast<std::int64_t>((share + index) % size());
    if (turn >= workers) return;
    const Range range = balanced_part({0, own.count}, workers, turn);
    for (std::int64_t begin = range.begin; begin < range.end; begin += chunk()) {
      const std::int64_t count = std::min(chunk(), range.end - begin);
      void* result = elements().advance(own.out, begin);
      for (std::size_t peer = 0; peer < size(); ++peer) terms_[peer] = elements().advance(segment_of(peer).in, begin);
      elements().combine(call_->op, result, terms_, count);
      for (std::size_t peer = 0; peer < size(); ++peer)
        if (peer != share)
          std::memcpy(elements().advance(segment_of(peer).out, begin), result, elements().bytes(count));
    }
  }

  const Call* call_;
  const std::vector<int>* ranks_;
  PayloadOf payload_of_;
  List<const void*> terms_;
};

/// An error in a share is one rank's alone and leaves the others' results incomplete, so it ends the job.
inline void run_or_fail(ThreadJob& job, SharedWork& work, std::size_t share) {
  try {
    work.run(share);
  } catch (const std::exception& error) {
    job.fail(error.what(), std::current_exception());
  }
}

/// The work of a pending call falls to the ranks that wait for it: each does its own share, then any that is left. So a
/// rank never waits for a peer that has started the operation and is busy with something else.
class ThreadRequest final : public Request {
 public:
  ThreadRequest(ThreadJob& job, Rendezvous& place, std::size_t self, Shared<PendingCall> pending)
      : job_(&job), wait_{&place, self, pending.get()}, pending_(std::move(pending)) {}

  Buffer wait() override {
    job_->await(wait_);
    List<PendingCall::Part>& parts = pending_->parts;
    const Call& call = parts[0].call;
    if (call.is_message()) return {call.shape, parts[0].payload.memory[0]};  // The sender's copy changes hands.
    const auto payload_of = [&](std::size_t peer) -> const Payload& { return parts[peer].payload; };
    SharedWork work(call, wait_.place->ranks, payload_of);
    for (std::size_t step = 0; step < parts.size(); ++step) {
      const std::size_t share = (wait_.self + step) % parts.size();
      const std::scoped_lock lock(parts[share].working);
      if (!std::exchange(parts[share].worked, true)) run_or_fail(*job_, work, share);
    }
    job_->check_alive();
    parts[wait_.self].payload.memory = {};  // Peers may hold the call for long.
    return {};
  }

 private:
  ThreadJob* job_;
  Wait wait_;
  Shared<PendingCall> pending_;
};

/// Ranks as threads of one process. A collective is two barriers, between which ranks work in each other's buffers.
class ThreadTransport final : public Transport {
 public:
  explicit ThreadTransport(ThreadJob& job) : job_(&job) {}

  /// Ranks that disagree all throw, and none touches a buffer.
  void run(const Group& group, const Call& call, const Payload& payload) override {
    check_alive();
    ++handshakes;
    Rendezvous& place = place_of(group);
    place.slots[group.self].call = &call;
    place.slots[group.self].payload = &payload;
    job_->enter(place, group.self);
    const auto payload_of = [&](std::size_t peer) -> const Payload& { return *place.slots[peer].payload; };
    SharedWork work(call, group.ranks, payload_of);
    std::string mismatch;
    try {
      const Call& first = *place.slots[0].call;
      for (std::size_t peer = 1; peer < group.size() && mismatch.empty(); ++peer)
        if (const Call& other = *place.slots[peer].call; !agree(first, other))
          mismatch = mismatch_text(group.ranks[0], first, group.ranks[peer], other);
    } catch (const std::exception& error) {
      job_->fail(mismatch = error.what(), std::current_exception());
    }
    if (mismatch.empty()) run_or_fail(*job_, work, group.self);
    job_->leave(place);
    require(mismatch.empty(), mismatch);
    check_alive();
  }

  std::shared_ptr<Request> start(const Group& group, const Call& call, Payload payload) override {
    check_alive();
    Rendezvous& place = place_of(group);
    auto pending = job_->join(place, group.self, call, std::move(payload));
    return std::shared_ptr<Request>(new ThreadRequest(*job_, place, group.self, std::move(pending)));
  }

  std::shared_ptr<Request> start_message(const Group& pair, const Call& call, std::shared_ptr<Storage> input) override {
    return start(pair, call, Payload().keeping(std::move(input)));
  }

  /// Threads that share a device's driver meet after each of its collectives anyway, and compare their calls there.
  void pass(const Group& /*group*/, const Call& /*call*/) override {}

  void check_alive() const override { job_->check_alive(); }
  void fail(const std::string& message) override { job_->fail(message); }
  void keep_to_the_end(std::shared_ptr<void> resource) override { job_->keep(std::move(resource)); }

 private:
  Rendezvous& place_of(const Group& group) {
    if (group.channel == nullptr) group.channel = &job_->rendezvous(group.ranks);
    return *static_cast<Rendezvous*>(group.channel);
  }

  ThreadJob* job_;
};

}  // namespace tessera::detail
