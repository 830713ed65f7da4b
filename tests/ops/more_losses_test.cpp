#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include <tessera/autograd/loss_terms.hpp>
#include <tessera/ops/cross_entropy.hpp>
#include <tessera/ops/nll_loss.hpp>
#include <tessera/ops/pointwise_losses.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_more_losses {

using Batch = Of<2, S0>;
using Classes = Of<2, S1>;
using Labels = Of<1, S0, std::int64_t>;
using SharedLabels = Of<1, B, std::int64_t>;
using Weight = Of<1, B>;

const Reference& torch() { return reference("more_losses"); }

TEST_CASE("binary_cross_entropy_with_logits") {
  static_assert(Same<decltype(binary_cross_entropy_with_logits(an<2, S0>, an<2, B>)), Of<0, P>>);
  const auto plain = [](auto x, auto y) { return binary_cross_entropy_with_logits(x, y); };
  CHECK(check_dtypes<Batch, Batch>(torch(), "bce", plain));
  CHECK(torch().check("bce_far", on<Batch, Batch>(plain)));
  CHECK(check_double<Batch, Batch, Weight>(
      torch(), "bce_weighted", [](auto x, auto y, auto w) { return binary_cross_entropy_with_logits(x, y, w); }));
  CHECK(check_double<Batch, Batch, Weight>(torch(), "bce_positive", [](auto x, auto y, auto p) {
    return binary_cross_entropy_with_logits(x, y, PositiveWeight{p});
  }));
  CHECK(check_double<Classes, Batch, Weight, Weight>(torch(), "bce_both", [](auto x, auto y, auto w, auto p) {
    return binary_cross_entropy_with_logits<Reduction::none>(x, y, w, PositiveWeight{p});
  }));
  CHECK(test::sweep(detail::FusedFor<detail::BinaryCrossEntropy, Batch, Batch>{}, torch().operands("bce")));
  CHECK(fails_with(
      "binary_cross_entropy_with_logits: the input is [2, 3] but the target is [2, 1]", 1,
      [&](World& world) { plain(ones<Batch>(world.placement(), {2, 3}), ones<Batch>(world.placement(), {2, 1})); }));
  CHECK(fails_with("a weight of [3] does not broadcast to the input's [2, 1]", 1, [](World& world) {
    const auto x = ones<Batch>(world.placement(), {2, 1});
    binary_cross_entropy_with_logits(x, x, ones<Weight>(world.placement(), {3}));
  }));
}

TEST_CASE("l1_loss and kl_div") {
  CHECK(check_double<Batch, Batch>(torch(), "l1", [](auto x, auto y) { return l1_loss(x, y); }));
  CHECK(check_double<Batch, Batch>(torch(), "kl", [](auto x, auto y) { return kl_div<Reduction::batchmean>(x, y); }));
  CHECK(check_double<Batch, Batch>(torch(), "kl_zeros",
                                   [](auto x, auto y) { return kl_div<Reduction::batchmean>(x, detach(y)); }));
  CHECK(check_double<Classes, Batch>(
      torch(), "kl_log", [](auto x, auto y) { return kl_div<Reduction::batchmean>(x, y, {.log_target = true}); }));
  CHECK(test::sweep(detail::FusedFor<detail::AbsoluteError, Batch, Batch>{}, torch().operands("l1")));
  CHECK(test::sweep(detail::FusedFor<detail::Divergence<false>, Batch, Batch>{}, torch().operands("kl")));
}

