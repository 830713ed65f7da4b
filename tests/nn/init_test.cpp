#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/nn/init.hpp>
#include <tessera/nn/trunc_normal.hpp>

#include "support/op_checks.hpp"
#include "support/tuned_kernels.hpp"

namespace tessera::test::nn_init {

using namespace nn::init;

constexpr double infinity = std::numeric_limits<double>::infinity();

/// A distribution on [low, high], by numerical integration of its density. It shares no formula with the library.
class Exact {
 public:
  /// `density` takes the way from `low` to `high` as 0 to 1, and need not be normalised.
  Exact(double low, double high, const std::function<double(double)>& density) : low_(low), high_(high) {
    for (std::size_t i = 0; i < cells; ++i) below_.push_back(below_.back() + density(middle(i)));
    const double total = below_.back();
    for (double& mass : below_) mass /= total;
  }

  [[nodiscard]] double cdf(double x) const {
    const double at = std::clamp(unit(x), 0.0, 1.0) * cells;
    const std::size_t i = std::min(static_cast<std::size_t>(at), cells - 1);
    return std::lerp(below_[i], below_[i + 1], at - static_cast<double>(i));
  }

  /// Kolmogorov-Smirnov, then four central moments. Each rejects a true sample about once in 100,000 times.
  Verdict fits(std::vector<double> values) const {
    std::sort(values.begin(), values.end());
    const auto n = static_cast<double>(values.size());
    double distance = 0;
    for (std::size_t i = 0; i < values.size(); ++i)
      distance = std::max(distance, std::abs(cdf(values[i]) - (static_cast<double>(i) + 0.5) / n) + 0.5 / n);
    if (distance * std::sqrt(n) > 2.47) return {detail::text("Kolmogorov-Smirnov distance ", distance)};

    const double mean = moment(0, 1);
    for (int power = 1; power <= 4; ++power) {
      double sum = 0;
      for (const double x : values) sum += std::pow(unit(x) - mean, power);
      const double want = moment(mean, power);
      const double errors = (sum / n - want) / std::sqrt((moment(mean, 2 * power) - want * want) / n);
      if (!(std::abs(errors) < 4.5)) return {detail::text("moment ", power, " is off by ", errors, " standard errors")};
    }
    return {};
  }

 private:
  static constexpr std::size_t cells = 20'000;

  static double middle(std::size_t cell) { return (static_cast<double>(cell) + 0.5) / cells; }
  [[nodiscard]] double unit(double x) const { return (x - low_) / (high_ - low_); }

  [[nodiscard]] double moment(double about, int power) const {
    double sum = 0;
    for (std::size_t i = 0; i < cells; ++i) sum += (below_[i + 1] - below_[i]) * std::pow(middle(i) - about, power);
    return sum;
  }

