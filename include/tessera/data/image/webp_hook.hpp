#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/core/function_ref.hpp>

// libwebp is optional, yet `read_image` must have one definition in every file of a program. So it calls through a
// pointer, which <tessera/data/webp.hpp> sets. No container crosses it, since the two sides may differ in their flags.

namespace tessera::detail {

/// The first frame of a file. It lives only while the callback that gets it runs.
struct WebpFrame {
  int height;
  int width;
  const std::uint8_t* rgba;
  std::string_view exif;
  std::string_view xmp;
};

/// Calls `check_size(height, width)` before it takes memory for pixels, and then `take`, unless it fails.
using WebpHook = void (*)(std::string_view file, FunctionRef<void(int, int)> check_size,
                          FunctionRef<void(const WebpFrame&)> take);

inline WebpHook webp_hook = nullptr;

}  // namespace tessera::detail
