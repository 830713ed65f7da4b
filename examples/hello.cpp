#include <iostream>

#include <tessera/tessera.hpp>

using namespace tessera;

template <class Sbp>
using Matrix = Tensor<Cpu, float, Contiguous<2>, Sbp>;

int main() {
  launch({.ranks = 4}, [](World& world) {
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {64, 8});  // Each rank holds 16 rows.
    const auto y = sum<1>(x, keepdim);                                   // Inferred: Split<0>.
    const nn::Linear<Cpu, float> model(world.placement(), 8, 1);
    optim::Sgd optimizer(model.parameters(), {.lr = 0.1});
    for (int step = 0; step < 100; ++step) optimizer.minimize(mse_loss(model(x), y));  // All-reduces gradients.
    if (world.rank() == 0) std::cout << model.weight << '\n';                          // Ones, on any number of ranks.
  });
}
