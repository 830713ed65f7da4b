#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

// A product reads its images in place, so the zeros around them take a copy. This keeps that small.

namespace tessera::detail::tiled {

/// Images that can be read at all positions within `reach`, where those outside are zero. Only if there are such
/// positions is that region copied.
template <class T>
class PaddedImages {
 public:
  PaddedImages(const T* data, const ImageLayout& layout, const Region& reach)
      : layout_(layout.covers(reach)
                    ? layout
                    : ImageLayout{layout.batch, {reach[0].size(), reach[1].size(), reach[2].size()}, layout.channels}),
        copy_(layout.covers(reach) ? 0 : layout_.size()),
        data_(data) {
    if (layout.covers(reach)) return;
    data_ = copy_.data();
    for (std::size_t axis = 0; axis < 3; ++axis) skipped_ += reach[axis].begin * layout_.stride(axis);
    fill(data, layout, reach);
  }

  /// The strides around `at`.
  [[nodiscard]] const ImageLayout& layout() const { return layout_; }

  /// The first point of `lattice` in the first image.
  [[nodiscard]] const T* at(const Lattice& lattice) const { return data_ + (layout_.start(lattice) - skipped_); }

 private:
  void fill(const T* data, const ImageLayout& given, const Region& reach) {
    const std::int64_t length = layout_.stride(1), depth = reach[0].size(), height = reach[1].size();
    const Range columns{std::max<std::int64_t>(reach[2].begin, 0), std::min(reach[2].end, given.extents[2])};
    parallel_for(layout_.batch * depth * height, (1 << 14) / (length + 1) + 1, [&](Range lines) {
      for (std::int64_t line = lines.begin; line < lines.end; ++line) {
        const std::int64_t z = line / height % depth + reach[0].begin, y = line % height + reach[1].begin;
        T* const begin = copy_.data() + line * length;
        T* out = begin;
        if (z >= 0 && z < given.extents[0] && y >= 0 && y < given.extents[1] && columns.size() > 0) {
          const T* in = data + line / (depth * height) * given.image_size() + z * given.stride(0) + y * given.stride(1);
          out = std::copy(in + columns.begin * given.channels, in + columns.end * given.channels,
                          zero(out, (columns.begin - reach[2].begin) * given.channels));
        }
        zero(out, begin + length - out);
      }
    });
  }

  static T* zero(T* to, std::int64_t count) {
    std::memset(static_cast<void*>(to), 0, static_cast<std::size_t>(count) * sizeof(T));
    return to + count;
  }

  ImageLayout layout_;
  Scratch<Cpu, T> copy_;
  const T* data_;
  std::int64_t skipped_ = 0;
};

/// Some positions of some images, which one product computes.
struct Tranche {
  Range images;
  Region positions;
  Region reach;  ///< What they read.
};

/// Cuts the positions of `written` into at least one tranche. `reach(axis, positions)` is what they read of `read`.
///
/// Each tranche packs the `weights` again. Where those are few, the middle of the images is read in place, and only the
/// borders are copied. Otherwise runs of whole images are, short enough to stay in the cache.
template <class = OnDemand>
[[gnu::noinline]] List<Tranche> plan_tranches(const ImageLayout& read, const ImageLayout& written, std::int64_t weights,
                                              FunctionRef<Range(std::size_t, Range)> reach) {
  List<Tranche> tranches;
  const auto add = [&](Range images, const Region& positions) {
    tranches.push_back({images, positions, {reach(0, positions[0]), reach(1, positions[1]), reach(2, positions[2])}});
  };
  Region whole{}, middle{};
  std::int64_t pixels = 1, inner_pixels = 1;
  for (std::size_t axis = 0; axis < 3; ++axis) {
    Range& inner = middle[axis] = whole[axis] = {0, written.extents[axis]};
    while (inner.size() > 0 && reach(axis, inner).begin < 0) ++inner.begin;
    while (inner.size() > 0 && reach(axis, inner).end > read.extents[axis]) --inner.end;
    pixels *= whole[axis].size(), inner_pixels *= inner.size();
  }
  // A strided layer's input gradient is written in several passes, which the runs keep in the cache as well.
  const bool copy_is_dear =
      read.size() > std::max<std::int64_t>(64 * weights, 1 << 19) && 2 * read.image_size() > pixels * read.channels;
  if (inner_pixels == pixels || (copy_is_dear && 2 * inner_pixels > pixels)) {
    add({0, read.batch}, middle);
    for (std::size_t axis = 3; axis-- > 0; middle[axis] = whole[axis]) {
      const Range inner = middle[axis];
      for (const Range border : std::array{Range{0, inner.begin}, Range{inner.end, whole[axis].end}}) {
        middle[axis] = border;
        if (border.size() > 0) add({0, read.batch}, middle);
      }
    }
    return tranches;
  }
  const std::int64_t enough = std::max(4 * cached_elements<float> / (read.image_size() + 1), ceil_div(1024, pixels));
  const std::int64_t length = piece_length(read.batch, enough * thread_count(), 1);
  for (std::int64_t first = 0; first == 0 || first < read.batch; first += length)
    add(piece({0, read.batch}, first, length), whole);
  return tranches;
}

}  // namespace tessera::detail::tiled
