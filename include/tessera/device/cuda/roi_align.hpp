#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/packs.hpp>
#include <tessera/device/cuda/roi_align/weights.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/roi_align.hpp>

namespace tessera::detail {

/// Where a thread's pack of channels is.
struct ImagePlace {
  std::int64_t image;
  std::int64_t pack;
  std::int32_t row;
  std::int32_t column;
};

/// Images in either format, `Width` channels to a thread. Threads follow the order of memory.
template <class T, std::size_t Width>
struct PackedImages {
  using Value = std::remove_const_t<T>;
  using Sums = std::array<Wide<Value>, Width>;

  T* data;
  bool channels_last;
  Divisor packs;
  Divisor height;
  Divisor width;
  std::int64_t channel_step = channels_last ? 1 : height.value() * width.value();
  std::int64_t column_step = channels_last ? packs.value() * std::int64_t{Width} : 1;
  std::int64_t row_step = column_step * width.value();
  std::int64_t image_step = packs.value() * std::int64_t{Width} * height.value() * width.value();

  [[nodiscard]] TESSERA_HOST_DEVICE ImagePlace place_of(std::int64_t thread) const {
    const Divisor::Result inner = channels_last ? packs.divide(thread) : Divisor::Result{thread, 0};
    const Divisor::Result column = width.divide(inner.quotient);
    const Divisor::Result row = height.divide(column.quotient);
    const Divisor::Result outer =
        channels_last ? Divisor::Result{row.quotient, inner.remainder} : packs.divide(row.quotient);
    return {outer.quotient, outer.remainder, static_cast<std::int32_t>(row.remainder),
            static_cast<std::int32_t>(column.remainder)};
  }

  [[nodiscard]] TESSERA_HOST_DEVICE T* at(const ImagePlace& place) const {
    return data + place.image * image_step + place.pack * std::int64_t{Width} * channel_step + place.row * row_step +
           place.column * column_step;
  }

  TESSERA_HOST_DEVICE void add_to(Sums& sums, const T* from, Wide<Value> weight) const {
    WidePack<Value, Width> values;
    if (channels_last) {
      values = load_pack<Width>(from, 0);
    } else {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane, from += channel_step) values.lanes[lane] = *from;
    }
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) sums[lane] += weight * widen(values.lanes[lane]);
  }

  TESSERA_HOST_DEVICE void store(T* to, const Sums& sums) const {
    if (channels_last) return store_pack(to, 0, sums);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane, to += channel_step) *to = convert<T>(sums[lane]);
  }
};

template <class T, std::size_t Width>
struct PoolBin {
  BoxTables<Wide<T>> tables;
  PackedImages<const T, Width> x;
  PackedImages<T, Width> y;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const ImagePlace bin = y.place_of(thread);
    const std::int64_t bin_row = bin.image * tables.rows.bins + bin.row;
    const std::int64_t bin_column = bin.image * tables.columns.bins + bin.column;
    const PixelSpan rows = tables.rows.spans[bin_row];
    const PixelSpan columns = tables.columns.spans[bin_column];
    const Wide<T>* row_weights = tables.rows.weights + bin_row * tables.rows.extent;
    const Wide<T>* column_weights = tables.columns.weights + bin_column * tables.columns.extent;
    const T* image = x.at({tables.images[bin.image], bin.pack, 0, 0});
    T* out = y.at(bin);
    std::array<Wide<T>, Width> sums{};
    TESSERA_ROLLED
    for (std::int32_t row = rows.begin; row < rows.end; ++row) {
      const Wide<T> row_weight = row_weights[row];
      if (row_weight == 0) continue;
      TESSERA_ROLLED
      for (std::int32_t column = columns.begin; column < columns.end; ++column) {
        const Wide<T> weight = column_weights[column];
        if (weight != 0) x.add_to(sums, image + row * x.row_step + column * x.column_step, row_weight * weight);
      }
    }
    y.store(out, sums);
  }
};

/// A pixel gathers from the boxes that read both its row and its column, in their order.
template <class T, std::size_t Width>
struct GatherBins {
  BoxTables<Wide<T>> tables;
  std::int32_t words;
  const std::uint32_t* row_readers;
  const std::uint32_t* column_readers;
  PackedImages<const T, Width> dy;
  PackedImages<T, Width> dx;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const ImagePlace pixel = dx.place_of(thread);
    const std::uint32_t* of_row = row_readers + (pixel.image * tables.rows.extent + pixel.row) * words;
    const T* bins = dy.at({0, pixel.pack, 0, 0});
    T* out = dx.at(pixel);
    std::array<Wide<T>, Width> sums{};
    TESSERA_ROLLED
    for (std::int32_t word = 0; word < words; ++word) {
      std::uint32_t boxes = of_row[word] & column_readers[std::int64_t{pixel.column} * words + word];
      TESSERA_ROLLED
      for (; boxes != 0; boxes &= boxes - 1) add_box(sums, bins, word * 32 + lowest_bit(boxes), pixel);
    }
    dx.store(out, sums);
  }

  TESSERA_HOST_DEVICE void add_box(std::array<Wide<T>, Width>& sums, const T* bins, std::int64_t box,
                                   const ImagePlace& pixel) const {
    TESSERA_ROLLED
    for (std::int32_t row = 0; row < tables.rows.bins; ++row) {
      const Wide<T> row_weight = tables.rows.weight(box * tables.rows.bins + row, pixel.row);
      if (row_weight == 0) continue;
      const T* line = bins + box * dy.image_step + row * dy.row_step;
      TESSERA_ROLLED
      for (std::int32_t column = 0; column < tables.columns.bins; ++column) {
        const Wide<T> weight = tables.columns.weight(box * tables.columns.bins + column, pixel.column);
        if (weight != 0) dy.add_to(sums, line + column * dy.column_step, row_weight * weight);
      }
    }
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
    Scratch<Cuda, PixelSpan> spans{boxes * (bin_rows + bin_columns)};
    Scratch<Cuda, W> weights{boxes * (bin_rows * height + bin_columns * width)};
    BoxTables<W> tables{
        box_images.data(),
        {narrow(bin_rows), narrow(height), spans.data(), weights.data()},
        {narrow(bin_columns), narrow(width), spans.data() + boxes* bin_rows, weights.data() + boxes* bin_rows* height}};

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
    const auto words = static_cast<std::int32_t>(ceil_div(narrow(plan.boxes), 32));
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
  /// Kernels count along an axis in 32 bits, which saves registers. Offsets have 64.
  static std::int32_t narrow(std::int64_t size) {
    require(size <= std::numeric_limits<std::int32_t>::max(), "roi_align: ", size,
            " boxes, bins or pixels along one axis are too many for a GPU. Give under 2^31");
    return static_cast<std::int32_t>(size);
  }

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
