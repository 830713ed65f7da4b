#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>

// clang-format off: these need <cstdio> before them, and this order.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <tessera/data/image.hpp>
#include <tessera/data/image/decoder.hpp>
#include <tessera/data/image/exif.hpp>

#ifndef JCS_EXTENSIONS
#error "tessera::data needs libjpeg-turbo, and this is another libjpeg. Debian: libjpeg-dev."
#endif

namespace tessera::detail {

/// Decodes one JPEG file with libjpeg-turbo, and of it only the blocks that the wanted region needs.
class JpegDecoder {
 public:
  JpegDecoder(FileBytes bytes, const data::DecodeOptions& options)
      : bytes_(bytes),
        options_(options),
        too_many_scans_(text("it has over ", options.max_scans, " scans. Save it again, or raise .max_scans")) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = &on_error;
    errors_.emit_message = &on_message;
    progress_.progress_monitor = &on_progress;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&info_); }

  data::Image decode(ChooseRegion choose) {
    jump_.guard([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, bytes_.data(), bytes_.size());
      if (options_.exif_orientation) jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
      jpeg_read_header(&info_, TRUE);
    });
    const data::Size stored{info_.image_height, info_.image_width};
    check_pixels(stored, options_);
    require_good(has_end(), cut_off_text);
    const Orientation orientation = find_orientation();
    return orientation.upright(decode_region(orientation.stored_region(choose(orientation.upright(stored)), stored)));
  }

 private:
  static JpegDecoder& self(j_common_ptr info) { return *static_cast<JpegDecoder*>(info->client_data); }

  static void on_error(j_common_ptr info) {
    const int code = info->err->msg_code;
    // The library asks for a backing store when it reaches the limit that the variable JPEGMEM sets.
    if (code == JERR_OUT_OF_MEMORY || code == JERR_NO_BACKING_STORE) self(info).jump_.note_no_memory();
    if (code == JWRN_JPEG_EOF) self(info).jump_.leave(cut_off_text);
    std::array<char, JMSG_LENGTH_MAX> message{};
    info->err->format_message(info, message.data());
    self(info).jump_.leave("broken or unsupported JPEG: ", message.data());
  }

  /// The library only warns where it makes up pixels. The other warnings are about quirks of common cameras.
  static void on_message(j_common_ptr info, int level) {
    const int code = info->err->msg_code;
    const bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                          code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && !harmless) on_error(info);
  }

  static void on_progress(j_common_ptr info) {
    JpegDecoder& decoder = self(info);
    if (decoder.info_.input_scan_number > decoder.options_.max_scans)
      decoder.jump_.leave(decoder.too_many_scans_.c_str());
  }

  /// Whether the end marker follows the header. Decoding may stop early, and must still notice a cut-off file.
  [[nodiscard]] bool has_end() const {
    const std::string_view rest(reinterpret_cast<const char*>(info_.src->next_input_byte), info_.src->bytes_in_buffer);
    return rest.rfind("\xff\xd9") != std::string_view::npos;
  }

  [[nodiscard]] Orientation find_orientation() const {
    constexpr std::string_view xmp_prefix = "http://ns.adobe.com/xap/1.0/";
    ImageMetadata metadata;
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view contents(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (contents.starts_with(exif_prefix)) metadata.exif += contents.substr(exif_prefix.size());
      if (contents.starts_with(xmp_prefix)) metadata.xmp = contents;
    }
    return metadata.orientation();
  }

  data::Image decode_region(Region region) {
    const bool inks = info_.jpeg_color_space == JCS_CMYK || info_.jpeg_color_space == JCS_YCCK;
    info_.out_color_space = inks ? JCS_CMYK : JCS_EXT_RGBX;
    // Chroma is interpolated, so the edges of a crop would differ without a margin.
    constexpr std::int64_t margin = 4;
    const auto within = [](std::int64_t value, std::int64_t low, std::int64_t high) {
      return static_cast<JDIMENSION>(std::clamp(value, low, high));
    };
    JDIMENSION left = 0, width = info_.image_width, top = 0, bottom = info_.image_height;
    // Before version 3.0 the library is unsound when it crops rarer kinds of subsampling.
    const bool crop = info_.max_h_samp_factor <= 2 && info_.max_v_samp_factor <= 2;
    if (crop) {
      left = within(region.left - margin, 0, width - 1);
      width = within(region.left + region.size.width + margin, left + 1, width) - left;
      top = within(region.top, 0, bottom - 1);
      bottom = within(region.top + region.size.height, top + 1, bottom);
    }
    jump_.guard([&] {
      jpeg_start_decompress(&info_);
      if (crop) jpeg_crop_scanline(&info_, &left, &width);
      if (top > 0) jpeg_skip_scanlines(&info_, top);
    });
    data::Image image({bottom - top, width});
    jump_.guard([&] {
      while (info_.output_scanline < bottom) {
        JSAMPROW row = image.row(info_.output_scanline - top)->data();
        jpeg_read_scanlines(&info_, &row, 1);
      }
    });
    if (inks) for_each_pixel(image, &inks_to_light);
    return cropped(std::move(image), {region.top - top, region.left - left, region.size});
  }

  /// Inks are stored inverted, as Adobe's programs write them.
  static void inks_to_light(data::Pixel& pixel) {
    for (std::size_t c = 0; c < 3; ++c) pixel[c] = static_cast<std::uint8_t>((pixel[c] * pixel[3] + 127) / 255);
  }

  FileBytes bytes_;
  data::DecodeOptions options_;
  std::string too_many_scans_;
  ErrorJump jump_;
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  jpeg_decompress_struct info_{};
};

}  // namespace tessera::detail
