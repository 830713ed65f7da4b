#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/rows.hpp>
#include <tessera/device/softmax.hpp>

namespace tessera::detail {

/// A row's largest value and its sum of exp(x - largest), in one pass. A NaN shows in the sum.
template <class T>
struct RowExponentials {
  using W = Wide<T>;
  static constexpr W lowest = Combine<ReduceOp::max, W>::identity;

  W largest = lowest;
  W total;

  TESSERA_DEVICE RowExponentials(ThreadBlock block, const RowPart<T>& part, int group, const T* x) {
    CompensatedSum<W> sum;
    const auto raise_to = [&](W value) {
      if (value > largest) sum.scale(std::exp(largest - value)), largest = value;
    };
    part.for_each(
        [&](std::int64_t /*at*/, const auto& values) {
          W most = lowest;
          TESSERA_UNROLL
          for (std::size_t i = 0; i < values.size(); ++i) most = std::fmax(most, values[i]);
          raise_to(most);
          const W shift = largest == lowest ? 0 : largest;
          sum.add(each_lane([&](W value) { return std::exp(value - shift); }, values));
        },
        x);
    raise_to(block.reduce(largest, [](W a, W b) { return std::fmax(a, b); }, group));
    total = block.sum(sum.value(), group);
  }
};

template <class T, class Also>
struct MeasureRows {
  static constexpr int threads = RowGroups::most_threads;
  RowGroups groups;
  const T* x;
  Wide<T>* largest;
  Wide<T>* total;
  Also also;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const RowPart<T> part(block, groups, block.index());
    const RowExponentials<T> row(block, part, groups.group, x);
    if (!part.leads()) return;
    largest[part.row()] = row.largest, total[part.row()] = row.total;
    also(part.row());
  }
};

template <class Kernels, class T>
struct SoftmaxOfRows {
  static constexpr int threads = RowGroups::most_threads;
  RowGroups groups;
  const T* x;
  T* y;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const RowPart<T> part(block, groups, block.index());
    const RowExponentials<T> row(block, part, groups.group, x);
    const Wide<T> scale = typename Kernels::Scale{}(row.total);
    const auto output = [&](Wide<T> value) { return typename Kernels::Output{}(value, row.largest, scale); };
    part.for_each([&](std::int64_t at, const auto& values) { store_vector(y + at, each_lane(output, values)); }, x);
  }
};

template <class Kernels, class T>
struct SoftmaxGradientOfRows {
  static constexpr int threads = RowGroups::most_threads;
  RowGroups groups;
  const T* dy;
  const T* y;
  T* dx;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    using W = Wide<T>;
    const RowPart<T> part(block, groups, block.index());
    CompensatedSum<W> terms;
    part.for_each([&](std::int64_t /*at*/, const auto& slopes,
                      const auto& values) { terms.add(each_lane(typename Kernels::Term{}, slopes, values)); },
                  dy, y);
    const W sum = block.sum(terms.value(), groups.group);
    const auto gradient = [&](W slope, W value) { return typename Kernels::Gradient{}(slope, value, sum); };
    part.for_each([&](std::int64_t at, const auto& slopes,
                      const auto& values) { store_vector(dx + at, each_lane(gradient, slopes, values)); },
                  dy, y);
  }
};

template <class Slopes, class T>
struct LossGradientOfRows {
  static constexpr int threads = RowGroups::most_threads;
  RowGroups groups;
  const T* x;
  T* dx;
  Slopes slopes;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const RowPart<T> part(block, groups, block.index());
    const RowSlope<Wide<T>> row = slopes(part.row());
    part.for_each(
        [&](std::int64_t at, auto values) {
          const auto gap = static_cast<std::uint64_t>(part.start() + row.column - at);
          const unsigned label = gap < values.size() ? static_cast<unsigned>(gap) : ~0U;
          TESSERA_UNROLL
          for (unsigned i = 0; i < values.size(); ++i)
            values[i] = (std::exp(values[i] - row.largest) * row.gain - row.spread) - (i == label ? row.hit : 0);
          store_vector(dx + at, values);
        },
        x);
  }
};

/// Each is one launch, with 16-byte accesses even where the width is odd, as GPT-2's vocabulary is.
template <>
struct SoftmaxRows<Cuda> {
  static constexpr bool exists = true;

  /// A row has one block, so a few very long ones would leave the GPU idle.
  static bool suits(std::int64_t rows, std::int64_t width) {
    return rows > 0 && width > 0 && (width <= 1 << 18 || rows >= gpu_properties().multiprocessors);
  }

  template <class Kernels, FloatDtype T>
  static void forward(std::int64_t rows, std::int64_t width, const T* x, T* y) {
    const RowGroups groups = group_rows<T>(rows, width, x, y);
    launch_blocks(groups.grid(), SoftmaxOfRows<Kernels, T>{groups, x, y});
  }

  template <class Kernels, FloatDtype T>
  static void backward(std::int64_t rows, std::int64_t width, const T* dy, const T* y, T* dx) {
    const RowGroups groups = group_rows<T>(rows, width, dy, y, dx);
    launch_blocks(groups.grid(), SoftmaxGradientOfRows<Kernels, T>{groups, dy, y, dx});
  }

  template <FloatDtype T, class Also>
  static void measure(std::int64_t rows, std::int64_t width, const T* x, Wide<T>* largest, Wide<T>* total,
                      const Also& also) {
    const RowGroups groups = group_rows<T>(rows, width, x);
    launch_blocks(groups.grid(), MeasureRows<T, Also>{groups, x, largest, total, also});
  }

  template <class Slopes, FloatDtype T>
  static void loss_gradient(std::int64_t rows, std::int64_t width, const Slopes& slopes, const T* x, T* dx) {
    const RowGroups groups = group_rows<T>(rows, width, x, dx);
    launch_blocks(groups.grid(), LossGradientOfRows<Slopes, T>{groups, x, dx, slopes});
  }
};

}  // namespace tessera::detail
