#include <doctest/doctest.h>

#include <cmath>
#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::optim_safety {

TEST_CASE("a step that loss scaling skips leaves no trace") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const Placement<1> all = world.placement();
    const auto trained = [&](bool with_overflows) {
      nn::BatchNorm<Device, double> norm(all, 2);
      optim::Sgd optimizer(norm.parameters(), {.lr = 0.1, .momentum = 0.9, .dampening = 0.5});
      optimizer.set_loss_scaling({.init_scale = 4});
      const auto step = [&](int seed, double input, double gradient) {
        optimizer.minimize(all, 2, [&](int i) {
          const auto x = make_tensor<Matrix<Split<0>>>(all, sample({5, 2}, 2 * seed + i));
          return sum(norm(x * input) * x) * gradient;
        });
      };
      for (int seed = 0; seed < 3; ++seed) {
        if (with_overflows) step(7, 1, INFINITY);
        if (with_overflows) step(8, INFINITY, 1);
        step(seed, 1, 1);
      }
      expect(optimizer.skipped_steps() == (with_overflows ? 6 : 0));
      return norm.tensors();
    };
    const auto got = trained(true), want = trained(false);
    for (std::size_t i = 0; i < want.size(); ++i)
      expect(compare(whole_values(variable_of(got[i])->array), whole_values(variable_of(want[i])->array)));
  }));
}

TEST_CASE("a skipped step keeps statistics that were written since the last one") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    nn::BatchNorm<Device, double> norm(world.placement(), 1);
    optim::Sgd optimizer(norm.parameters());
    optimizer.set_loss_scaling();
    const auto x = from_values<Matrix<Split<0>>>(world.placement(), {2, 1}, {1, 2});
    optimizer.minimize(sum(norm(x)));
    fill_(norm.running_mean, 5);
    optimizer.minimize(sum(norm(x)) * INFINITY);
    expect(compare(values_of(norm.running_mean), {{1}, {5}}));
  }));
}

TEST_CASE("Adam takes huge finite gradients as PyTorch does") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    using X = Vector<Broadcast, float>;
    const auto w = nn::parameter(ones<X>(world.placement(), {3}));
    optim::Adam optimizer({w}, {.lr = 0.1});
    for (int step = 0; step < 2; ++step)
      optimizer.minimize(sum(w * from_values<X>(world.placement(), {3}, {2e19F, -4e20F, 1e30F})));
    expect(compare(values_of(w), {{3}, {0.8, 1.2, 1}}, 1e-5));  // The last one's square overflows, so it stays.
  }));
}

TEST_CASE("an option or a replica that one rank changes is an error that names the rank") {
  if (under_mpirun()) return;
  using Sgd = optim::Sgd<Device>;
  const auto fails = [](const char* message, bool staged, void (*change)(Sgd&, Vector<Broadcast>&)) {
    return fails_with(message, 3, [=](World& world) {
      const auto other = nn::parameter(ones<Vector<Broadcast>>(world.placement({0}), {1}));
      auto w = nn::parameter(ones<Vector<Broadcast>>(staged ? world.placement({2}) : world.placement(), {2}));
      Sgd optimizer({other}, {.lr = 0.1});
      optimizer.add_group({{w, "w"}}, {.lr = 0.1});
      optimizer.minimize(sum(w));
      if (const NoGrad no_grad; world.rank() == 2) change(optimizer, w);
      optimizer.minimize(sum(w));
    });
  };
  for (const bool staged : {false, true})
    CHECK(fails("Sgd: lr of group 1 is 0.1 on rank 0 but 0.5 on rank 2", staged,
                [](Sgd& sgd, auto&) { sgd.options(1).lr = 0.5; }));
  CHECK(fails("momentum of group 0 is 0 on rank 0 but 0.9 on rank 2", false,
              [](Sgd& sgd, auto&) { sgd.options().momentum = 0.9; }));
  CHECK(fails("lr of group 0 is 0.1 on rank 0 but 0.2 on rank 2", false,
              [](Sgd& sgd, auto&) { sgd.set_schedule([](std::int64_t) { return 2.0; }); }));
  CHECK(fails("the largest norm is inf on rank 0 but 1 on rank 2", false,
              [](Sgd& sgd, auto&) { sgd.set_max_grad_norm(1); }));
  CHECK(fails("\"w\" [2] differs between rank 0 and rank 2", false, [](Sgd&, auto& w) { w *= 2; }));
  CHECK_FALSE(fails("", false, [](Sgd&, auto& w) { w *= 1; }));
}

}  // namespace tessera::test::optim_safety
