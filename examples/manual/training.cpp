// The programs that docs/training.md quotes.
#include <functional>
#include <ostream>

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
    for (int part = 0; part < 2; ++part) {  // Two equal micro-batches: their gradients add up, and are sent once.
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

// [mode]
struct Noise : nn::Module<Cpu> {
  void describe(nn::Members<Cpu>& /*members*/) const override {}

  Matrix<Split<0>> operator()(const Matrix<Split<0>>& x) const {
    return is_training() ? x + randn<Matrix<Split<0>>>(x.placement(), x.shape()) : x;
  }
};
// [mode]

void mode(World& world, std::ostream& out) {
  const auto x = zeros<Matrix<Split<0>>>(world.placement(), {4, 4});
  Noise noise;
  for (const bool training : {true, false}) {
    noise.train(training);
    out << item(to_global<Broadcast>(sum(ne(noise(x), x)))) << " changed\n";
  }
}

void average(World& world, std::ostream& out) {
  // [average]
  const Mlp model(world.placement());
  const Mlp average = nn::deep_copy(model);
  optim::Sgd optimizer(model.parameters(), {.lr = 0.5});
  for (int step = 0; step < 10; ++step) {
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {30, 4});
    optimizer.minimize(cross_entropy(model(x), argmax<1>(x)));
    nn::map_([](auto mean, auto now) { return 0.9 * mean + 0.1 * now; }, average.parameters(), model.parameters());
  }
  // [average]

  // [norms]
  using Vector = Tensor<Cpu, double, Contiguous<1>, Broadcast>;
  for (const NamedTensor<Cpu>& each : average.parameters())
    out << each.name() << ' ' << item(sqrt(sum(square(nn::flat_copy<Vector>(each))))) << '\n';
  // [norms]
}

}  // namespace

int main() {
  run_example("train", train);
  run_example("mode", mode);
  run_example("average", average);
}
