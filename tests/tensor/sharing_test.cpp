#include <doctest/doctest.h>

#include <tessera/tessera.hpp>
#include <vector>

#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

// A reshaped tensor shares its operand's memory, and no program can tell.

namespace tessera::test::tensor_sharing {

TEST_CASE("reshaping takes no memory, forward or backward") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto x = nn::parameter(ones<Matrix<Split<0>>>(world.placement(), {64, 1024}));
    const auto dy = ones<Matrix<Split<0>>>(world.placement(), {64, 1024});
    const MemoryUse before = memory_of(world);
    const auto y = squeeze<1>(unsqueeze<1>(unflatten<0>(flatten(x), {64, -1})));
    expect(memory_of(world).in_use == before.in_use);
    backward(y, dy);
    expect(memory_of(world).peak <= before.in_use + 32 * 1024 * sizeof(double));  // The leaf's own gradient.
  }));
}

TEST_CASE("a write to a tensor or to its reshaping leaves the other alone") {
  using Write = void (*)(Matrix<Local>&, const Placement<1>&);
  const std::vector<Write> writes{
      [](auto& x, const auto&) { x += 1; },
      [](auto& x, const auto&) { nn::init::uniform_(x); },
      [](auto& x, const auto& all) { comm::all_reduce_(x, all); },
      [](auto& x, const auto& all) { comm::broadcast_(x, all, 1); },
      [](auto& x, const auto&) {
        x.set_requires_grad(true);
        optim::Sgd({x}).minimize(sum(x));
      },
  };
  CHECK_NOTHROW(on_ranks(2, [&](World& world) {
    for (const Write write : writes) {
      for (const bool to_source : {true, false}) {
        auto source = full<Matrix<Local>>({2, 2}, world.rank() + 2);
        auto reshaped = unflatten<0>(flatten(source), {1, 4});
        const auto alias = detach(to_source ? source : reshaped);
        write(to_source ? source : reshaped, world.placement());
        expect(to_vector(to_source ? reshaped : source) == std::vector<double>(4, world.rank() + 2));
        expect(to_vector(alias) == to_vector(to_source ? source : reshaped));
        expect(world.rank() == 1 || to_vector(alias)[0] != 2);
      }
    }
  }));
}

TEST_CASE("a saved reshaping and a gradient survive writes to what they came from") {
  CHECK_NOTHROW(on_ranks(1, [](World&) {
    const auto w = nn::parameter(ones<Matrix<Local>>({1, 2}));
    auto x = full<Matrix<Local>>({1, 2}, 3);
    auto dy = ones<Vector<Local>>({2});
    const auto y = flatten(w) * flatten(x);
    x *= 5;
    backward(flatten(w), dy);
    backward(y, dy);
    dy *= 7;
    expect(to_vector(w.grad()) == std::vector<double>{4, 4} && to_vector(dy)[0] == 7);
  }));
}

TEST_CASE("the caller's memory is not shared by a reshaping") {
  std::vector<float> values{1, 2};
  const auto flat = flatten(from_blob<Tensor<Cpu, float, Contiguous<2>, Local>>(values.data(), {1, 2}));
  values[0] = 9;
  CHECK(to_vector(flat)[0] == 1);
}

}  // namespace tessera::test::tensor_sharing
