#pragma once

#include <tessera/comm/world.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/tensor/tensor.hpp>

#ifdef TESSERA_TEST_CUDA
#include <tessera/cuda.hpp>
#endif

// The device under test. A test that names `Device` is built three times: for `Cpu`, for `Cuda` by nvcc, and for `Cuda`
// on the doubles in tests/cuda/doubles. The .cpp files of this folder are built once, and must not name it.

namespace tessera::test {

#ifdef TESSERA_TEST_CUDA
using Device = Cuda;
#else
using Device = Cpu;
#endif

#ifdef TESSERA_TEST_DOUBLES
inline constexpr bool on_doubles = true;
#else
inline constexpr bool on_doubles = false;
#endif

template <class S, class T = double>
using Vector = Tensor<Device, T, Contiguous<1>, S>;
template <class S, class T = double>
using Matrix = Tensor<Device, T, Contiguous<2>, S>;

/// The rank's memory on the device.
template <class D = Device>
MemoryUse memory_of(const World& world) {
  if constexpr (requires { D::memory(); }) {
    return D::memory();
  } else {
    return world.memory();
  }
}

}  // namespace tessera::test
