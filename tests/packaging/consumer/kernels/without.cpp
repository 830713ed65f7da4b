#include <tessera/device/cpu/gemm.hpp>

float product_without_the_target(float a, float b) {
  float c = 0;
  tessera::detail::Gemm<tessera::Cpu>::run<float>({1, 1, 1}, &a, &b, nullptr, &c);
  return c;
}
