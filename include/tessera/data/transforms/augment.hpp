#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/data/image.hpp>
#include <tessera/data/image/affine.hpp>
#include <tessera/data/image/color.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/transform.hpp>

namespace tessera::data {

/// Each of the first three draws a factor from [max(0, 1 - value), 1 + value]. 0 leaves that step out.
struct ColorJitterOptions {
  double brightness = 0;  ///< A factor of 0 gives black.
  double contrast = 0;    ///< A factor of 0 gives the mean grey.
  double saturation = 0;  ///< A factor of 0 gives a grey image.
  double hue = 0;         ///< The largest shift either way, in turns.
};

/// torchvision's `ColorJitter`: the four steps in random order.
inline Transform color_jitter(const ColorJitterOptions& options) {
  constexpr std::string_view op = "color_jitter";
  detail::check_between(op, ".brightness", options.brightness, 0, 255);
  detail::check_between(op, ".contrast", options.contrast, 0, 255);
  detail::check_between(op, ".saturation", options.saturation, 0, 255);
  detail::check_between(op, ".hue", options.hue, 0, 0.5);
  const auto change = [=](Image& image, Random& random) {
    const auto around_one = [](double spread) { return Interval{std::max(0.0, 1 - spread), 1 + spread}; };
    std::array steps{std::pair{&detail::adjust_brightness, around_one(options.brightness)},
                     std::pair{&detail::adjust_contrast, around_one(options.contrast)},
                     std::pair{&detail::adjust_saturation, around_one(options.saturation)},
                     std::pair{&detail::adjust_hue, Interval{-options.hue, options.hue}}};
    for (std::int64_t left = 4; left > 0; --left) {
      const auto [adjust, range] =
          std::exchange(steps[static_cast<std::size_t>(random.below(left))], steps[static_cast<std::size_t>(left - 1)]);
      if (range.low < range.high) adjust(image, random.uniform(range.low, range.high));
    }
  };
  return Transform({op, change});
}

/// The defaults are timm's `rand-m9-mstd0.5-inc1`.
struct RandAugmentOptions {
  int layers = 2;                                        ///< How many operations are drawn.
  double magnitude = 9;                                  ///< From 0, which is mildest, to 10.
  double magnitude_std = 0.5;                            ///< Of the normal noise on each magnitude.
  double probability = 0.5;                              ///< That an operation which was drawn is applied.
  Interpolation interpolation = Interpolation::bicubic;  ///< For rotations, shears and shifts.
  Pixel fill{124, 116, 104};                             ///< What moves into the image from outside: ImageNet's mean.
};

}  // namespace tessera::data

namespace tessera::detail {

enum class AugmentOp : std::uint8_t {
  auto_contrast,
  equalize,
  invert,
  rotate,
  posterize,
  solarize,
  solarize_add,
  saturation,
  contrast,
  brightness,
  sharpness,
  shear_x,
  shear_y,
  translate_x,
  translate_y,
};
inline constexpr int augment_ops = static_cast<int>(AugmentOp::translate_y) + 1;

/// `strength` is from 0 to 1.
inline void augment(data::Image& image, AugmentOp op, double strength, const data::RandAugmentOptions& options,
                    data::Random& random) {
  const auto either_way = [&](double most) { return random.chance(0.5) ? strength * most : -strength * most; };
  const auto factor = [&] { return std::max(0.1, 1 + either_way(0.9)); };
  const auto up_to = [&](int most) { return static_cast<int>(strength * most); };
  const auto move = [&](const Affine& map) { warp(image, map, options.interpolation, options.fill); };
  switch (op) {
    case AugmentOp::auto_contrast: return change_by_histogram(image, &auto_contrast_table);
    case AugmentOp::equalize: return change_by_histogram(image, &equalize_table);
    case AugmentOp::invert: return change_levels(image, [](int level) { return 255 - level; });
    case AugmentOp::rotate: return move(Affine::rotation(either_way(30), image.size()));
    case AugmentOp::posterize: return change_levels(image, [&](int level) { return level & (0xf0 << up_to(4)); });
    case AugmentOp::solarize:
      return change_levels(image, [&](int level) { return level < 256 - up_to(256) ? level : 255 - level; });
    case AugmentOp::solarize_add:
      return change_levels(image, [&](int level) { return level < 128 ? level + up_to(110) : level; });
    case AugmentOp::saturation: return adjust_saturation(image, factor());
    case AugmentOp::contrast: return adjust_contrast(image, factor());
    case AugmentOp::brightness: return adjust_brightness(image, factor());
    case AugmentOp::sharpness: return adjust_sharpness(image, factor());
    case AugmentOp::shear_x: return move({.xy = either_way(0.3)});
    case AugmentOp::shear_y: return move({.yx = either_way(0.3)});
    case AugmentOp::translate_x: return move({.x0 = either_way(0.45) * static_cast<double>(image.width())});
    case AugmentOp::translate_y: return move({.y0 = either_way(0.45) * static_cast<double>(image.height())});
  }
}

}  // namespace tessera::detail

namespace tessera::data {

/// RandAugment (Cubuk et al., 2019) with timm's 15 "increasing" operations, all of which grow with the magnitude.
inline Transform rand_augment(const RandAugmentOptions& options = {}) {
  constexpr std::string_view op = "rand_augment";
  detail::check_between(op, ".layers", options.layers, 0, 100);
  detail::check_between(op, ".magnitude", options.magnitude, 0, 10);
  detail::check_between(op, ".magnitude_std", options.magnitude_std, 0, 100);
  detail::check_between(op, ".probability", options.probability, 0, 1);
  const auto change = [=](Image& image, Random& random) {
    for (int layer = 0; layer < options.layers; ++layer) {
      const auto drawn = static_cast<detail::AugmentOp>(random.below(detail::augment_ops));
      if (!random.chance(options.probability)) continue;
      const double magnitude = std::clamp(random.normal(options.magnitude, options.magnitude_std), 0.0, 10.0);
      detail::augment(image, drawn, magnitude / 10, options, random);
    }
  };
  return Transform({op, change});
}

}  // namespace tessera::data
