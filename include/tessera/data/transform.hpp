#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/random.hpp>

namespace tessera::detail {

/// A crop or a change. A crop is apart because a decoder can do it, by leaving the rest of the file alone.
struct TransformStep {
  std::string_view name;
  std::function<void(data::Image&, data::Random&)> change{};
  std::function<Region(data::Size, data::Random&)> crop{};
  bool on_levels = true;  ///< False for steps that only add to the image's `Finish`.
};

inline void apply_steps(std::span<const TransformStep> steps, data::Image& image, data::Random& random) {
  for (const TransformStep& step : steps) {
    require(!step.on_levels || finish_of(image).empty(), step.name,
            ": the image is normalised or erased already. Put normalize last, or before random_erasing alone");
    if (step.crop) {
      const Region region = step.crop(image.size(), random);
      image = cropped(std::move(image), region);
    } else {
      step.change(image, random);
    }
  }
}

inline void check_between(std::string_view op, std::string_view option, double value, double low, double high) {
  require(value >= low && value <= high, op, ": ", option, " is ", value, ". Give a value from ", low, " to ", high);
}

}  // namespace tessera::detail

namespace tessera::data {

/// Changes an image in place. Several threads call it at once, and its only source of chance is the `Random` it gets.
class Transform {
 public:
  /// Changes nothing.
  Transform() = default;

  /// Your own: any `void(Image&, Random&)`.
  template <class F>
    requires(!std::same_as<F, Transform> && std::is_void_v<std::invoke_result_t<const F&, Image&, Random&>>)
  Transform(F change) : steps_{{"a transform", std::move(change)}} {}

  /// \cond
  explicit Transform(detail::TransformStep step) : steps_{std::move(step)} {}
  /// \endcond

  /// Applies all its steps in order.
  void operator()(Image& image, Random& random) const { detail::apply_steps(steps_, image, random); }

  /// \cond
  friend std::span<const detail::TransformStep> steps_of(const Transform& transform) { return transform.steps_; }
  friend Transform compose(const std::vector<Transform>& transforms);
  /// \endcond

 private:
  std::vector<detail::TransformStep> steps_;
};

/// One after the other.
inline Transform compose(const std::vector<Transform>& transforms) {
  Transform all;
  for (const Transform& each : transforms) all.steps_.insert(all.steps_.end(), each.steps_.begin(), each.steps_.end());
  return all;
}

/// The range of a random factor.
struct Interval {
  double low = 0;   ///< The least value.
  double high = 0;  ///< The greatest.
};

}  // namespace tessera::data
