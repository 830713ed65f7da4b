#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <tessera/device/loops/prefetch.hpp>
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

/// A call goes along one line.
template <class Step, bool ByVector>
struct ScatterLine {
  Step step;
  Destinations<ByVector> where;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t outer = call / where.inner, j = call % where.inner;
    for (std::int64_t n = 0; n < where.length; ++n) {
      const std::int64_t i = Step::runs_backward ? where.length - 1 - n : n,
                         at = where.index[where.in_index(outer, i, j)];
      if (where.holds(at)) step.template run<1>(where.target(outer, at, j), where.source(outer, i, j));
    }
  }
};

/// On the host, a call goes along one of `bundles` of neighbouring lines. `ByVector`, whole slices move at once, so it
/// takes those that go to one of as many parts of the target. It sets `missed` if an index is not held.
template <class Step, bool ByVector>
struct ScatterBundle {
  static constexpr std::int64_t lanes = 4;
  static constexpr std::int64_t next = Step::runs_backward ? -1 : 1;
  Step step;
  Destinations<ByVector> where;
  std::atomic<bool>* missed;
  std::int64_t bundles = ceil_div(where.inner, ByVector ? 128 : 256);

  [[gnu::noinline]] void operator()(std::int64_t call) const {
    const std::int64_t outer = call / bundles, bundle = call % bundles;
    bool all_held = true;
    if (where.inner == 1) {
      all_held = along_line(step, where, outer);
    } else if constexpr (ByVector) {
      all_held = by_slices(step, where, outer, balanced_part(where.held, bundles, bundle));
    } else {
      all_held = across_lines(step, where, outer, balanced_part({0, where.inner}, bundles, bundle));
    }
    if (!all_held) missed->store(true, std::memory_order_relaxed);
  }

 private:
  // These take copies, which the stores cannot alias.

  static bool along_line(const Step each, const Destinations<ByVector> own, std::int64_t outer) {
    const std::int64_t to = own.target(outer, 0, 0), from = own.source(outer, 0, 0), places = own.held.size();
    const std::int64_t* index = own.index + own.in_index(outer, 0, 0);
    bool all_held = true;
    const auto put = [&](std::int64_t i) {
      if constexpr (ByVector) {  // One long line, whose places lie all over the target.
        const std::int64_t later = index[std::clamp<std::int64_t>(i + 32 * next, 0, own.length - 1)];
        prefetch(each.target, to + (own.holds(later) ? later : 0));
      }
      if (const std::int64_t at = index[i]; own.holds(at)) [[likely]] {
        each.template run<1>(to + at, from + i);
      } else {
        all_held = false;
      }
    };
    std::int64_t i = Step::runs_backward ? own.length - 1 : 0, left = own.length;
    for (; left >= 4; left -= 4, i += 4 * next) {
      // The next line's places are met in no order that the processor could foresee.
      if (i < places) prefetch<2>(each.target, to + own.held.end + i);
      put(i), put(i + next), put(i + 2 * next), put(i + 3 * next);
    }
    for (; left > 0; --left, i += next) put(i);
    return all_held;
  }

  static bool by_slices(const Step each, const Destinations<ByVector> own, std::int64_t outer, Range places) {
    bool all_held = true;
    for (std::int64_t left = own.length, i = Step::runs_backward ? left - 1 : 0; left > 0; --left, i += next) {
      const std::int64_t at = own.index[i];
      all_held &= own.holds(at);
      if (at < places.begin || at >= places.end) continue;
      const std::int64_t to = own.target(outer, at, 0), from = own.source(outer, i, 0);
      std::int64_t j = 0;
      for (; j + lanes <= own.inner; j += lanes) each.template run<lanes>(to + j, from + j);
      for (; j < own.inner; ++j) each.template run<1>(to + j, from + j);
    }
    return all_held;
  }

  static bool across_lines(const Step each, const Destinations<ByVector> own, std::int64_t outer, Range lines) {
    const std::int64_t to = own.target(outer, 0, 0);
    bool all_held = true;
    for (std::int64_t left = own.length, i = Step::runs_backward ? left - 1 : 0; left > 0; --left, i += next) {
      const std::int64_t from = own.source(outer, i, 0);
      for (std::int64_t j = lines.begin; j < lines.end; ++j) {
        if (const std::int64_t at = own.index[from + j]; own.holds(at)) [[likely]] {
          each.template run<1>(to + at * own.inner + j, from + j);
        } else {
          all_held = false;
        }
      }
    }
    return all_held;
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

/// Runs `step` by one loop for each line. `target` and `source` give only the shapes. True means that the host has
/// seen every index to be one that this rank holds.
template <class Step, class X, class Index>
bool scatter_in_order(const Step& step, const X& target, const X& source, const Index& index, int axis) {
  using D = typename X::Device;
  constexpr bool by_vector = Index::axes == 1;
  if (source.size() == 0) return false;
  const Destinations<by_vector> where(index.data(), target, source, axis);
  const std::int64_t lines = source.size() / where.length;
  if constexpr (loops_freely<D>) {
    std::atomic<bool> missed = false;
    const ScatterBundle<Step, by_vector> kernel{step, where, &missed};
    D::for_each(lines / where.inner * kernel.bundles, kernel, where.length * where.inner / kernel.bundles);
    return !missed;
  } else {
    D::for_each(lines, ScatterLine<Step, by_vector>{step, where}, where.length);
    return false;
  }
}

/// The same for lines of any length. The sorted way also rounds a sum of 16-bit values only once.
template <class Step, class X, class Index>
bool scatter_by(const Step& step, const X& target, const X& source, const Index& index, int axis) {
  using D = typename X::Device;
  constexpr bool by_vector = Index::axes == 1;
  if constexpr (loops_freely<D> && !(Step::adds && Narrow<typename X::Dtype>)) {
    return scatter_in_order(step, target, source, index, axis);
  } else {
    if (source.size() == 0) return false;
    Index order = Index::empty(index.shape());
    sort_positions(order, index, by_vector ? 0 : axis, false);
    D::for_each(source.size(),
                ScatterSorted<Step, by_vector>{step, {index.data(), target, source, axis}, order.data()});
    return false;
  }
}

/// Puts or adds the elements of `source` where `index` says along `axis` of `y`, if this rank holds that place. It
/// returns what `scatter_in_order` does.
template <bool Adds, class X, class Index>
bool scatter_into(X& y, const X& source, const Index& index, int axis) {
  using T = typename X::Dtype;
  return scatter_by(PutStep<T, T, Adds>{y.data(), source.data()}, y, source, index, axis);
}

/// The gradients after `scatter_into<false>`. `dx` may be a shard by itself, since `dy` says where it lies.
template <class X, class Index>
void take_back(X& dx, X& dsource, const X& dy, const Index& index, int axis) {
  copy_into(dx, dy);
  zero(dsource);
  scatter_by(TakeBackStep<typename X::Dtype>{dx.data(), dsource.data()}, dy, dsource, index, axis);
}

}  // namespace tessera::detail
