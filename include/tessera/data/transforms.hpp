#pragma once

#include <cstdint>

#include <tessera/data/image.hpp>
#include <tessera/data/transform.hpp>
#include <tessera/data/transforms/augment.hpp>
#include <tessera/data/transforms/finish.hpp>
#include <tessera/data/transforms/geometry.hpp>

// All transforms, and the presets made of them.

namespace tessera::data {

struct ImagenetEvalOptions {
  std::int64_t resize = 256;  ///< The shorter side.
  std::int64_t crop = 224;
  Interpolation interpolation =
      Interpolation::bilinear;  ///< torchvision's weights expect this; most of timm's, bicubic.
};

/// Resize, centre crop, normalise.
inline Transform imagenet_eval(const ImagenetEvalOptions& options = {}) {
  return compose({resize(options.resize, options.interpolation), center_crop(options.crop), normalize()});
}

struct SwinTrainOptions {
  std::int64_t size = 224;
};

/// timm's training transform with bicubic resizing, `rand-m9-mstd0.5-inc1` and pixel erasing at 0.25. As there,
/// RandAugment takes the place of colour jitter.
inline Transform swin_train(const SwinTrainOptions& options = {}) {
  return compose({random_resized_crop({.size = options.size, .interpolation = Interpolation::bicubic}),
                  random_horizontal_flip(), rand_augment(), normalize(),
                  random_erasing({.probability = 0.25, .noise = true})});
}

}  // namespace tessera::data
