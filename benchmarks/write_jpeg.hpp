#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>

#include <tessera/data/image.hpp>
#include <tessera/data/image/jpeg.hpp>

namespace benchmark {

struct JpegOptions {
  int quality = 90;
  int across = 2;  ///< Pixels for each sample of chroma.
  int down = 2;
  bool progressive = false;
};

inline void write_jpeg(const std::filesystem::path& path, tessera::data::Image image, const JpegOptions& options = {}) {
  std::filesystem::create_directories(path.parent_path());
  std::FILE* file = std::fopen(path.c_str(), "wb");
  tessera::require(file != nullptr, "cannot write ", path.string());
  jpeg_error_mgr errors{};
  jpeg_compress_struct info{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  jpeg_stdio_dest(&info, file);
  info.image_height = static_cast<JDIMENSION>(image.height());
  info.image_width = static_cast<JDIMENSION>(image.width());
  info.input_components = 4;
  info.in_color_space = JCS_EXT_RGBX;
  jpeg_set_defaults(&info);
  jpeg_set_quality(&info, options.quality, TRUE);
  info.comp_info[0].h_samp_factor = options.across;
  info.comp_info[0].v_samp_factor = options.down;
  if (options.progressive) jpeg_simple_progression(&info);
  jpeg_start_compress(&info, TRUE);
  for (std::int64_t y = 0; y < image.height(); ++y) {
    JSAMPROW row = image.row(y)->data();
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::fclose(file);
}

}  // namespace benchmark
