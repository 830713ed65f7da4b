#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include <tessera/array/distribution.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/elements.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// All that a tensor's type, placement and shape say, as a value.
struct Layout {
  const Elements* elements = nullptr;
  const Dims* order = nullptr;
  Distribution distribution;

  [[nodiscard, gnu::noinline]] Layout with(Distribution other) const { return {elements, order, std::move(other)}; }
  [[nodiscard, gnu::noinline]] Layout with(const Elements& other) const { return {&other, order, distribution}; }
  [[nodiscard, gnu::noinline]] Layout with_sbp(const MeshSbp& sbp) const { return with(distribution.with_sbp(sbp)); }
  [[nodiscard, gnu::noinline]] Layout gradient() const { return with_sbp(gradient_of(distribution.sbp)); }

  /// For layouts of one device and dtype.
  [[nodiscard, gnu::noinline]] bool same_as(const Layout& other) const {
    return (order == other.order || *order == *other.order) && distribution == other.distribution;
  }
};

template <class D, class T, class F>
Layout layout_of(Distribution distribution) {
  return {&elements_of<D, T>, &order_of<F>, std::move(distribution)};
}

/// A tensor below the types and without autograd: a layout, and this rank's dense shard of it.
struct Array {
  Layout layout;
  Box box;
  Dims strides;
  std::shared_ptr<Storage> storage;

  /// Uninitialised, unless it shares `memory`.
  [[gnu::noinline]] explicit Array(Layout&& of, const std::shared_ptr<Storage>& memory = nullptr)
      : layout(std::move(of)),
        box(layout.distribution.own_box()),
        strides(dense_strides(box.shape, *layout.order)),
        storage(memory ? memory : make_storage(elements().allocator, elements().bytes(count()))) {}

  [[nodiscard]] const Elements& elements() const { return *layout.elements; }
  [[nodiscard]] const Distribution& distribution() const { return layout.distribution; }
  [[nodiscard]] const Dims& shape() const { return layout.distribution.shape; }
  [[nodiscard, gnu::noinline]] void* data() const {
    note_use();
    return data_for_caller(storage);
  }
  /// The elements of this rank's shard.
  [[nodiscard, gnu::noinline]] std::int64_t count() const {
    return distribution().has_self() ? box.shape.product() : 0;
  }

  /// Tells a captured step that it depends on this memory.
  void note_use() const {
    if (StepWatch* watch = current<StepWatch>()) [[unlikely]]
      watch->use(storage, elements().device);
  }

  /// Gives the storage a block of its own, if it shares one.
  [[gnu::noinline]] void unshare() const {
    note_use();
    if (!storage->is_shared()) return;
    Storage own(elements().allocator, elements().bytes(count()));
    elements().copy({count()}, {own.data(), {1}}, {data(), {1}});
    storage->swap_memory(own);
  }

  /// Call it before each write in place, and take `data()` afterwards.
  void mark_written() const {
    unshare();
    storage->count_write();
  }

  /// Where `part`, which lies within this rank's box, starts in the shard.
  [[nodiscard, gnu::noinline]] std::int64_t index_of(const Box& part) const {
    return dot(part.offset, strides) - dot(box.offset, strides);
  }
  [[nodiscard, gnu::noinline]] void* data_at(const Box& part) const {
    return elements().advance(data(), index_of(part));
  }

  /// Whether `part` is one run of memory.
  [[nodiscard, gnu::noinline]] bool is_dense(const Box& part) const {
    const Dims packed = dense_strides(part.shape, *layout.order);
    for (int axis = 0; axis < packed.size(); ++axis)
      if (part.shape[axis] > 1 && packed[axis] != strides[axis]) return false;
    return true;
  }
};

using ArrayPtr = Shared<const Array>;

[[gnu::noinline]] inline ArrayPtr make_array(Layout layout, const std::shared_ptr<Storage>& memory) {
  return ArrayPtr::make(std::move(layout), memory);
}

[[gnu::noinline]] inline ArrayPtr make_array(Layout layout) { return ArrayPtr::make(std::move(layout)); }

[[gnu::noinline]] inline ArrayPtr zero_array(Layout layout) {
  ArrayPtr array = make_array(std::move(layout));
  array->elements().zero(array->data(), array->count());
  return array;
}

/// Copies a shard into another of the same local shape, in any format.
[[gnu::noinline]] inline void copy_shard(const Array& to, const Array& from) {
  if (to.count() > 0) to.elements().copy(to.box.shape, {to.data(), to.strides}, {from.data(), from.strides});
}

[[gnu::noinline]] inline ArrayPtr copy_of(const Array& array) {
  ArrayPtr copy = make_array(array.layout);
  copy_shard(*copy, array);
  return copy;
}

/// The same elements under a layout whose shard has as many, in the same order. They are copied only if one of the two
/// arrays is written.
[[gnu::noinline]] inline ArrayPtr lazy_copy(const Array& array, Layout as) {
  array.note_use();
  const std::shared_ptr<Storage> shared = array.storage->share();
  ArrayPtr copy = make_array(std::move(as), shared ? shared : copy_of(array)->storage);
  copy->note_use();
  return copy;
}

/// The row-major position in the global tensor of each element of a shard, counting only the axes `along`.
[[gnu::noinline]] inline View<Counter> positions_of(const Array& array, AxisSet along = ~AxisSet{0}) {
  Dims strides = array.shape();
  std::int64_t stride = 1;
  for (int axis = strides.size() - 1; axis >= 0; --axis) {
    strides[axis] = contains(along, axis) ? stride : 0;
    if (contains(along, axis)) stride *= array.shape()[axis];
  }
  return {{dot(array.box.offset, strides)}, strides};
}

/// Whether nothing else can see the array's memory, so that it may be overwritten.
inline bool is_unique(const ArrayPtr& array) {
  const Storage& storage = *array->storage;
  return array.use_count() == 1 && array->storage.use_count() == 1 && !storage.borrowed() && !storage.is_shared() &&
         !storage.has_packing();
}

/// The sum of two arrays of one layout, in the memory of either if it is free.
[[gnu::noinline]] inline ArrayPtr add_arrays(const ArrayPtr& a, const ArrayPtr& b) {
  ArrayPtr sum = is_unique(a) ? a : (is_unique(b) ? b : make_array(a->layout));
  const std::array<const void*, 2> terms{a->data(), b->data()};
  sum->elements().combine(ReduceOp::sum, sum->data(), terms, sum->count());
  return sum;
}

}  // namespace tessera::detail
