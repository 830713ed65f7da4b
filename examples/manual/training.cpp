// The programs that docs/training.md and docs/ops.md quote.
#include <functional>
#include <ostream>
#include <string_view>

#include "manual.hpp"

using namespace tessera;

namespace {

template <class Sbp>
using Matrix = Tensor<Cpu, double, Contiguous<2>, Sbp>;

// [module]
struct Mlp : nn::Module<Cpu> {
  nn::Linear<Cpu, double> hidden;
  nn::Dropout<Cpu> dropout{0.1};
  nn::Linear<Cpu, double> output;

  explicit Mlp(const Placement<1>& all) : hidden(all, 4, 32), output(all, 32, 4) {}

  void describe(nn::Members<Cpu>& members) const override {
    members.child("hidden", hidden);
    members.child("dropout", dropout);
    members.child("output", output);
  }

  auto operator()(const AnyTensor auto& x) const { return output(dropout(relu(hidden(x)))); }
};
// [module]

void train(World& world, std::ostream& out) {
  // [train]
  Mlp model(world.placement());
  const auto is_bias = [](const NamedTensor<Cpu>& each) { return each.name().ends_with("bias"); };
  optim::Sgd optimizer(model.parameters().filter(std::not_fn(is_bias)),
                       {.lr = 0.5, .momentum = 0.9, .weight_decay = 1e-4});
  optimizer.add_group(model.parameters().filter(is_bias), {.lr = 0.5, .momentum = 0.9});
  optimizer.set_schedule(optim::warmup({.steps = 5}, optim::cosine({.steps = 45})));

  for (int step = 0; step < 50; ++step) {
    for (int part = 0; part < 2; ++part) {  // Two micro-batches: their gradients add up, and are sent once.
      const auto x = randn<Matrix<Split<0>>>(world.placement(), {30, 4});
      backward(cross_entropy(model(x), argmax<1>(x)) / 2);
    }
    optim::clip_grad_norm_(model.parameters(), 1.0);
    optimizer.step();
    optimizer.zero_grad();
  }

  model.eval();
  const NoGrad no_grad;
  const auto x = randn<Matrix<Split<0>>>(world.placement(), {1000, 4});
  out << item(to_global<Broadcast>(sum(eq(argmax<1>(model(x)), argmax<1>(x))))) << " of 1000 right\n";
  // [train]
}

// [op]
struct Cube {
  TESSERA_HOST_DEVICE double operator()(double x) const { return x * x * x; }
  TESSERA_HOST_DEVICE double operator()(double dy, double x) const { return 3 * x * x * dy; }
};

/// The sum of the cubes of each row.
class RowCubes {
 public:
  using In = Shard<Cpu, double, Contiguous<2>>;
  using Out = Shard<Cpu, double, Contiguous<1>>;
  static constexpr std::string_view name = "row_cubes";

  static constexpr Signatures<1> signatures() {
    return {{{sbp::split(0)}, sbp::split(0)}, {{sbp::split(1)}, sbp::partial_sum}};
  }

  Shape<1> shape(const Shape<2>& x) const { return {x[0]}; }

  void forward(const OpContext& /*context*/, Out& y, const In& x) {
    reduce_elements<ReduceOp::sum>(Cube{}, y.view().unsqueeze(axis_set(1)), x);
    x_ = x;
  }

  void backward(const OpContext& /*context*/, const Out& dy, In& dx) const {
    map_elements(Cube{}, dx, dy.view().unsqueeze(axis_set(1)), x_);
  }

 private:
  In x_;
};

template <AnyTensor X>
OpResult<RowCubes, X> row_cubes(const X& x) {
  return apply(RowCubes{}, x);
}
// [op]

void own_op(World& world, std::ostream& out) {
  const auto x = nn::parameter(arange<Matrix<Split<1>>>(world.placement(), {2, 3}));
  const auto y = row_cubes(x);
  backward(sum(y));
  for (const double value : to_vector(to_global<Broadcast>(y))) out << value << ' ';
  for (const double value : to_vector(to_global<Broadcast>(x.grad()))) out << value << ' ';
  out << to_string(plan_of<decltype(relu(row_cubes(placeholder<Matrix<Split<1>>>())))>) << '\n';
}

}  // namespace

int main() {
  run_example("train", train);
  run_example("op", own_op);
}
