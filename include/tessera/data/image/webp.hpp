#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
#include <tessera/data/image/exif.hpp>
#include <tessera/data/image/file.hpp>
#include <tessera/data/image/webp_hook.hpp>

namespace tessera::detail {

/// Decodes the first frame of a file that `image_format` takes for a WebP. Alpha is dropped.
inline data::Image decode_webp(std::string_view file, const data::DecodeOptions& options, ChooseRegion choose) {
  if (webp_hook == nullptr)
    throw MachineFault(
        "it is a WebP, and this program was built without libwebp. Install it (Debian: libwebp-dev), run CMake again "
        "and rebuild. Without CMake, include <tessera/data/webp.hpp> and link -lwebpdemux -lwebp");
  std::uint32_t length = 0;  // Of all that follows it.
  std::memcpy(&length, file.data() + 4, sizeof(length));
  require_good(length <= file.size() - 8, cut_off_text);

  std::optional<data::Image> image;
  Orientation orientation;
  const auto take = [&](const WebpFrame& frame) {
    data::Image& to = image.emplace(data::Size{frame.height, frame.width});
    const std::size_t row_bytes = static_cast<std::size_t>(frame.width) * sizeof(data::Pixel);
    for (std::int64_t y = 0; y < frame.height; ++y)
      std::memcpy(to.row(y), frame.rgba + static_cast<std::size_t>(y) * row_bytes, row_bytes);
    if (options.exif_orientation)
      orientation = ImageMetadata{std::string(frame.exif), std::string(frame.xmp)}.orientation();
  };
  errno = 0;
  webp_hook(file, [&](int height, int width) { check_pixels({height, width}, options); }, take);
  if (image) return upright_region(std::move(*image), orientation, choose);
  if (errno == ENOMEM) throw std::bad_alloc();  // libwebp does not say why it failed, but malloc does.
  throw data::BadSample("broken or unsupported WebP");
}

}  // namespace tessera::detail
