// Making, reading and printing tensors, and autograd's rules.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/values.hpp"

namespace tessera::test::tensor_tensor {

template <class F, class S>
using Cube = Tensor<Device, float, F, S>;
using Doubles = std::vector<double>;

template <class X>
auto whole(const X& x) {
  return to_vector(to_global<Broadcast>(x));
}

Vector<Broadcast> leaf(const World& world, const Doubles& values) {
  return nn::parameter(from_values<Vector<Broadcast>>(world.placement(), {values.size()}, values));
}

/// A user's format: Fortran order.
struct ColumnMajor {
  static constexpr std::string_view name = "ColumnMajor";
  static constexpr int axes = 2;
  static constexpr std::array<int, 2> order{1, 0};
};

template <class X>
std::vector<float> two_draws(int ranks) {
  std::vector<float> values;
  launch({.ranks = ranks, .seed = 5}, [&](World& world) {
    const auto uniform = rand<X>(world.placement(), {3, 5, 7});
    const auto mine = randn<Vector<Local>>({world.rank()});  // Must not disturb the global stream.
    const auto both = whole(cat<0>(uniform, randn<X>(world.placement(), {3, 5, 7})));
    if (world.rank() + 1 == ranks) values = both;
  });
  return values;
}

TEST_CASE("values go in and out in logical order, whatever the format and SBP, with nothing sent to make them") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const auto all = world.placement();
    const std::vector<float> counting{0, 1, 2, 3, 4, 5, 6, 7};
    const auto given = from_values<Cube<ChannelsLast<3>, Split<2>>>(all, {2, 2, 2}, counting);
    const auto counted = arange<Cube<ChannelsLast<3>, PartialSum>>(all, {2, 2, 2});
    const auto sevens = full<Vector<PartialSum, std::int64_t>>(all, {2}, 7);
    const auto flags = from_values<Vector<Split<0>, bool>>(all, {2}, std::vector{true, false});
    expect(world.traffic().calls() == 0);
    expect(whole(given) == counting && whole(counted) == counting);
    expect(whole(sevens) == std::vector<std::int64_t>{7, 7} && whole(flags) == std::vector{true, false});
    expect(whole(full_like(given, 2)) == std::vector<float>(8, 2) && whole(zeros<Vector<Split<0>>>(all, {0})).empty());

    const auto fortran = to_format<ColumnMajor>(arange<Matrix<Split<0>>>(all, {2, 2}));
    expect(whole(fortran + 1) == Doubles{1, 2, 3, 4} && whole(matmul(fortran, fortran)) == Doubles{2, 3, 6, 11});
  }));
}

TEST_CASE("random tensors depend on the seed alone") {
  const std::vector<float> one = two_draws<Cube<Contiguous<3>, Broadcast>>(1);
  CHECK(one == two_draws<Cube<Contiguous<3>, Broadcast>>(2));
  CHECK(one == two_draws<Cube<ChannelsLast<3>, Split<0>>>(4));
  CHECK(one == two_draws<Cube<ChannelsLast<3>, Split<2>>>(2));
  CHECK(one == two_draws<Cube<Contiguous<3>, PartialSum>>(3));

  std::vector<Doubles> drawn;
  for (const std::uint64_t seed : {1, 2}) {
    std::vector<Doubles> by_rank(4);
    launch({.ranks = 2, .seed = seed}, [&](World& world) {
      for (const int draw : {0, 2})
        by_rank.at(static_cast<std::size_t>(world.rank()) + draw) = to_vector(rand<Vector<Local>>({4}));
    });
    drawn.insert(drawn.end(), by_rank.begin(), by_rank.end());
  }
  std::sort(drawn.begin(), drawn.end());
  CHECK(std::adjacent_find(drawn.begin(), drawn.end()) == drawn.end());
}

