// The launch of blocks, as a user's kernel sees it.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include <tessera/device/cuda/block.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::cuda_blocks {

using namespace cuda_buffers;

/// Reverses each block's part of `x`: one half through its `Shared`, and the other through memory sized at launch.
struct Reverse {
  static constexpr int threads = 128;
  struct Shared {
    std::array<float, threads> even;
  };
  float* x;
  int gap;

  TESSERA_DEVICE void operator()(ThreadBlock block, Shared& shared) const {
    float* own = x + 2 * (block.index() * block.threads() + block.thread());
    float* odd = block.shared<float>() + gap;
    const std::array<float, 2> pair = load_vector<2>(own);
    shared.even[block.thread()] = pair[0];
    odd[block.thread()] = pair[1];
    block.sync();
    const int mirror = block.threads() - 1 - block.thread();
    store_vector(own, std::array{odd[mirror], shared.even[mirror]});
  }
};

TEST_CASE_FIXTURE(Gpu, "a block's threads share memory, up to all that the GPU has") {
  const auto most = static_cast<int>((gpu_properties().shared_bytes - sizeof(Reverse::Shared)) / sizeof(float));
  for (const auto& [threads, floats] : {std::array{128, 128}, {64, most}}) {
    Doubles x(3 * 2 * threads);
    std::iota(x.begin(), x.end(), 0);
    const Buffer<float> got(x);
    launch_blocks({3, threads, floats * sizeof(float)}, Reverse{got.data(), floats - threads});
    for (auto part = x.begin(); part != x.end(); part += 2 * threads) std::reverse(part, part + 2 * threads);
    CHECK(got.values() == x);
  }
  launch_blocks({.blocks = 0}, Reverse{});
  CHECK_THROWS_WITH(launch_blocks({.blocks = Index{1} << 31}, Reverse{}), doctest::Contains("2147483648 blocks"));
  CHECK_THROWS_WITH(launch_blocks({.threads = 48}, Reverse{}), doctest::Contains("multiple of 32"));
  CHECK_THROWS_WITH(launch_blocks({.threads = 160}, Reverse{}), doctest::Contains("up to the kernel's 128"));
  CHECK_THROWS_WITH(launch_blocks({.shared_bytes = (most + 1) * sizeof(float)}, Reverse{}),
                    doctest::Contains("bytes of shared memory"));
}

/// The first and the last of some neighbours. It is associative, but does not commute.
struct Ends {
  int first;
  int last;
  TESSERA_DEVICE Ends operator()(Ends a, Ends b) const { return {a.first, b.last}; }
};

struct Exchange {
  static constexpr int threads = 192;
  static constexpr int resident = 2;
  double* out;
  int group;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const int t = block.thread();
    const Ends ends = block.reduce(Ends{t, t}, Ends{}, group);
    const double sum = block.sum(t + 0.5, group);
    const double neighbours = block.shuffle(t + 0.25, 3) + block.shuffle_xor(1000.0 * t, 1);
    const double votes = block.ballot(t % 32 == block.warp());
    const double some = (block.any(t == 70) ? 1 : 0) + (block.any(t < 0) ? 2 : 0);
    store_vector(out + 8 * t, std::array<double, 8>{1.0 * ends.first, 1.0 * ends.last, sum, neighbours, votes, some});
  }
};

TEST_CASE_FIXTURE(Gpu, "threads exchange values, and reduce them in order, in groups of any size") {
  for (const int group : {1, 8, 32, 96, 192}) {
    Doubles want;
    for (int t = 0; t < Exchange::threads; ++t) {
      const int warp = t / 32, first = t - t % group;
      want.insert(want.end(), {1.0 * first, first + group - 1.0, group * (first + group / 2.0),
                               warp * 32 + 3.25 + 1000.0 * (t ^ 1), 1.0 * (1 << warp), 1, 0, 0});
    }
    const Buffer<double> got(std::ssize(want));
    launch_blocks({}, Exchange{got.data(), group == Exchange::threads ? 0 : group});
    CHECK(got.values() == want);
  }
}

/// Each block sums a part of `x`, and the last adds the parts to `total`.
struct Total {
  static constexpr int threads = 64;
  const BFloat16* x;
  float* parts;
  unsigned* arrived;
  float* total;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    constexpr int width = vector_width<BFloat16>;
    float sum = 0;
    for (const float value : load_vector<width>(x + (block.index() * threads + block.thread()) * width)) sum += value;
    sum = block.sum(sum);
    if (block.thread() == 0) parts[block.index()] = sum;
    if (!block.is_last(arrived, block.blocks())) return;
    sum = block.sum(block.thread() < block.blocks() ? parts[block.thread()] : 0);
    if (block.thread() == 0) *total += sum;
  }
};

TEST_CASE_FIXTURE(Gpu, "the last block sees the others' results, launch after launch") {
  const Doubles x = sixteenths(5 * Total::threads * 8, 1);
  const Buffer<BFloat16> on_x(x);
  const Buffer<float> parts(5), total(Doubles{0});
  for (int i = 0; i < 2; ++i) launch_blocks({5}, Total{on_x.data(), parts.data(), arrival_counters(), total.data()});
  CHECK(total.values()[0] == 2 * std::accumulate(x.begin(), x.end(), 0.0));
  CHECK(vector_aligned<8>(on_x.data(), parts.data() + 4));
  CHECK_FALSE(vector_aligned<8>(on_x.data() + 4));
}

}  // namespace tessera::test::cuda_blocks
