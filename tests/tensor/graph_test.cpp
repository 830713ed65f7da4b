#include <doctest/doctest.h>

#include <future>
#include <tessera/tessera.hpp>

#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::tensor_graph {

using Own = Tensor<Cpu, double, Contiguous<1>, Local>;

TEST_CASE("a graph may have ops from before launch and from other threads") {
  const Own a = nn::parameter(ones<Own>({1})), b = nn::parameter(ones<Own>({1}));
  Own early = a * 2;
  for (int i = 0; i < 100; ++i) early = early * 1;
  CHECK_NOTHROW(on_ranks(1, [&](World&) {
    const auto on_a_thread = [](const Own& x) { return std::async(std::launch::async, [&] { return x * 3; }).get(); };
    const Own late = recompute([&](const Own& x) { return x * 5 + early; }, on_a_thread(b));
    backward(sum(early + late + on_a_thread(early)));
    expect(compare(values_of(a.grad()), {{1}, {10}}));
    expect(compare(values_of(b.grad()), {{1}, {15}}));
  }));
}

TEST_CASE("dropping a long chain of recomputations does not overflow the stack") {
  const Own x = nn::parameter(ones<Own>({1}));
  {
    Own y = x;
    for (int i = 0; i < 100000; ++i) y = recompute([](const Own& before) { return clone(before); }, y);
  }
  CHECK(variable_of(x)->node.use_count() == 1);
}

}  // namespace tessera::test::tensor_graph
