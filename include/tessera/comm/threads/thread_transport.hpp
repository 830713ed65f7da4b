#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include <tessera/comm/threads/job.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/runtime.hpp>

namespace tessera::detail {

/// Ranks as threads of one process. A collective is two barriers, between which ranks work in each other's buffers.
class ThreadTransport final : public Transport {
 public:
  ThreadTransport(ThreadJob& job, int rank) : job_(&job), rank_(rank) {}

  void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) override {
    collective(group, call, transfers.data(), [&](const Rendezvous& place) {
      for (std::size_t peer = 0; peer < group.size(); ++peer) {
        if (peer == group.self) continue;
        const Transfer& theirs = static_cast<const Transfer*>(place.slots[peer].buffers)[group.self];
        const Transfer& mine = transfers[peer];
        require(theirs.send_count == mine.receive_count, call, ": rank ", group.ranks[peer], " sends ",
                theirs.send_count, " elements where ", mine.receive_count, " are expected");
        call.elements->copy({mine.receive_count}, {mine.receive, {1}}, {theirs.send, {1}});
      }
    });
  }

  /// Each rank combines its share of all inputs and writes it to all outputs, in chunks that stay in cache.
  void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) override {
    const Elements& elements = *call.elements;
    const auto ranks = static_cast<std::int64_t>(group.size());
    const std::int64_t chunk = (std::int64_t{1} << 15U) * thread_count();
    inputs_.resize(group.size());
    collective(group, call, segments.data(), [&](const Rendezvous& place) {
      for (std::size_t i = 0; i < segments.size(); ++i) {
        const auto segment_of = [&](std::size_t peer) {
          return static_cast<const Segment*>(place.slots[peer].buffers)[i];
        };
        const Range share = balanced_part({0, segments[i].count}, ranks, static_cast<std::int64_t>(group.self));
        for (std::int64_t begin = share.begin; begin < share.end; begin += chunk) {
          const std::int64_t count = std::min(chunk, share.end - begin);
          void* result = elements.advance(segments[i].out, begin);
          for (std::size_t peer = 0; peer < group.size(); ++peer)
            inputs_[peer] = elements.advance(segment_of(peer).in, begin);
          elements.combine(call.op, result, inputs_, count);
          for (std::size_t peer = 0; peer < group.size(); ++peer)
            if (peer != group.self)
              std::memcpy(elements.advance(segment_of(peer).out, begin), result, elements.bytes(count));
        }
      }
    });
  }

  void check_alive() const override { job_->check_alive(); }

 private:
  void collective(const Group& group, const Call& call, const void* buffers,
                  FunctionRef<void(const Rendezvous&)> work) {
    check_alive();
    if (!group.channel) group.channel = job_->rendezvous(group.ranks);
    auto& place = *static_cast<Rendezvous*>(group.channel.get());
    place.slots[group.self] = {&call, buffers};
    job_->enter(place, rank_, call);
    try {
      const Call& first = *place.slots[0].call;
      for (std::size_t peer = 1; peer < group.size(); ++peer)
        if (const Call& other = *place.slots[peer].call; other != first)
          fail_mismatch(group.ranks[0], to_string(first), group.ranks[peer], to_string(other));
      work(place);
    } catch (...) {
      job_->leave(place, rank_);  // Peers may still be reading our buffers.
      throw;
    }
    job_->leave(place, rank_);
  }

  ThreadJob* job_;
  int rank_;
  std::vector<const void*> inputs_;
};

}  // namespace tessera::detail
