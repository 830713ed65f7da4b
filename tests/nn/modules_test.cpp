#include <doctest/doctest.h>

#include <memory>
#include <tessera/tessera.hpp>
#include <vector>

#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::nn_modules {

/// Tensors of several dtypes, formats and layouts, one of them tied and one frozen.
struct Mixed : nn::Module<Device> {
  nn::Linear<Device, double, Split<0>> in, out;
  nn::BatchNorm<Device, double> norm;
  Tensor<Device, Half, ChannelsLast<3>, Split<2>> kernel;

  explicit Mixed(const Placement<1>& all)
      : in(all, 3, 3), out(all, 3, 3), norm(all, 3), kernel(nn::parameter(arange<decltype(kernel)>(all, {1, 2, 3}))) {
    out.weight = in.weight;
    norm.bias.set_requires_grad(false);
  }

  void describe(nn::Members<Device>& members) const override {
    members.child("in", in);
    members.child("out", out);
    members.child("norm", norm);
    members.parameter("kernel", kernel);
  }

  void train_once() const {
    const auto x = make_tensor<Matrix<Split<0>>>(kernel.placement(), sample({4, 3}));
    optim::Sgd(parameters(), {.lr = 0.1}).minimize(sum(square(out(norm(in(x))))));
  }
};

bool equal(const Mixed& a, const Mixed& b) {
  const auto first = a.tensors(), second = b.tensors();
  for (std::size_t i = 0; i < first.size(); ++i)
    if (!compare(whole_values(variable_of(first[i])->array), whole_values(variable_of(second[i])->array))) return false;
  return true;
}

TEST_CASE("a deep copy trains as the original does, and apart from it") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const Mixed model(world.placement());
    const Mixed copy = nn::deep_copy(model), untouched = nn::deep_copy(model);
    copy.train_once();
    expect(equal(model, untouched) && !equal(model, copy));
    model.train_once();
    expect(equal(model, copy) && !equal(model, untouched));
    expect(copy.parameters().size() == model.parameters().size() && !copy.norm.bias.requires_grad());
  }));
}

struct Sharing : nn::Module<Device> {
  std::shared_ptr<Mixed> inner;
  void describe(nn::Members<Device>& members) const override { members.child("inner", inner); }
};

TEST_CASE("a deep copy refuses layers that copies share") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    Sharing model;
    model.inner = std::make_shared<Mixed>(world.placement());
    expect(verdict_of([&] { (void)nn::deep_copy(model); }).fault.find("still shares \"inner.in.weight\"") !=
           std::string::npos);
  }));
}

struct Midpoint {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return (a + b) / 2;
  }
};

TEST_CASE("map_ and flat_copy take tensors of any type") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const Mixed model(world.placement()), other(world.placement());
    const Mixed average = nn::deep_copy(model);
    nn::map_(Midpoint{}, average.parameters(), other.parameters());
    expect(compare(values_of(average.in.weight), values_of((model.in.weight + other.in.weight) / 2)));
    nn::map_(Midpoint{}, average.buffers(), other.buffers());
    expect(!verdict_of([&] { nn::map_(Midpoint{}, average.parameters(), other.buffers()); }));

    const auto flat = nn::flat_copy<Vector<Split<0>>>(model.parameters()["kernel"]);
    expect(compare(values_of(flat), {{6}, {0, 1, 2, 3, 4, 5}}));
    backward(sum(square(flat)));
    expect(compare(values_of(model.kernel.grad()), {{1, 2, 3}, {0, 2, 4, 6, 8, 10}}));
  }));
}

TEST_CASE("a weight whose initialiser was skipped is an error until it is written") {
  std::vector<Values> next_draws;
  for (const bool skips : {false, true}) {
    CHECK_NOTHROW(on_ranks(1, [&](World& world) {
      using Layer = nn::Linear<Device, double>;
      const auto make = [&] { return Layer(world.placement(), 2, 1); };
      Layer layer = skips ? nn::skip_init(make) : make();
      next_draws.push_back(values_of(randn<Vector<Broadcast>>(world.placement(), {2})));
      const auto x = ones<Matrix<Broadcast>>(world.placement(), {1, 2});
      const auto refused = [](const auto& use) {
        return verdict_of(use).fault.find("nn::skip_init has no values") != std::string::npos;
      };
      const NoGrad no_grad;
      expect(refused([&] { layer(x); }) == skips && refused([&] { layer.weight *= 2; }) == skips);
      expect(refused([&] { to_vector(layer.weight); }) == skips && refused([&] { flatten(layer.weight); }) == skips);
      copy_(layer.weight, x);
      expect(refused([&] { layer(x); }) == skips);
      nn::init::constant_(*layer.bias, 1);
      expect(compare(values_of(layer(x)), {{1, 1}, {3}}));
    }));
  }
  if (!under_mpirun()) CHECK(compare(next_draws[1], next_draws[0]));
}

}  // namespace tessera::test::nn_modules
