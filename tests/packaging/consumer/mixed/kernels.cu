#include <tessera/cuda.hpp>

#include "step.hpp"

std::vector<float> cpu_gradient_by_nvcc(const tessera::World& world) { return gradient<tessera::Cpu>(world); }
std::vector<float> cuda_gradient(const tessera::World& world) { return gradient<tessera::Cuda>(world); }
