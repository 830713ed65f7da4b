#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/array/piece.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>

namespace tessera::detail {

/// Gives each rank a window on a split array: a block that may reach into other ranks' shards, and past the array's
/// ends. Only the parts that other ranks hold travel, and only those are kept. Gradients take the same way back.
class HaloExchange {
 public:
  /// The indices along an axis that those `outputs` of the result are made from.
  using Reads = FunctionRef<Range(int axis, Range outputs)>;

  /// Fetches the halo. `x` and `result` are split among several ranks along each of the axes `cut`. Along an axis with
  /// a period, the window wraps around by that many indices.
  template <class = OnDemand>
  [[gnu::noinline]] HaloExchange(std::string_view op, const Array& x, const Distribution& result, AxisSet cut,
                                 Reads reads, const Dims& periods)
      : layout_(x.layout),
        own_(x.box),
        cut_(cut),
        periods_(periods),
        call_(conversion_call(Collective::exchange, op, x.layout, result)) {
    const Mesh& mesh = *result.mesh;
    window_ = window_for(result.own_box(), reads);
    Box whole = own_;
    for (int axis = 0; axis < whole.shape.size(); ++axis)
      if (contains(cut, axis)) whole.offset[axis] = 0, whole.shape[axis] = x.shape()[axis];
    for (std::size_t peer = 0; peer < group().size(); ++peer) {
      const Coordinate at = mesh.coordinate_at(mesh.position_of(group().ranks[peer]));
      const Box held = x.distribution().box_at(at), window = window_for(result.box_at(at), reads);
      is_needed_ = is_needed_ || element_count(pieces(window, whole)) > element_count(pieces(window, held));
      for (const std::int64_t offset : window.offset) call_.layout = hash_combine(call_.layout, offset);
      Neighbour neighbour{peer, pieces(window, own_), pieces(window_, held), nullptr};
      if (peer == group().self) {
        kept_ = std::move(neighbour.given);
      } else if (!neighbour.given.empty() || !neighbour.taken.empty()) {
        neighbours_.push_back(std::move(neighbour));
      }
    }
    Buffers arrived = exchange(x, false);
    for (std::size_t i = 0; i < arrived.size(); ++i) neighbours_[i].halo = std::move(arrived[i]);
  }

  [[nodiscard]] const Box& window() const { return window_; }
  [[nodiscard]] bool is_own_shard() const { return window_.offset == own_.offset && window_.shape == own_.shape; }

  /// Fills `window` from the shard that the halo was fetched for.
  [[gnu::noinline]] void assemble(const Array& window, const Array& x) const {
    if (window.count() == 0) return;
    for (const Piece& piece : kept_) copy(piece, at(window, piece.to), in_shard(x, piece));
    for (const Neighbour& neighbour : neighbours_)
      for_each_packed(
          neighbour.taken, neighbour.halo->data(), layout_,
          [&](const Piece& piece, const View<void*>& packed) { copy(piece, at(window, piece.to), packed); });
    for (int axis = 0; axis < periods_.size(); ++axis) {
      if (!contains(cut_, axis) || periods_[axis] != 0) continue;
      const std::int64_t length = window_.shape[axis];
      const auto inside = [&](std::int64_t index) { return std::clamp<std::int64_t>(index, 0, length); };
      clear(window, axis, {0, inside(-window_.offset[axis])});
      clear(window, axis, {inside(layout_.distribution.shape[axis] - window_.offset[axis]), length});
    }
  }

  /// Sums the gradients of all ranks' windows into the shard `dx`. That is `dwindow` itself if `is_own_shard()`.
  template <class = OnDemand>
  [[gnu::noinline]] void return_gradient(const Array& dx, const Array& dwindow) const {
    const Buffers arrived = exchange(dwindow, true);
    if (!is_own_shard()) {
      if (kept_.empty() || kept_[0].from.shape != own_.shape) elements().zero(dx.data(), dx.count());
      if (!kept_.empty()) copy(kept_[0], in_shard(dx, kept_[0]), at(dwindow, kept_[0].to));
      for (std::size_t i = 1; i < kept_.size(); ++i) {  // The window has wrapped around.
        const std::shared_ptr<Storage> term = buffer(kept_[i].from.shape.product());
        copy(kept_[i], dense(term->data(), kept_[i].from.shape), at(dwindow, kept_[i].to));
        add(dx, kept_[i], term->data());
      }
    }
    for (std::size_t i = 0; i < arrived.size(); ++i)
      for_each_packed(neighbours_[i].given, arrived[i]->data(), layout_,
                      [&](const Piece& piece, const View<void*>& packed) { add(dx, piece, packed.first); });
  }

 private:
  using Buffers = List<std::shared_ptr<Storage>>;

  /// A piece's `to` counts from the corner of the window.
  struct Neighbour {
    std::size_t peer;
    List<Piece> given;  ///< Of this rank's shard, for the neighbour's window.
    List<Piece> taken;
    std::shared_ptr<Storage> halo;  ///< What was taken, end to end.
  };

  [[nodiscard]] const Elements& elements() const { return *layout_.elements; }
  [[nodiscard]] const Group& group() const {
    return layout_.distribution.mesh->group(axes_splitting(layout_.distribution.sbp, cut_));
  }

