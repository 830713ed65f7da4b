#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <tessera/tessera.hpp>

#include "../../examples/own_ops.hpp"
#include "nn/draws.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::ops_kit {

using Rows = ShardOf<Of<2, B>>;
using Line = ShardOf<Of<1, B>>;

struct IsPositive {
  TESSERA_HOST_DEVICE bool operator()(double x) const { return x > 0; }
};

/// The count of positive elements in each row, then the column sums plus a bias.
struct CountsAndSums {
  using Both = std::tuple<ShardOf<Of<1, B, std::int64_t>>, Line>;
  static constexpr std::string_view name = "counts_and_sums";

  static constexpr Signatures<2, 2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    return {{{split(0), broadcast}, {split(0), partial_sum}}, {{split(1), split(0)}, {partial_sum, split(0)}}};
  }
  static std::tuple<Shape<1>, Shape<1>> shape(const Shape<2>& x, const Shape<1>& bias) { return {x[0], bias}; }

  static void forward(const OpContext& context, Both& y, const Rows& x, const Line& bias) {
    auto& [counts, sums] = y;
    reduce_elements<ReduceOp::sum>(IsPositive{}, counts.view().unsqueeze(axis_set(1)), x);
    reduce_elements<ReduceOp::sum>(kit::Identity{}, sums, x);
    if (context.is_first_summand(1)) map_elements(own::Plus{}, sums, sums, bias);
  }

  static void backward(const OpContext& context, const Both& dy, Rows& dx, Line& dbias) {
    require(!std::get<0>(dy), "an integer result has a gradient");
    if (dx) kit::copy_into(dx, std::get<1>(dy));
    if (dbias) context.is_first_summand(1) ? kit::copy_into(dbias, std::get<1>(dy)) : kit::zero(dbias);
  }
};

/// Gives `x + total`, then adds `x` to `total`. Without `Splits`, it runs whole; with `Wrong`, it depends on the
/// layout.
template <bool Splits, bool Wrong = false>
struct Accumulate {
  static constexpr std::string_view name = "accumulate";
  static constexpr Signatures<2> signatures() { return Splits ? elementwise_signatures<2>({2, 2}) : Signatures<2>{}; }
  static Shape<2> shape(const Shape<2>& x, const Shape<2>& /*total*/) { return x; }
  static void forward(const OpContext& /*context*/, Rows& y, const Rows& x, Rows& total) {
    map_elements(own::Plus{}, y, x, total);
    Wrong ? kit::copy_into(total, Rows::empty(x.shape()).positions()) : kit::copy_into(total, y);
  }
  static void backward(const OpContext& /*context*/, const Rows& dy, Rows& dx, Rows& /*none*/) { dx.share(dy); }
};

struct CheckedLog : kit::FloatFunction {
  static constexpr std::string_view name = "checked_log";
  static void prepare(const OpContext& /*context*/, const auto& x) {
    kit::check_extremes<double>(x, [](double least, double) { require(least > 0, name, ": a value is ", least); });
  }
  TESSERA_HOST_DEVICE double operator()(double x) const { return std::log(x); }
  TESSERA_HOST_DEVICE double gradient(double dy, double x) const { return dy / x; }
};

static_assert(Same<decltype(own::margins(an<2, S0>)), std::tuple<Of<1, S0>, Of<1, P>>>);
static_assert(Same<decltype(own::margins(an<2, Local>)), std::tuple<Of<1, Local>, Of<1, Local>>>);
static_assert(Same<decltype(own::margins(an<2, Nd<S1, S0>>)), std::tuple<Of<1, Nd<P, S0>>, Of<1, Nd<S0, P>>>>);
static_assert(plan_of<OpResult<Accumulate<true>, decltype(placeholder<Of<2, S0>>()), Of<2, B>>>.count(
                  Collective::all_gather) == 1);

inline const Values x_values{{3, 2}, {1, -2, 3, 4, -5, 6}};

