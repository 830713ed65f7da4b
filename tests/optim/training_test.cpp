// Modules, SGD, clipping and schedules.
#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/reference.hpp"

namespace tessera::test::optim_training {

using Doubles = std::vector<double>;
using Dense = nn::Linear<Device, double>;

const Reference& torch() { return reference("training"); }

struct Network : nn::Module<Device> {
  std::array<Dense, 2> layers;
  nn::Dropout<Device> dropout{0.5};
  Dense spare;
  Vector<Broadcast> offset;

  explicit Network(const Placement<1>& all)
      : layers{Dense(all, 4, 4), Dense(all, 4, 4, {.bias = false})},
        spare(all, 4, 4),
        offset(ones<Vector<Broadcast>>(all, {4})) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("layers", layers);
    members.child("dropout", dropout);
    members.child("spare", spare);
    members.buffer("offset", offset);
  }

  auto operator()(const AnyTensor auto& x) const { return layers[1](dropout(tanh(layers[0](x)))) + offset; }
};

std::string names(const Parameters<Device>& tensors) {
  std::string all;
  for (const auto& each : tensors) all += each.name() + " ";
  return all;
}

template <class X, class W, int N>
void check_sgd(const Placement<N>& placement, const std::string& name, optim::SgdOptions options,
               double tolerance = 1e-9) {
  const auto x = make_tensor<X>(placement, torch()["sgd.x"]);
  const auto w = nn::parameter(make_tensor<W>(placement, torch()["sgd.w"]));
  options.lr = 0.05;
  optim::Sgd optimizer(Parameters{w}, options);
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    backward(mean(square(linear(x, w))));
    if (name == "clipped") optim::clip_grad_norm_(Parameters{w}, 0.5);
    optimizer.step();
  }
  expect(compare(values_of(w), torch()["sgd." + name], tolerance));
}

template <class X, class W, int N>
void check_all_sgd(const Placement<N>& placement, double tolerance = 1e-9) {
  check_sgd<X, W>(placement, "plain", {}, tolerance);
  check_sgd<X, W>(placement, "momentum", {.momentum = 0.9, .dampening = 0.25, .weight_decay = 0.1}, tolerance);
  check_sgd<X, W>(placement, "nesterov", {.momentum = 0.9, .weight_decay = 0.1, .nesterov = true}, tolerance);
  check_sgd<X, W>(placement, "clipped", {.momentum = 0.5}, tolerance);
}

template <class S>
void check_norm_is_five(const World& world) {
  auto w = nn::parameter(zeros<Vector<S>>(world.placement(), {2}));
  w.set_grad(make_tensor<Vector<GradientSbp<S>>>(world.placement(), {{2}, {3, 4}}));
  expect(optim::grad_norm(Parameters{w}) == 5 && optim::clip_grad_norm_(Parameters{w}, 10) == 5 &&
         optim::clip_grad_norm_(Parameters{w}, 1) == 5);
  expect(compare(values_of(w.grad()), {{2}, {0.6, 0.8}}, 1e-6));
}

TEST_CASE("a module names its members as they are now, and a tied weight once") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    Network model(world.placement());
    expect(names(model.parameters()) == "layers.0.weight layers.0.bias layers.1.weight spare.weight spare.bias ");
    expect(names(model.buffers()) == "offset " && model.parameters().numel() == 56);
    model.spare = Dense(world.placement(), 4, 4, {.bias = false});
    model.spare.weight = model.layers[1].weight;
    expect(names(model.parameters()) == "layers.0.weight layers.0.bias layers.1.weight ");
    expect(to_vector(model.buffers()["offset"].as<Vector<Broadcast>>()) == Doubles(4, 1));
  }));
  CHECK(fails_with("none of the 5 is named \"bias\"", 1,
                   [](World& w) { (void)Network(w.placement()).parameters()["bias"]; }));
  CHECK(fails_with("\"offset\" is double [4]", 1,
                   [](World& w) { (void)Network(w.placement()).buffers()["offset"].as<Matrix<Broadcast>>(); }));
}

TEST_CASE("train and eval reach the children") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    Network model(world.placement());
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {5, 4});
    expect(!compare(values_of(model(x)), values_of(model(x))));
    model.eval();
    expect(!model.dropout.is_training() && static_cast<bool>(compare(values_of(model(x)), values_of(model(x)))));
    model.train();
    expect(model.dropout.is_training());
  }));
}

TEST_CASE("layers start as PyTorch's do, in any layout") {
  std::vector<Values> weights;
  on_ranks(1, [&](World& world) {
    const Dense layer(world.placement(), 400, 300);
    const nn::Conv2d<Device, double> conv(world.placement(), 8, 600, {5, 20}, {.groups = 2});
    const auto spans_bound = [](const auto& x) {
      return item(max(abs(x))) <= 0.05 && item(max(x)) > 0.048 && item(min(x)) < -0.048;
    };
    expect(spans_bound(layer.weight) && spans_bound(*layer.bias) && spans_bound(conv.weight) &&
           spans_bound(*conv.bias));
    weights.push_back(values_of(layer.weight));
  });
  CHECK_NOTHROW(on_ranks(3, [&](World& world) {
    expect(compare(values_of(nn::Linear<Device, double, Split<1>>(world.placement(), 400, 300).weight), weights[0]));
  }));
}

