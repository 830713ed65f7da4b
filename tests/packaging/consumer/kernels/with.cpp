#include <tessera/ops/matmul.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>

using namespace tessera;

float product_without_the_target(float a, float b);

template <class T>
T square_by_matmul(T value) {
  const auto x = full<Tensor<Cpu, T, Contiguous<2>, Local>>({1, 1}, value);
  return to_vector(matmul(x, x)).at(0);
}

// The other file has its own copy of the kernel for float. That for double can only come from tessera::kernels.
int main() { return square_by_matmul(3.F) == product_without_the_target(3, 3) && square_by_matmul(4.) == 16 ? 0 : 1; }
