#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/parallel/buckets/bucket.hpp>
#include <tessera/sbp/route.hpp>

// The one builder of buckets: data parallelism, ZeRO-1 and ZeRO-3 all hand it arrays and the layouts that they want.

namespace tessera::detail {

/// An array on a mesh with this rank, and a layout for it on the same mesh and in the same format.
struct BucketItem {
  ArrayPtr array;
  Layout to;
  bool keeps_width = false;  ///< See `Call::keeps_width`.
  ArrayPtr into{};           ///< Has the layout `to` and takes the result, if it is not null.
  std::size_t place = 0;     ///< Tells arrays of one size apart, where ranks compare their calls.
};

/// A bucket is closed once it has this many bytes, except that ZeRO-3's is a block of the model.
inline constexpr std::size_t bucket_capacity = std::size_t{1} << 25U;

/// The bytes of the mean shard, which all ranks reckon alike.
inline std::size_t mean_shard_bytes(const Layout& layout) {
  const Distribution& where = layout.distribution;
  return layout.elements->bytes(where.shape.product() / where.mesh->size_along(axes_splitting(where.sbp, ~AxisSet{0})));
}

/// `convert_array` for several arrays. Those whose routes have the same next step take it in one bucket.
template <class = OnDemand>
class BucketedConversions {
 public:
  BucketedConversions() = default;
  BucketedConversions(List<BucketItem> items, std::string_view origin) : items_(std::move(items)), origin_(origin) {}

  /// Lets the first step go on beside the rank's other work.
  void start() {
    fill_buckets();
    for (Filled& each : filled_) each.bucket.start();
  }

  /// The results, in the items' order. It needs no `start`, and leaves this empty.
  List<ArrayPtr> finish() {
    if (filled_.empty()) fill_buckets();
    for (; !filled_.empty(); fill_buckets()) {
      for (Filled& each : std::exchange(filled_, {})) {
        const std::size_t* index = each.items.begin();
        for (ArrayPtr& result : each.bucket.finish()) items_[*index++].array = std::move(result);
      }
    }
    List<ArrayPtr> results;
    for (BucketItem& item : std::exchange(items_, {})) {
      if (item.into && item.into != item.array) copy_shard(*item.into, *item.array);
      results.push_back(std::move(item.into ? item.into : item.array));
    }
    return results;
  }

 private:
  struct Filled {
    Bucket<> bucket;
    List<std::size_t> items{};
    bool is_open = true;
  };

  struct Step {
    Collective collective;
    AxisSet along;
    Layout to;
  };

  /// Sums that end whole are taken last, when the shard is smallest, and along all their mesh axes at once.
  static Step next_step(const Layout& from, const Layout& to) {
    const Distribution& now = from.distribution;
    Distribution goal = to.distribution;
    const AxisSet summed = partial_axes(now.sbp) & broadcast_axes(goal.sbp);
    for (int k = 0; k < goal.sbp.mesh_axes; ++k)
      if (contains(summed, k)) goal.sbp[k] = sbp::partial_sum;
    if (now == goal) return {Collective::all_reduce, summed, to};
    const Route route = find_route(now.sbp, goal.sbp);
    if (route.steps == 0 || !boundaries_allow(route, now, goal)) return {Collective::exchange, 0, to};
    const int k = *route.begin();
    MeshSbp sbp = now.sbp;
    sbp[k] = goal.sbp[k];
    Layout next = from.with_sbp(sbp);
    if (sbp[k].is_split() && !goal.balanced(sbp[k].axis))
      next.distribution.set_boundaries(sbp[k].axis, goal.boundaries(sbp[k].axis));
    return {collective_between(now.sbp[k], sbp[k]), axis_bit(k), std::move(next)};
  }

  /// On the host, packing an array with large parts takes longer than a collective of its own takes to start.
  static bool travels_alone(const Layout& from, const Step& step) {
    constexpr std::size_t large_part = std::size_t{1} << 18U;
    return from.elements->device == Cpu::name && step.collective != Collective::all_reduce &&
           std::min(mean_shard_bytes(from), mean_shard_bytes(step.to)) >= large_part;
  }

  /// Takes the steps that no bucket can, and puts each unfinished array into the bucket of its next.
  void fill_buckets() {
    for (std::size_t i = 0; i < items_.size(); ++i) {
      BucketItem& item = items_[i];
      while (item.array && item.array->distribution() != item.to.distribution) {
        Step step = next_step(item.array->layout, item.to);
        const Mesh& mesh = *item.to.distribution.mesh;
        if (step.collective != Collective::all_gather && step.collective != Collective::reduce_scatter &&
            step.collective != Collective::all_reduce) {
          item.array = convert_array(std::move(item.array), step.to, origin_);
        } else if (mesh.size_along(step.along) == 1) {
          item.array = make_array(std::move(step.to), item.array->storage);
        } else {
          const bool is_last = step.to.distribution == item.to.distribution;
          const BucketKind kind{step.collective, &mesh, step.along, item.to.elements,
                                item.keeps_width && step.collective != Collective::all_gather};
          Filled& filled = travels_alone(item.array->layout, step) ? filled_.push_back({{kind, origin_}, {}, false})
                                                                   : bucket_for(kind);
          filled.items.push_back(i);
          filled.bucket.add(std::move(item.array), std::move(step.to), is_last ? item.into : nullptr, item.place);
        }
      }
    }
  }

  Filled& bucket_for(const BucketKind& kind) {
    for (Filled& each : filled_)
      if (each.is_open && each.bucket.kind() == kind) return each;
    return filled_.push_back({Bucket<>(kind, origin_)});
  }

  List<BucketItem> items_;  // The array of one that is in a bucket is null.
  std::string_view origin_;
  List<Filled> filled_;
};

/// The same for any number of arrays on any meshes, in buckets of bounded size. A GPU packs one while the one before
/// travels.
template <class = OnDemand>
List<ArrayPtr> convert_in_buckets(List<BucketItem> items, std::string_view origin) {
  struct Batch {
    BucketedConversions<> conversions;
    List<std::size_t> places;
  };
  List<ArrayPtr> results(items.size());
  const auto finish = [&](Batch batch) {
    const std::size_t* place = batch.places.begin();
    for (ArrayPtr& result : batch.conversions.finish()) results[*place++] = std::move(result);
  };
  Batch travelling;
  for (std::size_t first = 0; first < items.size(); ++first) {
    if (!items[first].array) continue;
    const Mesh* mesh = items[first].to.distribution.mesh.get();
    const bool is_on_host = items[first].to.elements->device == Cpu::name;
    Batch batch;
    List<BucketItem> taken;
    for (std::size_t i = first, bytes = 0; i < items.size() && bytes < bucket_capacity; ++i) {
      if (!items[i].array || items[i].to.distribution.mesh.get() != mesh) continue;
      bytes += std::max(mean_shard_bytes(items[i].array->layout), mean_shard_bytes(items[i].to));
      taken.push_back(std::move(items[i]));
      batch.places.push_back(i);
    }
    batch.conversions = {std::move(taken), origin};
    if (!is_on_host) {
      batch.conversions.start();
      std::swap(batch, travelling);
    }
    finish(std::move(batch));
  }
  finish(std::move(travelling));
  return results;
}

}  // namespace tessera::detail
