// Tessera extended from outside, with public names only: an op with its own SBP rule and backward, a module that uses
// it, and a memory format. docs/extending.md walks through it.
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/ops/mse_loss.hpp>
#include <tessera/optim/sgd.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>
#include <tessera/testing.hpp>

using namespace tessera;

namespace extension {

// [kernels]
template <class T>
struct TimesSquare {
  TESSERA_HOST_DEVICE T operator()(T factor, T x) const { return factor * x * x; }
};

template <class T>
struct TwiceProduct {
  TESSERA_HOST_DEVICE T operator()(T dy, T w, T x) const { return 2 * dy * w * x; }
};
// [kernels]

// [op]
/// y[n] is the sum over k of w[k] * x[n, k]^2.
template <DevicePolicy D, FloatDtype T, FormatPolicy F>
class WeightedSquares {
  using Rows = Shard<D, T, F>;
  using Line = Shard<D, T, Contiguous<1>>;

 public:
  static constexpr std::string_view name = "weighted_squares";

  static constexpr Signatures<2> signatures() {
    return {
        {{sbp::split(0), sbp::broadcast}, sbp::split(0)},        // Each rank has some of the rows.
        {{sbp::split(1), sbp::split(0)}, sbp::partial_sum},      // Each rank has some terms of every row.
        {{sbp::broadcast, sbp::partial_sum}, sbp::partial_sum},  // Linear in w, though not in x.
    };
  }

  Shape<1> shape(const Shape<2>& x, const Shape<1>& w) const {
    require(x[1] == w[0], name, ": x is ", x, " but w is ", w, ". Give one weight for each column");
    return {x[0]};
  }

  void forward(const OpContext& context, Line& y, const Rows& x, const Line& w) {
    reduce_elements<ReduceOp::sum>(TimesSquare<T>{}, y.view().unsqueeze(axis_set(1)), w, x);
    x_ = x;
    if (context.needs_gradient(0)) w_ = w;
  }

  void backward(const OpContext& /*context*/, const Line& dy, Rows& dx, Line& dw) const {
    const auto column = dy.view().unsqueeze(axis_set(1));
    if (dx) map_elements(TwiceProduct<T>{}, dx, column, w_, x_);
    if (dw) reduce_elements<ReduceOp::sum>(TimesSquare<T>{}, dw, column, x_);
  }

 private:
  Rows x_;
  Line w_;
};

template <AnyTensor X>
using WeightedSquaresFor = WeightedSquares<typename X::Device, typename X::Dtype, typename X::Format>;

template <AnyTensor X, AnyTensor W>
OpResult<WeightedSquaresFor<X>, X, W> weighted_squares(const X& x, const W& w) {
  return apply(WeightedSquaresFor<X>{}, x, w);
}
// [op]

// [format]
/// A matrix stored column by column, as in Fortran.
struct ColumnMajor {
  static constexpr std::string_view name = "ColumnMajor";
  static constexpr int axes = 2;
  static constexpr std::array<int, 2> order{1, 0};  // From outermost to innermost.
};

template <class Sbp>
using Matrix = Tensor<Cpu, double, ColumnMajor, Sbp>;
template <class Sbp>
using Vector = Tensor<Cpu, double, Contiguous<1>, Sbp>;
// [format]

// [inferred]
template <class X, class W>
using Inferred = typename decltype(weighted_squares(std::declval<Matrix<X>>(), std::declval<Vector<W>>()))::Sbp;

static_assert(std::is_same_v<Inferred<Split<0>, Broadcast>, Split<0>>);
static_assert(std::is_same_v<Inferred<Split<1>, Broadcast>, PartialSum>);   // w is sliced.
static_assert(std::is_same_v<Inferred<PartialSum, Broadcast>, Broadcast>);  // x is all-reduced.
static_assert(std::is_same_v<Inferred<Nd<Split<0>, Split<1>>, Nd<Broadcast, Broadcast>>, Nd<Split<0>, PartialSum>>);
// [inferred]

// [module]
/// The squared length of each row, with a learned weight for each column.
template <GlobalSbp S = Broadcast>
struct LearnedMetric : nn::Module<Cpu> {
  Vector<S> weight;

  LearnedMetric(const PlacementFor<S>& placement, std::int64_t columns)
      : weight(nn::parameter(ones<Vector<S>>(placement, {columns}))) {}

  void describe(nn::Members<Cpu>& members) const override { members.parameter("weight", weight); }

  auto operator()(const AnyTensor auto& x) const { return weighted_squares(x, weight); }
};
// [module]

void check_op() {
  // [checks]
  const WeightedSquares<Cpu, double, ColumnMajor> op;
  const std::vector operands{testing::sample({4, 3}), testing::sample({3}, /*seed=*/1)};
  testing::sweep(op, operands);            // The signatures: every layout against one device.
  testing::check_gradients(op, operands);  // Backward against finite differences.
  // [checks]
  std::cout << "weighted_squares passes the sweep and the gradient check\n";
}

void train(World& world) {
  const std::vector<double> truth{3, 0.5, 2};
  // [train]
  const auto x = randn<Matrix<Split<0>>>(world.placement(), {64, 3});
  const auto target = weighted_squares(x, from_values<Vector<Broadcast>>(world.placement(), {3}, truth));
  const LearnedMetric<Split<0>> metric(world.placement(), 3);  // The weight is gathered at each use, as in ZeRO-3.
  optim::Sgd optimizer(metric.parameters(), {.lr = 0.05});
  for (int step = 0; step < 200; ++step) optimizer.minimize(mse_loss(metric(x), target));
  // [train]

  const std::vector<double> learned = to_vector(to_global<Broadcast>(metric.weight));
  for (std::size_t k = 0; k < truth.size(); ++k) {
    require(std::abs(learned[k] - truth[k]) < 1e-6, "weight ", k, " is ", learned[k], ", not ", truth[k]);
    if (world.rank() == 0) std::cout << "weight " << k << " is " << learned[k] << '\n';
  }
}

}  // namespace extension

int main() {
  extension::check_op();
  launch({.ranks = 4}, [](World& world) { extension::train(world); });
}
