#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/ops/detail/sorting.hpp>
#include <tessera/tensor/op.hpp>

// Writing elements to the places that an index names. One call handles all that go to one place, in the order of the
// index. So nothing needs atomics, the last value wins, and sums repeat bit for bit.

namespace tessera::detail {

/// A source [outer, length, inner] whose elements go to a target [outer, held, inner]. The index lies like the source,
/// or `ByVector` has one number for each slice.
template <bool ByVector>
struct Destinations {
  const std::int64_t* index;
  std::int64_t length;
  std::int64_t inner;
  Range held;  ///< This rank's part of the target's axis.

  template <class X>
  Destinations(const std::int64_t* index, const X& target, const X& source, int axis)
      : index(index),
        length(source.shape()[axis]),
        inner(source.strides()[axis]),
        held{target.offset()[axis], target.offset()[axis] + target.shape()[axis]} {}

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t source(std::int64_t outer, std::int64_t i, std::int64_t j) const {
    return (outer * length + i) * inner + j;
  }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t in_index(std::int64_t outer, std::int64_t i, std::int64_t j) const {
    return ByVector ? i : source(outer, i, j);
  }
  [[nodiscard]] TESSERA_HOST_DEVICE bool holds(std::int64_t at) const {
    return static_cast<std::uint64_t>(at) - static_cast<std::uint64_t>(held.begin) <
           static_cast<std::uint64_t>(held.end - held.begin);
  }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t target(std::int64_t outer, std::int64_t at, std::int64_t j) const {
    return (outer * (held.end - held.begin) + at - held.begin) * inner + j;
  }

  void compare(const auto& note) const { note(index, length, inner, held); }
};

// A step handles `N` neighbouring elements, from offset `to` of the target and `from` of the source on.

template <class Out, class In, bool Adds>
struct PutStep {
  static constexpr bool adds = Adds;
  static constexpr bool runs_backward = false;
  Out* target;
  const In* source;

  template <std::size_t N>
  TESSERA_HOST_DEVICE void run(std::int64_t to, std::int64_t from) const {
    std::array<Wide<Out>, N> values;
    for (std::size_t lane = 0; lane < N; ++lane) {
      values[lane] = widen((source + from)[lane]);
      if constexpr (Adds) values[lane] = convert<Wide<Out>>(widen((target + to)[lane]) + values[lane]);
    }
    for (std::size_t lane = 0; lane < N; ++lane) (target + to)[lane] = convert<Out>(values[lane]);
  }
};

/// The backward of overwriting: the gradient goes to the value that was written last, and to no other.
template <class T>
struct TakeBackStep {
  static constexpr bool adds = false;
  static constexpr bool runs_backward = true;
  T* target;
  T* source;

  template <std::size_t N>
  TESSERA_HOST_DEVICE void run(std::int64_t to, std::int64_t from) const {
    for (std::size_t lane = 0; lane < N; ++lane) {
      (source + from)[lane] = (target + to)[lane];
      (target + to)[lane] = convert<T>(0);
    }
  }
};

/// A call goes along `width` neighbouring lines.
template <class Step, bool ByVector>
struct ScatterLines {
  static constexpr std::int64_t lanes = 16;
  Step step;
  Destinations<ByVector> where;
  std::int64_t width;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const Destinations<ByVector> own = where;  // Copies, which the stores cannot alias.
    const Step each = step;
    const std::int64_t bundles = ceil_div(own.inner, width), outer = call / bundles, begin = call % bundles * width;
    const std::int64_t count = own.inner - begin < width ? own.inner - begin : width;
    const std::int64_t to = own.target(outer, 0, begin), from = own.source(outer, 0, begin);
    const std::int64_t* index = own.index + own.in_index(outer, 0, begin);
    const std::int64_t first = Step::runs_backward ? own.length - 1 : 0, next = Step::runs_backward ? -1 : 1;
    if (own.inner == 1) {
      for (std::int64_t n = 0, i = first; n < own.length; ++n, i += next)
        if (const std::int64_t at = index[i]; own.holds(at)) each.template run<1>(to + at, from + i);
      return;
    }
    for (std::int64_t n = 0, i = first; n < own.length; ++n, i += next) {
      std::int64_t j = 0;
      if constexpr (ByVector) {
        const std::int64_t at = index[i];
        if (!own.holds(at)) continue;
        for (; j + lanes <= count; j += lanes)
          each.template run<lanes>(to + at * own.inner + j, from + i * own.inner + j);
      }
      for (; j < count; ++j)
        if (const std::int64_t at = index[ByVector ? i : i * own.inner + j]; own.holds(at))
          each.template run<1>(to + at * own.inner + j, from + i * own.inner + j);
    }
  }
};

