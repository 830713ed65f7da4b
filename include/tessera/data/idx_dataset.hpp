#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/idx.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/random.hpp>
#include <tessera/data/transform.hpp>

namespace tessera::data {

/// A data set of grey images and their labels, from two IDX files such as MNIST's. It holds both in memory.
class IdxDataset {
 public:
  /// The files hold [images, height, width] and [images], plain or gzipped.
  IdxDataset(const std::filesystem::path& images, const std::filesystem::path& labels, Transform transform = {})
      : images_(read_idx(images)), labels_(read_idx(labels)), transform_(std::move(transform)) {
    require(images_.shape.size() == 3 && images_.shape[1] > 0 && images_.shape[2] > 0, "IdxDataset: ", images.string(),
            " has the shape ", detail::list_text(images_.shape),
            ", not [images, height, width]. Give the images first");
    require(labels_.shape == std::vector{size()}, "IdxDataset: ", labels.string(), " has the shape ",
            detail::list_text(labels_.shape), ", not one label for each of the ", size(), " images in ",
            images.string());
  }

  /// The number of images.
  [[nodiscard]] std::int64_t size() const { return images_.shape[0]; }
  /// Without making the image.
  [[nodiscard]] std::int64_t label(std::int64_t index) const {
    detail::check_sample_index("IdxDataset", index, size());
    return labels_.values[static_cast<std::size_t>(index)];
  }

  /// A transformed image of one channel, and its label.
  Sample read(std::int64_t index, Random& random) const {
    Sample sample{Image({images_.shape[1], images_.shape[2]}, 1), label(index)};
    const std::uint8_t* next = images_.values.data() + index * images_.shape[1] * images_.shape[2];
    detail::for_each_pixel(sample.input, [&](Pixel& pixel) { pixel.fill(*next++); });
    transform_(sample.input, random);
    return sample;
  }

 private:
  IdxArray images_;
  IdxArray labels_;
  Transform transform_;
};

}  // namespace tessera::data
