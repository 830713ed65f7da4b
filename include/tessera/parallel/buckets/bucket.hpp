#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/comm/payload.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/sbp/collective.hpp>

// One collective for several arrays. An all-reduce takes them where they lie. For an all-gather or a reduce-scatter
// they are packed into a flat buffer with a section for each rank, in which each array has a slot as large as its
// largest part:
//
//     | rank 0: a a a b b | rank 1: a a a b . | rank 2: a a . b . |

namespace tessera::detail {

/// What the arrays of a bucket have in common.
struct BucketKind {
  Collective collective;
  const Mesh* mesh;
  AxisSet along;  ///< One mesh axis, except in an all-reduce.
  const Elements* elements;
  bool keeps_width;  ///< See `Call::keeps_width`.

  friend bool operator==(const BucketKind&, const BucketKind&) = default;
};

template <class = OnDemand>
class Bucket {
 public:
  Bucket(const BucketKind& kind, std::string_view origin)
      : kind_(kind), call_{kind.collective, origin, kind.elements, {0}} {
    // Between two ranks there is one addition, so a wider dtype would round no better.
    call_.keeps_width = kind.keeps_width || (ranks() == 2 && !gathers());
    call_.is_in_lockstep = true;
  }

  [[nodiscard]] const BucketKind& kind() const { return kind_; }

  /// `finish` returns the array under `to`, in the memory of `into` if there is one.
  void add(ArrayPtr from, Layout to, ArrayPtr into, std::size_t place) {
    call_.shape[0] += from->shape().product();
    call_.layout = hash_combine(hash_combine(call_.layout, from->shape().product()), static_cast<std::int64_t>(place));
    Member& member = members_.push_back({std::move(from), std::move(to), std::move(into)});
    if (kind_.collective == Collective::all_reduce) return;
    cut(member);
    member.slot = width_;
    std::int64_t largest = 0;
    for (std::size_t peer = 0; peer < ranks(); ++peer) largest = std::max(largest, member.parts.size(peer));
    width_ += member.rows * largest;
    is_padded_ = is_padded_ || !member.parts.is_even();
  }

  /// Lets the collective go on beside the rank's other work.
  void start() { request_ = communicator().start(group(), call_, pack()); }

  /// The results in the order of `add`. Without a `start` it runs the collective now.
  List<ArrayPtr> finish() {
    if (request_) {
      std::exchange(request_, nullptr)->wait();
    } else {
      communicator().run(group(), call_, pack());
    }
    List<ArrayPtr> results;
    for (Member& member : members_) {
      if (flat_) unpack(member);
      results.push_back(std::move(member.result));
    }
    flat_ = nullptr;
    return results;
  }

 private:
  /// The larger of its two arrays is `rows` rows in memory, and each row has a part for each rank.
  struct Member {
    ArrayPtr source;
    Layout to;
    ArrayPtr result;
    std::int64_t rows = 1;
    Parts parts{};
    std::int64_t slot = 0;  ///< Within a section.
  };

  [[nodiscard]] const Group& group() const { return kind_.mesh->group(kind_.along); }
  [[nodiscard]] std::size_t ranks() const { return group().size(); }
  [[nodiscard]] Communicator& communicator() const { return communicator_of(*kind_.mesh, call_.origin); }
  [[nodiscard]] const Elements& elements() const { return *kind_.elements; }
  [[nodiscard]] bool gathers() const { return kind_.collective == Collective::all_gather; }

  void cut(Member& member) const {
    const Distribution& split = gathers() ? member.source->distribution() : member.to.distribution;
    int k = 0;
    while (!contains(kind_.along, k)) ++k;
    const int axis = split.sbp[k].axis;
    const Dims own = split.own_box().shape;
    std::int64_t inner = 1;
    bool is_inner = false;
    for (const std::int64_t each : *member.to.order) {
      if (each != axis) (is_inner ? inner : member.rows) *= own[static_cast<int>(each)];
      is_inner = is_inner || each == axis;
    }
    List<std::int64_t> cuts{0};
    Coordinate peer = kind_.mesh->coordinate();
    for (int index = 0; index < kind_.mesh->shape()[k]; ++index) {
      peer[static_cast<std::size_t>(k)] = index;
      cuts.push_back(cuts.back() + split.box_at(peer).shape[axis] * inner);
    }
    member.parts = Parts::cut_at(std::move(cuts));
  }

