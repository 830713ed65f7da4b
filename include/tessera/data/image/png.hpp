#pragma once

#include <png.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
#include <tessera/data/image/exif.hpp>
#include <tessera/data/image/png_metadata.hpp>

namespace tessera::detail {

/// Decodes one PNG file with libpng. Alpha is dropped and gamma is ignored, as by Pillow's `convert("RGB")`.
class PngDecoder {
 public:
  PngDecoder(FileBytes bytes, const data::DecodeOptions& options) : rest_(bytes), options_(options) {}
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  data::Image decode(ChooseRegion choose) {
    const std::string_view file(reinterpret_cast<const char*>(rest_.data()), rest_.size());
    jump_.guard([&] {
      png_ = png_create_read_struct_2(
          PNG_LIBPNG_VER_STRING, this, &on_error, [](png_structp, png_const_charp) {}, this, &on_allocate, nullptr);
      info_ = png_create_info_struct(png_);
    });
    require(info_ != nullptr, "read_image: libpng could not start: there is no memory, or its version is not ",
            PNG_LIBPNG_VER_STRING);
    jump_.guard([&] {
      png_set_read_fn(png_, this, &on_read);
      // Text and colour profiles may unpack to any size.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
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
    const Orientation orientation = options_.exif_orientation ? png_metadata(file).orientation() : Orientation{};
    return upright_region(std::move(image), orientation, choose);
  }

 private:
  static void on_error(png_structp png, png_const_charp message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->jump_.leave("broken or unsupported PNG: ", message);
  }

  static png_voidp on_allocate(png_structp png, png_alloc_size_t bytes) {
    void* memory = std::malloc(bytes);
    if (memory == nullptr) static_cast<PngDecoder*>(png_get_mem_ptr(png))->jump_.note_no_memory();
    return memory;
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
