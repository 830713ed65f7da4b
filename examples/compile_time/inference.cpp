// What the compiler infers from layouts. Nothing here runs: if it compiles, it holds.
#include <concepts>
#include <cstdint>

#include <tessera/tessera.hpp>

using namespace tessera;

template <class Sbp>
using Matrix = Tensor<Cpu, float, Contiguous<2>, Sbp>;

template <class Sbp>
Matrix<Sbp> matrix();

template <class Result, class Sbp>
constexpr bool is = std::same_as<typename Result::Sbp, Sbp>;

// Data parallel, then the two halves of tensor parallel.
static_assert(is<decltype(matmul(matrix<Split<0>>(), matrix<Broadcast>())), Split<0>>);
static_assert(is<decltype(matmul(matrix<Broadcast>(), matrix<Split<1>>())), Split<1>>);
static_assert(is<decltype(matmul(matrix<Split<1>>(), matrix<Split<0>>())), PartialSum>);

// A split batch stays where it is, and the weight is gathered: ZeRO-3.
static_assert(is<decltype(matmul(matrix<Split<0>>(), matrix<Split<0>>())), Split<0>>);

// Partial sums pass through what is linear in them, and are added up before anything else.
static_assert(is<decltype(sum(matrix<Split<0>>())), PartialSum>);
static_assert(is<decltype(2 * matrix<PartialSum>() + matrix<Broadcast>()), PartialSum>);
static_assert(is<decltype(relu(matrix<PartialSum>())), Broadcast>);
static_assert(is<decltype(cast<std::int64_t>(matrix<PartialSum>())), Broadcast>);

// A split follows its axis.
static_assert(is<decltype(transpose(matrix<Split<0>>())), Split<1>>);
static_assert(is<decltype(sum<0>(matrix<Split<1>>())), Split<0>>);

// On a mesh, each axis is inferred on its own: data parallel along one, tensor parallel along the other.
static_assert(
    is<decltype(matmul(matrix<Nd<Split<0>, Broadcast>>(), matrix<Nd<Broadcast, Split<1>>>())), Nd<Split<0>, Split<1>>>);

// A rank's own data stays its own beside a parameter.
static_assert(is<decltype(matmul(matrix<Local>(), matrix<Broadcast>())), Local>);

// Gradients have types too. That a broadcast weight has a partial gradient is all there is to data parallelism.
static_assert(is<decltype(matrix<Broadcast>().grad()), PartialSum>);
static_assert(is<decltype(matrix<Split<0>>().grad()), Split<0>>);
