#pragma once

#include <vector>

#include <tessera/tessera.hpp>

/// A gradient that takes random numbers, a product, an elementwise kernel, autograd and an all-reduce. It is `static`
/// so that each file runs its own copy, on the library's shared symbols.
template <class Device>
static std::vector<float> gradient(const tessera::World& world) {
  using namespace tessera;
  const auto x = arange<Tensor<Device, float, Contiguous<2>, Split<0>>>(world.placement(), {5, 3});
  const auto w = nn::parameter(randn<Tensor<Device, float, Contiguous<2>, Broadcast>>(world.placement(), {3, 2}));
  const auto y = relu(matmul(x, w));
  backward(y, y);
  return to_vector(to_global<Broadcast>(w.grad()));
}

std::vector<float> cpu_gradient_by_nvcc(const tessera::World& world);
std::vector<float> cuda_gradient(const tessera::World& world);
