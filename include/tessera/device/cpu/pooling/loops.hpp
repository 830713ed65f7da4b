#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/loops/window.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/pooling.hpp>

// Both directions of pooling are gathers: a target pixel folds the source pixels that a tap links it to. Forward, the
// targets are y's pixels; backward, they are x's. Each target is thus written once, by one thread.

namespace tessera::detail {

enum class PoolingDirection : std::uint8_t { forward, backward };

struct PoolingLink {
  std::int64_t offset;  ///< Of the source, in elements.
  std::int32_t tap;
  double share;  ///< The weight of one tap in the average of the window.
};

/// The link that links along different axes make together, moved by `offset` elements.
[[gnu::always_inline]] inline PoolingLink join_links(const PoolingLink& a, const PoolingLink& b, std::int64_t offset) {
  return {a.offset + b.offset + offset, a.tap + b.tap, a.share * b.share};
}

/// The links of each target along one axis, in the order of the sources.
class PoolingAxis {
 public:
  /// A step along the axis is `element_stride` elements of the source and `tap_stride` taps of the kernel.
  PoolingAxis(const WindowAxis& axis, bool forward, bool count_include_pad, std::int64_t element_stride,
              std::int64_t tap_stride)
      : targets_(forward ? axis.output : axis.input), starts_(targets_ + 2), links_(axis.output * axis.kernel) {
    // A counting sort by target. Filling moves each start along, to become the next target's.
    std::int64_t* starts = starts_.data();
    std::fill_n(starts, targets_ + 2, 0);
    for (const bool fill : {false, true}) {
      for (std::int64_t output = 0; output < axis.output; ++output) {
        const std::int64_t origin = output * axis.stride - axis.padding;
        const auto taps_before = [&](std::int64_t position) {
          return std::clamp<std::int64_t>(ceil_div(position - origin, axis.dilation), 0, axis.kernel);
        };
        const Range taps{taps_before(0), taps_before(axis.input)};
        const auto counted =
            static_cast<double>(count_include_pad ? taps_before(axis.input + axis.padding) : taps.size());
        for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
          const std::int64_t input = origin + tap * axis.dilation;
          const std::int64_t target = forward ? output : input;
          if (fill) {
            links_.data()[starts[target + 1]++] = {(forward ? input : output) * element_stride,
                                                   static_cast<std::int32_t>(tap * tap_stride), 1 / counted};
          } else {
            ++starts[target + 2];
          }
        }
      }
      if (!fill) std::partial_sum(starts, starts + targets_ + 2, starts);
    }
  }

  [[nodiscard]] std::int64_t targets() const { return targets_; }
  [[nodiscard]] const PoolingLink* begin(std::int64_t target) const { return links_.data() + starts_.data()[target]; }
  [[nodiscard]] const PoolingLink* end(std::int64_t target) const { return begin(target + 1); }

 private:
  std::int64_t targets_;
  Scratch<Cpu, std::int64_t> starts_;
  Scratch<Cpu, PoolingLink> links_;
};

/// A run of target pixels along the width, and the source lines that they all read.
struct PoolingLine {
  const PoolingAxis* width;
  Range pixels;
  std::int64_t offset;  ///< Of the line's pixel 0 in the target, in elements.
  std::int64_t channels;
  const PoolingLink* sources;
  const PoolingLink* sources_end;
};