  [[nodiscard]] void* section(std::size_t peer, std::int64_t slot = 0) const {
    return elements().advance(flat_->data(), static_cast<std::int64_t>(peer) * width_ + slot);
  }

  void copy_own_part(const Member& member, void* to, const void* from) const {
    const std::int64_t count = member.rows * member.parts.size(group().self);
    if (count > 0) elements().copy({count}, {to, {1}}, {from, {1}});
  }

  /// Between the larger array and its slots in all sections. Balanced parts take two kernels at most.
  void copy_all_parts(const Member& member, const Array& whole) const {
    if (whole.count() == 0) return;
    member.parts.for_each_run(ranks(), ranks(), [&](std::size_t first, std::int64_t peers) {
      const std::int64_t size = member.parts.size(first);
      const View<void*> slots{section(first, member.slot), {width_, size, 1}};
      const View<void*> parts{elements().advance(whole.data(), member.parts.begin(first)),
                              {size, member.parts.begin(ranks()), 1}};
      const View<void*>& from = gathers() ? slots : parts;
      elements().copy({peers, member.rows, size}, gathers() ? parts : slots, {from.first, from.strides});
    });
  }

  static const Array& result_of(Member& member) {
    if (!member.result) member.result = make_array(member.to);
    return *member.result;
  }

  /// It lets go of the sources, so that their memory is free while the bucket travels.
  Payload pack() {
    if (kind_.collective == Collective::all_reduce) return in_segments();
    if (Member& only = members_[0]; members_.size() == 1 && only.rows == 1) {  // It is flat as it lies.
      const ArrayPtr source = std::move(only.source);
      const Array& result = result_of(only);
      return (gathers() ? Payload::all_gather : Payload::reduce_scatter)(source->data(), result.data(), only.parts)
          .keeping(source->storage)
          .keeping(result.storage);
    }
    const std::size_t self = group().self;
    flat_ = make_storage(elements().allocator, elements().bytes(width_) * ranks());
    if (is_padded_)
      elements().zero(section(gathers() ? self : 0), width_ * (gathers() ? 1 : std::ssize(group().ranks)));
    for (Member& member : members_) {
      const ArrayPtr source = std::move(member.source);
      if (gathers()) {
        copy_own_part(member, section(self, member.slot), source->data());
      } else {
        copy_all_parts(member, *source);
      }
    }
    if (gathers()) return Payload::all_gather(section(self), section(0), {width_}).keeping(flat_);
    return Payload::reduce_scatter(section(0), section(self), {width_}).keeping(flat_);
  }

  Payload in_segments() {
    Payload payload = Payload::all_reduce({});
    for (Member& member : members_) {
      const ArrayPtr source = std::move(member.source);
      if (!member.result && is_unique(source)) member.result = make_array(member.to, source->storage);
      payload.segments.push_back({source->data(), result_of(member).data(), source->count()});
      payload.memory.push_back(source->storage);
      payload.memory.push_back(member.result->storage);
    }
    return payload;
  }

  void unpack(Member& member) const {
    if (gathers()) return copy_all_parts(member, result_of(member));
    copy_own_part(member, result_of(member).data(), section(group().self, member.slot));
  }

  BucketKind kind_;
  Call call_;
  List<Member> members_;
  std::int64_t width_ = 0;  // Of a section.
  bool is_padded_ = false;
  std::shared_ptr<Storage> flat_;
  std::shared_ptr<Request> request_;
};

}  // namespace tessera::detail
