#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/list.hpp>

namespace tessera::detail {

/// The boxes that this rank sends to one peer and takes from it.
struct Link {
  std::optional<Box> send;
  std::optional<Box> receive;
};

/// Builds a shard from boxes of other ranks' shards. Copies of one box are added, in the group's order, and what no box
/// covers is zero. Boxes that are one run of memory travel without being packed.
class BoxExchange {
 public:
  BoxExchange(const Array& source, const Array& target) : source_(&source), target_(&target) {}

  /// `links[i]` is for `group.ranks[i]`. A call of kind `none` has a link to this rank only, and sends nothing.
  void run(Communicator& communicator, const Group& group, const Call& call, const List<Link>& links) {
    std::int64_t covered = 0;
    for (const Link& link : links) {
      if (!link.receive) continue;
      Arrival& arrival = arrival_of(*link.receive);
      if (++arrival.expected == 1) covered += link.receive->shape.product();
    }
    if (covered < target_->count()) elements().zero(target_->data(), target_->count());

    List<Transfer> transfers(links.size());
    for (std::size_t peer = 0; peer < links.size(); ++peer) {
      const auto& [send, receive] = links[peer];
      if (peer == group.self) {
        if (receive) keep(*receive);
        continue;
      }
      if (send) transfers[peer] = {.send = packed(*send), .send_count = send->shape.product()};
      if (receive) transfers[peer].receive = landing(*receive);
      if (receive) transfers[peer].receive_count = receive->shape.product();
    }
    if (call.kind != Collective::none) communicator.exchange(group, call, transfers);
    for (const Arrival& arrival : arrivals_) settle(arrival);
  }

 private:
  /// A box of the target, and the packed terms that are still to be put there.
  struct Arrival {
    std::int64_t index;  ///< Where it starts in the shard.
    Box box;
    int expected = 0;
    List<const void*> terms{};
  };

  [[nodiscard]] const Elements& elements() const { return source_->elements(); }
  [[nodiscard]] Dims packed_strides(const Box& box) const { return dense_strides(box.shape, *source_->layout.order); }

  /// Adds it if it is new.
  [[gnu::noinline]] Arrival& arrival_of(const Box& box) {
    const std::int64_t index = target_->index_of(box);
    const std::size_t place = arrivals_.partition_point([&](const Arrival& each) { return each.index < index; });
    const bool known = place < arrivals_.size() && arrivals_[place].index == index;
    return known ? arrivals_[place] : arrivals_.insert(place, {index, box});
  }

  [[gnu::noinline]] void* buffer_for(const Box& box) {
    return buffers_.push_back(make_storage(elements().allocator, elements().bytes(box.shape.product())))->data();
  }

  const void* packed(const Box& box) {
    if (source_->is_dense(box)) return source_->data_at(box);
    void* buffer = buffer_for(box);
    elements().copy(box.shape, {buffer, packed_strides(box)}, {source_->data_at(box), source_->strides});
    return buffer;
  }

  void keep(const Box& box) {
    if (Arrival& arrival = arrival_of(box); arrival.expected > 1) {
      arrival.terms.push_back(packed(box));
    } else {
      elements().copy(box.shape, {target_->data_at(box), target_->strides}, {source_->data_at(box), source_->strides});
    }
  }

  void* landing(const Box& box) {
    Arrival& arrival = arrival_of(box);
    if (arrival.expected == 1 && target_->is_dense(box)) return target_->data_at(box);
    void* buffer = buffer_for(box);
    arrival.terms.push_back(buffer);
    return buffer;
  }

  void settle(const Arrival& arrival) {
    if (arrival.terms.empty()) return;
    const Box& box = arrival.box;
    const void* values = arrival.terms[0];
    if (arrival.terms.size() > 1) {
      void* sum = target_->is_dense(box) ? target_->data_at(box) : buffer_for(box);
      elements().combine(ReduceOp::sum, sum, arrival.terms, box.shape.product());
      if (target_->is_dense(box)) return;
      values = sum;
    }
    elements().copy(box.shape, {target_->data_at(box), target_->strides}, {values, packed_strides(box)});
  }

  const Array* source_;
  const Array* target_;
  List<Arrival> arrivals_;  // By index.
  List<std::shared_ptr<Storage>> buffers_;
};

}  // namespace tessera::detail