/// Shares the target's pixels among the threads, and calls `body` on each line of each part.
[[gnu::noinline]] inline void for_each_pooling_line(const PoolingShape& shape, PoolingDirection direction,
                                                    FunctionRef<void(const PoolingLine&)> body) {
  if (shape.batch == 0 || shape.channels == 0) return;
  const bool forward = direction == PoolingDirection::forward;
  const Window& window = shape.window;
  const auto sources = [&](const WindowAxis& axis) { return forward ? axis.input : axis.output; };
  const std::int64_t line_size = shape.channels * sources(window[2]);
  const std::int64_t slice_size = line_size * sources(window[1]);
  const std::int64_t image_size = slice_size * sources(window[0]);
  const PoolingAxis depth(window[0], forward, shape.count_include_pad, slice_size, window[1].kernel * window[2].kernel);
  const PoolingAxis height(window[1], forward, shape.count_include_pad, line_size, window[2].kernel);
  const PoolingAxis width(window[2], forward, shape.count_include_pad, shape.channels, 1);

  const std::int64_t pixels = shape.batch * depth.targets() * height.targets() * width.targets();
  const std::int64_t elements = shape.batch * image_size + pixels * shape.channels;
  const std::int64_t parts = std::min(pixels, task_count(elements, 1 << 14));
  const std::int64_t room = window[0].kernel * window[1].kernel + 8;  // The slack keeps parts off each other's lines.
  const Scratch<Cpu, PoolingLink> lists(parts * room);
  parallel_tasks(parts, [&](std::int64_t part, int) {
    const Range mine = balanced_part({0, pixels}, parts, part);
    PoolingLink* const list = lists.data() + part * room;
    for (std::int64_t line = mine.begin / width.targets(); line * width.targets() < mine.end; ++line) {
      const std::int64_t h = line % height.targets();
      const std::int64_t d = line / height.targets() % depth.targets();
      const std::int64_t image = line / height.targets() / depth.targets();
      PoolingLink* end = list;
      for (const PoolingLink* a = depth.begin(d); a != depth.end(d); ++a)
        for (const PoolingLink* b = height.begin(h); b != height.end(h); ++b)
          *end++ = join_links(*a, *b, image * image_size);
      const std::int64_t first = line * width.targets();
      const Range run{std::max<std::int64_t>(mine.begin - first, 0), std::min(mine.end - first, width.targets())};
      body({&width, run, first * shape.channels, shape.channels, list, end});
    }
  });
}

template <class W>
struct FoldPoolingLine {
  template <int Bytes, class Op>
  [[gnu::always_inline]] static void run(PoolingLine line, Op op) {
    constexpr int n = Bytes / sizeof(W);
    const PoolingLink* end = line.width->begin(line.pixels.begin);
    for (std::int64_t w = line.pixels.begin; w < line.pixels.end; ++w) {
      const PoolingLink* links = std::exchange(end, line.width->end(w));
      const std::int64_t target = line.offset + w * line.channels;
      std::int64_t c = 0;
      for (; c + 4 * n <= line.channels; c += 4 * n) fold<n, 0, 1, 2, 3>(op, line, links, end, c, target + c);
      for (; c + 2 * n <= line.channels; c += 2 * n) fold<n, 0, 1>(op, line, links, end, c, target + c);
      for (; c + n <= line.channels; c += n) fold<n, 0>(op, line, links, end, c, target + c);
      for (; c < line.channels; ++c) fold<1, 0>(op, line, links, end, c, target + c);
    }
  }

  /// Adjacent registers of N channels, from channel `c` on.
  template <int N, int... Register, class Op>
  [[gnu::always_inline]] static void fold(const Op& op, const PoolingLine& line, const PoolingLink* links,
                                          const PoolingLink* end, std::int64_t c, std::int64_t target) {
    std::array<typename Op::template State<N>, sizeof...(Register)> states{};
    if (links != end && line.sources != line.sources_end) {
      (std::get<Register>(states).start(join_links(*line.sources, *links, c)), ...);
      for (const PoolingLink* a = line.sources; a != line.sources_end; ++a) {
        for (const PoolingLink* b = links; b != end; ++b)
          (std::get<Register>(states).add(op, join_links(*a, *b, c + Register * N)), ...);
      }
    }
    (std::get<Register>(states).finish(op, target + Register * N), ...);
  }
};

/// `Op::State<N>` is the running result, in W, for N channels of one target pixel. It is value-initialised. If the
/// pixel has links, it gets `start(first_link)` and then `add(op, link)` for each; last comes `finish(op,
/// target_offset)`.
template <class W, class Op>
void gather_windows(const PoolingShape& shape, PoolingDirection direction, const Op& op) {
  for_each_pooling_line(shape, direction,
                        [&](const PoolingLine& line) { run_streaming<FoldPoolingLine<W>>(line, op); });
}

}  // namespace tessera::detail
