#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/packs.hpp>
#include <tessera/device/cuda/roi_align_weights.hpp>
#include <tessera/device/divisor.hpp>
#include <tessera/device/roi_align.hpp>
#include <tessera/device/storage.hpp>

namespace tessera::detail {

/// Images in either format, `Width` channels to a thread. Threads follow the order of memory.
template <class T, std::size_t Width>
struct PackedImages {
  T* data;
  bool channels_last;
  Divisor packs;
  Divisor height;
  Divisor width;

  struct Place {
    std::int64_t image;
    std::int64_t pack;
    std::int64_t row;
    std::int64_t column;
  };

  [[nodiscard]] TESSERA_HOST_DEVICE Place place_of(std::int64_t thread) const {
    const Divisor::Result inner = channels_last ? packs.divide(thread) : Divisor::Result{thread, 0};
    const Divisor::Result column = width.divide(inner.quotient);
    const Divisor::Result row = height.divide(column.quotient);
    const Divisor::Result outer =
        channels_last ? Divisor::Result{row.quotient, inner.remainder} : packs.divide(row.quotient);
    return {outer.quotient, outer.remainder, row.remainder, column.remainder};
  }

  TESSERA_HOST_DEVICE void add_to(std::array<Wide<std::remove_const_t<T>>, Width>& sum, const Place& at,
                                  Wide<std::remove_const_t<T>> weight) const {
    WidePack<std::remove_const_t<T>, Width> values;
    if (channels_last) {
      values = load_pack<Width>(data, pack_at(at));
    } else {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane) values.lanes[lane] = data[element_at(at, lane)];
    }
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) sum[lane] += weight * widen(values.lanes[lane]);
  }

  TESSERA_HOST_DEVICE void store(const Place& at, const std::array<Wide<T>, Width>& values) const {
    if (channels_last) return store_pack(data, pack_at(at), values);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) data[element_at(at, lane)] = convert<T>(values[lane]);
  }

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t pack_at(const Place& at) const {
    return ((at.image * height.value() + at.row) * width.value() + at.column) * packs.value() + at.pack;
  }

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t element_at(const Place& at, std::size_t lane) const {
    const std::int64_t plane = (at.image * packs.value() + at.pack) * std::int64_t{Width} + static_cast<int>(lane);
    return (plane * height.value() + at.row) * width.value() + at.column;
  }
};

template <class T, std::size_t Width>
struct PoolBin {
  BoxTables<Wide<T>> tables;
  PackedImages<const T, Width> x;
  PackedImages<T, Width> y;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const auto bin = y.place_of(thread);
    const std::int64_t image = tables.images[bin.image];
    const std::int64_t bin_row = bin.image * tables.rows.bins + bin.row;
    const std::int64_t bin_column = bin.image * tables.columns.bins + bin.column;
    const Range rows = tables.rows.spans[bin_row];
    const Range columns = tables.columns.spans[bin_column];
    std::array<Wide<T>, Width> sum{};
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const Wide<T> row_weight = tables.rows.weights[bin_row * tables.rows.extent + row];
      if (row_weight == 0) continue;
      for (std::int64_t column = columns.begin; column < columns.end; ++column) {
        const Wide<T> weight = tables.columns.weights[bin_column * tables.columns.extent + column];
        if (weight != 0) x.add_to(sum, {image, bin.pack, row, column}, row_weight * weight);
      }
    }
    y.store(bin, sum);
  }
};