TEST_CASE("kit: the example's ops give the right values") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto x = make_tensor<Of<2, S0>>(world.placement(), x_values);
    expect(compare(values_of(own::gram(x)), {{2, 2}, {35, -20, -20, 56}}));
    expect(compare(values_of(own::softplus(x)), values_of(log1p(exp(x))), 1e-12));
    const Values distances = values_of(sqrt(square(x - 1) + 9));
    expect(compare(values_of(own::smooth_distance(x, 1, 3)), distances, 1e-12));
    expect(compare(values_of(own::smooth_distance(1, x, 3)), distances, 1e-12));
    expect(compare(values_of(own::smooth_distance(x, full_like(x, 1), 3)), distances, 1e-12));
    const auto [rows, columns] = own::margins(x);
    expect(compare(values_of(rows), {{3}, {-1, 7, 1}}));
    expect(compare(values_of(columns), {{2}, {-1, 8}}));
  }));
}

TEST_CASE("kit: draws follow positions, differ between Local ranks, and repeat under recompute") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto x = leaf<Of<2, S1>>(world, {{3, 2}, {1, 1, 1, 1, 1, 1}});
    const Values normal = values_of(randn<Of<2, B>>(world.placement(), {3, 2}) + 1);
    rewind_draws();
    const auto y = recompute([](const Of<2, S1>& h) { return own::jitter(h, 1); }, x);
    expect(compare(values_of(y), normal, 1e-12));
    backward_ones(y);
    expect(compare(values_of(x.grad()), normal, 1e-12));

    const auto own_ones = ones<Of<1, Local>>({1});
    const Values both = values_of(to_global<S0>(own::jitter(own_ones, 1), world.placement()));
    expect(both.data[0] != both.data[1]);
    expect(kit::next_draw(x, own_ones).id >> 40U == static_cast<std::uint64_t>(world.rank()) + 1);
  }));
}

TEST_CASE("kit: several results have their own SBPs and gradients") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    auto x = leaf<Of<2, S0>>(world, x_values);
    const auto loss_of = [](const Of<2, S0>& h) {
      const auto [rows, columns] = own::margins(h);
      return sum(square(rows)) + sum(columns) * 10 + sum(rows);
    };
    for (const bool again : {false, true}) {
      x.zero_grad();
      backward(again ? recompute(loss_of, x) : loss_of(x));
      expect(compare(values_of(x.grad()), {{3, 2}, {9, 9, 25, 25, 13, 13}}));
    }

    x.zero_grad();
    const auto [rows, columns] = own::margins(x);
    backward(sum(rows), {.retain_graph = true});
    backward(sum(columns) * 2);  // The gradient of `rows` is not used again.
    expect(compare(values_of(x.grad()), {{3, 2}, {3, 3, 3, 3, 3, 3}}));

    const auto [counts, sums] = apply(CountsAndSums{}, x, ones<Of<1, B>>(world.placement(), {2}));
    expect(!counts.requires_grad() && sums.requires_grad());
    expect(compare(values_of(counts), {{3}, {1, 2, 1}}));
    expect(compare(values_of(sums), {{2}, {0, 9}}));
  }));
}

TEST_CASE("kit: several results and updated operands are right under every layout") {
  if (under_mpirun()) return;
  using detail::checks::below_types;
  const std::vector biased{sample({4, 3}), sample({3}, 1)}, pair{sample({4, 3}), sample({4, 3}, 1)};
  const CountsAndSums op;
  CHECK(sweep_computation(below_types(op, 0), biased));
  CHECK(sweep_computation(below_types(op, 1), biased));
  CHECK(check_gradients(below_types(op, 1), biased, 0));
  CHECK(sweep(Accumulate<true>{}, pair));
  CHECK(sweep(Accumulate<false>{}, pair));
  if (!on_doubles)
    CHECK(sweep(Accumulate<true, true>{}, pair).fault.find("updated operand 1: element") != std::string::npos);
}

