#include <cstdint>

#include <tessera/tessera.hpp>

using namespace tessera;

template <int Axes, class T, class S = Split<0>>
using Of = Tensor<Cpu, T, Contiguous<Axes>, S>;

void misuse([[maybe_unused]] Of<2, float>& rows, [[maybe_unused]] Of<2, bool>& mask,
            [[maybe_unused]] Of<1, std::int64_t>& index, [[maybe_unused]] Of<1, std::int64_t, Broadcast>& whole) {
#if CASE == 1  // expect: permute takes each axis of the tensor once. Name them in their new order
  permute<0, 0>(rows);
#endif
#if CASE == 2  // expect: permute takes each axis of the tensor once. Name them in their new order
  permute<0, 2, 1>(rows);
#endif
#if CASE == 3  // expect: This tensor has no such axis. Count from 0
  roll<2>(rows, 1);
#endif
#if CASE == 4  // expect: This op adds axes in front, and drops none. Give a number for each axis
  expand(rows, {4});
#endif
#if CASE == 5  // expect: An operand has the wrong number of axes for this op.
  tril(index);
#endif
#if CASE == 6  // expect: An operand has the wrong number of axes for this op.
  masked_fill(index, mask, 0);
#endif
#if CASE == 7  // expect: An operand has the wrong dtype, and dtypes never mix silently.
  masked_select(rows, rows);
#endif
#if CASE == 8  // expect: An operand has the wrong dtype, and dtypes never mix silently.
  scatter<1>(rows, rows, rows);
#endif
#if CASE == 9  // expect: index_put_ needs indices that are not split.
  index_put_(rows, {index}, 0);
#endif
#if CASE == 10  // expect: index_put_ got more index vectors than the tensor has axes.
  index_put_(whole, {whole, whole}, 0);
#endif
#if CASE == 11  // expect: An operand has the wrong number of axes for this op.
  searchsorted(mask, cast<bool>(index));
#endif
#if CASE == 12  // expect: An operand has the wrong number of axes for this op.
  pixel_shuffle(rows, 2);
#endif
#if CASE == 13  // expect: This tensor has no such axis. Count from 0
  chunk<2>(rows, 2);
#endif
}
