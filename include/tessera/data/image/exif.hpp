#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include <tessera/data/image.hpp>
#include <tessera/data/image/lanes.hpp>

namespace tessera::detail {

/// What turns a stored image upright: the flips, then the transposition.
struct Orientation {
  bool horizontal_flip = false;
  bool vertical_flip = false;
  bool transposition = false;

  /// From the value of EXIF's tag, which is 1 to 8.
  static Orientation of_tag(std::uint32_t tag) {
    return {tag == 2 || tag == 3 || tag == 7 || tag == 8, tag == 3 || tag == 4 || tag == 6 || tag == 7,
            tag >= 5 && tag <= 8};
  }

  [[nodiscard]] data::Size upright(data::Size stored) const {
    return transposition ? data::Size{stored.width, stored.height} : stored;
  }

  /// Where a region of the upright image lies in the stored one.
  [[nodiscard]] Region stored_region(Region region, data::Size stored) const {
    if (transposition) region = {region.left, region.top, upright(region.size)};
    if (horizontal_flip) region.left = stored.width - region.left - region.size.width;
    if (vertical_flip) region.top = stored.height - region.top - region.size.height;
    return region;
  }

  [[nodiscard]] data::Image upright(data::Image image) const {
    if (horizontal_flip) flip_horizontally(image);
    if (vertical_flip) flip_vertically(image);
    if (!transposition) return image;
    data::Image turned(upright(image.size()), image.channels());
    transpose_pixels(image.size(), image.row(0), image.stride(), turned.row(0), turned.stride());
    return turned;
  }
};

/// The orientation in EXIF data, which is a TIFF file. Damaged data means upright, as it does to viewers.
inline Orientation exif_orientation(std::span<const std::uint8_t> tiff) {
  if (tiff.size() < 8 || tiff[0] != tiff[1] || (tiff[0] != 'I' && tiff[0] != 'M')) return {};
  const auto number_at = [&](std::uint64_t offset, std::size_t bytes) {
    std::uint32_t number = 0;
    for (std::size_t i = 0; i < bytes && offset + bytes <= tiff.size(); ++i)
      number = (number << 8U) | tiff[offset + (tiff[0] == 'M' ? i : bytes - 1 - i)];
    return number;
  };
  constexpr std::uint32_t orientation_tag = 0x112, short_type = 3, long_type = 4, entry_size = 12;
  const std::uint64_t directory = number_at(4, 4);
  for (std::uint64_t i = 0, entries = number_at(directory, 2); i < entries; ++i) {
    const std::uint64_t entry = directory + 2 + i * entry_size;
    const std::uint32_t type = number_at(entry + 2, 2);
    if (number_at(entry, 2) == orientation_tag && (type == short_type || type == long_type))
      return Orientation::of_tag(number_at(entry + 8, type == short_type ? 2 : 4));
  }
  return {};
}

}  // namespace tessera::detail
