#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/comm/payload.hpp>
#include <tessera/core/list.hpp>

// The collectives that cut or join shards along an axis.

namespace tessera::detail {

/// A shard that is cut along one axis into a part for each rank of a group, seen as a buffer in which the parts lie end
/// to end. That is the shard's own memory if the axis is outermost. Otherwise a few strided copies go between the two,
/// however many the ranks.
class FlatParts {
 public:
  /// `cuts` are the indices along `axis` where the parts begin, and then its extent.
  [[gnu::noinline]] FlatParts(const Array& shard, int axis, List<std::int64_t> cuts)
      : shard_(&shard), ranks_(cuts.size() - 1) {
    std::int64_t inner = 1;
    std::int64_t* side = &outer_;
    for (const std::int64_t each : *shard.layout.order) {
      if (each == axis) side = &inner;
      if (each != axis) *side *= shard.box.shape[each];
    }
    row_ = cuts.back() * inner;
    for (std::int64_t& cut : cuts) cut *= outer_ * inner;
    parts_ = Parts::cut_at(std::move(cuts));
    if (outer_ > 1 && ranks_ > 1) buffer_ = make_storage(elements().allocator, elements().bytes(shard.count()));
  }

  [[nodiscard]] const Parts& parts() const { return parts_; }
  [[nodiscard]] void* data() const { return buffer_ ? buffer_->data() : shard_->data(); }
  [[nodiscard]] bool is_separate() const { return buffer_ != nullptr; }

  ///@{
  /// Copies the parts, but not the one that is `skipped`, from the shard to the buffer or back.
  void pack(std::size_t skipped) const { copy(skipped, true); }
  void unpack(std::size_t skipped) const { copy(skipped, false); }
  ///@}

  /// Copies one part from dense memory straight into the shard.
  void place(std::size_t part, const void* from) const {
    const std::int64_t width = width_of(part);
    if (width > 0) elements().copy({outer_, width}, {in_shard(part), {row_, 1}}, {from, {width, 1}});
  }

 private:
  [[nodiscard]] const Elements& elements() const { return shard_->elements(); }
  [[nodiscard]] std::int64_t width_of(std::size_t part) const { return outer_ > 0 ? parts_.size(part) / outer_ : 0; }
  [[nodiscard]] void* in_shard(std::size_t part) const {
    return elements().advance(shard_->data(), parts_.begin(part) / outer_);
  }

  [[gnu::noinline]] void copy(std::size_t skipped, bool packs) const {
    if (!buffer_) return;
    parts_.for_each_run(ranks_, skipped, [&](std::size_t first, std::int64_t count) {
      const std::int64_t width = width_of(first);
      const View<void*> spread{in_shard(first), {width, row_, 1}};
      const View<void*> flat{elements().advance(buffer_->data(), parts_.begin(first)), {outer_ * width, width, 1}};
      const View<void*>& from = packs ? spread : flat;
      elements().copy({count, outer_, width}, packs ? flat : spread, {from.first, from.strides});
    });
  }

  const Array* shard_;
  std::size_t ranks_;
  std::int64_t outer_ = 1;  // The shard is a matrix of `outer_` rows, and a part is some of its columns.
  std::int64_t row_ = 0;
  Parts parts_;
  std::shared_ptr<Storage> buffer_;
};

/// Fills `whole` with the ranks' `part`s.
[[gnu::noinline]] inline void all_gather_parts(Communicator& communicator, const Group& group, const Call& call,
                                               const Array& part, const FlatParts& whole) {
  Payload payload = Payload::all_gather(part.data(), whole.data(), whole.parts());
  payload.needs_own_part = !whole.is_separate();
  communicator.run(group, call, std::move(payload));
  whole.unpack(group.self);
  if (whole.is_separate()) whole.place(group.self, part.data());
}

/// Fills `part` with this rank's part of the ranks' `whole`s combined.
[[gnu::noinline]] inline void reduce_scatter_parts(Communicator& communicator, const Group& group, const Call& call,
                                                   const FlatParts& whole, const Array& part) {
  whole.pack(group.size());
  communicator.run(group, call, Payload::reduce_scatter(whole.data(), part.data(), whole.parts()));
}

}  // namespace tessera::detail
