// Plants each kind of mistake that the runtime double is there to catch, beside the same code done right.

#include <doctest/doctest.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system/cuda/execution_policy.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include <cuda/doubles/expect_caught.hpp>
#include <cuda/doubles/runtime.hpp>

namespace tessera::test::runtime_double {

using doubles::expect_caught, doubles::violations_of;

constexpr int count = 64;
constexpr std::size_t bytes = count * sizeof(float);

struct Fill {
  float* out;
  void operator()(int i) const { out[i] = static_cast<float>(i); }
};

struct Copy {
  float* out;
  const float* in;
  void operator()(int i) const { out[i] = in[i]; }
};

template <class Kernel>
void run(cudaStream_t stream, const Kernel& kernel, int threads = count) {
  thrust::for_each_n(thrust::cuda::par_nosync.on(stream), thrust::counting_iterator<int>(0), threads, kernel);
}

/// Two streams, an event, two device buffers of which `a` counts from 0, and a pinned one.
struct Bench {
  doubles::Machine machine{{.gpus = 2, .memory = 1 << 20}};
  doubles::Resources before = doubles::resources();
  cudaStream_t first = nullptr;
  cudaStream_t second = nullptr;
  cudaEvent_t event = nullptr;
  float* a = nullptr;
  float* b = nullptr;
  float* pinned = nullptr;
  std::array<float, count> host{};

