// What a captured step asks of CUDA and NCCL. tests/optim/capture_test.cpp compares its results.

#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/cuda.hpp>

#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>

namespace tessera::test::doubles_capture {

using Values = Tensor<Cuda, float, Contiguous<1>, Local>;
using Rows = Tensor<Cuda, float, Contiguous<2>, Split<0>>;

TEST_CASE("graphs are bounded in number, and share their memory") {
  launch({.ranks = 1}, [](World&) {
    const auto step = capture([](const Values& x) { return std::pair(x * 2, x + x * x); });
    std::size_t reserved = 0;
    for (std::int64_t size = 0; size < 20; ++size) {
      for (int call = 0; call < 7; ++call) {
        const auto [twice, more] = step(full<Values>({size}, call));
        CHECK(to_vector(twice) == std::vector<float>(size, 2 * call));
        CHECK(to_vector(more) == std::vector<float>(size, call + call * call));
      }
      if (size == 1) reserved = Cuda::memory().reserved;
    }
    CHECK(step.replays() == 20 * 5);
    CHECK(doubles::resources().graphs == 8);
    CHECK(Cuda::memory().reserved == reserved);
    Cuda::empty_cache();
    CHECK(doubles::resources().graphs == 0);
    CHECK(Cuda::memory().reserved == 0);
    CHECK(to_vector(step(ones<Values>({19})).first) == std::vector<float>(19, 2));
  });
}

TEST_CASE("graphs give up their memory when the rank needs it") {
  const doubles::Machine machine({.gpus = 1, .memory = 5 << 20});
  launch({.ranks = 1}, [](World&) {
    const auto step = capture([](const Values& x) { return x * 2; });
    const auto x = ones<Values>({4});
    for (int call = 0; call < 3; ++call) step(x);
    CHECK(doubles::resources().graphs == 1);
    const auto large = zeros<Values>({(1 << 18) + 1});
    CHECK(doubles::resources().graphs == 0);
    CHECK(to_vector(step(x)) == std::vector<float>(4, 2));
  });
}

TEST_CASE("a step that keeps or changes its argument is not replayed") {
  launch({.ranks = 1}, [](World&) {
    auto last = zeros<Values>({2});
    const auto keeps = capture([&](const Values& x) { last = x; });
    const auto changes = capture([](Values x) { x += 1; });
    for (int call = 0; call < 5; ++call) {
      const auto x = full<Values>({2}, call);
      changes(x);
      keeps(x);
      CHECK(to_vector(last) == std::vector<float>(2, call + 1));
    }
    CHECK(keeps.replays() + changes.replays() == 0);
  });
}

TEST_CASE("a variable of the host that changes after the recording is found") {
  launch({.ranks = 1}, [](World&) {
    float gain = 1;
    const auto step = capture([&](const Values& x) { return x * gain; });
    const auto x = ones<Values>({1});
    const auto calls = [&] {
      for (int call = 0; call < 100; ++call) step(x);
    };
    calls();
    gain = 2;
    CHECK_THROWS_WITH_AS(calls(), doctest::Contains("Pass it as an argument"), Error);
    CHECK(item(step(x)) == 2);
  });
}

struct Inner {
  bool on = true;
  float gain = 1;
  char tag = 0;
};

/// With a base whose padding it uses, an empty member, an array and padding of its own.
struct Affine : Inner {
  char steps;
  kit::Identity nothing;
  double shifts[2];  // NOLINT(modernize-avoid-c-arrays)

  TESSERA_HOST_DEVICE float operator()(float x) const { return gain * x + static_cast<float>(steps + shifts[1]); }
};

class Closed {
 public:
  explicit Closed(float gain) : gain_(gain) {}
  TESSERA_HOST_DEVICE float operator()(float x) const { return gain_ * x; }

 private:
  float gain_;
};

struct Lookup {
  std::span<const float> table;

  TESSERA_HOST_DEVICE float operator()(float x) const { return x + table[0]; }
};

template <class Kernel>
struct Own {
  static constexpr std::string_view name = "own";
  Kernel kernel;

