#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/array/piece.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/op/implicit_communication.hpp>

// For ops that put blocks of one tensor at other places of another, as `roll` does. Only what changes rank is sent.

namespace tessera::detail {

/// The pieces of one call, which must not overlap in the target. It moves them along `axes` only: along the others,
/// source and target are cut alike.
class Pieces {
 public:
  Pieces(std::string_view op, AxisSet axes) : op_(op), axes_(axes) {}

  void add(const Piece& piece) { list_.push_back(piece); }

  [[nodiscard]] Pieces inverse() const {
    Pieces back(op_, axes_);
    for (const Piece& piece : list_) back.add(piece.inverse());
    return back;
  }

  /// What no piece covers stays as it is. All ranks among which both split `axes` call it.
  template <class = OnDemand>
  [[gnu::noinline]] void move(const Array& target, const Array& source) const {
    const MeshSbp& sbp = source.distribution().sbp;
    const AxisSet along = axes_splitting(sbp, axes_) & axes_splitting(target.distribution().sbp, axes_);
    if (along != 0) exchange(target, source, source.distribution().mesh->group(along));
    for (const Piece& piece : between(source.box, target.box).list_)
      source.elements().copy(piece.from.shape, {target.data_at(piece.landing()), target.strides}, read(source, piece));
  }

 private:
  [[nodiscard]] Pieces between(const Box& source, const Box& target) const {
    Pieces found(op_, axes_);
    for (const Piece& piece : list_) {
      const std::optional<Piece> sent = piece.taken_from(source);
      if (const auto received = sent ? sent->inverse().taken_from(target) : sent) found.add(received->inverse());
    }
    return found;
  }

  static View<const void*> read(const Array& source, const Piece& piece) {
    Box first = piece.from;
    Dims strides = source.strides;
    for (int axis = 0; axis < strides.size(); ++axis) {
      if (!contains(piece.reversed, axis)) continue;
      first.offset[axis] += first.shape[axis] - 1;
      strides[axis] = -strides[axis];
    }
    return {source.data_at(first), strides};
  }

  template <class = OnDemand>
  void exchange(const Array& target, const Array& source, const Group& group) const {
    check_reduction_allowed(op_, source.distribution().sbp, axes_);
    const Mesh& mesh = *source.distribution().mesh;
    const Elements& elements = source.elements();
    const auto box_of = [&](const Array& array, std::size_t peer) {
      return array.distribution().box_at(mesh.coordinate_at(mesh.position_of(group.ranks[peer])));
    };
    List<std::shared_ptr<Storage>> buffers;
    const auto buffer_for = [&](std::int64_t count) {
      return count > 0 ? buffers.push_back(make_storage(elements.allocator, elements.bytes(count)))->data() : nullptr;
    };

    List<Transfer> transfers(group.size());
    for (std::size_t peer = 0; peer < group.size(); ++peer) {
      if (peer == group.self) continue;
      const Pieces sent = between(source.box, box_of(target, peer));
      void* message = buffer_for(element_count(sent.list_));
      for_each_packed(sent.list_, message, target.layout, [&](const Piece& piece, const View<void*>& packed) {
        elements.copy(piece.from.shape, packed, read(source, piece));
      });
      const std::int64_t expected = element_count(between(box_of(source, peer), target.box).list_);
      transfers[peer] = {message, element_count(sent.list_), buffer_for(expected), expected};
    }

    Call call = conversion_call(Collective::exchange, op_, source.layout, target.distribution());
    for (const Piece& piece : list_)
      for (const std::int64_t offset : piece.to) call.layout = hash_combine(call.layout, offset);
    communicator_of(mesh, op_).exchange(group, call, transfers);

    for (std::size_t peer = 0; peer < group.size(); ++peer) {
      if (peer == group.self) continue;
      for_each_packed(between(box_of(source, peer), target.box).list_, transfers[peer].receive, target.layout,
                      [&](const Piece& piece, const View<void*>& packed) {
                        elements.copy(piece.from.shape, {target.data_at(piece.landing()), target.strides},
                                      {packed.first, packed.strides});
                      });
    }
  }

  std::string_view op_;
  AxisSet axes_;
  List<Piece> list_;
};

}  // namespace tessera::detail
