// Adam, split state, master weights and loss scaling.
#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>

#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/reference.hpp"

namespace tessera::test::optim_adam {

const Reference& torch() { return reference("training"); }

template <template <class> class Optimizer, class X, class W, int N>
void check_adam(const Placement<N>& placement, const std::string& name, bool split_state, double tolerance) {
  using Bias = Vector<detail::PerOutput<typename W::Sbp>, typename W::Dtype>;
  const auto x = make_tensor<X>(placement, torch()["sgd.x"]);
  const auto w = nn::parameter(make_tensor<W>(placement, torch()["sgd.w"]));
  const auto b = nn::parameter(ones<Bias>(placement, {3}));
  Optimizer<Device> optimizer({w, b}, {.lr = 0.05, .split_state = split_state});
  if (!name.ends_with("plain")) optimizer.options() = {0.05, 0.8, 0.9, 1e-3, 0.3, split_state};
  if (name.ends_with("clipped")) optimizer.set_max_grad_norm(0.5);
  if (name.ends_with("clipped")) optimizer.set_loss_scaling({.init_scale = 16, .growth_interval = 2});
  for (int step = 0; step < 6; ++step) optimizer.minimize(mean(square(linear(x, w, step % 2 != 0 ? b : detach(b)))));
  expect(compare(values_of(w), torch()[name + ".w"], tolerance));
  expect(compare(values_of(b), torch()[name + ".b"], tolerance));
}

template <class X, class W, int N>
void check_all_adam(const Placement<N>& placement, double tolerance = 1e-9) {
  for (const bool split_state : {false, true}) {
    check_adam<optim::Adam, X, W>(placement, "adam.plain", split_state, tolerance);
    check_adam<optim::Adam, X, W>(placement, "adam.tuned", split_state, tolerance);
    check_adam<optim::AdamW, X, W>(placement, "adamw.plain", split_state, tolerance);
    check_adam<optim::AdamW, X, W>(placement, "adamw.clipped", split_state, tolerance);
  }
}

TEST_CASE("Adam and AdamW match PyTorch in every layout, with whole and with split state") {
  CHECK_NOTHROW(on_ranks({1, 2, 4}, [](World& world) {
    check_all_adam<Matrix<Split<0>>, Matrix<Broadcast>>(world.placement());
    check_all_adam<Matrix<Split<0>>, Matrix<Split<0>>>(world.placement());
    check_all_adam<Matrix<Split<0>>, Matrix<Broadcast>>(world.placement({world.size() - 1}));
    check_all_adam<Matrix<Split<0>, Half>, Matrix<Broadcast, Half>>(world.placement(), 4e-3);
    if (world.size() < 4) return;
    check_all_adam<Matrix<Nd<Split<0>, Broadcast>>, Matrix<Nd<Broadcast, Split<0>>>>(world.mesh(2, 2));
    check_all_adam<Matrix<Nd<Split<0>, Split<0>>>, Matrix<Nd<Broadcast, Broadcast>>>(world.mesh(2, 2));
  }));
}

TEST_CASE("Adam in float agrees with double on a parameter of several blocks and a remainder") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    const auto trained = [&]<class T>(T) {
      const auto slopes = make_tensor<Vector<Broadcast, T>>(world.placement(), integers({9001}, -9, 9, 1));
      const auto w = nn::parameter(ones<Vector<Broadcast, T>>(world.placement(), {9001}));
      optim::AdamW optimizer({w}, {.lr = 0.1});
      for (int step = 0; step < 3; ++step) optimizer.minimize(sum(w * w * slopes));
      return values_of(w);
    };
    const Values narrow = trained(float{}), wide = trained(double{});
    expect(compare(narrow, wide, 1e-6));
    expect(std::count(narrow.data.begin(), narrow.data.end(), 1.0) == 0);
  }));
}

TEST_CASE("Adam's square root is within one unit of the last place, from 0 to the largest float") {
  std::int32_t wrong = 0;
  for (std::int32_t bits = 0; bits < 0x7f800000; bits += bits < 1000 ? 1 : 4099) {
    const auto x = std::bit_cast<float>(bits);
    const auto got = std::bit_cast<std::int32_t>(detail::root_by_arithmetic(x));
    wrong += std::abs(got - std::bit_cast<std::int32_t>(std::sqrt(x))) > 1 ? 1 : 0;
  }
  CHECK(wrong == 0);
  CHECK(detail::root_by_arithmetic(0) == 0);
}

