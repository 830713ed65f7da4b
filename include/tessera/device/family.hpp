#pragma once

// A family is a set of kernels that each device tunes for itself, such as `Gemm<D>`. device/gemm.hpp states its
// contract, and device/cpu/gemm.hpp and device/cuda/gemm.hpp specialise it.

namespace tessera {

struct Cpu;
struct Cuda;

namespace detail {

/// The base of a family's primary template, which is reached only where the device's own kernels are not included.
template <class Device>
struct MissingKernels {
  static_assert(
      sizeof(Device) == 0,
      "This op needs the device's kernels. Include <tessera/tessera.hpp> for Cpu, <tessera/cuda.hpp> for Cuda.");
};

}  // namespace detail
}  // namespace tessera
