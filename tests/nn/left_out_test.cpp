#include <doctest/doctest.h>

#include <memory>
#include <optional>
#include <string_view>
#include <tessera/tessera.hpp>
#include <vector>

#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::nn_left_out {

using Linear = nn::Linear<Device, double>;

/// Its `describe` forgets one member.
struct Forgetful : nn::Module<Device> {
  std::string_view forgotten;
  Linear first;
  Vector<Broadcast> scale;
  std::vector<Linear> listed;
  std::unique_ptr<Linear> owned;
  nn::Dropout<Device> dropout{0.5};
  std::optional<Linear> last;

  Forgetful(const Placement<1>& all, std::string_view forgotten)
      : forgotten(forgotten), first(all, 2, 2), scale(nn::parameter(ones<Vector<Broadcast>>(all, {2}))) {
    for (int i = 0; i < 3; ++i) listed.emplace_back(all, 2, 2);
    owned = std::make_unique<Linear>(all, 2, 2);
    last.emplace(all, 2, 2);
  }

  void describe(nn::Members<Device>& members) const override {
    if (forgotten != "first") members.child("first", first);
    if (forgotten != "scale") members.parameter("scale", scale);
    if (forgotten != "listed") members.child("listed", listed);
    if (forgotten != "owned") members.child("owned", owned);
    if (forgotten != "dropout") members.child("dropout", dropout);
    if (forgotten != "last") members.child("last", last);
  }

  Matrix<Broadcast> operator()(const Matrix<Broadcast>& x) const {
    return (*last)(dropout((*owned)(listed[0](first(x) * scale))));
  }
};

struct Outer : nn::Module<Device> {
  Forgetful inner;
  Outer(const Placement<1>& all, std::string_view forgotten) : inner(all, forgotten) {}
  void describe(nn::Members<Device>& members) const override { members.child("inner", inner); }
};

TEST_CASE("a member that describe leaves out is an error once it gets a gradient") {
  const auto training = [](std::string_view forgotten) {
    return [=](World& world) {
      const Outer model(world.placement(), forgotten);
      optim::Sgd(model.parameters()).minimize(sum(model.inner(ones<Matrix<Broadcast>>(world.placement(), {1, 2}))));
    };
  };
  if (under_mpirun()) return;
  for (const char* layer : {"first", "listed", "owned", "last"})
    CHECK(fails_with("describe: the module \"inner\" leaves out a layer with \"", 2, training(layer)));
  CHECK(fails_with("leaves out a parameter, which gets gradients but is never trained or saved", 1, training("scale")));
}

TEST_CASE("a layer that eval did not reach is an error once it runs") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    Forgetful model(world.placement(), "dropout");
    const auto x = ones<Matrix<Broadcast>>(world.placement(), {1, 2});
    model.eval();
    expect(verdict_of([&] { model(x); }).fault.starts_with("eval: a layer is still training"));
    model.dropout.train();
    expect(verdict_of([&] { model(x); }));
  }));
}

TEST_CASE("training a part of a model on purpose is no error") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const Placement<1> all = world.placement();
    const auto x = ones<Matrix<Broadcast>>(all, {1, 2});
    const Forgetful model(all, "");
    const Forgetful critic(all, "");
    const auto on_heap = std::make_unique<Forgetful>(all, "");
    for (const auto& part : {model.parameters(), model.first.parameters(), model.listed[0].parameters()})
      optim::Sgd(part).minimize(sum((*on_heap)(critic(model(x)))));

    Forgetful with_teacher(all, "first");
    with_teacher.first.freeze();
    optim::Sgd(with_teacher.parameters()).minimize(sum(with_teacher(x)));

    const Forgetful apart(all, "last");
    optim::Sgd optimizer(apart.parameters());
    optimizer.add_group(apart.last->parameters(), {.lr = 1});
    const Values before = values_of(*apart.last->bias);
    optimizer.minimize(sum(apart(x)));
    expect(compare(values_of(*apart.last->bias + 1), before, 1e-12));
  }));
}

}  // namespace tessera::test::nn_left_out
