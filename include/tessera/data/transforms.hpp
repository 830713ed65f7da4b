#pragma once

#include <cstdint>

#include <tessera/data/image.hpp>
#include <tessera/data/transform.hpp>
#include <tessera/data/transforms/augment.hpp>
#include <tessera/data/transforms/finish.hpp>
#include <tessera/data/transforms/geometry.hpp>

// All transforms, and the presets made of them.

namespace tessera::data {

/// The defaults are torchvision's.
struct ImagenetEvalOptions {
  std::int64_t resize = 256;  ///< The shorter side.
  std::int64_t crop = 224;    ///< The side of the central square.
  /// torchvision's weights expect bilinear, and most of timm's bicubic.
  Interpolation interpolation = Interpolation::bilinear;
};

/// Resize, centre crop, normalise.
inline Transform imagenet_eval(const ImagenetEvalOptions& options = {}) {
  return compose({resize(options.resize, options.interpolation), center_crop(options.crop), normalize()});
}

/// For `swin_train`.
struct SwinTrainOptions {
  std::int64_t size = 224;  ///< The side of the square result.
};

/// timm's training transform with bicubic resizing, `rand-m9-mstd0.5-inc1` and pixel erasing at 0.25. As there,
/// RandAugment takes the place of colour jitter.
inline Transform swin_train(const SwinTrainOptions& options = {}) {
  return compose({random_resized_crop({.size = options.size, .interpolation = Interpolation::bicubic}),
                  random_horizontal_flip(), rand_augment(), normalize(),
                  random_erasing({.probability = 0.25, .noise = true})});
}

}  // namespace tessera::data
