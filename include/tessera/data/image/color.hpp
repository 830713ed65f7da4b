#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include <tessera/data/image.hpp>

// Changes of tone and colour, rounded as Pillow's ImageOps and ImageEnhance round them.

namespace tessera::detail {

using LevelTable = std::array<std::uint8_t, 256>;
using Histogram = std::array<std::int64_t, 256>;

/// Tabulates `change(level)`, clamped.
template <class Change>
LevelTable level_table(const Change& change) {
  LevelTable table{};
  for (std::size_t level = 0; level < table.size(); ++level)
    table[level] = static_cast<std::uint8_t>(std::clamp<std::int64_t>(change(static_cast<int>(level)), 0, 255));
  return table;
}

inline void look_up(data::Image& image, const LevelTable& red, const LevelTable& green, const LevelTable& blue) {
  for_each_pixel(image, [&](data::Pixel& pixel) { pixel = {red[pixel[0]], green[pixel[1]], blue[pixel[2]], 0}; });
}

template <class Change>
void change_levels(data::Image& image, const Change& change) {
  const LevelTable table = level_table(change);
  look_up(image, table, table, table);
}

/// Changes each channel by the table that its histogram gives.
inline void change_by_histogram(data::Image& image, LevelTable (*table_of)(const Histogram&)) {
  Histogram red{}, green{}, blue{};
  for_each_pixel(image, [&](data::Pixel pixel) { ++red[pixel[0]], ++green[pixel[1]], ++blue[pixel[2]]; });
  look_up(image, table_of(red), table_of(green), table_of(blue));
}

inline int highest_level(const Histogram& counts) {
  std::size_t level = 255;
  while (counts[level] == 0) --level;
  return static_cast<int>(level);
}

/// Stretches the levels in use over the whole range.
inline LevelTable auto_contrast_table(const Histogram& counts) {
  const auto low = std::find_if(counts.begin(), counts.end(), [](auto count) { return count > 0; }) - counts.begin();
  const auto range = static_cast<double>(highest_level(counts) - low);
  const double scale = range > 0 ? 255 / range : 1, offset = range > 0 ? static_cast<double>(-low) * scale : 0;
  return level_table([&](int level) { return static_cast<int>(level * scale + offset); });
}

/// Makes all levels about equally common.
inline LevelTable equalize_table(const Histogram& counts) {
  Histogram below{};
  std::exclusive_scan(counts.begin(), counts.end(), below.begin(), std::int64_t{0});
  const std::int64_t step = below[static_cast<std::size_t>(highest_level(counts))] / 255;
  return level_table(
      [&](int level) { return step == 0 ? level : (below[static_cast<std::size_t>(level)] + step / 2) / step; });
}

inline int luma(data::Pixel pixel) { return (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 0x8000) >> 16; }

/// A factor of 0 gives `base`, and 1 gives `level`.
inline std::uint8_t blend(int base, int level, double factor) {
  const float change = static_cast<float>(factor) * static_cast<float>(level - base);
  return static_cast<std::uint8_t>(std::clamp(static_cast<int>(static_cast<float>(base) + change), 0, 255));
}

inline void adjust_brightness(data::Image& image, double factor) {
  change_levels(image, [=](int level) { return blend(0, level, factor); });
}

inline void adjust_contrast(data::Image& image, double factor) {
  std::int64_t total = 0;
  for_each_pixel(image, [&](data::Pixel pixel) { total += luma(pixel); });
  const std::int64_t area = image.height() * image.width();
  const auto mean = static_cast<int>((2 * total + area) / (2 * area));
  change_levels(image, [=](int level) { return blend(mean, level, factor); });
}

inline void adjust_saturation(data::Image& image, double factor) {
  for_each_pixel(image, [=](data::Pixel& pixel) {
    const int grey = luma(pixel);
    pixel = {blend(grey, pixel[0], factor), blend(grey, pixel[1], factor), blend(grey, pixel[2], factor), 0};
  });
}

/// Blends with a 3 x 3 blur whose centre weighs 5 and the others 1. The border stays.
inline void adjust_sharpness(data::Image& image, double factor) {
  const data::Image source = image;
  for (std::int64_t y = 1; y + 1 < source.height(); ++y) {
    const data::Pixel *above = source.row(y - 1), *level = source.row(y), *below = source.row(y + 1);
    data::Pixel* to = image.row(y);
    for (std::size_t c = 0; c < 3 && source.width() > 2; ++c) {
      const auto column = [&](std::int64_t x) { return above[x][c] + level[x][c] + below[x][c]; };
      int left = column(0), middle = column(1);
      for (std::int64_t x = 1, last = source.width() - 1; x < last; ++x) {
        const int right = column(x + 1);
        to[x][c] = blend((left + middle + right + 4 * level[x][c] + 6) / 13, level[x][c], factor);
        left = middle, middle = right;
      }
    }
  }
}

/// Goes through hue, saturation and value of 8 bits each, as torchvision does for a Pillow image.
inline void adjust_hue(data::Image& image, double turns) {
  const auto shift = static_cast<int>(turns * 255);
  for_each_pixel(image, [=](data::Pixel& pixel) {
    const auto [lowest, value] = std::minmax({pixel[0], pixel[1], pixel[2]});
    if (lowest == value) return;
    const auto range = static_cast<float>(value - lowest);
    const auto lack = [&, top = value](std::size_t c) { return double{static_cast<float>(top - pixel[c]) / range}; };
    const auto sixths = static_cast<float>(pixel[0] == value   ? lack(2) - lack(1)
                                           : pixel[1] == value ? 2 + lack(0) - lack(2)
                                                               : 4 + lack(1) - lack(0));
    const auto old_turns = static_cast<float>(sixths / 6.0 + (sixths < 0 ? 1 : 0));
    const int hue = (static_cast<int>(old_turns * 255.0) + shift) & 255;
    const double saturation = std::trunc(range / static_cast<float>(value) * 255.0) / 255;

    const int sector = hue * 6 / 255;
    const double along = hue * 6 / 255.0 - sector;
    const auto faded = [&, top = value](double share) {
      return static_cast<std::uint8_t>(std::lround(top * (1 - saturation * share)));
    };
    // Red goes through these as the hue turns. Green is two sectors behind, and blue four.
    const std::array<std::uint8_t, 6> wheel{value, faded(along), faded(1), faded(1), faded(1 - along), value};
    for (std::size_t c = 0; c < 3; ++c) pixel[c] = wheel[(static_cast<std::size_t>(sector) + 4 * c) % 6];
  });
}

}  // namespace tessera::detail