  static constexpr Signatures<1> signatures() { return {{{sbp::broadcast}, sbp::broadcast}}; }
  static Shape<1> shape(const Shape<1>& x) { return x; }
  void forward(const OpContext& /*context*/, ShardOf<Values>& y, const ShardOf<Values>& x) const {
    map_elements(kernel, y, x);
  }
};

TEST_CASE("every number that reaches a kernel is compared, whichever op it belongs to") {
  launch({.ranks = 1}, [](World&) {
    const auto x = arange<Values>({8}) - 4;
    const auto places = arange<Tensor<Cuda, std::int64_t, Contiguous<1>, Local>>({2});
    using Step = std::function<Values(const Values&, int)>;
    const auto image = [](const Values& v) { return unsqueeze<0>(unsqueeze<0>(unsqueeze<0>(v))); };
    auto owned = arange<Values>({8});
    auto* const memory = static_cast<float*>(detail::array_of(owned).data());
    const auto borrowed = from_blob<Values>(memory, {8});
    const std::vector<Step> steps{
        [](const Values& v, int n) { return std::array{v * 2, v * 3}[n % 2] * 2; },
        [](const Values& v, int n) { return Values(std::array{v * 2, v * 3}[n % 2]); },
        [&](const Values& v, int n) { return v + slice<0>(borrowed, n, n + 1); },
        [&](const Values& v, int n) { return apply(Own<Lookup>{{{memory + n, 1}}}, v + owned); },
        [](const Values& v, int n) { return leaky_relu(v, n); },
        [](const Values& v, int n) { return slice<0>(v, n, n + 2); },
        [](const Values& v, int n) { return slice<0>(v, 0, n + 1, n); },
        [](const Values& v, int n) { return pad(v, {n, 9 - n}); },
        [](const Values& v, int n) { return roll<0>(v, n); },
        [](const Values& v, int n) { return clamp(v, -1, n); },
        [&](const Values& v, int n) { return index_add<0>(v, places, slice<0>(v, n, n + 2)); },
        [](const Values& v, int n) { return layer_norm(v, v, v, {.eps = 1.0 * n}); },
        [&](const Values& v, int n) {
          return flatten(conv2d(image(v), image(slice<0>(v, 0, 2)), {.stride = 8, .dilation = n}));
        },
        [](const Values& v, int n) { return apply(Own<Affine>{{{true, static_cast<float>(n)}, 0, {}, {0, 0}}}, v); },
        [](const Values& v, int n) { return apply(Own<Affine>{{{}, static_cast<char>(n), {}, {0, 0}}}, v); },
        [](const Values& v, int n) { return apply(Own<Affine>{{{}, 0, {}, {0, 1.0 * n}}}, v); }};
    for (const Step& body : steps) {
      for (const int change : {0, 1}) {
        int n = 1;
        const auto step = capture([&](const Values& v) { return body(v, n); });
        for (int call = 0; call < 4; ++call, n += change) CHECK(to_vector(step(x)) == to_vector(body(x, n)));
        INFO("step ", &body - steps.data(), ": ", step.why_eager());
        CHECK(step.replays() == (change == 0 ? 2 : 0));
      }
    }
    const auto closed = capture([](const Values& v) { return apply(Own<Closed>{Closed(2)}, v); });
    for (int call = 0; call < 4; ++call) closed(x);
    CHECK(closed.why_eager().c_str() == doctest::Contains("public numbers and pointers"));
  });
}

TEST_CASE("which argument goes where is compared, and one tensor may be given twice") {
  launch({.ranks = 1}, [](World&) {
    const auto a = arange<Values>({4}), b = ones<Values>({4});
    for (const int change : {0, 1}) {
      int n = 0;
      const auto body = [&](const Values& x, const Values& y) { return n % 2 == 0 ? x - y * 2 : y - x * 2; };
      const auto step = capture(body);
      for (int call = 0; call < 8; ++call, n += change) {
        const Values& second = call < 4 ? a : b;
        CHECK(to_vector(step(a, second)) == to_vector(body(a, second)));
      }
      CHECK(step.replays() == (change == 0 ? 4 : 2));
    }
  });
}

TEST_CASE("wrong replays are reported even if their graph has been dropped since") {
  const auto job = [](World&) {
    int gain = 1;
    const auto step = capture([&](const Values& x) { return x * gain; });
    for (int call = 0; call < 12; ++call) {
      if (call == 8) gain = 2;
      if (call == 10) Cuda::empty_cache();
      step(ones<Values>({4}));
    }
  };
  CHECK_THROWS_WITH(launch({.ranks = 1}, job), doctest::Contains("replays were wrong"));
}

TEST_CASE("a step that fits the GPU only as it is, is run") {
  const doubles::Machine machine({.gpus = 1, .memory = 9 << 20});
  launch({.ranks = 1}, [](World&) {
    const auto step = capture([](const Values& x) { return x * 2; });
    const auto x = ones<Values>({1 << 20});
    for (int call = 0; call < 4; ++call) CHECK(step(x).shape() == x.shape());
    CHECK(step.why_eager().c_str() == doctest::Contains("too little free memory"));
  });
}

/// Trains until the step is replayed, with buckets that are reduced beside backward.
void train(World& world, const std::function<void(const std::function<void()>&)>& then) {
  const auto all = world.placement();
  const nn::Linear<Cuda, float> first(all, 4, 4, {.bias = false});
  const nn::Linear<Cuda, float> second(all, 4, 4, {.bias = false});
  optim::Sgd optimizer({first.weight, second.weight}, {.lr = 0.1});
  const auto step = capture([&](const Rows& x) { optimizer.minimize(mean(second(first(x)))); });
  const auto call = [&] { step(randn<Rows>(all, {4, 4})); };
  for (int i = 0; i < 4; ++i) call();
  CHECK(step.replays() == 1);
  then(call);
}

TEST_CASE("a replay makes no call of NCCL, and one that stalls ends the job") {
  const std::size_t usual = std::exchange(detail::first_bucket_bytes, 16);
  const auto job = [](World& world) {
    train(world, [&](const std::function<void()>& call) {
      doubles::nccl_log().clear();
      const std::int64_t waits = doubles::counts().host_waits;
      call();
      CHECK(doubles::nccl_log().empty());
      CHECK(doubles::counts().host_waits == waits);
      if (world.rank() == 1) doubles::set_nccl_fault(doubles::NcclFault::stall);
      call();
      Cuda::synchronize();
    });
  };
  CHECK_THROWS_WITH(launch({.ranks = 2, .timeout = 2}, job), doctest::Contains("time-out"));
  CHECK(doubles::nccl_communicators() == 0);
  detail::first_bucket_bytes = usual;
}

TEST_CASE("a rank that fails while the others record ends the job") {
  const auto job = [](World& world) {
    int calls = 0;
    const auto step = capture([&](const Rows& x) {
      const auto whole = to_global<Broadcast>(x);
      require(++calls < 3 || world.rank() == 0, "rank 1 gives up");
      return to_global<Broadcast>(sum(x)) + sum(whole);
    });
    for (int i = 0; i < 3; ++i) step(ones<Rows>(world.placement(), {4, 4}));
  };
  CHECK_THROWS_WITH(launch({.ranks = 2, .timeout = 20}, job), doctest::Contains("rank 1 gives up"));
  CHECK(doubles::nccl_communicators() == 0);
}

TEST_CASE("ranks record together though only one of them meets a new case, and ranks on one GPU do not record") {
  for (const int gpus : {2, 1}) {
    const doubles::Machine machine({.gpus = gpus});
    launch({.ranks = 2}, [&](World& world) {
      const auto step = capture([&](const Values& x) { return comm::all_reduce(sum(x), world.placement()); });
      for (int call = 0; call < 20; ++call) {
        const int own = call < 10 ? 1 : 2;
        CHECK(item(step(ones<Values>({world.rank() == 0 ? 1 : own}))) == 1 + own);
      }
      CHECK(step.replays() == (gpus == 2 ? 15 : 0));
      if (gpus == 1) CHECK(step.why_eager().c_str() == doctest::Contains("ranks share one"));
    });
  }
}

TEST_CASE("a rank keeps its cached memory while another one prevents a recording") {
  const doubles::Machine machine({.gpus = 2});
  launch({.ranks = 2}, [](World& world) {
    std::size_t at_start = 0;
    const auto step = capture([&](const Values& x) {
      at_start = Cuda::memory().reserved;
      if (world.rank() == 1) from_values<Values>({1}, std::vector{1.0F});
      zeros<Values>({1 << 19});
      return comm::all_reduce(x, world.placement());
    });
    const auto x = ones<Values>({1});
    for (int call = 0; call < 6; ++call) step(x);
    CHECK(step.replays() == 0);
    CHECK(at_start == Cuda::memory().reserved);
  });
}

}  // namespace tessera::test::doubles_capture