/// A call looks at one element in the order of the sorted index, and acts if it is the last for its place.
template <class Step, bool ByVector>
struct ScatterSorted {
  Step step;
  Destinations<ByVector> where;
  const std::int64_t* order;  ///< Lies like the index, and holds each line's positions by rising index.

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t j = call % where.inner, slice = call / where.inner;
    const std::int64_t last = slice % where.length, outer = slice / where.length;
    const auto position = [&](std::int64_t rank) { return order[where.in_index(outer, rank, j)]; };
    const auto index = [&](std::int64_t rank) { return where.index[where.in_index(outer, position(rank), j)]; };
    const std::int64_t at = index(last);
    if (!where.holds(at) || (last + 1 < where.length && index(last + 1) == at)) return;
    const std::int64_t to = where.target(outer, at, j);
    if constexpr (Step::adds) {
      auto sum = widen(step.target[to]);
      std::int64_t rank = last;
      while (rank > 0 && index(rank - 1) == at) --rank;
      for (; rank <= last; ++rank)
        sum = convert<decltype(sum)>(sum + widen(step.source[where.source(outer, position(rank), j)]));
      step.target[to] = sum;
    } else {
      step.template run<1>(to, where.source(outer, position(last), j));
    }
  }
};

/// Runs `step` by one loop for each line. `target` and `source` give only the shapes.
template <class Step, class X, class Index>
void scatter_in_order(const Step& step, const X& target, const X& source, const Index& index, int axis) {
  using D = typename X::Device;
  if (source.size() == 0) return;
  const Destinations<Index::axes == 1> where(index.data(), target, source, axis);
  const std::int64_t width = loops_freely<D> ? (where.inner < 256 ? where.inner : 256) : 1;
  D::for_each(source.size() / where.length / where.inner * ceil_div(where.inner, width), ScatterLines < Step,
              Index::axes == 1 > {step, where, width}, where.length * width);
}

/// The same for lines of any length. The sorted way also rounds a sum of 16-bit values only once.
template <class Step, class X, class Index>
void scatter_by(const Step& step, const X& target, const X& source, const Index& index, int axis) {
  using D = typename X::Device;
  if constexpr (loops_freely<D> && !(Step::adds && Narrow<typename X::Dtype>)) {
    scatter_in_order(step, target, source, index, axis);
  } else if (source.size() > 0) {
    Index order = Index::empty(index.shape());
    sort_positions(order, index, Index::axes == 1 ? 0 : axis, false);
    D::for_each(source.size(), ScatterSorted < Step,
                Index::axes == 1 > {step, {index.data(), target, source, axis}, order.data()});
  }
}

/// Puts or adds the elements of `source` where `index` says along `axis` of `y`, if this rank holds that place.
template <bool Adds, class X, class Index>
void scatter_into(X& y, const X& source, const Index& index, int axis) {
  using T = typename X::Dtype;
  scatter_by(PutStep<T, T, Adds>{y.data(), source.data()}, y, source, index, axis);
}

/// The gradients after `scatter_into<false>`. `dx` may be a shard by itself, since `dy` says where it lies.
template <class X, class Index>
void take_back(X& dx, X& dsource, const X& dy, const Index& index, int axis) {
  copy_into(dx, dy);
  zero(dsource);
  scatter_by(TakeBackStep<typename X::Dtype>{dx.data(), dsource.data()}, dy, dsource, index, axis);
}

}  // namespace tessera::detail
