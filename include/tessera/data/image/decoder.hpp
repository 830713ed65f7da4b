#pragma once

#include <array>
#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <new>
#include <span>

#include <tessera/core/function_ref.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>

// What the decoders share.

namespace tessera::data {

/// For `read_image`. An image over a limit is a `BadSample`.
struct DecodeOptions {
  bool exif_orientation = true;                          ///< Turn a photo upright as its EXIF or XMP data says.
  std::int64_t max_pixels = detail::default_max_pixels;  ///< Checked from the header. The default is Pillow's.
  int max_scans = 100;  ///< Of a progressive JPEG. Ten are usual, and each is a pass over the whole image.
};

}  // namespace tessera::data

namespace tessera::detail {

using FileBytes = std::span<const std::uint8_t>;

/// Given the size of the upright image, says which part of it is wanted.
using ChooseRegion = FunctionRef<Region(data::Size)>;

inline void check_pixels(data::Size size, const data::DecodeOptions& options) {
  require_good(size.height * size.width <= options.max_pixels, "it is ", size, ", and the limit is ",
               options.max_pixels, " pixels. Shrink it, or raise .max_pixels");
}

/// Carries a C library's error past its own frames, which an exception must not cross.
class ErrorJump {
 public:
  /// If the calls end in `leave`, it throws a `BadSample`, or `std::bad_alloc` after `note_no_memory`. They must hold
  /// nothing that has a destructor.
  [[gnu::noinline]] void guard(FunctionRef<void()> calls) {
    if (setjmp(target_) != 0) {
      if (no_memory_) throw std::bad_alloc();
      throw data::BadSample(message_.data());
    }
    calls();
  }

  void note_no_memory() { no_memory_ = true; }

  [[noreturn]] void leave(const char* start, const char* rest = "") {
    std::snprintf(message_.data(), message_.size(), "%s%s", start, rest);
    std::longjmp(target_, 1);
  }

 private:
  std::jmp_buf target_{};
  std::array<char, 320> message_{};
  bool no_memory_ = false;
};

inline constexpr const char* cut_off_text = "the file is cut off. Fetch it again";

}  // namespace tessera::detail
