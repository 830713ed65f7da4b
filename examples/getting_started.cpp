// The program of docs/getting-started.md.
// [all]
#include <cstdint>
#include <iostream>
#include <string>

#include <tessera/tessera.hpp>

using namespace tessera;

using Batch = Tensor<Cpu, float, Contiguous<2>, Split<0>>;  // [samples, features]: each rank holds some rows.

struct Classifier : nn::Module<Cpu> {
  nn::Linear<Cpu, float> hidden, output;

  explicit Classifier(const Placement<1>& ranks) : hidden(ranks, 4, 32), output(ranks, 32, 4) {}

  void describe(nn::Members<Cpu>& members) const override {
    members.child("hidden", hidden);
    members.child("output", output);
  }

  auto operator()(const Batch& x) const { return output(relu(hidden(x))); }
};

void train(World& world) {
  const Classifier model(world.placement());
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  for (int step = 0; step < 200; ++step) {
    const auto x = randn<Batch>(world.placement(), {64, 4});  // The task: which feature is the largest?
    optimizer.minimize(cross_entropy(model(x), argmax<1>(x)));
  }

  const NoGrad no_grad;
  const auto x = randn<Batch>(world.placement(), {1000, 4});
  const auto hits = sum(eq(argmax<1>(model(x)), argmax<1>(x)));  // A partial sum: each rank has counted its own rows.
  const std::int64_t right = item(to_global<Broadcast>(hits));
  if (world.rank() == 0) std::cout << right << " of 1000 right\n";
}

int main(int argc, char** argv) { launch({.ranks = argc > 1 ? std::stoi(argv[1]) : 2}, train); }
// [all]
