#include <doctest/doctest.h>

#include <array>
#include <concepts>

#include <tessera/sbp/choice.hpp>
#include <tessera/sbp/route.hpp>

namespace tessera::test::sbp_algebra {

using namespace detail;

constexpr AxisSbp s0 = sbp::split(0), s1 = sbp::split(1), b = sbp::broadcast, p = sbp::partial_sum;
constexpr std::array every{s0, s1, b, p};

constexpr Signatures<2> product{{{s0, b}, s0}, {{b, s1}, s1}, {{s1, s0}, p}, {{p, b}, p}, {{b, p}, p}};
constexpr Signatures<2> sum = elementwise_signatures<2>({2, 2}).add({p, p}, p);
constexpr Signatures<1> nonlinear = elementwise_signatures<1>({2});

constexpr bool picks(const Signatures<2>& list, AxisSbp x, AxisSbp y, AxisSbp want_x, AxisSbp want_y) {
  return choose(list, std::array{x, y}).operands == std::array{want_x, want_y};
}

// A split never becomes partial, and a broadcast does only beside a partial sum.
static_assert(picks(sum, s1, p, s1, s1) && picks(sum, b, p, p, p) && picks(sum, b, b, b, b));
// No split comes from nowhere, though a reduce-scatter would be cheaper.
static_assert(choose(nonlinear, std::array{p}).result == b);
// The batch stays: the weight is gathered, though an all-to-all of the activations would be cheaper.
static_assert(picks(product, s0, s0, s0, b) && picks(product, s0, s1, s0, b));
// The least cost, which counts the reduction that a partial result still owes.
static_assert(picks(product, s1, s1, b, s1) && picks(product, b, s0, s1, s0) && picks(product, s1, b, s1, s0));
// Ties go to the first listed.
static_assert(picks(product, p, p, p, b) && picks(sum, s1, s0, s0, s0));

static_assert(std::same_as<GradientSbp<Nd<Split<1>, Broadcast, PartialSum>>, Nd<Split<1>, PartialSum, Broadcast>>);
static_assert(std::same_as<GradientSbp<Local>, Local>);

constexpr Route swap_axes = find_route(Nd<Broadcast, Split<0>>::value, Nd<Split<0>, Broadcast>::value);
static_assert(swap_axes.steps == 2 && swap_axes.mesh_axes[0] == 1, "the inner split must be undone first");
static_assert(!find_route(Nd<Split<0>, Split<1>>::value, Nd<Split<1>, Split<0>>::value).found);
static_assert(find_route(Nd<PartialSum, Broadcast>::value, Nd<Broadcast, Split<0>>::value).mesh_axes[0] == 1,
              "slice first, so that the all-reduce is smaller");

TEST_CASE("a conversion communicates exactly when its backward does, by the dual collective") {
  const auto dual = [](Collective kind) {
    if (kind == Collective::all_gather) return Collective::reduce_scatter;
    return kind == Collective::reduce_scatter ? Collective::all_gather : kind;
  };
  const auto gradient = [](AxisSbp of) { return gradient_of({{of}, 1})[0]; };
  for (const AxisSbp from : every)
    for (const AxisSbp to : every)
      CHECK(collective_between(gradient(to), gradient(from)) == dual(collective_between(from, to)));
}

TEST_CASE("an operand that fits a signature is never converted") {
  for (const Signatures<2>& list : {product, sum})
    for (const Signature<2>& each : list) CHECK(choose(list, each.operands).operands == each.operands);
}

TEST_CASE("going outer axis first is wrong for 48 of the 256 pairs on a 2-d mesh, and no route does that") {
  int wrong = 0;
  for (unsigned code = 0; code < 256; ++code) {
    MeshSbp now{{every[code % 4], every[code / 4 % 4]}, 2};
    const MeshSbp to{{every[code / 16 % 4], every[code / 64]}, 2};
    wrong += now[0] != to[0] && !can_step(now, 0, to[0]) ? 1 : 0;
    const Route route = find_route(now, to);
    for (const int k : route) {
      CHECK(can_step(now, k, to[k]));
      now[k] = to[k];
    }
    CHECK((now == to) == route.found);
  }
  CHECK(wrong == 48);
}

}  // namespace tessera::test::sbp_algebra
