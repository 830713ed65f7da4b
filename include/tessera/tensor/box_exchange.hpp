#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/tensor/array.hpp>
#include <tessera/tensor/distribution.hpp>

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
  void run(Communicator& communicator, const Group& group, const Call& call, const std::vector<Link>& links) {
    std::int64_t covered = 0;
    for (const Link& link : links) {
      if (!link.receive) continue;
      Arrival& arrival = arrivals_.try_emplace(target_->index_of(*link.receive), Arrival{*link.receive}).first->second;
      if (++arrival.expected == 1) covered += link.receive->shape.product();
    }
    if (covered < target_->count()) elements().zero(target_->data(), target_->count());

    std::vector<Transfer> transfers(links.size());
    for (std::size_t peer = 0; peer < links.size(); ++peer) {
      const auto& [send, receive] = links[peer];
      if (peer == group.self) {
        if (receive) keep(*receive);
        if (receive && call.kind == Collective::all_gather && target_->is_dense(*receive))
          transfers[peer] = {.receive = target_->data_at(*receive), .receive_count = receive->shape.product()};
        continue;
      }
      if (send) transfers[peer] = {.send = packed(*send), .send_count = send->shape.product()};
      if (receive) transfers[peer].receive = landing(*receive);
      if (receive) transfers[peer].receive_count = receive->shape.product();
    }
    if (call.kind != Collective::none) communicator.exchange(group, call, transfers);
    for (const auto& [index, arrival] : arrivals_) settle(arrival);
  }

 private:
  /// A box of the target, and the packed terms that are still to be put there.
  struct Arrival {
    Box box;
    int expected = 0;
    std::vector<const void*> terms{};
  };

  [[nodiscard]] const Elements& elements() const { return source_->elements(); }
  [[nodiscard]] Dims packed_strides(const Box& box) const { return dense_strides(box.shape, *source_->layout.order); }
  Arrival& arrival_of(const Box& box) { return arrivals_.at(target_->index_of(box)); }

  void* buffer_for(const Box& box) {
    return buffers_
        .emplace_back(std::make_unique<Storage>(elements().allocator(), elements().bytes(box.shape.product())))
        ->data();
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
    const void* values = arrival.terms.front();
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
  std::map<std::int64_t, Arrival> arrivals_;
  std::vector<std::unique_ptr<Storage>> buffers_;
};

}  // namespace tessera::detail