TEST_CASE("rand is uniform and randn is normal") {
  CHECK_NOTHROW(on_ranks(1, [](World&) {
    constexpr int count = 100000;
    const auto distance = [](Doubles values, const auto& cdf) {
      std::sort(values.begin(), values.end());
      double largest = 0;
      for (std::size_t i = 0; i < values.size(); ++i)
        largest = std::max(largest, std::abs(cdf(values[i]) - (static_cast<double>(i) + 0.5) / count));
      return largest * std::sqrt(count);
    };
    const auto normal = [](double x) { return std::erfc(-x / std::sqrt(2)) / 2; };
    constexpr double critical = 1.95;  // Kolmogorov-Smirnov at the 0.1% level.
    expect(distance(to_vector(rand<Vector<Local>>({count})), [](double x) { return x; }) < critical);
    expect(distance(to_vector(randn<Vector<Local>>({count})), normal) < critical);
    expect(distance(to_vector(cast<double>(randn<Vector<Local, float>>({count}))), normal) < critical);
    expect(distance(to_vector(randn<Vector<Local>>({count}) * 1.05), normal) > critical);
    for (const BFloat16 value : to_vector(rand<Vector<Local, BFloat16>>({5000}))) expect(value >= 0.0F && value < 1.0F);
  }));
}

TEST_CASE("printing shows the type, the shape and this rank's part") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto all = world.placement();
    std::ostringstream out;
    out << arange<Matrix<Split<1>, float>>(all, {2, 3}) / 2;
    const std::string tensor = detail::text("Tensor<", Device::name);
    const std::string head = tensor + ", float, Contiguous<2>, Split<1>> of shape [2, 3] on ranks [0, 1]; rank ";
    expect(out.str() == head + (world.rank() == 0 ? "0 holds [0:2, 0:2]\n[[0, 0.5],\n [1.5, 2]]"
                                                  : "1 holds [0:2, 2:3]\n[[1],\n [2.5]]"));
    expect(to_string(arange<Vector<Local, std::int32_t>>({1000})) ==
           tensor + ", int32_t, Contiguous<1>, Local> of shape [1000]\n[0, 1, 2, ..., 997, 998, 999]");
    expect(to_string(ones<Vector<Broadcast, bool>>(world.placement({0}), {1}))
               .ends_with(world.rank() == 0 ? "rank 0\n[true]" : "holds nothing"));
    expect(world.traffic().calls() == 0);
  }));
}

TEST_CASE("bad shapes, values and placements are errors that name them") {
  CHECK(fails_with("from_values: shape [2, 2] needs 4 values, but 3 are given (rank 0 of 1)", 1,
                   [](World& w) { from_values<Matrix<Split<0>>>(w.placement(), {2, 2}, {1, 2, 3}); }));
  CHECK(fails_with("negative extent in shape [-1]", 1, [](World&) { zeros<Vector<Local>>({-1}); }));
  CHECK(fails_with("too many elements", 1, [](World&) { zeros<Matrix<Local>>({1LL << 40, 1LL << 40}); }));
  CHECK(fails_with("out of memory", 1, [](World&) { zeros<Vector<Local>>({1LL << 55}); }));
  CHECK(fails_with("300 is not a value of uint8_t", 1, [](World&) { full<Vector<Local, std::uint8_t>>({1}, 300); }));
  CHECK(fails_with("item: the tensor is [2]", 1, [](World&) { item(ones<Vector<Local>>({2})); }));
  CHECK(fails_with("item: the tensor is on rank 0, and this rank holds none", 2,
                   [](World& w) { item(ones<Vector<Broadcast>>(w.placement({0}), {1})); }));
  CHECK(fails_with("add: the operands are on ranks [0, 1] and on rank 1. Move one with to_global", 2, [](World& w) {
    ones<Vector<Broadcast>>(w.placement(), {1}) + ones<Vector<Broadcast>>(w.placement({1}), {1});
  }));
  CHECK(fails_with("no rank 2 in a world of 2", 2, [](World& w) { (void)w.placement({0, 2}); }));
  CHECK(fails_with("rank 1 is named twice", 2, [](World& w) { (void)w.placement({1, 1}); }));
  CHECK(fails_with("a [2, 2] mesh needs 4 ranks, but there are 3", 3, [](World& w) { (void)w.mesh(2, 2); }));
}

TEST_CASE("a tensor can be read after its launch, but not computed with") {
  std::optional<Vector<Broadcast>> kept;
  on_ranks(1, [&](World& world) { kept = arange<Vector<Broadcast>>(world.placement(), {2}); });
  CHECK(to_vector(*kept) == Doubles{0, 1});
  CHECK(fails_with("a launch that has ended", 1, [&](World&) { *kept + 1; }));
}

