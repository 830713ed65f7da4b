#pragma once

#include <png.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
#include <tessera/data/image/exif.hpp>

namespace tessera::detail {

/// Decodes one PNG file with libpng. Alpha is dropped and gamma is ignored, as by Pillow's `convert("RGB")`.
class PngDecoder {
 public:
  static constexpr std::string_view signature = "\x89PNG\r\n\x1a\n";

  PngDecoder(FileBytes bytes, const data::DecodeOptions& options) : rest_(bytes), options_(options) {}
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  data::Image decode(ChooseRegion choose) {
    jump_.guard([&] {
      png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, &on_error, [](png_structp, png_const_charp) {});
      info_ = png_create_info_struct(png_);
    });
    require(info_ != nullptr, "libpng could not start");
    jump_.guard([&] {
      png_set_read_fn(png_, this, &on_read);
      // Text and colour profiles are of no use here, and may unpack to any size.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
      png_read_info(png_, info_);
    });
    const data::Size stored{png_get_image_height(png_, info_), png_get_image_width(png_, info_)};
    check_pixels(stored, options_);
    data::Image image(stored);
    jump_.guard([&] {
      png_set_expand(png_);
      png_set_scale_16(png_);
      png_set_gray_to_rgb(png_);
      png_set_filler(png_, 0, PNG_FILLER_AFTER);
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      for (int pass = 0; pass < passes; ++pass)
        for (std::int64_t y = 0; y < stored.height; ++y) png_read_row(png_, image.row(y)->data(), nullptr);
      png_read_end(png_, info_);
    });
    png_bytep exif = nullptr;
    png_uint_32 exif_size = 0;
    if (options_.exif_orientation) png_get_eXIf_1(png_, info_, &exif_size, &exif);
    const Orientation orientation = exif_orientation({exif, exif_size});
    const Region region = orientation.stored_region(choose(orientation.upright(stored)), stored);
    return orientation.upright(cropped(std::move(image), region));
  }

 private:
  static void on_error(png_structp png, png_const_charp message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->jump_.leave("broken or unsupported PNG: ", message);
  }

  static void on_read(png_structp png, png_bytep to, std::size_t count) {
    PngDecoder& decoder = *static_cast<PngDecoder*>(png_get_io_ptr(png));
    if (count > decoder.rest_.size()) decoder.jump_.leave(cut_off_text);
    std::copy_n(decoder.rest_.begin(), count, to);
    decoder.rest_ = decoder.rest_.subspan(count);
  }

  FileBytes rest_;
  data::DecodeOptions options_;
  ErrorJump jump_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
};

}  // namespace tessera::detail
