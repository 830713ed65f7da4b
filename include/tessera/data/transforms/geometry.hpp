#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/resample.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/transform.hpp>

namespace tessera::detail {

inline void check_size(std::string_view op, data::Size size) {
  require(size.height > 0 && size.width > 0 && size.height <= default_max_pixels / size.width, op, ": the size is ",
          size, ". Give sides of 1 or more, and at most ", default_max_pixels, " pixels");
}

inline void check_scale_and_ratio(std::string_view op, data::Interval scale, data::Interval ratio) {
  require(scale.low >= 0 && scale.low <= scale.high && scale.high <= 1, op, ": .scale is {", scale.low, ", ",
          scale.high, "}. Give shares of the area from 0 to 1, the smaller first");
  require(ratio.low > 0 && ratio.low <= ratio.high && std::isfinite(ratio.high), op, ": .ratio is {", ratio.low, ", ",
          ratio.high, "}. Give ratios above 0, the smaller first");
}

/// A rectangle with a uniform share of the area of `whole`, and a log-uniform ratio of width to height.
inline data::Size random_size(data::Size whole, data::Interval scale, data::Interval ratio, data::Random& random) {
  const double area = random.uniform(scale.low, scale.high) * static_cast<double>(whole.height * whole.width);
  const double aspect = std::exp(random.uniform(std::log(ratio.low), std::log(ratio.high)));
  return {std::llrint(std::sqrt(area / aspect)), std::llrint(std::sqrt(area * aspect))};
}

inline Region random_place(data::Size whole, data::Size part, data::Random& random) {
  return {random.below(whole.height - part.height + 1), random.below(whole.width - part.width + 1), part};
}

/// After ten rectangles that do not fit, it takes the largest central one whose ratio is allowed.
inline Region random_crop(data::Size whole, data::Interval scale, data::Interval ratio, data::Random& random) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const data::Size part = random_size(whole, scale, ratio, random);
    if (part.height > 0 && part.height <= whole.height && part.width > 0 && part.width <= whole.width)
      return random_place(whole, part, random);
  }
  const auto side = [](double wanted, std::int64_t most) {
    return std::llrint(std::clamp(wanted, 1.0, static_cast<double>(most)));
  };
  const data::Size part{side(static_cast<double>(whole.width) / ratio.low, whole.height),
                        side(static_cast<double>(whole.height) * ratio.high, whole.width)};
  return {(whole.height - part.height) / 2, (whole.width - part.width) / 2, part};
}

inline data::Transform random_flip(std::string_view op, double probability, void (*flip)(data::Image&)) {
  check_between(op, "the probability", probability, 0, 1);
  return data::Transform({op, [=](data::Image& image, data::Random& random) {
                            if (random.chance(probability)) flip(image);
                          }});
}

}  // namespace tessera::detail

namespace tessera::data {

/// To exactly `size`, antialiased as in Pillow.
inline Transform resize(Size size, Interpolation interpolation = Interpolation::bilinear) {
  detail::check_size("resize", size);
  return Transform({"resize", [=](Image& image, Random&) { detail::resample(image, size, interpolation); }});
}

/// Keeps the proportions.
inline Transform resize(std::int64_t shorter_side, Interpolation interpolation = Interpolation::bilinear) {
  detail::check_size("resize", {shorter_side, shorter_side});
  const auto change = [=](Image& image, Random&) {
    const std::int64_t shorter = std::min(image.height(), image.width());
    const Size size{shorter_side * image.height() / shorter, shorter_side * image.width() / shorter};
    detail::require_good(size.height * size.width <= detail::default_max_pixels, "resize: an image of ", image.size(),
                         " would become ", size, ", which is too large. Crop it first");
    detail::resample(image, size, interpolation);
  };
  return Transform({"resize", change});
}

/// Pads a smaller image with black.
inline Transform center_crop(Size size) {
  detail::check_size("center_crop", size);
  const auto crop = [=](Size whole, Random&) {
    // As torchvision rounds it: halves go to the even side when it crops, and toward zero when it pads.
    const auto start = [](std::int64_t spare) -> std::int64_t {
      return spare < 0 ? spare / 2 : std::llrint(static_cast<double>(spare) / 2);
    };
    return detail::Region{start(whole.height - size.height), start(whole.width - size.width), size};
  };
  return Transform({.name = "center_crop", .crop = crop});
}

/// To a square.
inline Transform center_crop(std::int64_t side) { return center_crop(Size{side, side}); }

/// The defaults are torchvision's.
struct RandomResizedCropOptions {
  std::int64_t size = 224;                                ///< The side of the result.
  Interval scale{0.08, 1};                                ///< The crop's share of the area.
  Interval ratio{3.0 / 4, 4.0 / 3};                       ///< Its width over its height.
  Interpolation interpolation = Interpolation::bilinear;  ///< For the resizing.
};

/// A random rectangle, resized to a square.
inline Transform random_resized_crop(const RandomResizedCropOptions& options = {}) {
  constexpr std::string_view op = "random_resized_crop";
  detail::check_size(op, {options.size, options.size});
  detail::check_scale_and_ratio(op, options.scale, options.ratio);
  const auto crop = [=](Size whole, Random& random) {
    return detail::random_crop(whole, options.scale, options.ratio, random);
  };
  return compose(
      {Transform({.name = op, .crop = crop}), resize(Size{options.size, options.size}, options.interpolation)});
}

/// Swaps left and right, with that probability.
inline Transform random_horizontal_flip(double probability = 0.5) {
  return detail::random_flip("random_horizontal_flip", probability, &detail::flip_horizontally);
}

/// Swaps top and bottom, with that probability.
inline Transform random_vertical_flip(double probability = 0.5) {
  return detail::random_flip("random_vertical_flip", probability, &detail::flip_vertically);
}

}  // namespace tessera::data