TEST_CASE("SGD and clipping match PyTorch in every layout") {
  for (const int ranks : {1, 2, 4}) {
    CHECK_NOTHROW(on_ranks(ranks, [](World& world) {
      check_all_sgd<Matrix<Split<0>>, Matrix<Broadcast>>(world.placement());
      check_all_sgd<Matrix<Split<0>>, Matrix<Split<0>>>(world.placement());
      check_all_sgd<Matrix<Broadcast>, Matrix<Split<1>>>(world.placement());
      check_all_sgd<Matrix<Split<0>>, Matrix<Broadcast>>(world.placement({world.size() - 1}));
      check_all_sgd<Matrix<Split<0>, Half>, Matrix<Broadcast, Half>>(world.placement(), 4e-3);
      if (world.size() == 4)
        check_all_sgd<Matrix<Nd<Split<0>, Broadcast>>, Matrix<Nd<Broadcast, Split<0>>>>(world.mesh(2, 2));
    }));
  }
}

TEST_CASE("the gradient [3, 4] has norm 5 as a split, as a partial sum, and once reduced") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    check_norm_is_five<Split<0>>(world);
    check_norm_is_five<Broadcast>(world);
  }));
}

TEST_CASE("micro-batches and clipping cost one all-reduce of the gradients, and equal one large batch") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {6, 4});
    const Dense parts(world.placement(), 4, 3);
    Dense whole(world.placement(), 4, 3);
    whole.weight = nn::parameter(clone(parts.weight));
    whole.bias = nn::parameter(clone(*parts.bias));
    optim::Sgd(whole.parameters(), {.lr = 0.1}).minimize(sum(square(whole(x))));

    const Traffic before = world.traffic();
    optim::Sgd optimizer(parts.parameters(), {.lr = 0.1});
    for (const int first : {0, 2, 4}) backward(sum(square(parts(slice<0>(x, first, first + 2)))));
    expect((world.traffic() - before).calls() == 0);
    optim::clip_grad_norm_(parts.parameters(), 1e9);
    optimizer.step();
    const Traffic used = world.traffic() - before;
    expect(used.calls(Collective::all_reduce) == 1 && used.bytes(Collective::all_reduce) == 15 * 8);
    expect(compare(values_of(parts.weight), values_of(whole.weight), 1e-12));
  }));
}

TEST_CASE("a gradient stays right when more is added after a step") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const auto w = nn::parameter(zeros<Vector<Broadcast>>(world.placement(), {1}));
    optim::Sgd optimizer({w}, {.lr = 1});
    backward(sum(w * ones<Vector<Local>>({1})));
    optimizer.step();
    expect(item(w) == -3 && item(to_global<Broadcast>(w.grad())) == 3);
    if (world.rank() == 1) backward(sum(w * ones<Vector<Local>>({1})));
    optimizer.step();
    expect(item(w) == -7);
  }));
}

TEST_CASE("minimize gives the bits of backward and step, however a large weight is used") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    const auto all = world.placement();
    const auto x = randn<Matrix<Broadcast>>(all, {3, 128});
    const auto start = randn<Matrix<Broadcast>>(all, {128, 128}) / 16;
    for (const std::string use : {"twice", "detached", "recomputed", "clipped"}) {
      const auto trained = [&](bool at_once) {
        const auto v = nn::parameter(start), w = nn::parameter(start);
        optim::Sgd optimizer({v, w}, {.lr = 0.1, .momentum = 0.9});
        if (use == "clipped") optimizer.set_max_grad_norm(1e-3);
        const auto detached = [&](const Matrix<Broadcast>& in) { return matmul(in, detach(w)); };
        for (int step = 0; step < 3; ++step) {
          auto y = matmul(x, v);
          y = use == "recomputed" ? recompute(detached, y) : (use == "detached" ? detached(y) : matmul(y, w));
          const auto loss = sum(tanh(matmul(y, w)));
          if (at_once) {
            optimizer.minimize(loss);
          } else {
            backward(loss);
            optimizer.step();
            optimizer.zero_grad();
          }
        }
        return std::pair(to_vector(v), to_vector(w));
      };
      require(trained(true) == trained(false), "the weights differ when one is used ", use);
    }
  }));
}