/// A pixel gathers from the boxes that read both its row and its column, in their order.
template <class T, std::size_t Width>
struct GatherBins {
  BoxTables<Wide<T>> tables;
  std::int64_t words;
  const std::uint32_t* row_readers;
  const std::uint32_t* column_readers;
  PackedImages<const T, Width> dy;
  PackedImages<T, Width> dx;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const auto pixel = dx.place_of(thread);
    const std::uint32_t* of_row = row_readers + (pixel.image * tables.rows.extent + pixel.row) * words;
    const std::uint32_t* of_column = column_readers + pixel.column * words;
    std::array<Wide<T>, Width> sum{};
    for (std::int64_t word = 0; word < words; ++word) {
      for (std::uint32_t boxes = of_row[word] & of_column[word]; boxes != 0; boxes &= boxes - 1) {
        const std::int64_t box = word * 32 + lowest_bit(boxes);
        for (std::int64_t row = 0; row < tables.rows.bins; ++row) {
          const Wide<T> row_weight = tables.rows.weight(box * tables.rows.bins + row, pixel.row);
          if (row_weight == 0) continue;
          for (std::int64_t column = 0; column < tables.columns.bins; ++column) {
            const Wide<T> weight = tables.columns.weight(box * tables.columns.bins + column, pixel.column);
            if (weight != 0) dy.add_to(sum, {box, pixel.pack, row, column}, row_weight * weight);
          }
        }
      }
    }
    dx.store(pixel, sum);
  }

  /// By its exponent as a `float`: `std::countr_zero` is for the host only.
  TESSERA_HOST_DEVICE static int lowest_bit(std::uint32_t bits) {
    return (std::bit_cast<std::int32_t>(static_cast<float>(bits & ~(bits - 1))) >> 23) - 127;
  }
};

/// Both directions are gathers, so there are no atomics and results repeat whatever the options.
template <>
struct RoiAlign<Cuda> {
  template <class W>
  struct Plan : RoiAlignShape {
    Scratch<Cuda, std::int64_t> box_images{boxes};
    Scratch<Cuda, Range> spans{boxes * (bin_rows + bin_columns)};
    Scratch<Cuda, W> weights{boxes * (bin_rows * height + bin_columns * width)};
    BoxTables<W> tables{box_images.data(),
                        {bin_rows, height, spans.data(), weights.data()},
                        {bin_columns, width, spans.data() + boxes* bin_rows, weights.data() + boxes* bin_rows* height}};

    template <FloatDtype Coordinate>
    Plan(const RoiAlignShape& shape, const Coordinate* rows) : RoiAlignShape(shape) {
      Cuda::for_each(boxes * (bin_rows + bin_columns), WeighBins<W, Coordinate>{shape, rows, tables});
    }
  };

  template <FloatDtype T>
  static void forward(const Plan<Wide<T>>& plan, const T* x, T* y) {
    const auto launch = [&]<std::size_t Width>() {
      Cuda::for_each(plan.boxes * plan.bin_rows * plan.bin_columns * plan.channels / std::int64_t{Width},
                     PoolBin<T, Width>{plan.tables, features<Width>(plan, x), pooled<Width>(plan, y)});
    };
    with_widest_pack<T>(plan.channels, launch, x, y);
  }

  template <FloatDtype T>
  static void backward(const Plan<Wide<T>>& plan, const T* dy, T* dx) {
    const std::int64_t words = ceil_div(plan.boxes, 32);
    const std::int64_t rows = plan.images * plan.height;
    const Scratch<Cuda, std::uint32_t> readers((rows + plan.width) * words);
    Cuda::for_each((rows + plan.width) * words, MarkReaders<Wide<T>>{plan, plan.tables, words, readers.data()});
    const auto launch = [&]<std::size_t Width>() {
      Cuda::for_each(rows * plan.width * plan.channels / std::int64_t{Width},
                     GatherBins<T, Width>{plan.tables, words, readers.data(), readers.data() + rows * words,
                                          pooled<Width>(plan, dy), features<Width>(plan, dx)});
    };
    with_widest_pack<T>(plan.channels, launch, dy, dx);
  }

 private:
  template <std::size_t Width, class T>
  static PackedImages<T, Width> features(const RoiAlignShape& shape, T* data) {
    return {data, shape.channels_last, Divisor(shape.channels / std::int64_t{Width}), Divisor(shape.height),
            Divisor(shape.width)};
  }

  template <std::size_t Width, class T>
  static PackedImages<T, Width> pooled(const RoiAlignShape& shape, T* data) {
    return {data, shape.channels_last, Divisor(shape.channels / std::int64_t{Width}), Divisor(shape.bin_rows),
            Divisor(shape.bin_columns)};
  }
};

}  // namespace tessera::detail