TEST_CASE("split state leaves gradients right for clip_grad_norm_, grad() and a further backward") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const auto w = nn::parameter(zeros<Vector<Broadcast>>(world.placement(), {4}));
    optim::Sgd optimizer({w}, {.lr = 1, .split_state = true});
    backward(sum(w * ones<Vector<Local>>({4})));
    expect(optim::clip_grad_norm_(Parameters{w}, 100) == 6);
    optimizer.step();
    expect(compare(values_of(w.grad()), {{4}, {3, 3, 3, 3}}));
    if (world.rank() == 1) backward(sum(w * ones<Vector<Local>>({4})));
    optimizer.step();
    expect(compare(shard_values(detail::array_of(w)), {{4}, {-7, -7, -7, -7}}));
  }));
}

TEST_CASE("a float master collects steps that are too small for Half, and follows a write from outside") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    for (const bool split_state : {false, true}) {
      auto w = nn::parameter(ones<Matrix<Broadcast, Half>>(world.placement(), {1, 2}));
      optim::Sgd optimizer({w}, {.lr = 0x1p-13, .split_state = split_state});
      for (int step = 0; step < 16; ++step) optimizer.minimize(mean(w));
      expect(compare(values_of(w), {{1, 2}, {1 - 0x1p-10, 1 - 0x1p-10}}));
      nn::init::constant_(w, 4);
      optimizer.minimize(mean(w));
      expect(compare(values_of(w), {{1, 2}, {4, 4}}));
    }
  }));
}

TEST_CASE("loss scaling saves a gradient that underflows Half, and all ranks skip an overflow on one") {
  using X = Matrix<Split<0>, Half>;
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const auto tiny = make_tensor<X>(all, {{2, 1}, {0x1p-14, 0x1p-14}});
    for (const bool scaled : {false, true}) {
      const auto w = nn::parameter(zeros<Matrix<Broadcast, Half>>(all, {1, 1}));
      optim::Sgd optimizer({w}, {.lr = 0x1p28});
      if (scaled) optimizer.set_loss_scaling();
      optimizer.minimize(mean(linear(linear(tiny, w), full<Matrix<Broadcast, Half>>(all, {1, 1}, 0x1p-14))));
      expect(compare(values_of(w), {{1, 1}, {scaled ? -1.0 : 0.0}}));
    }

    // Each rank has one weight and its gradient, of which only the second overflows, at scales above 2.
    const auto w = nn::parameter(zeros<X>(all, {2, 1}));
    const auto slopes = make_tensor<X>(all, {{2, 1}, {1, 40000}});
    optim::Adam optimizer({w}, {.lr = 1});
    optimizer.set_loss_scaling({.init_scale = 8, .growth_interval = 2});
    const auto after_step = [&](double value, double scale, std::int64_t skipped) {
      optimizer.minimize(mean(w * slopes));
      return compare(values_of(w), {{2, 1}, {value, value}}, 1e-3) && optimizer.loss_scale() == scale &&
             optimizer.skipped_steps() == skipped;
    };
    expect(after_step(0, 4, 1) && after_step(0, 2, 2) && !std::isfinite(optimizer.last_grad_norm()));
    expect(after_step(-1, 2, 2) && after_step(-2, 4, 2) && std::abs(optimizer.last_grad_norm() - 20000) < 1);
    expect(after_step(-2, 2, 3) && after_step(-3, 2, 3));
  }));
}

TEST_CASE("bad options for Adam, split state and loss scaling are errors") {
  const auto refuses = [](const std::string& message, const auto& misuse) {
    return fails_with(message, 1, [&](World& world) {
      const auto w = nn::parameter(ones<Vector<Broadcast>>(world.placement(), {1}));
      optim::AdamW optimizer({w});
      backward(sum(w));
      misuse(optimizer);
      optimizer.step();
    });
  };
  CHECK(refuses("AdamW: a beta is 1", [](auto& optimizer) { optimizer.options().beta2 = 1; }));
  CHECK(refuses("eps -1", [](auto& optimizer) { optimizer.options().eps = -1; }));
  CHECK(refuses("split_state cannot change", [](auto& optimizer) { optimizer.options().split_state = true; }));
  CHECK(refuses("the norm is -1", [](auto& optimizer) { optimizer.set_max_grad_norm(-1); }));
  CHECK(refuses("init_scale is 0", [](auto& optimizer) { optimizer.set_loss_scaling({.init_scale = 0}); }));
  CHECK(refuses("Call optimizer.backward(loss)", [](auto& optimizer) { optimizer.set_loss_scaling(); }));
}

}  // namespace tessera::test::optim_adam
