#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/ops/fuse.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_fuse {

using Rows = Of<2, S0>;
using Row = Of<1, B>;

struct Gate {
  double sharpness = 2;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, T gate, T bias) const {
    T y = x * sigmoid(sharpness * gate);
    y -= 1 / (2 + square(bias));
    return y > 0 && x < 1 ? y : 0.5 * y;
  }
};

/// One of the functions that PyTorch has values for.
struct Named {
  int which;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    switch (which) {
      case 0: return abs(x);
      case 1: return sign(x);
      case 2: return reciprocal(x);
      case 3: return sqrt(x);
      case 4: return rsqrt(x);
      case 5: return exp(x);
      case 6: return log(x);
      case 7: return log1p(x);
      case 8: return sin(x);
      case 9: return cos(x);
      case 10: return erf(x);
      case 11: return floor(x);
      case 12: return ceil(x);
      case 13: return relu(x);
      case 14: return tanh(x);
      case 15: return leaky_relu(x);
      case 16: return clamp(x, -0.5, 1);
      case 17: return maximum(x, -0.5);
      case 18: return minimum(1, x);
      default: return pow(x, 2);
    }
  }
};

struct Guarded {
  static constexpr std::string_view name = "guarded";
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return where(a > 0, log(a), 0) + sqrt(b) + detach(a) * a;
  }
};

struct Clamped {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    return sqrt(relu(x)) + pow(maximum(x, 0), 0.5) + acos(clamp(x, -1, 1));
  }
};

struct Smooth {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return pow(a, b) + gelu(a - b) * silu(b) + mish(a) / cosh(b);
  }
};

TEST_CASE("a fused function has the values and gradients of the ops that it names") {
  int which = 0;
  for (const std::string name :
       {"abs", "sign",  "reciprocal", "sqrt", "rsqrt", "exp",        "log",   "log1p",     "sin",       "cos",
        "erf", "floor", "ceil",       "relu", "tanh",  "leaky_relu", "clamp", "clamp_min", "clamp_max", "square"}) {
    const auto call = [function = Named{which++}](auto x) { return fuse(function, x); };
    CHECK(reference("unary").check(name, on<X>(call)));
  }
  CHECK(check_gradients(on<Rows, Row>([](auto a, auto b) { return fuse(Smooth{}, a, b); }),
                        {sample({4, 3}, 0, 0.5, 2), sample({3}, 1)}));
}

TEST_CASE("fuse in every layout, with operands that broadcast") {
  static_assert(Same<decltype(fuse(Gate{}, an<2, S1>, a_last<3, S2>, an<1, B>)), LastOf<3, S2>>);
  static_assert(Same<decltype(fuse(Guarded{}, an<2, P>, an<2, B>)), Of<2, B>>);
  const detail::FusedFor<Gate, Rows, Last, Row> op;
  CHECK(test::sweep(op, {sample({3, 1}), sample({2, 3, 4}, 1), sample({4}, 2)}));
  CHECK(test::sweep(op, {sample({3, 2}), sample({0, 1, 2}, 1), sample({1}, 2)}));
  CHECK(fails_with("guarded: shapes [2, 3] and [2] do not broadcast", 1, [](World& world) {
    fuse(Guarded{}, ones<Rows>(world.placement(), {2, 3}), ones<Row>(world.placement(), {2}));
  }));
}

TEST_CASE("a side that is not chosen, or another operand's infinite slope, makes no NaN") {
  on_ranks(1, [](World& world) {
    const auto a = leaf<Rows>(world, {{1, 3}, {-1, 0, 2}});
    const auto b = leaf<Row>(world, {{3}, {0, 0, 4}});
    backward_ones(fuse(Guarded{}, a, b));
    expect(compare(values_of(a.grad()), {{1, 3}, {-1, 0, 2.5}}));
    expect(compare(values_of(b.grad()), {{3}, {INFINITY, INFINITY, 0.25}}));
  });
}

TEST_CASE("a clamp guards the gradient of a function that is infinitely steep at its bound") {
  on_ranks(1, [](World& world) {
    const auto x = leaf<Of<2, S0, float>>(world, {{1, 3}, {-4, -0.6, 4}});
    backward_ones(fuse(Clamped{}, x));
    expect(compare(values_of(x.grad()), {{1, 3}, {0, -1.25, 0.5}}, 1e-6));
  });
}

/// The result and the gradients, of which the second operand's is wanted only if `all`.
template <class T>
std::vector<Values> gated(World& world, const std::vector<Values>& given, bool all) {
  const auto x = leaf<Of<2, S0, T>>(world, given[0]);
  const auto gate = leaf<LastOf<3, S1, T>>(world, given[1]);
  const auto bias = leaf<Of<1, B, T>>(world, given[2]);
  const auto y = fuse(Gate{}, x, all ? gate : detach(gate), bias);
  backward_ones(y);
  return {values_of(y), values_of(x.grad()), values_of(bias.grad()), values_of(all ? gate.grad() : y)};
}

TEST_CASE("float and Half agree with double on long rows, and where lanes branch apart") {
  const std::int64_t wide = on_doubles ? 37 : 20011;
  const std::vector<std::vector<detail::Dims>> cases{{{3, 1}, {2, 3, 5}, {5}},
                                                     {{1, wide}, {1, 1, wide}, {wide}},
                                                     {{wide, 1}, {2, wide, 1}, {1}},
                                                     {{2, 1}, {1, 2, wide}, {wide}},
                                                     {{300, 9}, {2, 300, 9}, {9}}};
  launch({.ranks = 1, .threads = 2}, [&](World& world) {
    for (const auto& shapes : cases) {
      std::vector<Values> given;
      given.reserve(shapes.size());
      for (const detail::Dims& shape : shapes) given.push_back(integers(shape, -16, 16, given.size()));
      for (Values& each : given)
        for (double& value : each.data) value /= 8;
      for (Values& gate = given[1]; double& value : gate.data) value += 0.0625;  // Then the result is never exactly 0.
      const bool all = shapes[0][0] != 2;
      const auto want = gated<double>(world, given, all), single = gated<float>(world, given, all),
                 half = gated<Half>(world, given, all);
      for (std::size_t i = 0; i < want.size(); ++i)
        expect(compare(single[i], want[i], 1e-5)), expect(compare(half[i], want[i], 0x1p-10));
    }
  });
}

}  // namespace tessera::test::ops_fuse
