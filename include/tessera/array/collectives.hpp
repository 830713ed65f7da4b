#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/flat_parts.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/device/cpu/policy.hpp>

// The collectives on local tensors, below the types.

namespace tessera::detail {

/// A call on local tensors of the given layout.
inline Call local_call(Collective kind, std::string_view origin, const Layout& layout, ReduceOp op = ReduceOp::sum) {
  const DtypeId dtype = layout.elements->dtype;
  require(op != ReduceOp::mean || is_summable(dtype), origin, ": the mean of ", dtype,
          " would overflow. Use cast<float>(x) first");
  Call call{kind, origin, layout.elements, layout.distribution.shape, op};
  for (const std::int64_t axis : *layout.order) call.layout = hash_combine(call.layout, axis);
  return call;
}

inline Layout with_shape(const Layout& like, const Dims& shape) { return like.with({shape, nullptr, Local::value}); }

/// One collective among the ranks of a placement. A list has an entry for each of them, null where nothing travels.
class LocalCollective {
 public:
  using Arrays = List<ArrayPtr>;

  LocalCollective(Collective kind, std::string_view origin, const Mesh& mesh, Layout like, ReduceOp op = ReduceOp::sum)
      : communicator_(&communicator_of(mesh, origin)),
        mesh_(&mesh),
        like_(std::move(like)),
        call_(local_call(kind, origin, like_, op)) {
    require(mesh.has_self(), origin, ": this rank is not among ", mesh,
            ". Call it only where placement.contains(world.rank())");
  }

  [[nodiscard]] std::size_t size() const { return group().size(); }
  [[nodiscard]] bool is_root() const { return communicator_->rank() == call_.root; }

  LocalCollective& with_root(int root) {
    require(mesh_->position_of(root) >= 0, call_.origin, ": the root, rank ", root, ", is not among ", *mesh_);
    call_.root = root;
    return *this;
  }

  void barrier() { exchange({}); }

  void all_reduce(const Array& in, const Array& out) {
    const Segment whole{in.data(), out.data(), in.count()};
    communicator_->all_reduce(group(), call_, {&whole, 1});
  }

  /// Starts the all-reduce of `values`, in place.
  std::shared_ptr<Request> start(std::shared_ptr<Storage> values) {
    const Segment whole{values->data(), values->data(), call_.shape.product()};
    return communicator_->start(group(), call_, Payload::all_reduce({&whole, 1}).keeping(std::move(values)));
  }

  void broadcast(const Array& in, const Array& out) {
    communicator_->run(group(), call_, Payload::broadcast(in.data(), out.data(), out.count(), root()));
  }

  /// Sends `parts[i]` to the i-th rank and returns what each sent here. The shapes travel first, so they are free.
  template <class = OnDemand>
  Arrays all_to_all(const Arrays& parts) {
    require(parts.size() == size(), call_.origin, ": ", parts.size(), " tensors for ", size(),
            " ranks. Pass one for each rank of the placement");
    Arrays arrived = arrays_for(parts);
    List<Transfer> transfers(size());
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (parts[peer]) transfers[peer] = {parts[peer]->data(), parts[peer]->count()};
      if (arrived[peer]) transfers[peer].receive = arrived[peer]->data();
      if (arrived[peer]) transfers[peer].receive_count = arrived[peer]->count();
    }
    exchange(transfers);
    if (parts[self()]) copy_shard(*arrived[self()], *parts[self()]);
    return arrived;
  }

  template <class = OnDemand>
  Arrays gather(const ArrayPtr& part) {
    Arrays parts(size());
    parts[root()] = part;
    return all_to_all(parts);
  }

  template <class = OnDemand>
  ArrayPtr scatter(const Arrays& parts) {
    return all_to_all(is_root() ? parts : Arrays(size()))[root()];
  }

  /// Every rank's array.
  template <class = OnDemand>
  Arrays all_gather(const ArrayPtr& mine) {
    // A GPU sends to all peers in one launch, where copies out of a flat buffer would take one each.
    if (size() <= small_group || like_.elements->device != Cpu::name) return all_to_all(Arrays(size(), mine));
    Arrays arrived = arrays_for(Arrays(size(), mine));
    List<std::int64_t> cuts{0};
    for (const ArrayPtr& each : arrived) cuts.push_back(cuts.back() + each->count());
    const Elements& elements = *like_.elements;
    const Storage flat(elements.allocator, elements.bytes(cuts.back()));
    communicator_->run(group(), call_, Payload::all_gather(mine->data(), flat.data(), Parts::cut_at(cuts)));
    for (std::size_t peer = 0; peer < size(); ++peer)
      elements.copy({arrived[peer]->count()}, {arrived[peer]->data(), {1}},
                    {elements.advance(flat.data(), cuts[peer]), {1}});
    return arrived;
  }