  /// A rank without outputs has an empty window.
  [[nodiscard]] Box window_for(const Box& outputs, Reads reads) const {
    bool has_outputs = true;
    for (int axis = 0; axis < own_.shape.size(); ++axis)
      has_outputs = has_outputs && (!contains(cut_, axis) || outputs.shape[axis] > 0);
    Box window = own_;
    for (int axis = 0; axis < own_.shape.size(); ++axis) {
      if (!contains(cut_, axis)) continue;
      const std::int64_t first = outputs.offset[axis];
      const Range range = has_outputs ? reads(axis, {first, first + outputs.shape[axis]}) : Range{};
      window.offset[axis] = range.begin;
      window.shape[axis] = std::max<std::int64_t>(range.size(), 0);
    }
    return window;
  }

  /// What a window takes from the box `held`.
  template <class = OnDemand>
  [[nodiscard, gnu::noinline]] List<Piece> pieces(const Box& window, const Box& held) const {
    List<Piece> all{{window, Dims::filled(window.shape.size(), 0)}};
    for (int axis = 0; axis < periods_.size(); ++axis) {
      if (!contains(cut_, axis) || periods_[axis] == 0) continue;
      const std::int64_t extent = layout_.distribution.shape[axis], period = periods_[axis];
      for (const Piece& piece : std::exchange(all, {})) {
        for (const auto& [part, shift] : {std::pair{Range{0, extent}, std::int64_t{0}},
                                          {{-period, 0}, period},
                                          {{extent, extent + period}, -period}}) {
          Box slab = piece.from;
          slab.offset[axis] = part.begin, slab.shape[axis] = part.size();
          if (const std::optional<Piece> some = piece.taken_from(slab)) all.push_back(*some).from.offset[axis] += shift;
        }
      }
    }
    List<Piece> found;
    for (const Piece& piece : all)
      if (const std::optional<Piece> some = piece.taken_from(held)) found.push_back(*some);
    return found;
  }

  /// Sends parts of the shard, or going `back` parts of the window. Returns what came from each neighbour.
  [[nodiscard, gnu::noinline]] Buffers exchange(const Array& source, bool back) const {
    Buffers sent, arrived;
    if (!is_needed_) return arrived;
    List<Transfer> transfers(group().size());
    for (const Neighbour& neighbour : neighbours_) {
      const List<Piece>& leaving = back ? neighbour.taken : neighbour.given;
      const std::int64_t expected = element_count(back ? neighbour.given : neighbour.taken);
      const auto read = [&](const Piece& piece) { return back ? at(source, piece.to) : in_shard(source, piece); };
      const bool is_packed = leaving.size() == 1 && source.is_dense(leaving[0].from);
      if (!is_packed)
        for_each_packed(leaving, sent.push_back(buffer(element_count(leaving)))->data(), layout_,
                        [&](const Piece& piece, const View<void*>& packed) { copy(piece, packed, read(piece)); });
      transfers[neighbour.peer] = {is_packed ? read(leaving[0]).first : sent.back()->data(), element_count(leaving),
                                   arrived.push_back(buffer(expected))->data(), expected};
    }
    Call call = call_;
    call.layout = hash_combine(call.layout, back ? 1 : 0);
    communicator_of(*layout_.distribution.mesh, call.origin).exchange(group(), call, transfers);
    return arrived;
  }

  [[nodiscard]] std::shared_ptr<Storage> buffer(std::int64_t count) const {
    return make_storage(elements().allocator, elements().bytes(count));
  }
  [[nodiscard]] View<void*> dense(void* memory, const Dims& shape) const {
    return {memory, dense_strides(shape, *layout_.order)};
  }
  [[nodiscard]] View<void*> at(const Array& array, const Dims& offset) const {
    return {elements().advance(array.data(), dot(offset, array.strides)), array.strides};
  }
  [[nodiscard]] View<void*> in_shard(const Array& shard, const Piece& piece) const {
    Dims offset = piece.from.offset;
    for (int axis = 0; axis < offset.size(); ++axis) offset[axis] -= own_.offset[axis];
    return at(shard, offset);
  }

  void copy(const Piece& piece, const View<void*>& to, const View<void*>& from) const {
    elements().copy(piece.from.shape, to, {from.first, from.strides});
  }

  /// Devices add only flat arrays, so `term` is packed.
  void add(const Array& shard, const Piece& piece, const void* term) const {
    const std::int64_t size = piece.from.shape.product();
    const View<void*> place = in_shard(shard, piece);
    const std::shared_ptr<Storage> spare = shard.is_dense(piece.from) ? nullptr : buffer(size);
    const View<void*> sum = spare ? dense(spare->data(), piece.from.shape) : place;
    if (spare) copy(piece, sum, place);
    elements().combine(ReduceOp::sum, sum.first, std::array<const void*, 2>{sum.first, term}, size);
    if (spare) copy(piece, place, sum);
  }

  void clear(const Array& window, int axis, Range range) const {
    if (range.size() == 0) return;
    Piece slab{Box::whole(window_.shape), Dims::filled(window_.shape.size(), 0)};
    slab.from.shape[axis] = range.size();
    slab.to[axis] = range.begin;
    const std::shared_ptr<Storage> zeros = buffer(slab.from.shape.product());
    elements().zero(zeros->data(), slab.from.shape.product());
    copy(slab, at(window, slab.to), dense(zeros->data(), slab.from.shape));
  }

  Layout layout_;
  Box own_;
  Box window_;
  AxisSet cut_;
  Dims periods_;
  Call call_;
  bool is_needed_ = false;  // By any rank. If not, the ranks do not meet.
  List<Piece> kept_;
  List<Neighbour> neighbours_;
};

}  // namespace tessera::detail
