#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <utility>

#include <tessera/device/loops/lines.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/tensor/op.hpp>

// What the ops that pick elements along an axis share.

namespace tessera::detail {

/// Whether one call of a kernel may go along a line of any length.
template <class D>
inline constexpr bool loops_freely = D::longest_loop == std::numeric_limits<std::int64_t>::max();

/// How many of the first `count` indices `holds` for, which is true up to some index and false from there on.
template <class Predicate>
TESSERA_HOST_DEVICE std::int64_t count_leading(std::int64_t count, const Predicate& holds) {
  std::int64_t low = 0;
  for (; count > 1; count -= count / 2) low += static_cast<std::int64_t>(holds(low + count / 2 - 1)) * (count / 2);
  return count == 1 ? low + static_cast<std::int64_t>(holds(low)) : 0;
}

/// `held` is this rank's range of the axis.
template <class T>
struct PickElement {
  const T* x;
  std::int64_t stride;
  Range held;

  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t line, std::int64_t index) const {
    return index >= held.begin && index < held.end ? widen(x[line + (index - held.begin) * stride]) : Wide<T>{};
  }
};

/// Each element of `y` is the one of `x` that `index`, an operand of the shape of `y`, names along `axis`.
template <class X, class Index>
void pick(X& y, const X& x, int axis, const Index& index) {
  Dims others = x.strides();
  const Range held{x.offset()[axis], x.offset()[axis] + x.shape()[axis]};
  const PickElement<typename X::Dtype> kernel{x.data(), std::exchange(others[axis], 0), held};
  map_elements(kernel, y, offsets<typename X::Device>(y.shape(), others), index);
}

/// The gradient of a pick gathers by sorted indices, so that repeated ones need no atomics and add in a fixed order.
struct SortedPicks {
  const std::int64_t* index;
  const std::int64_t* order;  ///< Lies like `index`, and holds each line's positions by rising index.
  Lines lines;

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t position(std::int64_t line, std::int64_t rank) const {
    return order[line + rank * lines.stride];
  }

  /// How many indices of the line that starts at `line` are below `bound`.
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t line, std::int64_t bound) const {
    return count_leading(lines.length,
                         [&](std::int64_t rank) { return index[line + position(line, rank) * lines.stride] < bound; });
  }
};

template <class T>
struct SumPicks {
  const T* dy;
  std::int64_t stride;
  SortedPicks picks;

  /// Sums the line of `dy` that starts at `at` over the sorted picks from `begin` to `end`.
  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t at, std::int64_t begin, std::int64_t end,
                                         std::int64_t line = 0) const {
    Wide<T> sum = 0;
    for (std::int64_t rank = begin; rank < end; ++rank) sum += widen(dy[at + picks.position(line, rank) * stride]);
    return sum;
  }

  /// For an index that lies like `dy`: sums over the picks of `wanted`.
  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t at, std::int64_t wanted) const {
    return (*this)(at, picks(at, wanted), picks(at, wanted + 1), at);
  }
};

/// Picking along the axis `picked` of an operand with `axes` axes, by an index whose axes line up with the operand's or
/// which is a vector. Where that axis itself is split, each rank picks what it holds and leaves zeros elsewhere.
template <class T>
constexpr Signatures<2> picking_signatures(int axes, int picked, bool index_is_vector) {
  using sbp::split, sbp::broadcast, sbp::partial_sum;
  Signatures<2> list;
  for (int axis = 0; axis < axes; ++axis)
    if (axis != picked) list.add({split(axis), index_is_vector ? broadcast : split(axis)}, split(axis));
  list.add({broadcast, split(index_is_vector ? 0 : picked)}, split(picked));
  if (Summable<T>) list.add({split(picked), broadcast}, partial_sum).add({partial_sum, broadcast}, partial_sum);
  return list;
}

/// Orders numbers as if they were unsigned, so that the largest is a negative one if there is any. It is its own
/// inverse.
struct FlipSign {
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t index) const {
    return index ^ std::numeric_limits<std::int64_t>::min();
  }
};

/// The largest `FlipSign` in each block of indices. Four chains keep a processor busy, and stay in its registers.
struct WorstOfBlock {
  static constexpr std::int64_t block = 1 << 12;
  const std::int64_t* indices;
  std::int64_t count;

  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t begin) const {
    const std::int64_t end = begin + block < count ? begin + block : count;
    const auto worse = [&](std::uint64_t known, std::int64_t at) {
      const auto index = static_cast<std::uint64_t>(indices[at]);
      return index > known ? index : known;
    };
    std::uint64_t a = 0, b = 0, c = 0, d = 0;
    for (; begin + 4 <= end; begin += 4)
      a = worse(a, begin), b = worse(b, begin + 1), c = worse(c, begin + 2), d = worse(d, begin + 3);
    for (; begin < end; ++begin) a = worse(a, begin);
    a = a > b ? a : b;
    c = c > d ? c : d;
    return FlipSign{}(static_cast<std::int64_t>(a > c ? a : c));
  }
};

/// Writes the largest `FlipSign` of `indices` to the scalar `worst`.
template <class Out, class Index>
void find_worst_index(Out&& worst, const Index& indices) {
  using D = typename Index::Device;
  if constexpr (loops_freely<D>) {
    reduce_elements<ReduceOp::max>(WorstOfBlock{indices.data(), indices.size()}, worst,
                                   offsets<D>({ceil_div(indices.size(), WorstOfBlock::block)}, {WorstOfBlock::block}));
  } else {
    reduce_elements<ReduceOp::max>(FlipSign{}, worst, indices);
  }
}

/// `op` must be a static text.
template <class Index>
void check_indices(std::string_view op, const Index& indices, int axis, const Dims& shape) {
  if (indices.size() == 0) return;
  const DeferredCheck<typename Index::Device, std::int64_t> worst;
  find_worst_index(worst[0], indices);
  worst.check([=](const std::int64_t* found) {
    const std::int64_t index = FlipSign{}(*found);
    require(index >= 0 && index < shape[axis], op, ": index ", index, " is out of range for axis ", axis, " of ", shape,
            ". Give 0 or more, and less than ", shape[axis]);
  });
}

/// An operand that can be read while `target` is written in place: itself, or a copy if it is the target's memory.
template <class X, class Target>
X unaliased(const X& operand, const Target& target) {
  return array_of(operand).storage == array_of(target).storage ? clone(operand) : operand;
}

}  // namespace tessera::detail
