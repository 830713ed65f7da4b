// The Cuda device itself: launches, memory, streams, deferred checks. The Cpu gives the expected values.
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include <tessera/cuda.hpp>

#ifdef TESSERA_TEST_DOUBLES
#include "cuda/doubles/runtime.hpp"
#endif

namespace tessera::test::cuda_device {

using detail::Dims, detail::View;
using doctest::Contains;
using Long = std::int64_t;
template <class D, int N, class T = float>
using Own = Tensor<D, T, Contiguous<N>, Local>;

void on_one_rank(detail::FunctionRef<void()> body) {
  launch({.ranks = 1, .threads = 1}, [&](World&) { body(); });
}

enum class Disorder : std::uint8_t { none, axes, gaps };

/// A window on a buffer of small integers, whose sums are exact in any order.
struct Operand {
  Long first = 0;
  Dims strides;
  std::vector<float> values;

  /// The axes of `repeated` have stride 0.
  Operand(std::mt19937& random, const Dims& shape, unsigned repeated, Disorder disorder) : strides(shape) {
    std::vector<int> order(static_cast<std::size_t>(shape.size()));
    std::iota(order.rbegin(), order.rend(), 0);
    if (disorder != Disorder::none && random() % 2 == 0) std::shuffle(order.begin(), order.end(), random);
    Long size = 1;
    for (const int axis : order) {
      if (disorder == Disorder::gaps && random() % 8 == 0) size *= 2;
      strides[axis] = detail::contains(repeated, axis) ? 0 : size;
      if (!detail::contains(repeated, axis)) size *= shape[axis];
    }
    first = disorder != Disorder::gaps ? 0 : static_cast<Long>(random() % 2);
    values.resize(static_cast<std::size_t>(first + size));
    for (float& value : values) value = static_cast<float>(random() % 7) - 3;
  }

  template <class D>
  Own<D, 1> on() const {
    return from_values<Own<D, 1>>({values.size()}, values);
  }

