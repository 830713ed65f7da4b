#pragma once

#include <cstdint>

#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// The lines along one axis of a dense shard, numbered in the order of memory.
struct Lines {
  std::int64_t count = 1;
  std::int64_t length;
  std::int64_t stride;

  template <class S>
  Lines(const S& shard, int axis) : length(shard.shape()[axis]), stride(shard.strides()[axis]) {
    for (int other = 0; other < S::axes; ++other)
      if (other != axis) count *= shard.shape()[other];
  }

  /// The offset of a line's first element.
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t start(std::int64_t line) const {
    return line / stride * length * stride + line % stride;
  }

  void compare(const auto& note) const { note(count, length, stride); }
};

}  // namespace tessera::detail