TEST_CASE("kit: an updated operand changes once, and not in its copies") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    for (const bool again : {false, true}) {
      const auto x = leaf<Of<2, S0>>(world, x_values);
      const auto peak = full<Of<0, B>>(world.placement(), {}, 2);
      const auto copy = unsqueeze<0>(peak);
      const auto inner = [](const Of<2, S0>& h, const Of<0, B>& state) { return own::scale_by_peak(h, state); };
      const auto outer = [&](const Of<2, S0>& h) { return again ? recompute(inner, h, peak) : inner(h, peak); };
      const auto step = [&](const Of<2, S0>& h) { return again ? recompute(outer, h) : outer(h); };
      const auto first = step(x), second = step(x * 3);  // Divided by 2, then by 6.
      backward(sum(first + second * 3));
      expect(compare(values_of(x.grad()), {{3, 2}, {2, 2, 2, 2, 2, 2}}));
      expect(compare(values_of(peak), {{}, {18}}));
      expect(compare(values_of(copy), {{1}, {2}}));
    }
  }));
}

TEST_CASE("kit: recompute does not repeat the update of batch_norm's running statistics") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto x = leaf<Of<2, S0>>(world, x_values);
    const auto one = ones<Of<1, B>>(world.placement(), {2});
    const RunningStatistics running{full_like(one, 0), full_like(one, 1)};
    backward_ones(
        recompute([&](const Of<2, S0>& h) { return batch_norm(h, one, one, running, {.momentum = 0.75}); }, x));
    expect(compare(values_of(running.mean), {{2}, {-0.25, 2}}, 1e-12));
  }));
}

TEST_CASE("kit: a skipped step undoes an update") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto w = leaf<Of<2, B>>(world, x_values);
    const auto peak = full<Of<0, B>>(world.placement(), {}, 2);
    optim::Sgd optimizer({w}, {.lr = 0});
    optimizer.set_loss_scaling();
    optimizer.minimize(sum(own::scale_by_peak(w, peak)));
    optimizer.minimize(sum(recompute([&](const Of<2, B>& h) { return own::scale_by_peak(h * 5, peak); }, w)) / 0.0);
    expect(optimizer.skipped_steps() == 1);
    expect(compare(values_of(peak), {{}, {6}}));
  }));
}

TEST_CASE("kit: misuse is refused") {
  if (under_mpirun()) return;
  CHECK(fails_with("forward updates operand 1, so it cannot require a gradient", 1, [](World& world) {
    apply(Accumulate<true>{}, leaf<Of<2, B>>(world, x_values), leaf<Of<2, B>>(world, x_values));
  }));
  CHECK(fails_with("which is also operand 0", 1, [](World& world) {
    const auto x = make_tensor<Of<2, B>>(world.placement(), x_values);
    apply(Accumulate<true>{}, x, x);
  }));
  CHECK(fails_with("a tensor that mul saved has since been changed", 1, [](World& world) {
    const auto x = leaf<Of<2, B>>(world, x_values);
    const auto total = full_like(x, 0);
    const auto product = x * total;
    apply(Accumulate<true>{}, x, total);
    backward_ones(product);
  }));
  CHECK(fails_with("converting operand 1 from Split<0> to Broadcast communicates", 2, [](World& world) {
    const NoImplicitCommunication guard;
    apply(Accumulate<true>{}, leaf<Of<2, S0>>(world, x_values), zeros<Of<2, B>>(world.placement(), {3, 2}));
  }));
  CHECK(fails_with("checked_log: a value is -5", 1,
                   [](World& world) { kit::unary<CheckedLog>(make_tensor<Of<2, B>>(world.placement(), x_values)); }));
  CHECK(fails_with("gemm: the shards [3, 2] transposed x [3, 2] do not give [3, 3]", 1, [](World&) {
    Rows c = Rows::empty({3, 3});
    kit::gemm(c, Rows::empty({3, 2}), Rows::empty({3, 2}), {.transpose_a = true});
  }));
  CHECK(fails_with("reshaped: a shard of [3, 2] cannot become [5]", 1,
                   [](World&) { kit::reshaped<1>(Rows::empty({3, 2}), {5}); }));
}

}  // namespace tessera::test::ops_kit
