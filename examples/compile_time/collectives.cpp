// Which collectives the compiler picks. Nothing here runs: if it compiles, it holds.
#include <tessera/tessera.hpp>

using namespace tessera;

static_assert(collective_for<Split<0>, Split<1>> == Collective::all_to_all);
static_assert(collective_for<Split<0>, Broadcast> == Collective::all_gather);
static_assert(collective_for<PartialSum, Split<0>> == Collective::reduce_scatter);
static_assert(collective_for<PartialSum, Broadcast> == Collective::all_reduce);
static_assert(collective_for<Broadcast, Split<0>> == Collective::none);

// [plan]
template <class Sbp>
using Matrix = Tensor<Cpu, float, Contiguous<2>, Sbp>;

template <class X, class W1, class W2>
constexpr Plan mlp = plan_of<decltype(relu(
    linear(relu(linear(placeholder<Matrix<X>>(), placeholder<Matrix<W1>>())), placeholder<Matrix<W2>>())))>;

// Data parallel sends nothing on the way forward.
static_assert(!mlp<Split<0>, Broadcast, Broadcast>.communicates());
// Tensor parallel needs one all-reduce for two layers, and ZeRO-3 gathers each weight.
static_assert(mlp<Broadcast, Split<0>, Split<1>>.count(Collective::all_reduce) == 1);
static_assert(mlp<Split<0>, Split<0>, Split<0>>.count(Collective::all_gather) == 2);
// [plan]