  template <class T, class X>
  View<T*> in(const X& buffer) const {
    return {static_cast<T*>(detail::array_of(buffer).data()) + first, strides};
  }
};

struct Mix {
  TESSERA_HOST_DEVICE float operator()(float a, float b, Long c = 1) const { return a * b + static_cast<float>(c % 5); }
};

/// The whole buffers, gaps included, after a map, a sum and a maximum; then a window as it is read and written.
template <class D>
std::vector<std::vector<float>> launch_all(const Dims& shape, Disorder disorder, std::mt19937 random) {
  const Operand a(random, shape, 0, disorder);
  const Operand b(random, shape, random() % 2 == 0 ? 0 : static_cast<unsigned>(random()), disorder);
  const Operand mapped(random, shape, 0, disorder);
  const Operand reduced(random, shape, static_cast<unsigned>(random()), Disorder::axes);
  View<detail::Counter> far{{3}, a.strides};  // Beyond 32 bits along a short axis.
  for (int axis = 0; axis < shape.size(); ++axis) far.strides[axis] <<= shape[axis] == 3 ? 31 : 0;
  const auto a_buffer = a.on<D>(), b_buffer = b.on<D>(), out = mapped.on<D>();
  const auto sums = reduced.on<D>(), largest = reduced.on<D>(), written = mapped.on<D>();
  const auto left = a.in<const float>(a_buffer), right = b.in<const float>(b_buffer);
  D::map(shape, Mix{}, mapped.in<float>(out), left, right);
  D::map(shape, Mix{}, mapped.in<float>(out), left, mapped.in<const float>(out), far);
  const Long outputs = std::ssize(reduced.values);
  D::template reduce<ReduceOp::sum>(shape, Mix{}, reduced.in<float>(sums), outputs, right, left);
  D::template reduce<ReduceOp::max>(shape, Mix{}, reduced.in<float>(largest), outputs, left, right, far);
  std::vector<float> read(static_cast<std::size_t>(shape.product()));
  D::download(shape, View<float*>{read.data(), detail::row_major_strides(shape)}, left);
  D::upload(shape, mapped.in<float>(written), View<const float*>{read.data(), detail::row_major_strides(shape)});
  return {to_vector(out), to_vector(sums), to_vector(largest), read, to_vector(written)};
}

TEST_CASE("map, reduce and transfers equal the Cpu's for any strides and alignment") {
  on_one_rank([] {
    std::vector<Dims> shapes{
        {}, {0, 5}, {5, 0}, {(1 << 18) + 3}, {3, 9000}, {4001, 4}, {2, 2, 3, 2, 2, 3, 2, 4}, {3, 2, 2, 2, 2, 2, 5}};
    std::mt19937 random(1);
    for (int i = 0; i < 60; ++i) {
      Dims& shape = shapes.emplace_back();
      for (int axis = 0; axis <= i % 4; ++axis) shape.push_back(std::array{1, 2, 3, 4, 8, 17, 20}[random() % 7]);
    }
    for (const Dims& shape : shapes) {
      for (const Disorder disorder : {Disorder::none, Disorder::axes, Disorder::gaps}) {
        random.seed(random());
        INFO(to_string(shape));
        CHECK(launch_all<Cuda>(shape, disorder, random) == launch_all<Cpu>(shape, disorder, random));
      }
    }
  });
}

TEST_CASE("a reduction is one launch that fills the GPU, and none of its threads loops long") {
  const auto plan = [](const Dims& shape, const Dims& out) {
    const View<float*> to{nullptr, out}, from{nullptr, detail::row_major_strides(shape)};
    return detail::ReductionPlan(shape, std::array<detail::GpuOperand, 2>{to, from}, 4, {132, 2048, 0, 90});
  };
  const auto launches = [](const detail::ReductionPlan& large) {
    CHECK(large.packed);
    for (const auto& [kept, reduced, tiles, slabs] : large.launches) {
      CHECK(reduced.size() <= 256 * slabs.size() * large.shares);
      CHECK(tiles.size() * slabs.size() * large.tile * large.shares >= 100000);
      CHECK((large.slabs == 1 || tiles.size() <= arrival_counter_count));
    }
    return large.launches.size();
  };
  for (const auto& usual :
       {plan({1 << 28}, {0}), plan({16384, 768}, {0, 1}), plan({16384, 768}, {1, 0}), plan({256, 64, 3136}, {0, 1, 0})})
    CHECK(launches(usual) == 1);
  for (const auto& beyond_32_bits :
       {plan({1L << 33}, {0}), plan({1 << 14, 1 << 20}, {0, 1}), plan({1 << 20, 1 << 12}, {1, 0})})
    CHECK(launches(beyond_32_bits) > 1);
  CHECK(plan({64, 10}, {1, 0}).shares == 1);
}

TEST_CASE("a divisor is exact up to the largest index") {
  constexpr Long most = std::numeric_limits<Long>::max();
  for (const Long by : {1L, 2L, 3L, 7L, 49L, (1L << 31) + 1, (1L << 40) - 1, most}) {
    for (const Long index : {0L, 1L, by - 1, by, 1L << 32, most / by * by - 1, most}) {
      const auto [quotient, remainder] = detail::Divisor(by).divide(index);
      CHECK((quotient == index / by && remainder == index % by));
    }
  }
}

/// Along lines with many equal values.
template <class D>
std::vector<std::vector<float>> pick_along_lines(Long length, Long k) {
  using X = Own<D, 3>;
  std::vector<float> values(static_cast<std::size_t>(2 * length * 3));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(static_cast<Long>(i * i) % length);
  auto x = from_values<X>({2, length, 3}, values);
  x.set_requires_grad(true);
  const auto best = topk<1>(x, k, {.largest = k % 2 == 0});
  const auto repeated = cast<Long>(detach(x));
  const auto gathered = gather<1>(x, repeated);
  const auto selected = index_select<1>(x, flatten<0, 2>(repeated));
  backward(best.values, detach(best.values));
  backward(gathered, detach(x));
  backward(selected, detach(selected));
  return {to_vector(cast<float>(best.indices)), to_vector(gathered), to_vector(selected), to_vector(x.grad())};
}

TEST_CASE("topk and the gradients of picks sort their lines in parallel") {
  on_one_rank([] {
    for (const Long length : {1, 2, 16, 77})
      for (const Long k : {1L, (length + 1) / 2, length})
        CHECK(pick_along_lines<Cuda>(length, k) == pick_along_lines<Cpu>(length, k));
  });
}

/// Steps with every check that a model may meet. Returns the norms and the parameters.
template <class D>
std::vector<float> train(const World& world, detail::FunctionRef<void(int)> before_step) {
  using Table = Tensor<D, float, Contiguous<2>, Broadcast>;
  const auto all = world.placement();
  const auto ramp = [](std::size_t count, std::size_t period) {
    std::vector<float> values(count);
    for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * i % period);
    return values;
  };
  const auto table = nn::parameter(from_values<Table>(all, {301, 5}, ramp(301 * 5, 11)));
  const auto gain = nn::parameter(ones<Tensor<D, float, Contiguous<1>, Broadcast>>(all, {5}));
  const nn::BatchNorm<D, float> norm(all, 5, {.momentum = std::nullopt});
  optim::Sgd optimizer({table, gain}, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01});
  std::vector<decltype(optim::clip_grad_norm_(Parameters{table}, 1))> norms;
  for (int step = 0; step < 3; ++step) {
    before_step(step);
    const auto tokens = cast<Long>(from_values<Tensor<D, float, Contiguous<1>, Split<0>>>(all, {40}, ramp(40, 301)));
    backward(cross_entropy(norm(index_select<0>(table, tokens)) * gain, tokens / (tokens / 4 + 1)));
    norms.push_back(optim::clip_grad_norm_(Parameters{table, gain}, step == 1 ? 100 : 0.5));
    optimizer.step();
    optimizer.zero_grad();
  }
  before_step(3);
  std::vector<float> results = to_vector(table);
  for (const float value : to_vector(gain)) results.push_back(value);
  for (const float value : to_vector(norm.running_var)) results.push_back(value);
  for (const double value : norms) results.push_back(static_cast<float>(value));
  return results;
}