  /// The ranks' arrays, joined along `axis`.
  template <class = OnDemand>
  ArrayPtr all_gather(const ArrayPtr& mine, int axis) {
    call_.layout = hash_combine(call_.layout, axis);
    const List<Dims> shapes = shapes_for(Arrays(size(), mine));
    List<std::int64_t> cuts{0};
    Dims shape = shapes[0];
    for (std::size_t peer = 0; peer < size(); ++peer) {
      shape[axis] = shapes[peer][axis];
      require(shape == shapes[peer], call_.origin, ": rank ", group().ranks[0], " brings ", shapes[0], " and rank ",
              group().ranks[peer], " brings ", shapes[peer], ", but only axis ", axis, " may differ");
      cuts.push_back(cuts.back() + shape[axis]);
    }
    shape[axis] = cuts.back();
    ArrayPtr whole = make_array(with_shape(like_, shape));
    all_gather_parts(*communicator_, group(), call_, *mine, {*whole, axis, std::move(cuts)});
    return whole;
  }

  /// This rank's balanced part, along `axis`, of the ranks' arrays combined.
  ArrayPtr reduce_scatter(const Array& in, int axis) {
    call_.layout = hash_combine(call_.layout, axis);
    List<std::int64_t> cuts{0};
    for (std::size_t peer = 0; peer < size(); ++peer) cuts.push_back(cuts.back() + part_of(in, axis, peer).shape[axis]);
    ArrayPtr result = make_array(with_shape(like_, part_of(in, axis, self()).shape));
    reduce_scatter_parts(*communicator_, group(), call_, {in, axis, std::move(cuts)}, *result);
    return result;
  }

  /// Null except on the root. Each rank combines a share first, so that the root holds one array, not one per rank.
  ArrayPtr reduce(const Array& in) {
    static constexpr Dims one_axis{0};
    like_ = {like_.elements, &one_axis, {{in.count()}, nullptr, Local::value}};
    const Array flat(Layout(like_), in.storage);
    const ArrayPtr share = reduce_scatter(flat, 0);
    List<Transfer> transfers(size());
    transfers[root()] = {share->data(), share->count()};
    ArrayPtr result = is_root() ? make_array(in.layout) : nullptr;
    for (std::size_t peer = 0; result && peer < size(); ++peer) {
      const Box box = part_of(flat, 0, peer);
      transfers[peer] = {nullptr, 0, in.elements().advance(result->data(), box.offset[0]), box.shape[0]};
    }
    exchange(transfers);
    if (result) in.elements().copy(share->shape(), {transfers[self()].receive, {1}}, {share->data(), {1}});
    return result;
  }

 private:
  [[nodiscard]] const Group& group() const { return mesh_->group(); }
  [[nodiscard]] std::size_t self() const { return group().self; }
  [[nodiscard]] std::size_t root() const { return static_cast<std::size_t>(mesh_->position_of(call_.root)); }

  void exchange(const List<Transfer>& transfers) { communicator_->exchange(group(), call_, transfers); }

  [[nodiscard]] Box part_of(const Array& array, int axis, std::size_t peer) const {
    const Range range = balanced_part({0, array.shape()[axis]}, mesh_->size(), static_cast<std::int64_t>(peer));
    Box box = array.box;
    box.offset[axis] = range.begin;
    box.shape[axis] = range.size();
    return box;
  }

  /// Tells each rank the shape of its part, and returns the shapes of the parts for this one.
  template <class = OnDemand>
  List<Dims> shapes_for(const Arrays& parts) {
    const int axes = like_.order->size();
    call_.shape = Dims::filled(axes, any_extent);
    Call call = call_.carried_by(elements_of<Cpu, std::int64_t>);
    call.kind = Collective::metadata;
    List<Dims> shapes(size(), Dims::filled(axes, 0));
    if (call_.kind == Collective::all_gather) {
      List<std::int64_t> extents(size() * static_cast<std::size_t>(axes));
      communicator_->all_gather(group(), call, parts[0]->shape().begin(), extents.data(), axes);
      for (std::int64_t i = 0; i < std::ssize(extents); ++i)
        shapes[static_cast<std::size_t>(i / axes)][i % axes] = extents[static_cast<std::size_t>(i)];
      return shapes;
    }
    List<Transfer> transfers(size());
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (parts[peer]) transfers[peer] = {parts[peer]->shape().begin(), axes};
      if (sends_here(peer))
        transfers[peer] = {transfers[peer].send, transfers[peer].send_count, &shapes[peer][0], axes};
    }
    communicator_->exchange(group(), call, transfers);
    if (parts[self()]) shapes[self()] = parts[self()]->shape();
    return shapes;
  }

  template <class = OnDemand>
  Arrays arrays_for(const Arrays& parts) {
    const List<Dims> shapes = shapes_for(parts);
    Arrays arrays(size());
    for (std::size_t peer = 0; peer < size(); ++peer)
      if (sends_here(peer)) arrays[peer] = make_array(with_shape(like_, shapes[peer]));
    return arrays;
  }

  [[nodiscard]] bool sends_here(std::size_t peer) const {
    if (call_.kind == Collective::gather) return is_root();
    return call_.kind != Collective::scatter || peer == root();
  }

  Communicator* communicator_;
  const Mesh* mesh_;
  Layout like_;
  Call call_;
};

}  // namespace tessera::detail
