#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/event.hpp>
#include <tessera/core/list.hpp>
#include <tessera/op/several_results.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/tensor/op.hpp>

// Ops that cut a tensor into copies of its parts. Each lies as a `slice` would, but backward makes one pass for all.

namespace tessera {
namespace detail {

/// It works below the types, since the number of results is known only at run time.
template <class D>
class Splitting final : public Pullback {
 public:
  /// `sizes` add up to the extent of `axis`.
  static List<VariablePtr> of(std::string_view op, const Variable& x, int axis, std::span<const std::int64_t> sizes) {
    const ScopedEvent event("op", op);
    const Array& whole = *x.array;
    if (whole.distribution().mesh) communicator_of(*whole.distribution().mesh, op);
    whole.storage->check_set(op);
    List<ArrayPtr> arrays;
    std::int64_t start = 0;
    for (const std::int64_t size : sizes) {
      arrays.push_back(make_array(whole.layout.with(cut(whole.distribution(), axis, start, size))));
      start += size;
    }
    copy(whole, arrays, axis, /*joins=*/false);
    Shared<ResultGradients> gradients;
    if (x.is_recorded()) gradients = Shared<ResultGradients>::make(arrays);
    PullbackPtr pullback(gradients ? new Splitting(whole.layout.gradient(), axis, gradients) : nullptr);
    const NodePtr node = record_result(op, x.array, x, std::move(pullback))->node;
    List<VariablePtr> parts;
    for (const ArrayPtr& array : arrays) parts.push_back(record_one_result(node, gradients, parts.size(), array));
    return parts;
  }

  void run(ArrayPtr /*none*/, std::span<ArrayPtr> operand_gradients) override {
    operand_gradients[0] = make_array(layout_);
    copy(*operand_gradients[0], gradients_->take(), axis_, /*joins=*/true);
  }

 private:
  Splitting(Layout layout, int axis, Shared<ResultGradients> gradients)
      : layout_(std::move(layout)), axis_(axis), gradients_(std::move(gradients)) {}

  static Distribution cut(const Distribution& whole, int along, std::int64_t start, std::int64_t size) {
    Distribution part(whole.shape, whole.mesh, whole.sbp);
    part.shape[along] = size;
    part.descend_from(whole);
    for (int axis = 0; axis < part.shape.size(); ++axis) {
      if (whole.splitting(axis) == 0 || (axis != along && whole.balanced(axis))) continue;
      Boundaries cuts = whole.boundaries(axis);
      if (axis == along)
        for (std::int64_t& each : cuts) each = std::clamp<std::int64_t>(each - start, 0, size);
      part.set_boundaries(axis, std::move(cuts));
    }
    return part;
  }

  /// In memory, each row of the whole is a row of each part in turn. A CPU takes as many rows at a time as its caches
  /// hold, since it fetches the neighbouring parts along with a narrow one.
  static void copy(const Array& whole, const List<ArrayPtr>& parts, int axis, bool joins) {
    if (whole.count() == 0) return;
    const Elements& elements = whole.elements();
    const std::int64_t width = whole.box.shape[axis] * whole.strides[axis], rows = whole.count() / width;
    const std::int64_t block = D::asynchronous ? rows : ceil_div(std::ssize(parts) << 11, width);
    void* const start = whole.data();
    List<void*> starts;
    for (const ArrayPtr& part : parts) starts.push_back(part->data());
    const auto copy_block = [&](std::int64_t index) {
      const std::int64_t row = index * block;
      void* place = elements.advance(start, row * width);
      for (std::size_t i = 0; i < parts.size(); ++i) {
        const std::int64_t own_width = parts[i]->count() / rows;
        const View<void*> in_whole{place, {width, 1}},
            in_part{elements.advance(starts[i], row * own_width), {own_width, 1}};
        const View<void*>& from = joins ? in_part : in_whole;
        elements.copy({std::min(block, rows - row), own_width}, joins ? in_whole : in_part, {from.first, from.strides});
        place = elements.advance(place, own_width);
      }
    };
    if constexpr (D::asynchronous) {
      copy_block(0);
    } else {
      D::for_each(ceil_div(rows, block), copy_block, block * width);
    }
  }