TEST_CASE("training follows the Cpu, and the host neither waits nor allocates in a step") {
  launch({.ranks = 1, .threads = 1}, [](World& world) {
    const std::vector<float> expected = train<Cpu>(world, [](int) {});
    const std::vector<float> got = train<Cuda>(world, []([[maybe_unused]] int step) {
#ifdef TESSERA_TEST_DOUBLES
      if (step > 0) CHECK(doubles::counts().host_waits == 0);
      if (step > 1) CHECK(doubles::counts().allocations == 0);
      doubles::counts() = {};
#endif
    });
    float error = 0;
    for (std::size_t i = 0; i < got.size(); ++i) error += std::abs(got[i] - expected[i]);
    CHECK(error < 1e-3F);
  });
}

TEST_CASE("a bad value is reported once, at the next synchronisation or else by launch") {
  const auto index = [](Long value) { return from_values<Own<Cuda, 1, Long>>({2}, {0, value}); };
  on_one_rank([&] {
    const auto x = ones<Own<Cuda, 2>>({2, 4});
    const auto loss = cross_entropy(x, index(1L << 40), ones<Own<Cuda, 1>>({4}));
    index_select<0>(x, index(-7));
    CHECK_THROWS_WITH_AS(item(loss), Contains("label 1099511627776 at position 1 is out of range"), Error);
    Cuda::synchronize();
    index(1) / index(1);
    for (int later = 0; later < 3; ++later) index(1);
    CHECK_THROWS_WITH_AS(Cuda::synchronize(), Contains("integer division by zero"), Error);
  });
  CHECK_THROWS_WITH_AS(on_one_rank([&] { index_select<0>(ones<Own<Cuda, 2>>({2, 4}), index(2)); }),
                       Contains("index 2 is out of range for axis 0 of [2, 4]"), Error);
}

