#pragma once

#include <cmath>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/transform.hpp>
#include <tessera/data/transforms/geometry.hpp>

// These two act on the values that a tensor gets, not on levels, so they come last and in this order.

namespace tessera::data {

/// (level / 255 - mean) / std, with one value for each channel or one for all.
inline Transform normalize(const std::vector<double>& mean, const std::vector<double>& std) {
  require((mean.size() == 1 || mean.size() == 3) && std.size() == mean.size(), "normalize: ", mean.size(),
          " means and ", std.size(), " deviations. Give 1 or 3 of each");
  detail::Finish finish{.normalized = true};
  for (std::size_t c = 0; c < 3; ++c) {
    finish.mean[c] = static_cast<float>(mean[c % mean.size()]);
    finish.std[c] = static_cast<float>(std[c % std.size()]);
    require(std::isfinite(finish.mean[c]) && std::isfinite(finish.std[c]) && finish.std[c] > 0,
            "normalize: the mean is ", detail::list_text(mean), " and the deviation ", detail::list_text(std),
            ". Give finite values, and deviations above 0");
  }
  const auto change = [finish, values = std::ssize(mean)](Image& image, Random&) {
    require(values <= image.channels(), "normalize: 3 means for a grey image. Give one, as in normalize({0.5}, {0.5})");
    finish_of(image) = finish;
  };
  return Transform({"normalize", change});
}

/// By ImageNet's statistics.
inline Transform normalize() { return normalize({0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}); }

/// The defaults are timm's.
struct RandomErasingOptions {
  double probability = 0.5;       ///< That an image is erased at all.
  Interval scale{0.02, 1.0 / 3};  ///< The rectangle's share of the area.
  Interval ratio{0.3, 1 / 0.3};   ///< Its height over its width.
  bool noise = false;             ///< Standard normal values instead of zeros: timm's mode "pixel".
};

/// Overwrites a random rectangle (Zhong et al., 2017), unless ten in a row do not fit.
inline Transform random_erasing(const RandomErasingOptions& options = {}) {
  constexpr std::string_view op = "random_erasing";
  detail::check_between(op, ".probability", options.probability, 0, 1);
  detail::check_scale_and_ratio(op, options.scale, options.ratio);
  const auto change = [=](Image& image, Random& random) {
    if (!random.chance(options.probability)) return;
    for (int attempt = 0; attempt < 10; ++attempt) {
      Size part = detail::random_size(image.size(), options.scale, options.ratio, random);
      std::swap(part.height, part.width);
      if (part.height >= image.height() || part.width >= image.width()) continue;
      finish_of(image).erasures.push_back(
          {detail::random_place(image.size(), part, random), options.noise, {random(), random()}});
      return;
    }
  };
  return Transform({.name = op, .change = change, .on_levels = false});
}

}  // namespace tessera::data
