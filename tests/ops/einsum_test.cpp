#include <doctest/doctest.h>

#include <string>

#include <tessera/ops/einsum.hpp>
#include <tessera/ops/matmul.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_einsum {

const Reference& torch() { return reference("einsum"); }

template <detail::EinsumText Text, int Na, int Nb>
Verdict sweep_einsum(const std::string& name) {
  constexpr auto equation = detail::equation_of<Text, Na, Nb>;
  return test::sweep(detail::ContractionFor<X, equation.result, equation.operands[0], equation.operands[1]>{},
                     torch().operands(name));
}

template <class Sa, class Sb>
using Scores = typename decltype(einsum<"bqd,bkd->bqk">(an<3, Sa>, an<3, Sb>))::Sbp;

static_assert(Same<Scores<S0, S0>, S0> && Same<Scores<S1, B>, S1> && Same<Scores<B, S1>, S2>);
static_assert(Same<Scores<S2, S2>, P> && Same<Scores<P, B>, P> && Same<Scores<Local, B>, Local>);
static_assert(Same<Scores<Nd<S0, S2>, Nd<S0, S2>>, Nd<S0, P>>);
static_assert(Same<decltype(einsum<"ii">(an<2, S0>)), Of<0, B>>);
static_assert(detail::equation_of<" b A , ...c ", 2, 2>.result == detail::Equation<1>("...Abc", {4}).operands[0]);

TEST_CASE("einsum as batched products, with extents of 1 and 0") {
  const auto scores = [](auto q, auto k) { return einsum<"bqd,bkd->bqk">(q, k); };
  CHECK(check_dtypes<X, X>(torch(), "scores", scores));
  for (const std::string name : {"", "_one_key", "_one_query", "_outer", "_summed", "_no_terms"}) {
    CHECK(check_double<X, X>(torch(), "scores" + name, scores));
    CHECK(sweep_einsum<"bqd,bkd->bqk", 3, 3>("scores" + name));
  }
}

TEST_CASE("einsum with axes in any order, diagonals, sums and an ellipsis") {
  CHECK(check_double<Last, X>(torch(), "shuffled", [](auto a, auto b) { return einsum<"qbd,dkb->kbq">(a, b); }));
  CHECK(check_double<X, X>(torch(), "diagonal", [](auto a, auto b) { return einsum<"iij,kjl->ki">(a, b); }));
  CHECK(sweep_einsum<"qbd,dkb->kbq", 3, 3>("shuffled"));
  CHECK(sweep_einsum<"iij,kjl->ki", 3, 3>("diagonal"));
  CHECK(check_double<Of<2, S0>>(torch(), "trace", [](auto a) { return einsum<"ii">(a); }));
  CHECK(check_double<Of<3, S1>>(torch(), "implied", [](auto a) { return einsum<"...ba">(a); }));
  CHECK(check_double<Of<2, S0>, Of<2, B>, Of<2, S0>>(
      torch(), "three", [](auto a, auto w, auto b) { return einsum<"bi,ij,bj->b">(a, w, b); }));
}

TEST_CASE("matmul of vectors and of batches that broadcast") {
  static_assert(Same<decltype(matmul(an<1, S0>, an<1, S0>)), Of<0, P>>);
  static_assert(Same<decltype(matmul(an<2, B>, an<3, S0>)), Of<3, S0>>);
  const auto multiply = [](auto a, auto b) { return matmul(a, b); };
  CHECK(check_double<Of<1, S0>, Of<1, B>>(torch(), "dot", multiply));
  CHECK(check_double<X, Of<1, B>>(torch(), "matrix_vector", multiply));
  CHECK(check_double<Of<1, B>, X>(torch(), "vector_matrix", multiply));
  CHECK(test::sweep(detail::MatmulFor<X, Of<1, B>>{}, torch().operands("matrix_vector")));
  for (const std::string name : {"broadcast", "broadcast_first"}) {
    CHECK(check_double<Of<4, S0>, X>(torch(), name, multiply));
    CHECK(test::sweep(detail::MatmulFor<Of<4, S0>, X>{}, torch().operands(name)));
  }
}

TEST_CASE("einsum sends nothing where a letter is split, and names sizes that differ") {
  on_ranks(2, [](World& world) {
    const auto by_batch = leaf<X>(world, sample({4, 3, 2}));
    const auto by_depth = leaf<Of<3, S2>>(world, sample({4, 3, 2}));
    expect(traffic_of(world, [&] {
             backward_ones(einsum<"bqd,bkd->bqk">(by_batch, by_batch));
             backward_ones(einsum<"bqd,bkd->bqk">(by_depth, by_depth));
           }).calls() == 0);
  });
  CHECK(fails_with("einsum: d is both 4 and 5 in [2, 3, 4] and [2, 3, 5]", 2, [](World& world) {
    einsum<"bqd,bkd->bqk">(ones<X>(world.placement(), {2, 3, 4}), ones<X>(world.placement(), {2, 3, 5}));
  }));
  CHECK(fails_with("einsum: i is both 2 and 1 in [2, 1]", 1,
                   [](World& world) { einsum<"ii">(ones<Of<2, S0>>(world.placement(), {2, 1})); }));
  CHECK(fails_with("matmul: inner sizes differ: [2, 3, 4] x [1]", 1, [](World& world) {
    matmul(ones<X>(world.placement(), {2, 3, 4}), ones<Of<1, B>>(world.placement(), {1}));
  }));
}

}  // namespace tessera::test::ops_einsum