TEST_CASE("memory is reused, refused with a reason, and returned") {
  on_one_rank([] {
    const auto address = [] { return detail::array_of(zeros<Own<Cuda, 1>>({1 << 19})).data(); };
    CHECK(address() == address());
    CHECK((Cuda::memory().in_use == 0 && Cuda::memory().peak >= 1 << 21));
    CHECK_THROWS_WITH_AS((zeros<Own<Cuda, 1>>({1L << 42})), Contains("cudaMalloc: out of memory on GPU 0"), Error);
    CHECK(to_vector(ones<Own<Cuda, 1>>({1})) == std::vector{1.0F});
    Cuda::empty_cache();
    CHECK(Cuda::memory().reserved == 0);
  });
}

TEST_CASE("a forked child is refused the GPU") {
  on_one_rank([] {
    const auto x = ones<Own<Cuda, 1>>({2});
    const pid_t child = fork();
    if (child == 0) {
      try {
        static_cast<void>(x * x);
      } catch (const Error& error) {
        _exit(Contains("was forked").checkWith(error.what()) ? 0 : 1);
      }
      _exit(1);
    }
    int status = -1;
    CHECK((waitpid(child, &status, 0) == child && status == 0));
    CHECK(to_vector(x * x) == std::vector{1.0F, 1.0F});
  });
}

TEST_CASE("a tensor outlives its launch, and goes to another thread") {
  std::optional<Own<Cuda, 1>> kept;
  on_one_rank([&] { kept = ones<Own<Cuda, 1>>({2}); });
  std::thread([&] {
    CHECK(to_vector(*kept * *kept) == std::vector{1.0F, 1.0F});
    kept.reset();
  }).join();

  // Nobody synchronises between the owner's write, the other thread's read and the owner's next use of the memory.
  on_one_rank([&] {
    kept = ones<Own<Cuda, 1>>({2});
    std::barrier turn(2);
    std::thread borrower([&] {
      const auto product = *kept * *kept;
      turn.arrive_and_wait();
      turn.arrive_and_wait();
      CHECK(to_vector(product) == std::vector{1.0F, 1.0F});
    });
    turn.arrive_and_wait();
    kept.reset();
    const auto next = zeros<Own<Cuda, 1>>({2});
    turn.arrive_and_wait();
    borrower.join();
    CHECK(Cuda::memory().in_use == 256);
  });
}

TEST_CASE("kernels run on the caller's stream for a scope, in order with the rest") {
  on_one_rank([] {
    cudaStream_t own = Cuda::stream();
    const detail::Stream callers;
    cudaStream_t stream = callers.get();
    auto x = full<Own<Cuda, 1>>({3}, 2);
    // [stream]
    {
      const CudaStreamScope scope(stream);
      x = x * x;  // On `stream`, after all that the rank has started.
    }
    x = x * x;  // On the rank's own stream again, after all that `stream` has been given.
    // [stream]
    CHECK(Cuda::stream() == own);
    const CudaStreamScope scope(stream);
    CHECK(Cuda::stream() == stream);
    CHECK(cudaMemsetAsync(detail::array_of(x).data(), 0, sizeof(float), stream) == cudaSuccess);
    CHECK(to_vector(x) == std::vector<float>{0, 16, 16});
  });
}

