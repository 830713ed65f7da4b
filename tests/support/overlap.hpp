#pragma once

// For tests of gradients that travel while backward runs.

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/tessera.hpp>

namespace tessera::test::overlap {

template <class D, class S = Local>
using Line = Tensor<D, float, Contiguous<1>, S>;

/// `x`, with a call of `action` when backward gets there.
template <class X, class Action>
X on_backward(const X& x, const Action& action) {
  return X(detail::record_unary("probe", variable_of(x)->array, *variable_of(x), [action](detail::ArrayPtr gradient) {
    action();
    return gradient;
  }));
}

/// Two of a `Chain`'s weights fill the first bucket.
struct SmallBuckets {
  std::size_t usual = std::exchange(detail::first_bucket_bytes, 300);
  ~SmallBuckets() { detail::first_bucket_bytes = usual; }
};

/// Weights in a chain of products.
template <class D>
struct Chain {
  using Weight = Line<D, Broadcast>;
  static constexpr std::int64_t width = 44;

  explicit Chain(const Placement<1>& placement) {
    for (int i = 0; i < 5; ++i) {
      weights.push_back(full<Weight>(placement, {width}, 1));
      weights.back().set_requires_grad(true);
      parameters.add(weights.back());
    }
  }

  Line<D> through(const std::vector<int>& layers, const Line<D>& x) const {
    Line<D> y = x;
    for (const int layer : layers) y = y * weights[static_cast<std::size_t>(layer)];
    return y;
  }

  std::vector<Weight> weights;
  Parameters<D> parameters;
};

/// Weight 4 is never used. Returns the weights after each step, and the bytes of its reductions.
template <class D>
std::vector<float> train_unevenly(World& world, bool split_state) {
  const Chain<D> chain(world.placement());
  optim::Sgd<D> optimizer(chain.parameters, {.lr = 0.25, .weight_decay = 0.5, .split_state = split_state});
  const bool first = world.rank() == 0;
  const auto x = arange<Line<D>>({Chain<D>::width}) - static_cast<float>(7 * world.rank());
  const auto loss = [&](const std::vector<int>& layers) { return sum(chain.through(layers, x)); };
  const auto barrier = [&] { comm::barrier(world.placement()); };  // Stands for the collective of a batch norm.
  std::vector<float> results;
  for (int step = 0; step < 6; ++step) {
    const Traffic before = world.traffic();
    if (step == 0) {
      backward(loss({0, 1}));  // An earlier micro-batch.
      optimizer.minimize(loss({0, 1, 2, 3, 1}));
    } else if (step == 1) {  // Other heads on one trunk.
      const Line<D> trunk = on_backward(chain.through({0, 1}, x), barrier);
      optimizer.minimize(sum(first ? chain.through({2, 3, 2}, trunk) : trunk));
    } else if (step == 2) {  // Other trunks under one head.
      optimizer.minimize(sum(chain.through(
          {2, 3}, on_backward(chain.through(first ? std::vector{0, 1, 1} : std::vector{1}, x), barrier))));
    } else if (step == 3) {
      if (first) optimizer.minimize(loss({0, 1, 2, 3}));
      if (!first) optimizer.step();
      optimizer.zero_grad();
    } else if (step == 4) {  // As many nodes, with the collective at another place among them.
      const auto met = [&](const Line<D>& y, bool here) { return here ? on_backward(y, barrier) : y; };
      optimizer.minimize(sum(met(chain.through({1, 2, 3}, met(chain.through({0}, x), first)), !first)));
    } else {  // A backward within a node adds to a weight that is on its way.
      optimizer.minimize(
          sum(chain.through({1, 2, 3}, on_backward(chain.through({0}, x), [&] { backward(loss({3})); }))));
    }
    const Collective kind = split_state ? Collective::reduce_scatter : Collective::all_reduce;
    if (step < 5) results.push_back(static_cast<float>((world.traffic() - before).bytes(kind)));
    for (const auto& weight : chain.weights) {
      const std::vector<float> values = to_vector(weight);
      results.insert(results.end(), values.begin(), values.end());
      const NoGrad unrecorded;
      auto handle = weight;
      fill_(handle, 1);  // Keeps the numbers exact.
    }
  }
  return results;
}

}  // namespace tessera::test::overlap
