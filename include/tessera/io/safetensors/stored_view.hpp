#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <tessera/array/array.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/io/files/open_file.hpp>
#include <tessera/io/safetensors/conversion.hpp>
#include <tessera/io/safetensors/dtypes.hpp>
#include <tessera/io/transfer/pieces.hpp>

namespace tessera::detail {

/// A strided window on a tensor in a file.
struct StoredView {
  std::shared_ptr<const OpenFile> file;
  std::string name;  ///< In the file.
  const StoredDtype* dtype;
  std::int64_t start;  ///< In bytes.
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  ///< In bytes.

  /// The axes as they lie in the file, outermost first. There must be at most `max_axes`.
  [[nodiscard]] Dims order() const {
    std::multimap<std::int64_t, std::int64_t, std::greater<>> by_stride;
    for (const std::int64_t stride : strides) by_stride.emplace(stride, std::ssize(by_stride));
    Dims sorted;
    for (const auto& [stride, axis] : by_stride) sorted.push_back(axis);
    return sorted;
  }
};

/// Reads pieces of a view into host memory, in a dtype that the view's converts to.
class StoredPieces {
 public:
  StoredPieces(const StoredView& view, const StoredDtype& wanted) : view_(&view), wanted_(&wanted) {}

  /// The elements of `piece`, dense in `order`, until the next call. The view's own order is the fast one.
  std::span<const std::byte> read(const Box& piece, const Dims& order) {
    const std::size_t count = read_raw(piece, order);
    if (view_->dtype == wanted_ && wanted_->own != DtypeId::boolean) return raw_;
    converted_.resize(count * static_cast<std::size_t>(wanted_->bits / 8));
    convert_stored(view_->name, *view_->dtype, raw_.data(), count, *wanted_, converted_.data());
    return converted_;
  }

  /// Throws where `read` would, at less cost.
  void check(const Box& piece, const Dims& order) {
    if (view_->dtype->is_integer()) {
      read(piece, order);
      return;
    }
    std::vector<double> reals(read_raw(piece, order));
    view_->dtype->to_reals(raw_.data(), reals);
    check_stored_range(view_->name, *view_->dtype, reals, *wanted_);
  }

 private:
  struct Loop {
    std::int64_t extent;
    std::int64_t stride;
  };

  /// To read across a gap of a disk sector costs less than another system call.
  static constexpr std::int64_t widest_gap = 512;
  static constexpr std::int64_t window_bytes = std::int64_t{1} << 18;

  /// Fills `raw_`, and returns the number of elements.
  std::size_t read_raw(const Box& piece, const Dims& order) {
    std::int64_t start = view_->start;
    std::int64_t run = view_->dtype->bits / 8;
    const auto count = static_cast<std::size_t>(piece.shape.product());
    raw_.resize(count * static_cast<std::size_t>(run));
    loops_.clear();
    for (int i = order.size() - 1; i >= 0; --i) {
      const Loop loop{piece.shape[order[i]], view_->strides[static_cast<std::size_t>(order[i])]};
      start += piece.offset[order[i]] * loop.stride;
      if (loops_.empty() && loop.stride == run) {
        run *= loop.extent;
      } else if (loop.extent > 1) {
        loops_.push_back(loop);
      }
    }
    if (loops_.empty()) loops_.push_back({1, run});
    read_runs(OpenFile::Access(*view_->file), loops_.size() - 1, start, run, raw_.data());
    return count;
  }

  /// Reads `run` bytes at each turn of the loops up to `level`, and returns where they end.
  std::byte* read_runs(const OpenFile::Access& file, std::size_t level, std::int64_t start, std::int64_t run,
                       std::byte* to) {
    const auto [extent, stride] = loops_[level];
    const auto bytes = static_cast<std::size_t>(run);
    const bool close = level == 0 && stride - run <= widest_gap;
    const std::int64_t batch = close ? std::max<std::int64_t>(1, window_bytes / stride) : 1;
    for (std::int64_t first = 0; first < extent; first += batch) {
      const std::int64_t runs = std::min(batch, extent - first);
      if (level > 0) {
        to = read_runs(file, level - 1, start + first * stride, run, to);
      } else if (runs == 1) {
        file.read(start + first * stride, to, bytes);
        to += run;
      } else {
        window_.resize(static_cast<std::size_t>((runs - 1) * stride + run));
        file.read(start + first * stride, window_.data(), window_.size());
        for (std::int64_t i = 0; i < runs; ++i, to += run) std::memcpy(to, window_.data() + i * stride, bytes);
      }
    }
    return to;
  }

  const StoredView* view_;
  const StoredDtype* wanted_;
  std::vector<Loop> loops_;  // Innermost first.
  std::vector<std::byte> window_;
  std::vector<std::byte> raw_;
  std::vector<std::byte> converted_;
};

/// Why `view` cannot fill a tensor of `layout`, or nothing.
inline std::string stored_mismatch(const StoredView& view, const Layout& layout) {
  const Dims& shape = layout.distribution.shape;
  if (!std::equal(view.shape.begin(), view.shape.end(), shape.begin(), shape.end()))
    return text("is ", list_text(view.shape), " in the file, but ", shape, " here");
  if (!view.dtype->converts_to(stored_dtype_of(*layout.elements)))
    return text("is ", view.dtype->name, " in the file, which does not convert to ", layout.elements->dtype);
  return {};
}

/// Fills `box`, which lies in this rank's shard of `array`, from `view`, which has no mismatch.
inline void read_stored_box(const StoredView& view, const Array& array, const Box& box) {
  array.mark_written();
  if (array.count() == 0) return;
  StoredPieces pieces(view, stored_dtype_of(array.elements()));
  const Dims order = view.order();
  for_each_piece(box, order, [&](const Box& piece) {
    stay_eager("reads a file");
    array.elements().upload(piece.shape, {array.data_at(piece), array.strides},
                            {pieces.read(piece, order).data(), dense_strides(piece.shape, order)});
  });
}

}  // namespace tessera::detail