TEST_CASE("gradients add up over paths and over calls, and stop at detach and NoGrad") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    auto w = leaf(world, {1, 2});
    const auto x = from_values<Vector<Split<0>>>(world.placement(), {2}, {10, 20});
    const auto y = w * x;
    const auto loss = sum(y + y + w * detach(w));
    backward(loss, {.retain_graph = true});
    expect(whole(w.grad()) == Doubles{21, 42});
    backward(loss);
    expect(whole(w.grad()) == Doubles{42, 84});

    auto snapshot = w.grad();
    snapshot *= 0.5;
    expect(whole(w.grad()) == Doubles{42, 84});
    w.set_grad(snapshot);
    expect(whole(w.grad()) == Doubles{21, 42});
    w.zero_grad();
    expect(!w.has_grad() && y.requires_grad() && !detach(y).requires_grad());
    const NoGrad no_grad;
    expect(!(w * x).requires_grad());
  }));
}

TEST_CASE("two leaves that get one gradient do not share its memory") {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    const auto a = leaf(world, {1}), b = leaf(world, {1});
    const auto dy = full<Vector<PartialSum>>(world.placement(), {1}, 3);
    backward(a + b, dy);
    backward(sum(a));
    expect(whole(a.grad()) == Doubles{4} && whole(b.grad()) == Doubles{3} && whole(dy) == Doubles{3});
  }));
}

TEST_CASE("Local losses add up over the ranks, and a loss on other ranks reaches back") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    auto w = leaf(world, {1});
    backward(sum(ones<Vector<Local>>({world.rank()}) * w));
    expect(whole(w.grad()) == Doubles{3});
    w.zero_grad();
    backward(sum(to_global<Split<0>>(w * 2, world.placement({2, 1})) * 5));
    expect(whole(w.grad()) == Doubles{10});
  }));
}

TEST_CASE("in-place ops are differentiable, and are caught when they spoil a saved value") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto w = leaf(world, {3});
    auto y = w * 2;
    y *= w;
    y *= y;
    backward(sum(y));
    expect(item(y) == 324 && whole(w.grad()) == Doubles{432});
  }));
  CHECK(fails_with("a tensor that exp saved has since been changed in place", 2, [](World& world) {
    auto y = exp(leaf(world, {1}));
    y += 1;
    backward(sum(y));
  }));
  CHECK(fails_with("a leaf that requires a gradient cannot change in place", 1, [](World& world) {
    auto w = leaf(world, {1});
    w += 1;
  }));
}

TEST_CASE("changing shared memory through one handle is an error where the other's gradient would be wrong") {
  CHECK(fails_with("sum: this tensor was changed in place through another", 2, [](World& world) {
    const auto y = leaf(world, {1}) * 2;
    auto mine = to_local(y);
    mine *= 3;
    sum(y);
  }));
  CHECK(fails_with("backward: this tensor was changed in place through another", 2, [](World& world) {
    auto y = leaf(world, {1}) * -2;
    const auto mine = to_local(y);
    relu_(y);
    backward(mine, full_like(mine, 1));
  }));
  CHECK(fails_with("a leaf that requires a gradient cannot change in place", 1, [](World& world) {
    auto mine = to_local(leaf(world, {1}));
    mine *= 3;
  }));
}

TEST_CASE("recompute refuses whatever it read and was then changed in place, and nothing else") {
  using X = Vector<Broadcast>;
  const auto changing = [](std::size_t which, bool nested) {
    return [=](World& world) {
      std::array tensors{leaf(world, {2}), leaf(world, {3}), detach(leaf(world, {5})), detach(leaf(world, {0}))};
      const auto inner = [&](const X& x) {
        tensors[3] += 1;
        return x * tensors[1] * clone(tensors[2]);
      };
      const X y = nested ? recompute([&](const X& x) { return recompute(inner, x); }, tensors[0])
                         : recompute(inner, tensors[0]);
      X changed = detach(which < tensors.size() ? tensors[which] : y);
      const auto loss = sum(y);
      changed += 1;
      backward(loss);
      expect(whole(tensors[0].grad()) == Doubles{15} && whole(tensors[1].grad()) == Doubles{10});
    };
  };
  for (const bool nested : {false, true}) {
    // The input, a parameter and a constant; then a counter that the function keeps, and the result.
    for (const std::size_t read : {0U, 1U, 2U})
      CHECK(fails_with("a tensor that recompute saved has since been changed in place", 2, changing(read, nested)));
    for (const std::size_t other : {3U, 4U}) CHECK_NOTHROW(on_ranks(2, changing(other, nested)));
  }
}

