#pragma once

#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/device/roi_align.hpp>

// The tables that a GPU makes of RoiAlign's boxes, so that the host never needs to see them.

namespace tessera::detail {

/// The pixels that a bin may read along an axis.
struct alignas(8) PixelSpan {
  std::int32_t begin;
  std::int32_t end;

  [[nodiscard]] TESSERA_HOST_DEVICE bool holds(std::int32_t pixel) const { return pixel >= begin && pixel < end; }
};

/// What each bin of each box takes from the pixels along one axis.
template <class W>
struct BinWeights {
  std::int32_t bins;
  std::int32_t extent;
  PixelSpan* spans;  ///< [boxes * bins]
  W* weights;        ///< [boxes * bins, extent], set within the spans only.

  /// Of bin number `index` of all; 0 for a pixel that it does not read.
  [[nodiscard]] TESSERA_HOST_DEVICE W weight(std::int64_t index, std::int32_t pixel) const {
    const PixelSpan span = spans[index];
    return span.holds(pixel) ? weights[index * extent + pixel] : 0;
  }

  [[nodiscard]] TESSERA_HOST_DEVICE bool box_reads(std::int64_t box, std::int64_t pixel) const {
    bool reads = false;
    for (std::int32_t bin = 0; bin < bins; ++bin) {
      const PixelSpan span = spans[box * bins + bin];
      reads |= span.holds(static_cast<std::int32_t>(pixel));
    }
    return reads;
  }

  TESSERA_HOST_DEVICE void fill(std::int64_t index, const BoxAxis<W>& axis) const {
    PixelSpan span{extent, 0};
    axis.for_each_tap(index % bins, [&](std::int64_t tap, W /*weight*/) {
      const auto pixel = static_cast<std::int32_t>(tap);
      span = {pixel < span.begin ? pixel : span.begin, pixel < span.end ? span.end : pixel + 1};
    });
    spans[index] = span;
    W* own = weights + index * extent;
    TESSERA_ROLLED
    for (std::int32_t pixel = span.begin; pixel < span.end; ++pixel) own[pixel] = 0;
    axis.for_each_tap(index % bins, [&](std::int64_t pixel, W share) { own[pixel] += share; });
  }
};

template <class W>
struct BoxTables {
  std::int64_t* images;  ///< [boxes]
  BinWeights<W> rows;
  BinWeights<W> columns;
};

/// A thread for each bin row and each bin column of each box. A bad box, which the op reports, reads nothing.
template <class W, class Coordinate>
struct WeighBins {
  RoiAlignShape shape;
  const Coordinate* boxes;
  BoxTables<W> tables;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const bool is_row = thread < shape.boxes * shape.bin_rows;
    const BinWeights<W> table = is_row ? tables.rows : tables.columns;
    const std::int64_t index = is_row ? thread : thread - shape.boxes * shape.bin_rows;
    const std::int64_t number = index / table.bins;
    const auto box = RoiBox<W>::at(boxes, number);
    const bool sound = box.is_sound(shape);
    if (is_row && index % table.bins == 0) tables.images[number] = sound ? static_cast<std::int64_t>(box.image) : 0;
    if (sound) return table.fill(index, is_row ? box.rows(shape) : box.columns(shape));
    table.spans[index] = {0, 0};
  }
};

/// Sets of boxes, 32 to a word: for each row of each image and then for each column, those that may read it.
template <class W>
struct MarkReaders {
  RoiAlignShape shape;
  BoxTables<W> tables;
  std::int64_t words;
  std::uint32_t* readers;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const std::int64_t line = thread / words;
    const std::int64_t first = thread % words * 32;
    const std::int64_t image = line / shape.height;
    std::uint32_t marks = 0;
    TESSERA_ROLLED
    for (std::int64_t box = first; box < first + 32 && box < shape.boxes; ++box) {
      const bool reads = image < shape.images
                             ? tables.images[box] == image && tables.rows.box_reads(box, line - image * shape.height)
                             : tables.columns.box_reads(box, line - shape.images * shape.height);
      marks |= static_cast<std::uint32_t>(reads) << static_cast<unsigned>(box - first);
    }
    readers[thread] = marks;
  }
};

}  // namespace tessera::detail
