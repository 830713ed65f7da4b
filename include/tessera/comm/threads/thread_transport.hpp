#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include <tessera/comm/threads/job.hpp>
#include <tessera/comm/threads/rendezvous.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/device/cpu/runtime.hpp>

namespace tessera::detail {

/// Combines share `share` of every rank's input and writes it to every rank's output, in chunks that stay in cache.
/// `inputs` is working memory with an entry for each rank.
inline void reduce_share(const Call& call, std::size_t share, std::span<const void*> inputs,
                         FunctionRef<Segment(std::size_t)> segment_of) {
  const Elements& elements = *call.elements;
  const Segment own = segment_of(share);
  const Range range = balanced_part({0, own.count}, std::ssize(inputs), static_cast<std::int64_t>(share));
  const std::int64_t chunk = (std::int64_t{1} << 15U) * thread_count();
  for (std::int64_t begin = range.begin; begin < range.end; begin += chunk) {
    const std::int64_t count = std::min(chunk, range.end - begin);
    void* result = elements.advance(own.out, begin);
    for (std::size_t peer = 0; peer < inputs.size(); ++peer)
      inputs[peer] = elements.advance(segment_of(peer).in, begin);
    elements.combine(call.op, result, inputs, count);
    for (std::size_t peer = 0; peer < inputs.size(); ++peer)
      if (peer != share) std::memcpy(elements.advance(segment_of(peer).out, begin), result, elements.bytes(count));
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
    if (call.is_message()) return {call.shape, parts[0].input};  // The sender's copy changes hands.
    List<const void*> inputs(parts.size());
    for (std::size_t step = 0; step < parts.size(); ++step) {
      const std::size_t share = (wait_.self + step) % parts.size();
      const std::scoped_lock lock(parts[share].working);
      if (parts[share].worked) continue;
      reduce_share(call, share, inputs, [&](std::size_t peer) {
        return Segment{parts[peer].input->data(), parts[peer].output->data(), call.shape.product()};
      });
      parts[share].worked = true;
    }
    return {call.shape, parts[wait_.self].output};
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

  void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) override {
    collective(group, call, transfers.data(), [&](const Rendezvous& place) {
      for (std::size_t peer = 0; peer < group.size(); ++peer) {
        if (peer == group.self) continue;
        const Transfer& theirs = static_cast<const Transfer*>(place.slots[peer].buffers)[group.self];
        const Transfer& mine = transfers[peer];
        require(theirs.send_count == mine.receive_count, call, ": rank ", group.ranks[peer], " sends ",
                theirs.send_count, " elements where ", mine.receive_count, " are expected");
        if (mine.receive_count > 0) std::memcpy(mine.receive, theirs.send, call.elements->bytes(mine.receive_count));
      }
    });
  }

  void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) override {
    if (inputs_.size() < group.size()) inputs_ = List<const void*>(group.size());
    collective(group, call, segments.data(), [&](const Rendezvous& place) {
      for (std::size_t i = 0; i < segments.size(); ++i)
        reduce_share(call, group.self, {inputs_.data(), group.size()},
                     [&](std::size_t peer) { return static_cast<const Segment*>(place.slots[peer].buffers)[i]; });
    });
  }

  std::shared_ptr<Request> start(const Group& group, const Call& call, std::shared_ptr<Storage> input) override {
    check_alive();
    std::shared_ptr<Storage> output;
    if (call.kind == Collective::all_reduce)
      output = make_storage(call.elements->allocator, call.elements->bytes(call.shape.product()));
    Rendezvous& place = place_of(group);
    auto pending = job_->join(place, group.self, call, std::move(input), std::move(output));
    return std::shared_ptr<Request>(new ThreadRequest(*job_, place, group.self, std::move(pending)));
  }

  void check_alive() const override { job_->check_alive(); }
  void fail(const std::string& message) override { job_->fail(message); }
  void keep_to_the_end(std::shared_ptr<void> resource) override { job_->keep(std::move(resource)); }

 private:
  Rendezvous& place_of(const Group& group) {
    if (group.channel == nullptr) group.channel = &job_->rendezvous(group.ranks);
    return *static_cast<Rendezvous*>(group.channel);
  }

  /// Ranks that disagree all throw, and none touches a buffer. An error in `work` is one rank's alone and leaves the
  /// others' results incomplete, so it ends the job.
  void collective(const Group& group, const Call& call, const void* buffers,
                  FunctionRef<void(const Rendezvous&)> work) {
    check_alive();
    Rendezvous& place = place_of(group);
    place.slots[group.self].call = &call;
    place.slots[group.self].buffers = buffers;
    job_->enter(place, group.self);
    std::string mismatch;
    try {
      const Call& first = *place.slots[0].call;
      for (std::size_t peer = 1; peer < group.size() && mismatch.empty(); ++peer)
        if (const Call& other = *place.slots[peer].call; !agree(first, other))
          mismatch = mismatch_text(group.ranks[0], first, group.ranks[peer], other);
      if (mismatch.empty()) work(place);
    } catch (const std::exception& error) {
      job_->fail(error.what(), std::current_exception());
    }
    job_->leave(place);
    require(mismatch.empty(), mismatch);
    check_alive();
  }

  ThreadJob* job_;
  List<const void*> inputs_;
};

}  // namespace tessera::detail