TEST_CASE("minimize on one Cpu rank holds one large gradient at a time") {
  if constexpr (std::same_as<Device, Cpu>) {
    const auto peak = [](bool at_once) {
      std::size_t bytes = 0;
      on_ranks(1, [&](World& world) {
        const auto square = [&] { return nn::parameter(zeros<Matrix<Broadcast>>(world.placement(), {256, 256})); };
        const std::array w{square(), square(), square(), square()};
        optim::Sgd optimizer({w[0], w[1], w[2], w[3]}, {.lr = 0.1});
        auto y = ones<Matrix<Broadcast>>(world.placement(), {1, 256});
        for (const auto& each : w) y = matmul(y, each);
        at_once ? optimizer.minimize(sum(y)) : backward(sum(y));
        bytes = world.memory().peak;
      });
      return bytes;
    };
    constexpr std::size_t gradient = sizeof(double) * 256 * 256;
    CHECK(peak(false) > peak(true) + 3 * gradient - gradient / 10);  // The rest is rows of activations.
  }
}

TEST_CASE("unused and frozen layers stay untouched, and one that a single rank uses stays equal on all") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    Network model(world.placement());
    optim::Sgd optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.5});
    model.layers[0].freeze();
    const Doubles frozen = to_vector(model.layers[0].weight), spare = to_vector(model.spare.weight);
    const Doubles learning = to_vector(model.layers[1].weight);
    const auto x = randn<Matrix<Local>>({3, 4});
    optimizer.minimize(sum(model(x)));
    expect(to_vector(model.layers[0].weight) == frozen && to_vector(model.spare.weight) == spare);
    expect(to_vector(model.layers[1].weight) != learning);

    model.unfreeze();
    optimizer.minimize(world.rank() == 1 ? sum(model.spare(model(x))) : sum(model(x)));
    expect(to_vector(model.layers[0].weight) != frozen && to_vector(model.spare.weight) != spare);
    expect(to_vector(to_global<Broadcast>(to_local(detach(model.spare.weight)), world.placement())) ==
           to_vector(model.spare.weight));
  }));
}

TEST_CASE("groups have their own options, over mixed dtypes, under one schedule") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto a = nn::parameter(ones<Vector<Broadcast, float>>(world.placement(), {1}));
    const auto b = nn::parameter(ones<Vector<Broadcast>>(world.placement(), {1}));
    optim::Sgd optimizer(Parameters{a}, {.lr = 1});
    optimizer.add_group({b}, {.lr = 0.25, .weight_decay = 1});
    optimizer.set_schedule([](std::int64_t step) { return step == 0 ? 1 : 0.5; });
    for (int step = 0; step < 2; ++step) optimizer.minimize(sum(cast<double>(a) + b));
    expect(item(a) == -0.5F && item(b) == 0.3125 && optimizer.lr(1) == 0.125);
  }));
}

TEST_CASE("schedules match PyTorch's") {
  const auto rates = [](const optim::Schedule& schedule) {
    Values values{{20}, {}};
    for (int step = 0; step < 20; ++step) values.data.push_back(schedule(step));
    return values;
  };
  CHECK(compare(rates(optim::cosine({.steps = 19, .end_factor = 0.1})), torch()["schedule.cosine"], 1e-9));
  CHECK(compare(rates(optim::one_cycle({.steps = 20})), torch()["schedule.one_cycle"], 1e-9));
  CHECK(compare(rates(optim::warmup({.steps = 5, .start_factor = 0.2}, optim::cosine({.steps = 15}))),
                torch()["schedule.warmup"], 1e-9));
  for (const std::int64_t steps : {1, 2, 3})
    for (const double rate : rates(optim::one_cycle({.steps = steps})).data) CHECK((rate > 0 && rate <= 1));
}

TEST_CASE("bad options, and ranks that take different numbers of steps, are errors") {
  const auto sgd = [](const optim::SgdOptions& options) {
    return [options](World& world) { optim::Sgd(Dense(world.placement(), 1, 1).parameters(), options); };
  };
  CHECK(fails_with("Sgd: lr -1", 1, sgd({.lr = -1})));
  CHECK(fails_with("nesterov needs a momentum", 1, sgd({.nesterov = true})));
  CHECK(fails_with("\"weight\" is in two groups", 1, [](World& world) {
    const Dense layer(world.placement(), 1, 1);
    optim::Sgd(layer.parameters()).add_group(layer.parameters(), {});
  }));
  CHECK(fails_with("\"weight\" collects no gradient, so it would never learn", 1, [](World& world) {
    Dense layer(world.placement(), 1, 1);
    layer.freeze();
    const optim::Sgd accepts_frozen(layer.parameters());
    layer.weight = ones<Matrix<Broadcast>>(world.placement(), {1, 1});
    optim::Sgd(layer.parameters()).step();
  }));
  CHECK(fails_with("random global tensors and another has not", 2, [](World& world) {
    if (world.rank() == 0) randn<Vector<Broadcast>>(world.placement({0}), {1});
    optim::Sgd(Dense(world.placement(), 1, 1).parameters()).step();
  }));
  CHECK(fails_with("rank 0 returned while rank 1 waits", 2, [](World& world) {
    const Dense layer(world.placement(), 1, 1);
    optim::Sgd optimizer(layer.parameters());
    for (int step = 0; step < 2 + world.rank(); ++step) optimizer.minimize(sum(layer.weight));
  }));
}

}  // namespace tessera::test::optim_training
