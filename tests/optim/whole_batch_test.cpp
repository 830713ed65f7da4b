#include <doctest/doctest.h>

#include <cstdint>
#include <tessera/tessera.hpp>
#include <vector>

#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

// However a batch is cut into micro-batches, the loss and the gradients are those of the whole.

namespace tessera::test::optim_whole_batch {

using Cuts = std::vector<std::int64_t>;

/// Twelve samples, of which the first two and one more have no label.
template <class S>
struct Batch {
  Matrix<S> x;
  Vector<S, std::int64_t> labels;

  Batch(const Placement<1>& all, std::int64_t begin, std::int64_t end)
      : x(to_global<S>(slice<0>(make_tensor<Matrix<Broadcast>>(all, sample({12, 3})), begin, end))),
        labels(to_global<S>(slice<0>(
            from_values<Vector<Broadcast, std::int64_t>>(all, {12}, {-100, -100, 0, 2, 1, -100, 1, 1, 0, 2, 2, 0}),
            begin, end))) {}
};

/// `loss_of(w, begin, end)` in one piece and cut at `cuts`, on top of a gradient that `w` has already.
void expect_whole(const Stages<1>& stages, const Cuts& cuts, const auto& loss_of) {
  const auto run = [&](const Cuts& at) {
    const auto w = nn::parameter(make_tensor<Matrix<Broadcast>>(stages.first(), sample({3, 3}, 1)));
    backward(sum(w));
    const auto loss =
        optim::Sgd({w}).backward(stages, at.size() - 1, [&](std::size_t i) { return loss_of(w, at[i], at[i + 1]); });
    return std::pair(values_of(loss), values_of(w.grad()));
  };
  const auto whole = run({0, 12}), parts = run(cuts);
  expect(compare(parts.first, whole.first, 1e-12));
  expect(compare(parts.second, whole.second, 1e-12));
}

TEST_CASE("means weigh as much as they have labels or samples") {
  CHECK_NOTHROW(on_ranks({1, 3}, [](World& world) {
    const Placement<1> all = world.placement();
    const auto classes = from_values<Vector<Broadcast>>(all, {3}, {0.5, 2, 1});
    const auto temperature = nn::parameter(full<Tensor<Device, double, Contiguous<0>, Broadcast>>(all, {}, 3));
    const auto loss_of = [&](int kind, const Matrix<Broadcast>& w, const Batch<Split<0>>& batch) {
      const auto y = matmul(batch.x, w);
      const auto whole = [](const auto& loss) { return to_global<Broadcast>(loss); };
      const auto entropy = [batch](const Matrix<Split<0>>& logits) { return cross_entropy(logits, batch.labels); };
      switch (kind) {
        case 0: return whole(entropy(y));
        case 1: return whole(cross_entropy(y, batch.labels, classes));
        case 2: return whole(mean(square(w))) + whole(entropy(y)) + sum(square(w));
        case 3: return whole(recompute(entropy, y)) * temperature;
        case 4: return whole(mse_loss(y, batch.x) + mean(y));
        case 5: return whole(sum(mean<0>(y)));
        case 6: return whole(sum(square(y)) / y.shape()[0]);
        default: return whole(sum(square(y * batch.x)) / whole(sum(square(batch.x))));
      }
    };
    for (int kind = 0; kind < 8; ++kind)
      for (const Cuts& cuts : {Cuts{0, 2, 3, 12}, Cuts{0, 9, 11, 12}})
        expect_whole(all, cuts, [&](const auto& w, std::int64_t begin, std::int64_t end) {
          return loss_of(kind, w, {all, begin, end});
        });
  }));
}

TEST_CASE("a micro-batch without labels adds no NaN, though its mean is 0 / 0") {
  CHECK_NOTHROW(on_ranks({1, 2}, [](World& world) {
    const Placement<1> all = world.placement();
    for (const bool recomputed : {false, true}) {
      for (const Cuts& cuts : {Cuts{0, 2, 3, 12}, Cuts{0, 5, 6, 12}}) {
        expect_whole(all, cuts, [&](const auto& w, std::int64_t begin, std::int64_t end) {
          const Batch<Broadcast> batch(all, begin, end);
          const auto mask = cast<double>(ne(batch.labels, -100));
          const auto masked_mean = [mask](const Matrix<Broadcast>& y) {
            return sum(sum<1>(square(y)) * mask) / sum(mask);
          };
          const auto y = matmul(batch.x, w);
          const auto temperature = sum(square(w));
          return (recomputed ? recompute(masked_mean, y) : masked_mean(y)) * temperature;
        });
      }
    }
  }));
}

TEST_CASE("ranks that do not hold the loss weigh their gradients too") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const Stages<1> pipeline = nn::Pipeline::place(world);
    for (const bool pipelined : {true, false}) {
      const Stages<1> stages = pipelined ? pipeline : Stages<1>(world.placement());
      expect_whole(stages, {0, 2, 3, 10, 12}, [&](const auto& w, std::int64_t begin, std::int64_t end) {
        const Batch<Broadcast> batch(world.placement(), begin, end);
        const auto y = matmul(to_stage(batch.x, pipeline[0]), to_stage(w, pipeline[0]));
        return cross_entropy(to_stage(to_stage(y, pipeline[1]), pipeline[2]), to_stage(batch.labels, pipeline[2]));
      });
    }
  }));
}

