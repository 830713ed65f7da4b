#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/core/shape.hpp>

namespace tessera::data {

/// Red, green, blue and a byte that means nothing. In a grey image the first three are equal.
using Pixel = std::array<std::uint8_t, 4>;

/// Of an image, in pixels.
struct Size {
  std::int64_t height = 0;  ///< Rows.
  std::int64_t width = 0;   ///< Columns.

  /// Both sides are equal.
  friend bool operator==(const Size&, const Size&) = default;
  /// As in "375 x 500", the height first.
  friend std::string to_string(const Size& size) { return detail::text(size.height, " x ", size.width); }
};

/// Pillow's filters of these names.
enum class Interpolation : std::uint8_t { bilinear, bicubic };

}  // namespace tessera::data

namespace tessera::detail {

/// The size from which Pillow takes an image for an attack.
inline constexpr std::int64_t default_max_pixels = 178'956'970;

struct Region {
  std::int64_t top = 0;
  std::int64_t left = 0;
  data::Size size;
};

struct Erasure {
  Region region;
  bool noise = false;
  RandomDraw draw;
};

/// What turns an image's levels into a tensor's values. It waits until those are written, so that they are written
/// once.
struct Finish {
  bool normalized = false;
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> std{1, 1, 1};
  std::vector<Erasure> erasures{};

  [[nodiscard]] bool empty() const { return !normalized && erasures.empty(); }
};

/// Rows and columns are allocated in multiples of this, so kernels need no remainder loops.
inline constexpr std::int64_t pixel_block = 8;

}  // namespace tessera::detail

namespace tessera::data {

/// Pixels of 8 bits a channel, in host memory. In a floating-point tensor, levels of 0 to 255 become 0 to 1.
class Image {
 public:
  /// Black, with 1 or 3 channels.
  explicit Image(Size size, int channels = 3) : size_(size), channels_(channels) {
    constexpr std::int64_t longest = std::int64_t{1} << 28U;
    require(size.height > 0 && size.width > 0 && size.height <= longest && size.width <= longest, "Image: the size is ",
            size, ". Give sides from 1 to ", longest);
    require(channels == 1 || channels == 3, "Image: ", channels, " channels. Give 1 or 3");
    bytes_.resize(static_cast<std::size_t>(detail::round_up(size.height, detail::pixel_block) * stride()) *
                  sizeof(Pixel));
  }

  ///@{
  /// In pixels.
  [[nodiscard]] Size size() const { return size_; }
  [[nodiscard]] std::int64_t height() const { return size_.height; }
  [[nodiscard]] std::int64_t width() const { return size_.width; }
  ///@}
  /// 1 or 3. A pixel has four bytes either way.
  [[nodiscard]] int channels() const { return channels_; }
  /// The pixels from the start of one row to that of the next.
  [[nodiscard]] std::int64_t stride() const { return detail::round_up(size_.width, detail::pixel_block); }

  ///@{
  /// The `width()` pixels of row `y`, counted from the top. It is not checked.
  [[nodiscard]] Pixel* row(std::int64_t y) { return reinterpret_cast<Pixel*>(bytes_.data()) + y * stride(); }
  [[nodiscard]] const Pixel* row(std::int64_t y) const {
    return reinterpret_cast<const Pixel*>(bytes_.data()) + y * stride();
  }
  ///@}

  /// \cond
  friend detail::Finish& finish_of(Image& image) { return image.finish_; }
  friend const detail::Finish& finish_of(const Image& image) { return image.finish_; }
  /// \endcond

 private:
  Size size_;
  int channels_;
  std::vector<std::uint8_t> bytes_;  // g++ clears a vector of pixels one at a time.
  detail::Finish finish_;
};

/// What `ImageFolder` and `IdxDataset` hold.
struct Sample {
  Image input;             ///< After the transform.
  std::int64_t label = 0;  ///< The class, counted from 0.
};

}  // namespace tessera::data

namespace tessera::detail {

/// Calls `visit(pixel)` row by row.
template <class AnyImage, class Visit>
void for_each_pixel(AnyImage& image, const Visit& visit) {
  for (std::int64_t y = 0; y < image.height(); ++y) std::for_each_n(image.row(y), image.width(), visit);
}

/// What of `region` lies outside the image is black.
inline data::Image cropped(data::Image image, const Region& region) {
  if (region.top == 0 && region.left == 0 && region.size == image.size()) return image;
  data::Image part(region.size, image.channels());
  const std::int64_t left = std::max<std::int64_t>(region.left, 0);
  const std::int64_t right = std::min(region.left + part.width(), image.width());
  const std::int64_t bottom = std::min(region.top + part.height(), image.height());
  for (std::int64_t y = std::max<std::int64_t>(region.top, 0); y < bottom && left < right; ++y)
    std::copy(image.row(y) + left, image.row(y) + right, part.row(y - region.top) + (left - region.left));
  return part;
}

inline void flip_horizontally(data::Image& image) {
  for (std::int64_t y = 0; y < image.height(); ++y)
    for (data::Pixel *left = image.row(y), *right = left + image.width() - 1; left < right; ++left, --right)
      *left = std::exchange(*right, *left);  // std::swap would go byte by byte.
}

inline void flip_vertically(data::Image& image) {
  for (std::int64_t y = 0; y < image.height() / 2; ++y)
    std::swap_ranges(image.row(y), image.row(y) + image.width(), image.row(image.height() - 1 - y));
}

}  // namespace tessera::detail
