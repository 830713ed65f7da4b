#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/loops/taps.hpp>
#include <tessera/op/shard.hpp>

// How the host resamples: one axis at a time, so that taps add up where they would multiply, and in blocks of a fixed
// length, which compilers vectorise.

namespace tessera::detail {

/// From dense [outer, inputs, inner] to [outer, outputs, inner].
template <class In, class Out>
struct ResampleAxis {
  using W = Wide<In>;
  static constexpr std::int64_t joint_lines = 8;

  const In* x;
  Out* y;
  TapsView<W> taps;
  std::int64_t outer;
  std::int64_t inputs;
  std::int64_t outputs;
  std::int64_t inner;

  template <class D>
  void run() const {
    if (inner >= 4) return D::for_each(outer * outputs, *this, inner);
    D::for_each(ceil_div(outer, joint_lines), *this, joint_lines * std::max(inputs, outputs) * inner);
  }

  void operator()(std::int64_t call) const {
    if (inner >= 16) return row<16>(call);
    if (inner >= 4) return row<4>(call);
    const std::int64_t first = call * joint_lines;
    if (first + joint_lines <= outer) return lines(first, std::make_index_sequence<joint_lines>());
    for (std::int64_t line = first; line < outer; ++line) lines(line, std::index_sequence<0>());
  }

 private:
  /// The last block overlaps the one before.
  template <std::int64_t Lanes>
  void row(std::int64_t index) const {
    const std::int64_t output = index % outputs;
    const In* from = x + index / outputs * inputs * inner;
    for (std::int64_t next = 0; next < inner; next += Lanes) {
      const std::int64_t i = std::min(next, inner - Lanes);
      sum(from + i, 1, y + index * inner + i, 1, output, std::make_index_sequence<Lanes>());
    }
  }

  /// Where rows are too short for a block, several lines share the work of finding the taps.
  template <std::size_t... Lane>
  void lines(std::int64_t first, std::index_sequence<Lane...> lanes) const {
    for (std::int64_t i = 0; i < inner; ++i)
      for (std::int64_t output = 0; output < outputs; ++output)
        sum(x + first * inputs * inner + i, inputs * inner, y + (first * outputs + output) * inner + i, outputs * inner,
            output, lanes);
  }

  template <std::size_t... Lane>
  [[gnu::always_inline]] void sum(const In* from, std::int64_t from_step, Out* to, std::int64_t to_step,
                                  std::int64_t output, std::index_sequence<Lane...> /*lanes*/) const {
    std::array<W, sizeof...(Lane)> sums{};
    for (std::int64_t tap = taps.starts[output]; tap < taps.starts[output + 1]; ++tap) {
      const W weight = taps.weights[tap];
      const In* read = from + taps.inputs[tap] * inner;
      ((std::get<Lane>(sums) += weight * widen(read[std::int64_t{Lane} * from_step])), ...);
    }
    ((to[std::int64_t{Lane} * to_step] = convert<Out>(std::get<Lane>(sums))), ...);
  }
};

/// Applies `taps[i]` along axis `first_axis + i` of `x`, which is not empty and lies in `order`. The innermost axis is
/// the slow one, so it goes where the data is smallest. Values between the passes are not rounded to `T`.
template <class D, class T>
void resample_by_axis(T* y, const T* x, Dims shape, const Dims& order, int first_axis,
                      std::span<const Taps<Wide<T>>> taps) {
  using W = Wide<T>;
  const auto taps_of = [&](std::int64_t axis) -> const Taps<W>& {
    return taps[static_cast<std::size_t>(axis - first_axis)];
  };
  Dims axes;
  double growth = 1;  // By all but the innermost.
  for (const std::int64_t axis : order) {
    if (axis < first_axis || axis >= first_axis + std::ssize(taps)) continue;
    axes.push_back(axis);
    if (axes.size() < std::ssize(taps))
      growth *= static_cast<double>(taps_of(axis).outputs()) / static_cast<double>(shape[axis]);
  }
  Shard<D, W, Contiguous<1>> between;
  for (int i = 0; i < axes.size(); ++i) {
    const std::int64_t axis = axes[growth > 1 ? axes.size() - 1 - i : i];
    const std::int64_t inner = dense_strides(shape, order)[axis];
    const std::int64_t inputs = std::exchange(shape[axis], taps_of(axis).outputs());
    const auto pass = [&]<class In, class Out>(const In* from, Out* to) {
      const std::int64_t outer = shape.product() / (shape[axis] * inner);
      ResampleAxis<In, Out>{from, to, view_of(taps_of(axis)), outer, inputs, shape[axis], inner}.template run<D>();
    };
    const auto from = between;
    if (i + 1 == axes.size()) return from ? pass(from.data(), y) : pass(x, y);
    between = Shard<D, W, Contiguous<1>>::empty({shape.product()});
    from ? pass(from.data(), between.data()) : pass(x, between.data());
  }
}

}  // namespace tessera::detail
