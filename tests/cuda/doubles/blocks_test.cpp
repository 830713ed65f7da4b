// Plants each kind of mistake that the double of blocks is there to catch, beside the same kernel done right.

#include <doctest/doctest.h>

#include <array>
#include <cstdint>

#include <cuda/doubles/expect_caught.hpp>
#include <tessera/device/cuda/block.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::blocks_double {

using namespace cuda_buffers;

enum class Mistake : std::uint8_t {
  none,
  reads_too_soon,
  overwrites_too_soon,
  trusts_the_warp,
  reads_unset,
  writes_past,
  returns_early,
  warp_skips_barrier,
  two_barriers,
  lane_skips_exchange,
  misaligned,
  blocks_race,
};

struct Rotate {
  static constexpr int threads = 64;
  float* out;
  Mistake mistake;

  void operator()(ThreadBlock block) const {
    using enum Mistake;
    const int t = block.thread();
    auto* values = block.shared<float>();
    if (mistake == returns_early && t >= 40) return;
    if (mistake != reads_unset || t != 5) values[t] = static_cast<float>(t);
    if (mistake == writes_past && t == 0) values[threads] = 1;
    if (mistake == two_barriers && block.warp() == 1) {
      static_cast<void>(block.any(true));
    } else if (mistake != reads_too_soon && (mistake != warp_skips_barrier || block.warp() == 0)) {
      block.sync();
    }
    float value = values[(t + 32) % threads];
    if (mistake != overwrites_too_soon) block.sync();
    values[t] = value + 1;
    if (mistake != trusts_the_warp) block.sync_warp();
    value = values[t ^ 1];
    if (mistake != lane_skips_exchange || t != 7) value = block.shuffle_xor(value, 1);
    if (mistake == misaligned) value += load_vector<4>(out + 1)[0];
    out[mistake == blocks_race ? t : block.index() * threads + t] = value + static_cast<float>(block.index());
  }
};

TEST_CASE_FIXTURE(Gpu, "the double catches races, unset shared memory and barriers that some threads miss") {
  using enum Mistake;
  const Buffer<float> out(2 * Rotate::threads);
  const auto run = [&](Mistake mistake) {
    return [&, mistake] { launch_blocks({2, 0, Rotate::threads * sizeof(float)}, Rotate{out.data(), mistake}); };
  };
  for (const Mistake mistake : {reads_too_soon, overwrites_too_soon, trusts_the_warp, reads_unset, blocks_race})
    doubles::expect_caught("Rotate depends on the order of its threads: it lacks a barrier", run(mistake));
  for (const Mistake mistake : {returns_early, warp_skips_barrier, two_barriers})
    doubles::expect_caught("has a barrier that not all threads of a block reach", run(mistake));
  doubles::expect_caught("has an exchange that not all threads of a warp reach (thread 7", run(lane_skips_exchange));
  doubles::expect_caught("writes past its shared memory", run(writes_past));
  doubles::expect_caught("wrongly assumes that", run(misaligned));

  CHECK(doubles::violations_of(run(none)) == "");
  const Doubles values = out.values();
  for (int i = 0; i < 2 * Rotate::threads; ++i) CHECK(values[i] == (i + 32) % 64 + 1 + (i >= 64 ? 1 : 0));
}

TEST_CASE_FIXTURE(Gpu, "the double gives a kernel more than 48 KiB of shared memory only if it has asked") {
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(Rotate::threads);
  config.gridDim = dim3(1);
  config.dynamicSmemBytes = 49 << 10;
  const Rotate kernel{};
  doubles::expect_caught("more shared memory", [&] {
    detail::check_cuda(cudaLaunchKernelEx(&config, detail::run_block<Rotate>, kernel), "cudaLaunchKernelEx");
  });
}

}  // namespace tessera::test::blocks_double
