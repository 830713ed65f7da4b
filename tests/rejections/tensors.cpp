#include <tessera/tessera.hpp>

using namespace tessera;

template <class S, class T = float, class D = Cpu>
using Matrix = Tensor<D, T, Contiguous<2>, S>;
template <class F, class T = float>
using Batch = Tensor<Cpu, T, F, Split<0>>;

struct OtherDevice : Cpu {};

/// A tensor that takes no kernel to make, so that each case compiles quickly.
template <class X>
X given();

void misuse([[maybe_unused]] World& world, [[maybe_unused]] Matrix<Split<0>>& rows,
            [[maybe_unused]] Matrix<PartialSum>& parts, [[maybe_unused]] Matrix<Local>& mine) {
#if CASE == 1  // expect: Split<k> names an axis that this tensor lacks. Choose k from 0
  zeros<Matrix<Split<2>>>(world.placement(), {2, 2});
#endif
#if CASE == 2  // expect: Split<k> names an axis that this tensor lacks. Choose k from 0
  to_global<Split<3>>(rows);
#endif
#if CASE == 3  // expect: An operand has the wrong dtype, and dtypes never mix silently. Convert it with cast<T>(x)
  rows + given<Matrix<Split<0>, double>>();
#endif
#if CASE == 4  // expect: The operands are on different devices. Move one with to_device<D>(x).
  matmul(rows, given<Matrix<Broadcast, float, OtherDevice>>());
#endif
#if CASE == 5  // expect: item() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.
  item(sum(rows));
#endif
#if CASE == 6  // expect: to_vector() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.
  to_vector(rows);
#endif
#if CASE == 7  // expect: An in-place op never converts, and this one would have to. Use the op without the underscore
  clamp_(parts, {.max = 2});
#endif
#if CASE == 8  // expect: A Local tensor mixes only with Broadcast ones. Use to_local(x)
  mine + rows;
#endif
#if CASE == 9  // expect: The SBP does not fit this placement. Give one of Split, Broadcast and PartialSum
  zeros<Matrix<Split<0>>>(world.mesh(2, 2), {2, 2});
#endif
#if CASE == 10  // expect: A global tensor needs a placement. Pass world.placement()
  zeros<Matrix<Split<0>>>({2, 2});
#endif
#if CASE == 11  // expect: A Local tensor has no placement. Call to_global<Sbp>(x, world.placement()).
  to_global<Broadcast>(mine);
#endif
#if CASE == 12  // expect: bool and uint8_t have no partial sums. Use cast<std::int64_t>(x) first.
  zeros<Matrix<PartialSum, bool>>(world.placement(), {2, 2});
#endif
#if CASE == 13  // expect: This tensor has no such axis. Count from 0
  sum<2>(rows);
#endif
#if CASE == 14  // expect: An operand has the wrong number of axes for this op. Reshape it with
  matmul(sum(rows), rows);
#endif
#if CASE == 15  // expect: backward(y) needs a scalar. Reduce y with sum or mean
  backward(rows);
#endif
#if CASE == 16  // expect: This op needs a floating-point tensor. Use cast<float>(x) first.
  exp(given<Matrix<Split<0>, int>>());
#endif
#if CASE == 17  // expect: An operand has the wrong dtype, and dtypes never mix silently. Convert it with cast<T>(x)
  cross_entropy(rows, given<Batch<Contiguous<1>>>());
#endif
#if CASE == 18  // expect: The operands are on meshes with different numbers of axes. Move one with to_global
  rows + given<Matrix<Nd<Split<0>, Broadcast>>>();
#endif
#if CASE == 19  // expect: Tensors have no == or !=. Use eq(a, b) or ne(a, b)
  if (rows == rows) return;
#endif
#if CASE == 20  // expect: A tensor never converts to another type by itself. Use to_global<Sbp>(x), cast<T>(x), to_format<F>(x)
  rows = parts;
#endif
#if CASE == 21  // expect: bool has no subtraction. Use logical_not(x)
  1 - given<Matrix<Split<0>, bool>>();
#endif
#if CASE == 22  // expect: A tensor never converts to another type by itself. Use to_global<Sbp>(x), cast<T>(x), to_format<F>(x)
  const Batch<ChannelsLast<4>> images = given<Batch<Contiguous<4>>>();
#endif
#if CASE == 23  // expect: An operand has the wrong number of axes for this op. Reshape it with
  conv2d(given<Batch<Contiguous<3>>>(), given<Batch<Contiguous<4>>>());
#endif
#if CASE == 24  // expect: This op needs a floating-point tensor. Use cast<float>(x) first.
  conv2d(given<Batch<ChannelsLast<4>, std::uint8_t>>(), given<Batch<ChannelsLast<4>>>());
#endif
#if CASE == 25  // expect: This op needs a floating-point tensor. Use cast<float>(x) first.
  mean(given<Matrix<Split<0>, bool>>());
#endif
#if CASE == 26  // expect: Only floating-point tensors have gradients. Compute the loss in float
  backward(given<Tensor<Cpu, std::int64_t, Contiguous<0>, PartialSum>>());
#endif
#if CASE == 27  // expect: Only floating-point tensors have gradients. Use cast<float>(x) first.
  given<Matrix<Broadcast, int>>().set_requires_grad(true);
#endif
#if CASE == 28  // expect: A tensor is not a condition. Read its value with item(x)
  if (given<Tensor<Cpu, bool, Contiguous<0>, Local>>()) return;
#endif
#if CASE == 29  // expect: Collectives take Local tensors. Convert a global one with to_global<Sbp>(x)
  comm::all_reduce_(parts, world.placement());
#endif
#if CASE == 30  // expect: Random tensors are floating-point. Draw floats
  randn<Matrix<Split<0>, int>>(world.placement(), {2, 2});
#endif
#if CASE == 31  // expect: The SBP does not fit this tensor's mesh. Give one of
  to_global<Nd<Split<0>, Broadcast>>(rows);
#endif
#if CASE == 32  // expect: to_format keeps the number of axes. Use flatten
  to_format<ChannelsLast<4>>(rows);
#endif
#if CASE == 33  // expect: An operand has the wrong dtype, and dtypes never mix silently. Convert it with cast<T>(x)
  constexpr Plan plan = plan_of<decltype(placeholder<Matrix<Local>>() + placeholder<Matrix<Local, double>>())>;
#endif
#if CASE == 34  // expect: An axis is a template argument, since the result's type depends on it. Write op<1>(x).
  relu(sum(rows, 1));
#endif
#if CASE == 35  // expect: An axis is a template argument, since the result's type depends on it. Write op<1>(x).
  softmax(rows);
#endif
#if CASE == 36  // expect: A slice or grad() is a copy. Use copy_slice_, copy_ or set_grad.
  slice<0>(mine, 0, 2) = mine;
#endif
#if CASE == 37  // expect: A slice or grad() is a copy. Use copy_slice_, copy_ or set_grad.
  rows.grad() = rows;
#endif
#if CASE == 38  // expect: This is a copy of a handle. Write its values with copy_.
  given<Parameters<Cpu>>()["weight"] = rows;
#endif
}
