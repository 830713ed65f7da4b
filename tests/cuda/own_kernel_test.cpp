// The manual's op on a block kernel.

#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include <tessera/cuda.hpp>

#include "support/values.hpp"

namespace tessera::test::cuda_own_kernel {

// [kernel]
/// Each block scales one row to length 1.
struct UnitRowsKernel {
  static constexpr int threads = 128;
  const float* x;
  float* y;
  std::int64_t width;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const std::int64_t start = block.index() * width;
    float squares = 0;
    for (std::int64_t i = start + block.thread(); i < start + width; i += threads) squares += x[i] * x[i];
    const float length = std::sqrt(block.sum(squares));  // Every thread gets the sum of all.
    for (std::int64_t i = start + block.thread(); i < start + width; i += threads) y[i] = x[i] / length;
  }
};

struct UnitRows {
  using Rows = Shard<Cuda, float, Contiguous<2>>;
  static constexpr std::string_view name = "unit_rows";
  static constexpr Signatures<1> signatures() { return {{{sbp::split(0)}, sbp::split(0)}}; }

  Shape<2> shape(const Shape<2>& x) const { return x; }

  void forward(const OpContext&, Rows& y, const Rows& x) const {
    launch_blocks({.blocks = x.shape()[0]}, UnitRowsKernel{x.data(), y.data(), x.shape()[1]});
  }
};
// [kernel]

TEST_CASE("an op of one's own launches blocks, on ranks with and without rows") {
  on_ranks(3, [](World& world) {
    Values x{{2, 400}, std::vector<double>(800, 3)}, unit{x.shape, std::vector<double>(800, 0.05)};
    for (int i = 400; i < 800; ++i) x.data[i] = i == 777 ? -7 : 0, unit.data[i] = i == 777 ? -1 : 0;
    const auto rows = make_tensor<Tensor<Cuda, float, Contiguous<2>, Split<0>>>(world.placement(), x);
    expect(compare(values_of(apply(UnitRows{}, rows)), unit, 1e-7));
  });
}

}  // namespace tessera::test::cuda_own_kernel
