#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
#include <tessera/data/image/jpeg.hpp>
#include <tessera/data/image/png.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/transform.hpp>

namespace tessera::detail {

/// Whether a file that starts so is a JPEG rather than a PNG. It refuses all else.
inline bool is_jpeg(std::string_view start) {
  require_good(!start.empty(), "the file is empty");
  require_good(start.starts_with(JpegDecoder::signature) || start.starts_with(PngDecoder::signature),
               "it is neither a JPEG nor a PNG. Convert or remove it");
  return start.starts_with(JpegDecoder::signature);
}

/// It looks at the start first, so that a large file of another kind is never read.
inline std::string image_file_contents(const std::filesystem::path& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);  // Refuses pipes, which could block.
  if (error) throw data::BadSample(text("cannot open it: ", error.message()));
  std::ifstream file(path, std::ios::binary);
  if (!file) throw data::BadSample(text("cannot open it: ", std::generic_category().message(errno)));
  std::string contents;
  const auto read_up_to = [&](std::size_t end) {
    const std::size_t start = contents.size();
    contents.resize(end);
    require_good(file.read(contents.data() + start, static_cast<std::streamsize>(end - start)).good(),
                 "cannot read all of its ", size, " bytes");
  };
  read_up_to(std::min<std::size_t>(size, PngDecoder::signature.size()));
  is_jpeg(contents);
  read_up_to(size);
  return contents;
}

inline data::Image decode_image(std::string_view contents, const data::Transform& transform, data::Random& random,
                                const data::DecodeOptions& options) {
  const std::span<const TransformStep> steps = steps_of(transform);
  const bool crops_first = !steps.empty() && steps.front().crop;
  const auto choose = [&](data::Size size) {
    return crops_first ? steps.front().crop(size, random) : Region{0, 0, size};
  };
  const FileBytes bytes(reinterpret_cast<const std::uint8_t*>(contents.data()), contents.size());
  data::Image image =
      is_jpeg(contents) ? JpegDecoder(bytes, options).decode(choose) : PngDecoder(bytes, options).decode(choose);
  apply_steps(steps.subspan(crops_first ? 1 : 0), image, random);
  return image;
}

}  // namespace tessera::detail

namespace tessera::data {

/// Reads a JPEG or a PNG, whatever its name, as RGB, and transforms it. If the transform starts with a crop, a JPEG is
/// decoded only there. A file that cannot be decoded is a `BadSample` that names it.
inline Image read_image(const std::filesystem::path& path, const Transform& transform, Random& random,
                        const DecodeOptions& options = {}) {
  try {
    return detail::decode_image(detail::image_file_contents(path), transform, random, options);
  } catch (const BadSample& error) {
    throw BadSample(detail::text("read_image: ", path.string(), ": ", error.what()));
  }
}

/// For a transform that draws nothing.
inline Image read_image(const std::filesystem::path& path, const Transform& transform = {},
                        const DecodeOptions& options = {}) {
  Random random;
  return read_image(path, transform, random, options);
}

}  // namespace tessera::data