  double low_;
  double high_;
  std::vector<double> below_{0};
};

Exact uniform_within(double low, double high) {
  return {low, high, [](double) { return 1; }};
}

/// Over the part of the bounds where the density is within e^-32 of its peak.
Exact truncated(const TruncNormalOptions& options) {
  const double peak = std::clamp(options.mean, options.a, options.b);
  const double z = (peak - options.mean) / options.std;
  const double reach = options.std * 64 / (std::hypot(z, 8) + std::abs(z));
  const double low = std::max(options.a, peak - reach);
  const double high = std::min(options.b, peak + reach);
  return {low, high, [&](double way) {
            const double step = (low - peak + way * (high - low)) / options.std;
            return std::exp(-step * (z + step / 2));
          }};
}

/// The values that `initialise(x)` gives a convolution's weight with fans of 900 in and 450 out.
template <class T, class Initialise>
std::vector<double> drawn(const Initialise& initialise) {
  std::vector<double> values;
  launch({.ranks = 2, .seed = 3, .threads = 2}, [&](World& world) {
    auto x = zeros<Of<4, S1, T>>(world.placement(), {50, 100, 3, 3});
    initialise(x);
    const Values whole = values_of(x);
    if (world.rank() == 0) values = whole.data;
  });
  return values;
}

template <class T>
std::vector<double> drawn_within(const TruncNormalOptions& options) {
  return drawn<T>([&](auto& x) { trunc_normal_(x, options); });
}

template <class T>
Verdict follows_the_distribution(const TruncNormalOptions& options) {
  const std::vector<double> values = drawn_within<T>(options);
  const auto within = [&](double x) { return x >= options.a && x <= options.b && std::isfinite(x); };
  if (!std::ranges::all_of(values, within)) return {"a value is out of bounds"};
  return truncated(options).fits(values);
}

/// Every initialiser in turn.
template <class X>
std::vector<double> all_initialisers(int ranks) {
  std::vector<double> values;
  on_ranks(ranks, [&](World& world) {
    X x = zeros<X>(world.placement(), {3, 5, 7, 11});
    const auto keep = [&](const X& initialised) {
      const Values whole = values_of(initialised);
      if (world.rank() == ranks - 1) values.insert(values.end(), whole.data.begin(), whole.data.end());
    };
    keep(trunc_normal_(x, {.a = -9, .b = 7}));
    keep(trunc_normal_(x, {.a = 5, .b = 6}));
    keep(constant_(x, 3));
    keep(uniform_(x));
    keep(normal_(x));
    keep(kaiming_normal_(x));
    keep(kaiming_uniform_(x));
    keep(xavier_normal_(x));
    keep(xavier_uniform_(x));
  });
  return values;
}

TEST_CASE_TEMPLATE("trunc_normal_ follows the exact distribution for any bounds", T, float, double) {
  for (const TruncNormalOptions& options : std::vector<TruncNormalOptions>{
           {},
           {.mean = 3, .std = 0.5, .a = 1, .b = 3.25},
           {.std = 0.02},
           {.a = -infinity, .b = infinity},
           {.a = -1e300, .b = 1e300},
           {.a = 0, .b = infinity},
           {.a = -infinity, .b = -1.5},
           {.a = 5, .b = 6},
           {.a = 29.9, .b = infinity},
           {.a = -30.15, .b = -30.1},
           {.mean = -1e9, .a = 0, .b = infinity},
           {.mean = -1e6, .a = 0, .b = 2e-6},
           {.a = 1, .b = 1.01},
           {.a = -1e-30, .b = 2e-30},
           {.std = 1e30},
       }) {
    INFO("mean ", options.mean, ", std ", options.std, ", from ", options.a, " to ", options.b);
    CHECK(follows_the_distribution<T>(options));
  }
}

TEST_CASE("the test rejects a clamped normal, and a slightly wrong std") {
  std::vector<double> clamped = drawn<double>([](auto& x) { normal_(x); });
  for (double& x : clamped) x = std::clamp(x, -2.0, 2.0);
  CHECK(truncated({}).fits(clamped).fault.starts_with("Kolmogorov"));
  CHECK(truncated({}).fits(drawn_within<double>({.std = 1.04})).fault.starts_with("moment 2"));
}

#ifndef TESSERA_TEST_CUDA
TEST_CASE("the quantile function inverts the exact distribution, and the estimate in float is close to it") {
  std::mt19937_64 engine(1);
  for (const TruncNormalOptions& options : std::vector<TruncNormalOptions>{
           {}, {.a = -9, .b = 9}, {.a = 1.5, .b = 4}, {.a = 29, .b = 40}, {.a = 30, .b = 40}}) {
    const detail::TruncatedNormal normal(options.mean, options.std, options.a, options.b);
    const auto above = [](double z) { return std::erfc(z / std::sqrt(2.0L)); };
    double worst = 0;
    double worst_estimate = 0;
    for (int i = 0; i < 20'000; ++i) {
      const std::uint64_t bits = engine();
      const double z = normal.quantile(bits);
      const auto share = (above(options.a) - above(z)) / (above(options.a) - above(options.b));
      worst = std::max(worst, static_cast<double>(std::abs(share - static_cast<long double>(bits) * 0x1p-64L)));
      const auto estimate = normal.estimate(static_cast<std::uint32_t>(bits >> 32U));
      if (normal.suits_float() && estimate.depth < detail::TruncatedNormal::bulk_depth)
        worst_estimate = std::max(worst_estimate, std::abs(estimate.value - z));
    }
    CHECK(worst < 1e-12);
    CHECK(worst_estimate < 1e-6);
  }
}

TEST_CASE("each instruction set draws the generator's own bits, past 2^32 blocks too") {
  const detail::RandomDraw draw{0xfedc'ba98'7654'3210, 0x0123'4567'89ab'cdef};
  constexpr std::int64_t first = (std::int64_t{1} << 33) - 10;
  detail::RandomBits want;
  std::ranges::generate(want, [&, position = first]() mutable { return draw.bits(position++); });
  on_each_cpu_setup([&] {
    detail::RandomBits got{};
    detail::draw_bits(got, draw, first);
    CHECK(got == want);
  });
}
#endif

TEST_CASE("BFloat16 with std 0.02 in +-2 stays within +-0.12") {
  const auto [least, greatest] = std::ranges::minmax(drawn_within<BFloat16>({.std = 0.02}));
  CHECK((least > -0.12 && least < -0.07));
  CHECK((greatest < 0.12 && greatest > 0.07));
}

TEST_CASE_TEMPLATE("rounding does not cross a bound", T, Half, BFloat16) {
  for (const auto& values :
       {drawn_within<T>({.a = -0.3, .b = 0.7}), drawn<T>([](auto& x) { uniform_(x, {-0.3, 0.7}); })}) {
    const auto [least, greatest] = std::ranges::minmax(values);
    CHECK((least >= -0.3 && least < -0.295));
    CHECK((greatest <= 0.7 && greatest > 0.695));
  }
  CHECK(std::ranges::max(drawn<T>([](auto& x) { uniform_(x); })) < 1);
  using doctest::Contains;
  CHECK_THROWS_WITH(drawn_within<T>({.std = 1e39, .a = 0, .b = infinity}), Contains("from 0 to 6e+39 do not fit"));
  CHECK_THROWS_WITH(drawn<T>([](auto& x) { normal_(x, {.std = 1e39}); }), Contains("do not fit"));
}

TEST_CASE("the other initialisers follow their distributions, with fans from the global shape") {
  const auto normal = [](double mean, double std) { return truncated({mean, std, -infinity, infinity}); };
  const auto symmetric = [](double bound) { return uniform_within(-bound, bound); };
  CHECK(uniform_within(-1, 3).fits(drawn<float>([](auto& x) { uniform_(x, {-1, 3}); })));
  CHECK(normal(1, 2).fits(drawn<float>([](auto& x) { normal_(x, {1, 2}); })));
  CHECK(normal(0, std::sqrt(2.0 / 900)).fits(drawn<float>([](auto& x) { kaiming_normal_(x); })));
  CHECK(normal(0, std::sqrt(2.0 / 450)).fits(drawn<float>([](auto& x) { kaiming_normal_(x, {.mode = Fan::out}); })));
  CHECK(symmetric(std::sqrt(3.0 / 900)).fits(drawn<float>([](auto& x) { kaiming_uniform_(x, {.gain = 1}); })));
  CHECK(normal(0, 3 * std::sqrt(2.0 / 1350)).fits(drawn<float>([](auto& x) { xavier_normal_(x, {.gain = 3}); })));
  CHECK(symmetric(std::sqrt(6.0 / 1350)).fits(drawn<float>([](auto& x) { xavier_uniform_(x); })));
  CHECK(drawn<float>([](auto& x) { constant_(x, 1.5); }) == std::vector<double>(45'000, 1.5));
}

TEST_CASE("every initialiser gives the same global tensor in any layout") {
  const std::vector<double> alone = all_initialisers<Of<4, B, float>>(1);
  for (const int ranks : {2, 4}) {
    CHECK(all_initialisers<Of<4, B, float>>(ranks) == alone);
    CHECK(all_initialisers<Of<4, S0, float>>(ranks) == alone);
    CHECK(all_initialisers<LastOf<4, S3, float>>(ranks) == alone);
    CHECK(all_initialisers<LastOf<4, P, float>>(ranks) == alone);
  }
}

TEST_CASE("a column's draws are those of its positions, and Local tensors differ between ranks") {
  std::vector<Values> by_ranks(2);
  std::vector<Values> own(2);
  for (const int ranks : {1, 2}) {
    on_ranks(ranks, [&](World& world) {
      auto columns = zeros<Of<2, S1, float>>(world.placement(), {70, 2});
      const Values whole = values_of(trunc_normal_(columns));
      if (world.rank() == 0) by_ranks[static_cast<std::size_t>(ranks - 1)] = whole;
      auto local = zeros<Of<1, Local, float>>({4});
      own[static_cast<std::size_t>(world.rank())] = shard_values(detail::array_of(trunc_normal_(local)));
    });
  }
  CHECK(compare(by_ranks[0], by_ranks[1]));
  CHECK(own[0].data != own[1].data);
}

TEST_CASE("bad options name the value") {
  using doctest::Contains;
  CHECK_THROWS_WITH(drawn_within<float>({.a = 2, .b = -2}), Contains("the bounds are 2 and -2"));
  CHECK_THROWS_WITH(drawn_within<float>({.a = std::nan("")}), Contains("the bounds are nan and 2"));
  CHECK_THROWS_WITH(drawn_within<float>({.std = 0}), Contains("std is 0"));
  CHECK_THROWS_WITH(drawn_within<float>({.std = -1}), Contains("std is -1"));
  CHECK_THROWS_WITH(drawn_within<float>({.mean = infinity}), Contains("the mean is inf"));
  CHECK_THROWS_WITH(drawn_within<BFloat16>({.a = 1.001, .b = 1.002}),
                    Contains("no BFloat16 lies between 1.001 and 1.002"));
  CHECK_THROWS_WITH(drawn<float>([](auto& x) { normal_(x, {.std = 0}); }), Contains("std is 0"));
  CHECK_THROWS_WITH(drawn<float>([](auto& x) { uniform_(x, {1, 0}); }), Contains("the bounds are 1 and 0"));
  CHECK_THROWS_WITH(drawn<Half>([](auto& x) { uniform_(x, {1e5, 2e5}); }), Contains("do not fit Half"));
}

}  // namespace tessera::test::nn_init
