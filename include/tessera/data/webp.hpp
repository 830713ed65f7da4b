#pragma once

#include <webp/decode.h>
#include <webp/demux.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include <tessera/core/function_ref.hpp>
#include <tessera/data/image/webp_hook.hpp>

// Including this in any one file lets the whole program read WebP. Link -lwebpdemux -lwebp. The CMake target
// tessera::data does both where libwebp is installed.

namespace tessera::detail {

/// As in Pillow, the decoder of animations reads stills too.
inline void decode_with_libwebp(std::string_view file, FunctionRef<void(int, int)> check_size,
                                FunctionRef<void(const WebpFrame&)> take) {
  const WebPData bytes{reinterpret_cast<const std::uint8_t*>(file.data()), file.size()};
  int height = 0, width = 0, timestamp = 0;
  if (WebPGetInfo(bytes.bytes, bytes.size, &width, &height) == 0) return;
  check_size(height, width);

  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(WebPAnimDecoderNew(&bytes, nullptr),
                                                                             &WebPAnimDecoderDelete);
  WebPAnimInfo canvas{};
  std::uint8_t* rgba = nullptr;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0 ||
      WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0)
    return;
  const auto chunk = [&](const char* name) {
    WebPChunkIterator found{};
    WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), name, 1, &found);
    const std::string_view contents(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
    WebPDemuxReleaseChunkIterator(&found);
    return contents;
  };
  take({static_cast<int>(canvas.canvas_height), static_cast<int>(canvas.canvas_width), rgba, chunk("EXIF"),
        chunk("XMP ")});
}

/// It runs before the program's own globals are made, which may read images.
[[gnu::constructor(101)]] inline void enable_webp() { webp_hook = &decode_with_libwebp; }

}  // namespace tessera::detail
