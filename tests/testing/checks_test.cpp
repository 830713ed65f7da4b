#include <doctest/doctest.h>

#include <string_view>
#include <tuple>
#include <vector>

#include <tessera/device/cpu/cpu.hpp>
#include <tessera/testing.hpp>

namespace tessera::test::testing_checks {

using doctest::Contains;
using testing::sample;

enum class Flaw { none, rule, backward };

struct Times {
  double factor;
  double operator()(double a, double b) const { return factor * a * b; }
};

/// x * x.
template <Flaw Planted>
struct Square {
  using X = Shard<Cpu, double, Contiguous<2>>;
  static constexpr std::string_view name = "square";
  X saved;

  static constexpr Signatures<1> signatures() {
    Signatures<1> all = elementwise_signatures<1>({2});
    if (Planted == Flaw::rule) all.add({sbp::partial_sum}, sbp::partial_sum);
    return all;
  }
  Shape<2> shape(const Shape<2>& x) const { return x; }
  void forward(const OpContext& /*context*/, X& y, const X& x) {
    map_elements(Times{1}, y, x, x);
    saved = x;
  }
  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    map_elements(Times{Planted == Flaw::backward ? 1 : 2}, dx, dy, saved);
  }
};

using Matrix = Tensor<Cpu, double, Contiguous<2>, Split<0>>;

TEST_CASE("a right op passes both checks, as an object, from a factory and in a function") {
  const std::vector operands{sample({4, 3})};
  const auto make = [] { return Square<Flaw::none>{}; };
  const auto twice = [&](const Matrix& x) { return apply(make(), apply(make(), x)); };
  CHECK_NOTHROW(testing::sweep(make(), operands));
  CHECK_NOTHROW(testing::sweep(make, operands, {.max_layouts = 2}));
  CHECK_NOTHROW(testing::check_gradients(make(), operands));
  CHECK_NOTHROW(testing::check_gradients<Matrix>(twice, operands));
}

TEST_CASE("the sweep catches a wrong rule, and names the layout, the ranks and the element") {
  CHECK_THROWS_WITH_AS(testing::sweep(Square<Flaw::rule>{}, {sample({4, 3})}),
                       Contains("sweep of square: [4, 3] double PartialSum in order [0, 1]; on a [2] mesh among 2 "
                                "ranks: result: element "),
                       Error);
}

TEST_CASE("the gradient check catches a wrong backward, and names the operand and the element") {
  const auto wrong = [](const Matrix& x) { return apply(Square<Flaw::backward>{}, x); };
  CHECK_THROWS_WITH_AS(
      testing::check_gradients(Square<Flaw::backward>{}, {{{1, 2}, {0, 1}}}),
      Contains("check_gradients of square: gradient 0 against finite differences: element 1 of [1, 2]"), Error);
  CHECK_THROWS_WITH_AS(testing::check_gradients<Matrix>(wrong, {sample({4, 3})}), Contains("finite differences"),
                       Error);
}

TEST_CASE("a check that would check nothing, or whose operands do not fit, is an error") {
  const Square<Flaw::none> op;
  const std::vector operands{sample({4, 3})};
  const auto cut_off = [](const Matrix& x) { return detach(x); };
  CHECK_THROWS_WITH_AS(testing::sweep(op, {}), Contains("takes 1 operands, not 0"), Error);
  CHECK_THROWS_WITH_AS(testing::sweep(op, {sample({4})}), Contains("[4] does not have 2 axes"), Error);
  CHECK_THROWS_WITH_AS(testing::sweep(op, {{{2, 2}, {1, 2, 3}}}), Contains("3 values as [2, 2]"), Error);
  CHECK_THROWS_WITH_AS(testing::sweep(op, operands, {.max_layouts = 0}), Contains(".max_layouts is 0"), Error);
  CHECK_THROWS_WITH_AS(testing::check_gradients(op, operands, {.step = 0}), Contains(".step is 0"), Error);
  CHECK_THROWS_WITH_AS(testing::check_gradients(op, operands, {.constants = 1}), Contains("no operand"), Error);
  CHECK_THROWS_WITH_AS(testing::check_gradients<Matrix>(cut_off, operands), Contains("gradient 0 is missing"), Error);
  CHECK_THROWS_WITH_AS(sample({-1}), Contains("negative extent"), Error);
  CHECK_THROWS_WITH_AS(testing::integers({2}, 1, 0), Contains("lower bound first"), Error);
}

/// Gives x, and x * x with both flaws.
struct SelfAndSquare {
  using X = Shard<Cpu, double, Contiguous<2>>;
  static constexpr std::string_view name = "self_and_square";

  static constexpr Signatures<1, 2> signatures() {
    return {{{sbp::partial_sum}, {sbp::partial_sum, sbp::partial_sum}}};
  }
  static std::tuple<Shape<2>, Shape<2>> shape(const Shape<2>& x) { return {x, x}; }
  static void forward(const OpContext& /*context*/, std::tuple<X, X>& y, const X& x) {
    kit::copy_into(std::get<0>(y), x);
    map_elements(Times{1}, std::get<1>(y), x, x);
  }
  static void backward(const OpContext& /*context*/, const std::tuple<X, X>& dy, X& dx) { dx.share(std::get<0>(dy)); }
};

TEST_CASE("the checks go through every result") {
  const std::vector x{sample({4, 3})};
  CHECK_THROWS_WITH_AS(testing::sweep(SelfAndSquare{}, x), Contains("result 1 of self_and_square"), Error);
  CHECK_THROWS_WITH_AS(testing::check_gradients(SelfAndSquare{}, x), Contains("result 1 of self_and_square"), Error);
}

}  // namespace tessera::test::testing_checks