TEST_CASE("from_blob refuses a pointer that is not aligned to its elements") {
  using Borrowed = Tensor<Cpu, double, Contiguous<1>, Local>;
  std::array<double, 3> memory{1, 2, 3};
  CHECK(to_vector(from_blob<Borrowed>(&memory[1], {2})) == Doubles{2, 3});
  auto* shifted = reinterpret_cast<double*>(reinterpret_cast<char*>(memory.data()) + 4);
  CHECK(fails_with("not aligned to the 8 bytes", 1, [&](World&) { from_blob<Borrowed>(shifted, {2}); }));
}

TEST_CASE("rebalancing and making a parameter give new memory, on any number of ranks") {
  CHECK_NOTHROW(on_ranks({1, 2}, [](World& world) {
    const auto x = slice<0>(ones<Vector<Split<0>>>(world.placement(), {4}), 0, 2);
    auto balanced = to_global<Split<0>>(x, x.placement());
    auto learned = nn::parameter(x);
    const NoGrad no_grad;
    balanced += 1;
    learned += 1;
    expect(whole(x) == Doubles{1, 1});
  }));
}

TEST_CASE("ranks that each pass their own size as the global one get an error") {
  CHECK(fails_with("ranks disagree", 2,
                   [](World& world) { whole(mean(ones<Vector<Split<0>>>(world.placement(), {4 + world.rank()}))); }));
}

TEST_CASE("host values and casts convert only what fits") {
  using Labels = Vector<Local, std::int64_t>;
  CHECK(to_vector(from_values<Labels>({2}, std::vector<std::uint8_t>{1, 255})) == std::vector<std::int64_t>{1, 255});
  CHECK(to_vector(cast<std::uint8_t>(from_values<Vector<Local>>({2}, {-0.9, 255.9}))) ==
        std::vector<std::uint8_t>{0, 255});
  CHECK_THROWS_WITH(from_values<Labels>({1}, Doubles{0.5}), doctest::Contains("0.5 is not a value of int64_t"));
  CHECK_THROWS_WITH(to_vector(cast<std::int64_t>(from_values<Vector<Local>>({2}, {1, 0x1p63}))),
                    doctest::Contains("do not all fit int64_t"));
  CHECK_THROWS_WITH(to_vector(cast<std::uint8_t>(full<Vector<Local>>({1}, std::nan("")))),
                    doctest::Contains("do not all fit uint8_t"));
}

TEST_CASE("misusing autograd is an error with the remedy") {
  CHECK(fails_with("Pass {.retain_graph = true}", 1, [](World& world) {
    const auto loss = sum(leaf(world, {1}));
    backward(loss);
    backward(loss);
  }));
  CHECK(fails_with("does not depend on any that requires a gradient", 1,
                   [](World&) { backward(sum(ones<Vector<Local>>({1}))); }));
  CHECK(fails_with("no gradient yet", 1, [](World& world) { (void)leaf(world, {1}).grad(); }));
  CHECK(fails_with("only leaves keep gradients", 1, [](World& world) { (void)(leaf(world, {1}) * 2).grad(); }));
  CHECK(fails_with("the gradient is [2] but the tensor is [1]", 1,
                   [](World& world) { backward(leaf(world, {1}), leaf(world, {1, 2})); }));
  CHECK(fails_with("a summand of a partial sum has no gradient", 2,
                   [](World& world) { to_local(to_global<PartialSum>(leaf(world, {1}))); }));
}

TEST_CASE("a graph of 200,000 nodes is run and freed without recursion, and leaves no memory behind" *
          doctest::skip(on_doubles)) {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    {
      const auto w = leaf(world, {0});
      auto y = w;
      for (int i = 0; i < 200000; ++i) y = y + 1;
      backward(sum(y));
      expect(item(y) == 200000 && whole(w.grad()) == Doubles{1});
    }
    expect(memory_of(world).in_use == 0 && memory_of(world).peak > 0);
  }));
}

}  // namespace tessera::test::tensor_tensor