TEST_CASE("ranks take the GPUs in turn, and have options of their own") {
  int gpus = 0;
  REQUIRE(cudaGetDeviceCount(&gpus) == cudaSuccess);
  launch({.ranks = 3, .threads = 1}, [&](World& world) {
    if (world.rank() == 1) Cuda::set_options({.tf32 = true});
    CHECK((Cuda::gpu() == world.rank() % gpus && Cuda::options().tf32 == (world.rank() == 1)));
    CHECK_THROWS_WITH_AS(Cuda::use_gpu(Cuda::gpu() + 1), Contains("already"), Error);
  });
  on_one_rank([&] {
    CHECK_THROWS_WITH_AS(Cuda::use_gpu(gpus), Contains("no GPU"), Error);
    Cuda::use_gpu(gpus - 1);
    CHECK(Cuda::gpu() == gpus - 1);
  });
}

#ifdef TESSERA_TEST_DOUBLES

TEST_CASE("an optimizer takes one launch for all parameters of a dtype") {
  on_one_rank([] {
    std::vector<Own<Cuda, 1>> weights;
    Parameters<Cuda> parameters;
    for (const Long size : {1, 0, 511, 512, 513, 2000, 7}) {
      parameters.add(weights.emplace_back(nn::parameter(ones<Own<Cuda, 1>>({size}))));
      backward(weights.back() * weights.back(), detach(weights.back()));
    }
    doubles::counts() = {};
    optim::Sgd(parameters, {.lr = 1}).step();
    CHECK(doubles::counts().launches == 1);
    for (const auto& weight : weights)
      CHECK(to_vector(weight) == std::vector<float>(static_cast<std::size_t>(weight.shape()[0]), -1));
  });
}

TEST_CASE("a full GPU gets its cache back, and a launch leaves nothing behind") {
  const doubles::Resources before = doubles::resources();
  const doubles::Machine machine({.gpus = 1, .memory = before.device_bytes + (std::size_t{100} << 20)});
  const auto take = [](Long mebibytes) { return detail::Scratch<Cuda, std::byte>(mebibytes << 20); };
  on_one_rank([&] {
    take(60);
    take(90);
    CHECK(Cuda::memory().reserved == 90 << 20);
  });
  CHECK_THROWS_WITH_AS(on_one_rank([&] { static_cast<void>(std::array{take(60), take(60)}); }),
                       Contains("Use a smaller batch"), Error);
  CHECK(doubles::resources() == before);
}

TEST_CASE("a tensor of another GPU is refused") {
  const doubles::Machine machine({.gpus = 2});
  std::optional<Own<Cuda, 1>> kept;
  on_one_rank([&] {
    Cuda::use_gpu(1);
    kept = ones<Own<Cuda, 1>>({1});
  });
  CHECK_THROWS_WITH_AS(on_one_rank([&] { *kept** kept; }), Contains("on GPU 1, but this thread works on GPU 0"), Error);
  std::thread([&] { CHECK(item(*kept) == 1); }).join();
}

TEST_CASE("a wait for the GPU ends when another rank fails") {
  std::atomic<bool> failed = false;
  const auto body = [&](World& world) {
    require(world.rank() == 0, "planted");
    doubles::enqueue_polled(Cuda::stream(), "stuck", [&] { return failed.load(); });
    CHECK_THROWS_AS(Cuda::synchronize(), Error);
    failed = true;
  };
  CHECK_THROWS_WITH_AS(launch({.ranks = 2, .threads = 1}, body), Contains("planted"), Error);
}

TEST_CASE("a machine without a GPU says so") {
  const doubles::Machine machine({.gpus = 0});
  CHECK_THROWS_WITH_AS(on_one_rank(&Cuda::synchronize), Contains("CUDA_VISIBLE_DEVICES, or use Cpu tensors"), Error);
}

#else

TEST_CASE("a machine without a driver or GPU says so" * doctest::test_suite("no gpu")) {
  CHECK_THROWS_WITH_AS(on_one_rank(&Cuda::synchronize), Contains("or use Cpu tensors"), Error);
}

#endif

}  // namespace tessera::test::cuda_device
