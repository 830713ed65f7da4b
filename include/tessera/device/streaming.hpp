#pragma once

#include <tessera/core/list.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/family.hpp>

namespace tessera::detail {

/// `for_each_of` for kernels that stream through memory with so much arithmetic that a device may gain from compiling
/// them for each of its instruction sets. A kernel that `is_light` is spared that.
template <class D>
struct Streaming {
  template <class Kernel>
  static void for_each_of(const List<Job<Kernel>>& jobs) {
    D::for_each_of(jobs);
  }
};

template <>
struct Streaming<Cpu>;

}  // namespace tessera::detail
