// Capture can read the kernels of fused functions, scans and random ops, and replays draw anew.

#include <doctest/doctest.h>

#include <vector>

#include <tessera/cuda.hpp>

namespace tessera::test::doubles_captured_maths {

using Rows = Tensor<Cuda, float, Contiguous<2>, Local>;

TEST_CASE("a step of maths and random ops is replayed with the eager values") {
  std::vector<std::vector<float>> runs;
  for (const bool captured : {false, true}) {
    launch({.ranks = 1}, [&](World&) {
      auto weight = nn::parameter(rand<Rows>({1, 40}));
      const auto eager = [&](const Rows& x) {
        const auto y = cumprod<1>(normalize(softplus(x * weight, 2) + randn_like(x)));
        const auto labels = squeeze<1>(multinomial(rand_like(x), 1));
        const auto loss = nll_loss(y, labels) + cross_entropy(y, bernoulli(x)) + var(y) +
                          einsum<"i,ij->">(randperm<Tensor<Cuda, float, Contiguous<1>, Local>>(3), y);
        backward(loss);
        weight.zero_grad();
        return detach(loss);
      };
      const auto step = capture(eager);
      const auto x = rand<Rows>({3, 40});
      runs.emplace_back();
      for (int call = 0; call < 6; ++call) runs.back().push_back(item(captured ? step(x) : eager(x)));
      CHECK((step.replays() > 0) == captured);
    });
  }
  CHECK(runs[0] == runs[1]);
}

}  // namespace tessera::test::doubles_captured_maths
