#pragma once

#include <cstdint>
#include <filesystem>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
#include <tessera/data/image/file.hpp>
#include <tessera/data/image/jpeg.hpp>
#include <tessera/data/image/png.hpp>
#include <tessera/data/image/webp.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/transform.hpp>

namespace tessera::detail {

/// It refuses all that we cannot decode.
inline ImageFormat known_format(std::string_view start) {
  require_good(!start.empty(), "the file is empty");
  const ImageFormat format = image_format(start);
  require_good(format != ImageFormat::unknown, "it is neither a JPEG nor a PNG nor a WebP. Convert or remove it");
  return format;
}

/// It looks at the start first, so that a large file of another kind is never read.
inline std::string image_file_contents(const std::filesystem::path& path) {
  const ImageFile file(path);
  known_format(file.start());
  return file.contents();
}

inline data::Image decode_image(std::string_view contents, const data::Transform& transform, data::Random& random,
                                const data::DecodeOptions& options) {
  const std::span<const TransformStep> steps = steps_of(transform);
  const bool crops_first = !steps.empty() && steps.front().crop;
  const auto choose = [&](data::Size size) {
    return crops_first ? steps.front().crop(size, random) : Region{0, 0, size};
  };
  const FileBytes bytes(reinterpret_cast<const std::uint8_t*>(contents.data()), contents.size());
  const ImageFormat format = known_format(contents);
  data::Image image = format == ImageFormat::jpeg  ? JpegDecoder(bytes, options).decode(choose)
                      : format == ImageFormat::png ? PngDecoder(bytes, options).decode(choose)
                                                   : decode_webp(contents, options, choose);
  apply_steps(steps.subspan(crops_first ? 1 : 0), image, random);
  return image;
}

}  // namespace tessera::detail

namespace tessera::data {

/// Reads a JPEG, a PNG or a WebP, whatever its name, as RGB, and transforms it. If the transform starts with a crop, a
/// JPEG is decoded only there. A missing or broken file is a `BadSample` that names it. A fault of the machine, such as
/// a lack of memory or of libwebp, is a plain `Error`.
inline Image read_image(const std::filesystem::path& path, const Transform& transform, Random& random,
                        const DecodeOptions& options = {}) {
  try {
    return detail::decode_image(detail::image_file_contents(path), transform, random, options);
  } catch (const BadSample& error) {
    throw BadSample(detail::text("read_image: ", path.string(), ": ", error.what()));
  } catch (const detail::MachineFault& error) {
    detail::fail("read_image: ", path.string(), ": ", error.what());
  } catch (const std::bad_alloc&) {
    detail::fail("read_image: ", path.string(),
                 ": there is no memory to decode it. Give the job more, or use fewer workers");
  }
}

/// For a transform that draws nothing.
inline Image read_image(const std::filesystem::path& path, const Transform& transform = {},
                        const DecodeOptions& options = {}) {
  Random random;
  return read_image(path, transform, random, options);
}

}  // namespace tessera::data
