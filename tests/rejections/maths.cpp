#include <cmath>
#include <cstdint>

#include <tessera/tessera.hpp>

using namespace tessera;

using Labels = Tensor<Cpu, std::int64_t, Contiguous<1>, Local>;

struct Twice {
  template <class T>
  T operator()(T x) const { return 2 * x; }
};

struct Qualified {
  template <class T>
  T operator()(T x) const { return std::exp(x); }
};

void misuse([[maybe_unused]] const Tensor<Cpu, float, Contiguous<2>, Local>& x, [[maybe_unused]] const Labels& labels) {
#if CASE == 1  // expect: This einsum string has a stray character.
  einsum<"i1,jk->ik">(x, x);
#endif
#if CASE == 2  // expect: This einsum string has another number of terms than there are tensors.
  einsum<"ij->i">(x, x);
#endif
#if CASE == 3  // expect: An einsum term does not fit its tensor.
  einsum<"ijk,jk->i">(x, x);
#endif
#if CASE == 4  // expect: The result of this einsum has a letter that no operand has.
  einsum<"ij,jk->il">(x, x);
#endif
#if CASE == 5  // expect: The result of this einsum has a letter twice.
  einsum<"ij->ii">(x);
#endif
#if CASE == 6  // expect: This function cannot be fused.
  fuse(Twice{}, x, x);
#endif
#if CASE == 7  // expect: A fused function computes with its own type T
  fuse(Qualified{}, x);
#endif
#if CASE == 8  // expect: This tensor has no such axis.
  cumsum<2>(x);
#endif
#if CASE == 9  // expect: This op needs a floating-point tensor.
  var(labels);
#endif
#if CASE == 10  // expect: A loss on labels has no batchmean.
  nll_loss<Reduction::batchmean>(x, labels);
#endif
#if CASE == 11  // expect: linspace makes a floating-point vector.
  linspace<Labels>(0, 1, 2);
#endif
}
