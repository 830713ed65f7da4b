// Checks the ops of own_ops.hpp under every layout, then trains with them and with its optimizer.
#include "own_ops.hpp"

#include <iostream>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/tessera.hpp>
#include <tessera/testing.hpp>

using namespace tessera;

namespace {

template <class Sbp>
using Matrix = Tensor<Cpu, double, Contiguous<2>, Sbp>;

// [inferred]
template <class Sbp>
using GramOf = decltype(own::gram(std::declval<Matrix<Sbp>>()));

static_assert(std::is_same_v<GramOf<Split<0>>, Matrix<PartialSum>>);
static_assert(std::is_same_v<GramOf<Split<1>>, Matrix<Broadcast>>);  // No signature fits, so x is gathered.
// [inferred]

// [checks]
void check(const auto& op, const std::vector<testing::Values>& operands) {
  testing::sweep(op, operands);            // The signatures: every layout against one device.
  testing::check_gradients(op, operands);  // Backward against finite differences.
}

void check_ops() {
  using X = Shard<Cpu, double, Contiguous<2>>;
  const testing::Values x = testing::sample({4, 3});
  check(kit::UnaryFor<own::Softplus, X>(), {x});
  check(kit::BinaryFor<own::SmoothDistance, X, X>({{}, 0.5}), {x, testing::sample({1, 3}, /*seed=*/1)});
  check(own::Gram<Cpu, double>{}, {x});
  check(own::Jitter<X>{{kit::RandomDraw{.seed = 7}, 0.1}}, {x});
  check(own::Margins<Cpu, double>{}, {x});
  check(own::ScaleByPeak<X>{}, {x, {{}, {0.5}}});
}
// [checks]

/// Looks for features whose Gram matrix is that of a given set, as style transfer does.
void train(World& world) {
  // [train]
  const auto style = own::gram(own::softplus(randn<Matrix<Split<0>>>(world.placement(), {16, 4})));
  const auto features = nn::parameter(zeros<Matrix<Split<0>>>(world.placement(), {16, 4}));
  const auto loss = [&](double noise) {
    return mean(own::smooth_distance(own::gram(own::jitter(own::softplus(features), noise)), style, 1e-3));
  };
  const double before = item(to_global<Broadcast>(loss(0)));

  optim::Optimizer<Cpu, own::Lion> optimizer({features}, {.lr = 0.05});
  optimizer.set_schedule(optim::cosine({.steps = 300}));
  for (int step = 0; step < 300; ++step) optimizer.minimize(loss(0.01));
  // [train]

  const double after = item(to_global<Broadcast>(loss(0)));
  require(after < before / 10, "the loss went from ", before, " only to ", after);
  if (world.rank() == 0) std::cout << "Lion took the loss from " << before << " to " << after << '\n';
}

}  // namespace

int main() {
  check_ops();
  testing::check_gradients<Matrix<Split<0>>, Matrix<Broadcast>>(
      [](auto x, auto gate) { return own::gated(x, gate); },
      {testing::sample({4, 3}), testing::sample({1, 3}, /*seed=*/1)});
  std::cout << "six ops pass the sweep and the gradient check\n";
  launch({.ranks = 3}, train);
}