  Bench() {
    for (cudaStream_t* stream : {&first, &second}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
    for (float** buffer : {&a, &b}) cudaMalloc(reinterpret_cast<void**>(buffer), bytes);
    cudaMallocHost(reinterpret_cast<void**>(&pinned), bytes);
    cudaEventCreate(&event);
    run(first, Fill{a});
  }

  ~Bench() {
    CHECK(doubles::resources() != before);
    cudaSetDevice(0);
    for (cudaStream_t stream : {first, second}) cudaStreamDestroy(stream);
    for (float* buffer : {a, b}) cudaFree(buffer);
    cudaFreeHost(pinned);
    cudaEventDestroy(event);
    CHECK(doubles::resources() == before);
  }

  void order() const {
    cudaEventRecord(event, first);
    cudaStreamWaitEvent(second, event);
  }

  float last_of(const float* buffer, cudaStream_t stream) {
    cudaMemcpyAsync(host.data(), buffer, bytes, cudaMemcpyDeviceToHost, stream);
    return host.back();
  }
};

TEST_CASE_FIXTURE(Bench, "host code cannot touch device memory, nor kernels host memory") {
  expect_caught("host code reads device memory", [&] { host[0] = a[0]; });
  expect_caught("host code writes device memory", [&] { a[0] = 1; });
  expect_caught("reads through a host pointer", [&] { run(first, Copy{b, host.data()}); });
  expect_caught("through a host pointer",
                [&] { doubles::enqueue(first, "gemm", [&] { doubles::reads(host.data(), bytes); }); });
  expect_caught("not of the stated kind", [&] { cudaMemcpyAsync(a, b, bytes, cudaMemcpyHostToDevice, first); });
  CHECK(last_of(a, first) == count - 1);
}

TEST_CASE_FIXTURE(Bench, "memory is used within its bounds and its life, and starts as NaN") {
  CHECK(std::isnan(last_of(b, first)));
  expect_caught("writes outside any live allocation", [&] { run(first, Fill{a}, count + 1); });
  expect_caught("outside any live allocation", [&] { cudaMemsetAsync(a, 0, bytes + 1, first); });
  float* freed = std::exchange(b, nullptr);
  cudaFree(freed);
  expect_caught("reads outside any live allocation", [&] { run(first, Copy{a, freed}); });
  expect_caught("not a live allocation", [&] { cudaFree(freed); });
}

TEST_CASE_FIXTURE(Bench, "a buffer crosses streams only by an event or a wait") {
  SUBCASE("read after write") {
    expect_caught("no event between", [&] { run(second, Copy{b, a}); });
  }
  SUBCASE("write after read, with the event recorded too early") {
    order();
    run(first, Copy{b, a});
    expect_caught("no event between", [&] { cudaMemsetAsync(a, 0, bytes, second); });
  }
  SUBCASE("the default stream does not wait for non-blocking ones") {
    expect_caught("no event between", [&] { last_of(a, nullptr); });
  }
  SUBCASE("readers share, and writers may keep to their parts") {
    order();
    run(first, Copy{b, a}, count / 2);
    run(second, Copy{b + count / 2, a}, count / 2);
    CHECK(cudaStreamSynchronize(second) == cudaSuccess);
    CHECK(last_of(b, first) == 31);
  }
}

TEST_CASE_FIXTURE(Bench, "pinned memory is off limits until its copy is waited for") {
  cudaMemcpyAsync(pinned, a, bytes, cudaMemcpyDeviceToHost, first);
  expect_caught("host code reads pinned memory", [&] { host[0] = pinned[1]; });
  cudaStreamSynchronize(first);
  cudaMemcpyAsync(b, pinned, bytes, cudaMemcpyHostToDevice, first);
  CHECK(pinned[1] == 1);
  expect_caught("host code writes pinned memory", [&] { pinned[1] = 0; });
  cudaEventRecord(event, first);
  CHECK(cudaEventQuery(event) == cudaErrorNotReady);
  CHECK(cudaEventQuery(event) == cudaSuccess);
  CHECK(violations_of([&] { pinned[1] = 0; }).empty());
}

TEST_CASE_FIXTURE(Bench, "streams, events and memory belong to one device") {
  cudaStreamSynchronize(first);
  CHECK(cudaSetDevice(2) == cudaErrorInvalidDevice);
  CHECK(cudaSetDevice(1) == cudaSuccess);
  expect_caught("not of the current device", [&] { run(first, Fill{a}); });
  expect_caught("memory of another GPU", [&] { run(nullptr, Fill{a}); });
  expect_caught("different devices", [&] { cudaEventRecord(event, nullptr); });
}

TEST_CASE_FIXTURE(Bench, "a kernel whose threads depend on a neighbour goes wrong") {
  run(first, Copy{a, a + 1}, count - 1);
  last_of(a, first);
  CHECK(host[1] != 2);
  run(first, Fill{a});
  run(first, Copy{a + 1, a}, count - 1);
  CHECK(last_of(a, first) != 0);
}

TEST_CASE_FIXTURE(Bench, "stuck work holds up its stream and those that wait for it") {
  bool arrived = false;
  doubles::enqueue_polled(first, "collective", [&] { return arrived; });
  order();
  run(second, Copy{b, a});
  for (int i = 0; i < 3; ++i) CHECK(cudaStreamQuery(second) == cudaErrorNotReady);
  arrived = true;
  CHECK(last_of(b, second) == count - 1);
}

TEST_CASE_FIXTURE(Bench, "waits, launches and allocations are counted, and memory runs out") {
  doubles::counts() = {};
  run(first, Copy{b, a});
  order();
  CHECK(doubles::counts().launches == 1);
  CHECK(doubles::counts().host_waits == 0);
  while (cudaStreamQuery(first) == cudaErrorNotReady) continue;
  last_of(b, first);
  CHECK(doubles::counts().host_waits == 2);
  void* large = nullptr;
  CHECK(cudaMalloc(&large, 1 << 20) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  CHECK(doubles::counts().allocations == 1);
  const doubles::Machine none({.gpus = 0});
  CHECK(cudaSetDevice(0) == cudaErrorNoDevice);
}

TEST_CASE("captured work runs at each launch of its graph, and not before") {
  const Bench bench;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamBeginCapture(bench.first, cudaStreamCaptureModeRelaxed);
  cudaEventRecord(bench.event, bench.first);
  cudaStreamWaitEvent(bench.second, bench.event);
  run(bench.second, Copy{bench.b, bench.a});
  cudaEventRecord(bench.event, bench.second);
  cudaStreamWaitEvent(bench.first, bench.event);
  cudaMemcpyAsync(bench.pinned, bench.b, bytes, cudaMemcpyDeviceToHost, bench.first);
  REQUIRE(cudaStreamEndCapture(bench.first, &graph) == cudaSuccess);
  cudaGraphInstantiateWithFlags(&executable, graph, 0);
  cudaGraphDestroy(graph);
  for (int launch = 0; launch < 2; ++launch) {
    bench.pinned[5] = -1;
    cudaGraphLaunch(executable, bench.first);
    expect_caught("without waiting for it", [&] { *static_cast<volatile float*>(bench.pinned) = 0; });
    cudaStreamSynchronize(bench.first);
    CHECK(bench.pinned[5] == 5);
  }
  expect_caught("a capture that has ended", [&] { cudaStreamWaitEvent(bench.first, bench.event); });
  cudaGraphExecDestroy(executable);
}

TEST_CASE("what a capture forbids is caught, and ends it without a graph") {
  const Bench bench;
  const auto forbidden = [&](const char* message, const std::function<void()>& mistake) {
    cudaGraph_t graph = nullptr;
    cudaEventRecord(bench.event, bench.second);
    cudaStreamBeginCapture(bench.first, cudaStreamCaptureModeThreadLocal);
    expect_caught(message, [&] {
      mistake();
      CHECK(cudaStreamEndCapture(bench.first, &graph) != cudaSuccess);
    });
    CHECK(graph == nullptr);
    cudaGetLastError();
  };
  std::array<float, count> host{};
  void* more = nullptr;
  forbidden("the stream is capturing", [&] { cudaStreamSynchronize(bench.first); });
  forbidden("the stream is capturing", [&] { cudaStreamQuery(bench.first); });
  forbidden("not allowed during a capture", [] { cudaDeviceSynchronize(); });
  forbidden("not allowed during a capture", [&] { cudaMalloc(&more, bytes); });
  forbidden("not allowed during a capture", [&] { cudaFree(bench.b); });
  forbidden("uncaptured work", [&] { cudaStreamWaitEvent(bench.first, bench.event); });
  forbidden("pageable", [&] { cudaMemcpyAsync(bench.b, host.data(), bytes, cudaMemcpyHostToDevice, bench.first); });
  forbidden("the event was captured", [&] {
    cudaEventRecord(bench.event, bench.first);
    cudaEventQuery(bench.event);
  });
  forbidden("has not rejoined", [&] {
    cudaEventRecord(bench.event, bench.first);
    cudaStreamWaitEvent(bench.second, bench.event);
    run(bench.second, Fill{bench.b});
  });
}

}  // namespace tessera::test::runtime_double
