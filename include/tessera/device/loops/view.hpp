#pragma once

#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>

namespace tessera::detail {

/// An operand of a device's `map` or `reduce`. The element at coordinates c is `first[dot(c, strides)]`, and a stride
/// of 0 repeats it along that axis. `Cursor` is a pointer, or a `Counter`.
template <class Cursor>
struct View {
  Cursor first;
  Dims strides;
};

}  // namespace tessera::detail

namespace tessera::kit {

/// Reads as the sequence start, start + 1, ...: it hands a kernel the position of its element.
struct Counter {
  std::int64_t start = 0;  ///< The first number.

  ///@{
  /// As for a pointer into that sequence.
  TESSERA_HOST_DEVICE constexpr std::int64_t operator[](std::int64_t offset) const { return start + offset; }
  TESSERA_HOST_DEVICE constexpr Counter operator+(std::int64_t offset) const { return {start + offset}; }
  ///@}
};

}  // namespace tessera::kit