  Layout layout_;
  int axis_;
  Shared<ResultGradients> gradients_;
};

template <int Axis, class X>
std::vector<X> parts_of(std::string_view op, const X& x, std::span<const std::int64_t> sizes) {
  std::vector<X> parts;
  parts.reserve(sizes.size());
  for (const VariablePtr& part : Splitting<typename X::Device>::of(op, *variable_of(x), axis_of<Axis, X::axes>, sizes))
    parts.emplace_back(part);
  return parts;
}

/// `count` sizes, all `size` but for the last, which is what is left of `extent`.
inline List<std::int64_t> equal_sizes(std::int64_t extent, std::int64_t size, std::int64_t count) {
  List<std::int64_t> sizes(static_cast<std::size_t>(count), size);
  if (count > 0) sizes.back() = extent - (count - 1) * size;
  return sizes;
}

template <std::size_t Count, class X>
std::array<X, Count> exactly(std::string_view op, const Dims& shape, int axis, const std::vector<X>& parts) {
  require(parts.size() == Count, op, ": axis ", axis, " of ", shape, " gives ", parts.size(), " parts, not ", Count);
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return std::array<X, Count>{parts[I]...};
  }(std::make_index_sequence<Count>{});
}

}  // namespace detail

/// The parts of `x` along `Axis` that have the given `sizes`.
template <int Axis, AnyTensor X>
std::vector<X> split(const X& x, const std::vector<std::int64_t>& sizes) {
  std::int64_t left = x.shape()[Axis];
  for (const std::int64_t size : sizes) left = size >= 0 && size <= left ? left - size : -1;
  if (left != 0)
    kit::fail("split: the sizes ", kit::list_text(sizes), " do not fit axis ", Axis, " of ", x.shape(),
              ". Give sizes of 0 or more that add up to ", x.shape()[Axis]);
  return detail::parts_of<Axis>("split", x, sizes);
}

/// Parts of `size` along `Axis`. The last may be shorter.
template <int Axis, AnyTensor X>
std::vector<X> split(const X& x, std::int64_t size) {
  const std::int64_t extent = x.shape()[Axis];
  require(size > 0 || (size == 0 && extent == 0), "split: the size is ", size, ". Give 1 or more");
  return detail::parts_of<Axis>("split", x,
                                detail::equal_sizes(extent, size, extent > 0 ? (extent - 1) / size + 1 : 1));
}

/// At most `chunks` parts of equal size along `Axis`, of which the last may be shorter.
template <int Axis, AnyTensor X>
std::vector<X> chunk(const X& x, std::int64_t chunks) {
  require(chunks > 0, "chunk: the number of chunks is ", chunks, ". Give 1 or more");
  const std::int64_t extent = x.shape()[Axis], size = extent > 0 ? (extent - 1) / chunks + 1 : 0;
  return detail::parts_of<Axis>("chunk", x,
                                detail::equal_sizes(extent, size, size > 0 ? kit::ceil_div(extent, size) : chunks));
}

/// Exactly `Chunks` of them, as in `auto [gate, up] = chunk<-1, 2>(x)`.
template <int Axis, std::size_t Chunks, AnyTensor X>
std::array<X, Chunks> chunk(const X& x) {
  return detail::exactly<Chunks>("chunk", x.shape(), Axis, chunk<Axis>(x, Chunks));
}

/// The slices of `x` along `Axis`, each without that axis.
template <int Axis, AnyTensor X>
std::vector<OpResult<detail::Squeeze<X, Axis>, X>> unbind(const X& x) {
  const std::int64_t extent = x.shape()[Axis];
  std::vector<OpResult<detail::Squeeze<X, Axis>, X>> slices;
  slices.reserve(static_cast<std::size_t>(extent));
  for (const X& part : detail::parts_of<Axis>("unbind", x, detail::equal_sizes(extent, 1, extent)))
    slices.push_back(squeeze<Axis>(part));
  return slices;
}

/// Exactly `Count` of them, as in `auto [q, k, v] = unbind<2, 3>(x)`.
template <int Axis, std::size_t Count, AnyTensor X>
std::array<OpResult<detail::Squeeze<X, Axis>, X>, Count> unbind(const X& x) {
  return detail::exactly<Count>("unbind", x.shape(), Axis, unbind<Axis>(x));
}

}  // namespace tessera
