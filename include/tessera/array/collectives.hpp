#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/box_exchange.hpp>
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

  void barrier() { exchange(List<Transfer>(size())); }

  void all_reduce(const Array& in, const Array& out) {
    const Segment whole{in.data(), out.data(), in.count()};
    communicator_->all_reduce(group(), call_, {&whole, 1});
  }

  /// Starts the all-reduce of `input`.
  std::shared_ptr<Request> start(std::shared_ptr<Storage> input) {
    return communicator_->start(group(), call_, std::move(input));
  }

  void broadcast(const Array& in, const Array& out) {
    List<Transfer> transfers(size(), is_root() ? Transfer{in.data(), in.count()} : Transfer{});
    if (!is_root()) transfers[root()] = {.receive = out.data(), .receive_count = out.count()};
    exchange(transfers);
    if (is_root() && out.data() != in.data()) copy_shard(out, in);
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

  /// The ranks' arrays, joined along `axis`.
  template <class = OnDemand>
  ArrayPtr all_gather(const ArrayPtr& mine, int axis) {
    call_.layout = hash_combine(call_.layout, axis);
    const List<Dims> shapes = shapes_for(Arrays(size(), mine));
    List<Link> links(size());
    Box box = Box::whole(shapes[0]);
    for (std::size_t peer = 0; peer < size(); ++peer) {
      box.shape[axis] = shapes[peer][axis];
      require(box.shape == shapes[peer], call_.origin, ": rank ", group().ranks[0], " brings ", shapes[0], " and rank ",
              group().ranks[peer], " brings ", shapes[peer], ", but only axis ", axis, " may differ");
      if (box.shape.product() > 0) links[peer].receive = box;
      box.offset[axis] += box.shape[axis];
    }
    box.shape[axis] = box.offset[axis];
    ArrayPtr whole = make_array(with_shape(like_, box.shape));
    Array part = *mine;
    if (const auto& own = links[self()].receive) part.box = *own;
    for (Link& link : links) link.send = links[self()].receive;
    BoxExchange(part, *whole).run(*communicator_, group(), call_, links);
    return whole;
  }

  /// This rank's balanced part, along `axis`, of the ranks' arrays combined.
  ArrayPtr reduce_scatter(const Array& in, int axis) {
    call_.layout = hash_combine(call_.layout, axis);
    Arrays held;
    const auto buffer = [&](const Dims& shape) -> const Array& {
      return *held.push_back(make_array(with_shape(like_, shape)));
    };
    const Dims own = part_of(in, axis, self()).shape;
    List<Transfer> transfers(size());
    List<const void*> terms(size());
    for (std::size_t peer = 0; peer < size(); ++peer) {
      const Box box = part_of(in, axis, peer);
      const void* dense = in.data_at(box);
      if (!in.is_dense(box)) {
        const Array& packed = buffer(box.shape);
        in.elements().copy(box.shape, {packed.data(), packed.strides}, {dense, in.strides});
        dense = packed.data();
      }
      transfers[peer] = {dense, box.shape.product(), peer == self() ? nullptr : buffer(own).data(), own.product()};
      terms[peer] = peer == self() ? dense : transfers[peer].receive;
    }
    exchange(transfers);
    ArrayPtr result = make_array(with_shape(like_, own));
    in.elements().combine(call_.op, result->data(), terms, result->count());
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
