#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include <tessera/core/shape.hpp>

namespace tessera::detail {

/// How a kernel slides along one spatial axis. Output o reads input `o * stride - padding + tap * dilation`.
struct WindowAxis {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;

  // Spelt out: nvcc leaves the implicit one undefined.
  friend constexpr bool operator==(const WindowAxis&, const WindowAxis&) = default;
  friend constexpr auto operator<=>(const WindowAxis&, const WindowAxis&) = default;
};

/// Depth, height and width. Problems with fewer spatial axes leave the leading ones at their defaults.
using Window = std::array<WindowAxis, 3>;

/// From the first tap of the first of `outputs` to the last tap of the last, padding included.
constexpr Range inputs_of(const WindowAxis& w, Range outputs) {
  return {outputs.begin * w.stride - w.padding,
          (outputs.end - 1) * w.stride - w.padding + (w.kernel - 1) * w.dilation + 1};
}

}  // namespace tessera::detail
