// What an op costs apart from its arithmetic: adding two small split tensors, and flattening a small and a large one.
// Prints "case<TAB>milliseconds".
#include <cstdio>

#include <tessera/comm/launch.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/reshape.hpp>

#include "timing.hpp"

using namespace tessera;

int main() {
  using Matrix = Tensor<Cpu, float, Contiguous<2>, Split<0>>;
  constexpr int calls = 20000;
  for (const int ranks : {2, 64}) {
    // Only rank 0 adds, on a shard of 4 x 8 either way, so that the ranks need not share cores.
    launch({.ranks = ranks}, [&](World& world) {
      const auto a = ones<Matrix>(world.placement(), {4 * ranks, 8});
      if (world.rank() != 0) return;
      const auto add = [&] {
        for (int call = 0; call < calls; ++call) a + a;
      };
      std::printf("add, %d ranks\t%.6f\n", ranks, benchmark::median_seconds({add}, 15)[0] / calls * 1e3);
    });
  }
  launch([](World& world) {
    for (const int side : {8, 4096}) {
      const auto a = ones<Matrix>(world.placement(), {side, side});
      const auto reshape = [&] {
        for (int call = 0; call < calls; ++call) flatten(a);
      };
      std::printf("flatten, %d x %d\t%.6f\n", side, side, benchmark::median_seconds({reshape}, 15)[0] / calls * 1e3);
    }
  });
}
