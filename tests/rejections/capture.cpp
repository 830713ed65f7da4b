#include <vector>

#include <tessera/tensor/capture.hpp>

using namespace tessera;
using Vector = Tensor<Cpu, float, Contiguous<1>, Local>;

void misuse([[maybe_unused]] const Vector& x) {
#if CASE == 1  // expect: A captured step takes tensors, numbers and enums. Pass the members
  capture([](const std::vector<Vector>&) {})(std::vector{x});
#endif
#if CASE == 2  // expect: A captured step returns nothing, a tensor, or a pair or tuple of tensors. Read values after it.
  capture([](const Vector&) { return 1.0F; })(x);
#endif
}
