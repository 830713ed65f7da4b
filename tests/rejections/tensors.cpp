#include <tessera/tessera.hpp>

using namespace tessera;

template <class S, class T = float, class D = Cpu>
using Matrix = Tensor<D, T, Contiguous<2>, S>;

struct OtherDevice : Cpu {};

void misuse([[maybe_unused]] World& world, [[maybe_unused]] Matrix<Split<0>>& rows,
            [[maybe_unused]] Matrix<PartialSum>& parts, [[maybe_unused]] Matrix<Local>& mine) {
#if CASE == 1  // expect: Split<k> names an axis that this tensor lacks.
  zeros<Matrix<Split<2>>>(world.placement(), {2, 2});
#endif
#if CASE == 2  // expect: Split<k> names an axis that this tensor lacks.
  to_global<Split<3>>(rows);
#endif
#if CASE == 3  // expect: An operand has the wrong dtype, and dtypes never mix silently. Convert it with cast<T>(x)
  rows + cast<double>(rows);
#endif
#if CASE == 4  // expect: The operands are on different devices.
  matmul(rows, zeros<Matrix<Broadcast, float, OtherDevice>>(world.placement(), {2, 2}));
#endif
#if CASE == 5  // expect: item() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.
  item(sum(rows));
#endif
#if CASE == 6  // expect: to_vector() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.
  to_vector(rows);
#endif
#if CASE == 7  // expect: An in-place op never converts, and this one would have to.
  clamp_(parts, {.max = 2});
#endif
#if CASE == 8  // expect: A Local tensor mixes only with Broadcast ones.
  mine + rows;
#endif
#if CASE == 9  // expect: The SBP does not fit this placement.
  zeros<Matrix<Split<0>>>(world.mesh(2, 2), {2, 2});
#endif
#if CASE == 10  // expect: A global tensor needs a placement.
  zeros<Matrix<Split<0>>>({2, 2});
#endif
#if CASE == 11  // expect: A Local tensor has no placement.
  to_global<Broadcast>(mine);
#endif
#if CASE == 12  // expect: bool and uint8_t have no partial sums.
  zeros<Matrix<PartialSum, bool>>(world.placement(), {2, 2});
#endif
#if CASE == 13  // expect: This tensor has no such axis.
  sum<2>(rows);
#endif
#if CASE == 14  // expect: An operand has the wrong number of axes for this op.
  matmul(flatten(rows), rows);
#endif
#if CASE == 15  // expect: backward(y) needs a scalar.
  backward(rows);
#endif
#if CASE == 16  // expect: This op needs a floating-point tensor.
  exp(cast<std::int64_t>(rows));
#endif
#if CASE == 17  // expect: An operand has the wrong dtype
  cross_entropy(rows, sum<1>(rows));
#endif
#if CASE == 18  // expect: The operands are on meshes with different numbers of axes.
  rows + zeros<Matrix<Nd<Split<0>, Broadcast>>>(world.mesh(2, 2), {2, 2});
#endif
#if CASE == 19  // expect: Tensors have no == or !=. Use eq(a, b) or ne(a, b)
  if (rows == rows) return;
#endif
#if CASE == 20  // expect: Assignment never converts a tensor.
  rows = parts;
#endif
#if CASE == 21  // expect: bool has no subtraction.
  (rows < 0) - (rows > 0);
#endif
}