TEST_CASE("nll_loss") {
  static_assert(Same<decltype(nll_loss<Reduction::none>(an<2, S1>, an<1, B, std::int64_t>)), Of<1, P>>);
  const auto plain = [](auto x, auto labels) { return nll_loss(x, labels); };
  CHECK(check_dtypes<Batch, Labels>(torch(), "nll", plain));
  CHECK(check_double<Classes, SharedLabels, Weight>(
      torch(), "nll_weighted", [](auto x, auto labels, auto w) { return nll_loss(x, labels, w); }));
  CHECK(check_double<Last, Of<2, S0, std::int64_t>>(torch(), "nll_grid", [](auto x, auto labels) {
    return nll_loss<Reduction::none>(x, labels, {.ignore_index = 1});
  }));
  CHECK(test::sweep(detail::NllLossFor<Reduction::mean, Batch>{}, torch().operands("nll")));
  CHECK(test::sweep(detail::NllLossFor<Reduction::mean, Batch>{}, {sample({0, 3}), sample({0})}));
  CHECK(test::sweep(detail::NllLossFor<Reduction::none, Last>({.ignore_index = 1}), torch().operands("nll_grid")));
  CHECK(fails_with("nll_loss: label 3 at position 1 is out of range for 3 classes", 2, [&](World& world) {
    values_of(plain(ones<Batch>(world.placement(), {2, 3}), from_values<Labels>(world.placement(), {2}, {0, 3})));
  }));
}

TEST_CASE("cross_entropy with soft labels") {
  static_assert(Same<decltype(cross_entropy<Reduction::none>(an<2, S1>, an<2, S1>)), Of<1, P>>);
  static_assert(Same<decltype(cross_entropy<Reduction::sum, double>(an<2, S0, Half>, an<2, S0>)), Of<0, P>>);
  const auto plain = [](auto x, auto y) { return cross_entropy(x, y); };
  CHECK(check_double<Batch, Batch>(torch(), "soft", plain));
  CHECK(check_double<Classes, Classes>(torch(), "soft", plain));
  CHECK(check_double<Of<2, P>, Batch>(torch(), "soft_smooth",
                                      [](auto x, auto y) { return cross_entropy(x, y, {.label_smoothing = 0.2}); }));
  CHECK(check_double<Last, Last, Weight>(
      torch(), "soft_grid", [](auto x, auto y, auto w) { return cross_entropy(x, y, w, {.label_smoothing = 0.2}); }));
  CHECK(test::sweep(detail::FusedFor<detail::SoftLabelTerm, Batch, Batch>{}, torch().operands("soft")));
  on_ranks(2, [&](World& world) {
    const auto masked = leaf<Batch>(world, {{1, 3}, {0, -HUGE_VAL, 0}});
    const auto loss = plain(masked, make_tensor<Batch>(world.placement(), {{1, 3}, {1, 0, 0}}));
    backward(loss);
    expect(compare(values_of(loss), {{}, {std::log(2.0)}}, 1e-15));
    expect(compare(values_of(masked.grad()), {{1, 3}, {-0.5, 0, 0.5}}, 1e-15));

    const auto wide = leaf<Classes>(world, sample({4, 64}));  // Three numbers a sample, and no logits.
    expect(consists_of(traffic_of(world, [&] { backward(plain(wide, wide)); }), 3, Collective::all_reduce, 3 * 4 * 8));
  });
  CHECK(fails_with("cross_entropy: soft labels have no ignore_index, but it is 1", 1, [](World& world) {
    const auto x = ones<Batch>(world.placement(), {2, 3});
    cross_entropy(x, x, {.ignore_index = 1});
  }));
}

TEST_CASE("each loss tells micro-batches what it is a mean over") {
  on_ranks(2, [](World& world) {
    const auto count_of = [](const auto& loss) {
      const auto terms = detail::LossTerms(*variable_of(loss)->node).list();
      expect(terms.size() == 1 && terms[0].divisors.size() == 1 && !terms[0].is_bent);
      const auto& [number, on_device] = terms[0].divisors[0];
      return on_device ? shard_values(*on_device).data[0] : number;
    };
    const auto x = softmax<1>(leaf<Batch>(world, sample({4, 3}))), y = detach(x);
    expect(count_of(binary_cross_entropy_with_logits(x, y)) == 12 && count_of(l1_loss(x, y)) == 12);
    expect(count_of(kl_div<Reduction::batchmean>(x, y)) == 4 && count_of(cross_entropy(x, y)) == 4);
    expect(count_of(nll_loss(x, from_values<Labels>(world.placement(), {4}, {0, -100, 1, 2}))) == 3);
  });
}

}  // namespace tessera::test::ops_more_losses