TEST_CASE("each rank weighs its own Local losses") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto w = nn::parameter(ones<Vector<Broadcast>>(world.placement(), {1}));
    const auto loss = optim::Sgd({w}).backward(
        world.placement(), 2, [&](int i) { return mean(full<Vector<Local>>({i == world.rank() ? 1 : 3}, i + 1) * w); });
    expect(item(loss) == (world.rank() == 0 ? 1.75 : 1.25));
    expect(compare(values_of(w.grad()), {{1}, {3}}, 1e-12));
  }));
}

TEST_CASE("given weights replace the counts") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto w = nn::parameter(ones<Vector<Broadcast>>(world.placement(), {1}));
    const auto loss = optim::Sgd({w}, {.lr = 1}).minimize(world.placement(), optim::weighted({3, 1}), [&](int i) {
      return mean(full<Vector<Broadcast>>(world.placement(), {1 + 4 * i}, i + 1) * w);
    });
    expect(compare(values_of(loss), {{}, {1.25}}));
    expect(compare(values_of(w), {{1}, {-0.25}}));
  }));
  CHECK_THROWS_WITH(optim::weighted({1, -1}), doctest::Contains("the weights are [1, -1]"));
}

TEST_CASE("counts that no weights reconcile are an error") {
  if (under_mpirun()) return;
  const auto fails = [](const char* message, int kind) {
    return fails_with(message, 2, [=](World& world) {
      const auto w = nn::parameter(ones<Vector<Broadcast>>(world.placement(), {1}));
      const auto over = [&](std::int64_t count) { return mean(ones<Vector<Local>>({count}) * w); };
      optim::Sgd({w}).minimize(world.placement(), 2, [&](int i) {
        if (kind == 0) return over(1 + i) + over(2);
        if (kind == 1) return sqrt(over(1 + i));
        if (kind == 2) return i == 0 ? over(1) : over(1) + over(1);
        const auto gathered = to_global<Broadcast>(to_global<Split<0>>(w));  // Its backward mixes the ranks' gradients.
        return mean(ones<Vector<Local>>({1 + i * world.rank()}) * gathered);
      });
    });
  };
  CHECK(fails("averages over [2, 2] values and another over [1, 2], so no weights give", 0));
  CHECK(fails("averages over [1, 2] values within a nonlinear function", 1));
  CHECK(fails("adds up 1 means or sums and loss 1 adds up 2", 2));
  CHECK(fails("averages over [2, 3] values and another over [1, ", 3));
}

TEST_CASE_TEMPLATE("16-bit gradients add up in float", T, BFloat16, Half) {
  CHECK_NOTHROW(on_ranks(1, [](World& world) {
    constexpr int terms = std::same_as<T, Half> ? 2100 : 300;  // Adding 1 stalls before that.
    auto w = nn::parameter(zeros<Vector<Broadcast, T>>(world.placement(), {1}));
    for (const auto& used : {w, clone(w)}) {
      auto loss = sum(cast<float>(used));
      for (int i = 1; i < terms; ++i) loss = loss + sum(cast<float>(used));
      backward(loss);
    }
    expect(compare(values_of(w.grad()), {{1}, {2 * terms}}));
    w.zero_grad();
    for (int i = 0; i < terms; ++i) {
      backward(w, ones<Vector<Broadcast, T>>(world.placement(), {1}));
      if (i % 100 == 99) expect(compare(values_of(w.grad()), {{1}, {i + 1.0}}));
    }
  }));
}

}  // namespace tessera::test::optim_whole_batch
