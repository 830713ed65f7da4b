#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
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

inline constexpr std::string_view exif_prefix{"Exif\0\0", 6};

/// The orientation in EXIF data, which is a TIFF file. Damaged data has none, as it has for viewers.
inline std::optional<std::uint32_t> exif_tag(std::string_view tiff) {
  while (tiff.starts_with(exif_prefix)) tiff.remove_prefix(exif_prefix.size());
  if (!tiff.starts_with("II") && !tiff.starts_with("MM")) return std::nullopt;
  const auto number_at = [&](std::uint64_t offset, std::size_t bytes) {
    std::uint32_t number = 0;
    for (std::size_t i = 0; i < bytes && offset + bytes <= tiff.size(); ++i)
      number = (number << 8U) | static_cast<std::uint8_t>(tiff[offset + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    return number;
  };
  constexpr std::uint32_t orientation_tag = 0x112, entry_size = 12;
  const std::uint64_t directory = number_at(4, 4);
  for (std::uint64_t i = 0, entries = number_at(directory, 2); i < entries; ++i) {
    const std::uint64_t entry = directory + 2 + i * entry_size;
    if (number_at(entry, 2) != orientation_tag) continue;
    const std::uint32_t type = number_at(entry + 2, 2);  // SHORT and SSHORT, or LONG and SLONG.
    const std::size_t bytes = type == 3 || type == 8 ? 2 : type == 4 || type == 9 ? 4 : 0;
    if (bytes > 0 && entry + 8 + bytes <= tiff.size()) return number_at(entry + 8, bytes);
  }
  return std::nullopt;
}

/// The first match of Pillow's pattern, `tiff:Orientation(="|>)([0-9])`.
inline std::optional<std::uint32_t> xmp_tag(std::string_view xml) {
  constexpr std::string_view name = "tiff:Orientation";
  for (std::size_t at = xml.find(name); at != std::string_view::npos; at = xml.find(name)) {
    xml.remove_prefix(at + name.size());
    const std::size_t digit = xml.starts_with("=\"") ? 2 : xml.starts_with('>') ? 1 : xml.size();
    if (digit < xml.size() && xml[digit] >= '0' && xml[digit] <= '9') return xml[digit] - '0';
  }
  return std::nullopt;
}

/// Where a file may state its orientation.
struct ImageMetadata {
  std::string exif{};
  std::string xmp{};

  /// As in Pillow, XMP counts only where EXIF states none.
  [[nodiscard]] Orientation orientation() const {
    const std::optional<std::uint32_t> tag = exif_tag(exif);
    return Orientation::of_tag(tag ? *tag : xmp_tag(xmp).value_or(1));
  }
};

/// The chosen region of an image that was decoded whole, upright.
inline data::Image upright_region(data::Image stored, Orientation orientation, ChooseRegion choose) {
  const Region region = orientation.stored_region(choose(orientation.upright(stored.size())), stored.size());
  return orientation.upright(cropped(std::move(stored), region));
}

}  // namespace tessera::detail
