// What a rank's pool holds while tensors grow and some results are kept, as in generation.

#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "support/device.hpp"
#include "support/values.hpp"

namespace tessera::test::tensor_growth {

using Block = std::shared_ptr<detail::Storage>;
constexpr std::size_t mebibyte = 1 << 20;

/// Untouched memory. Each call checks the bound.
Block take(const World& world, std::size_t bytes) {
  Block block = detail::make_storage(&Device::allocator, bytes);
  const MemoryUse use = memory_of(world);
  require(use.reserved <= 64 * mebibyte || use.reserved < 2 * use.peak, "holds ", use.reserved, " at a peak of ",
          use.peak);
  return block;
}

TEST_CASE("the pool holds under twice its peak while a tensor grows") {
  for (const std::size_t small : {std::size_t{8}, std::size_t{201028}, mebibyte + 4096, 3 * mebibyte})
    for (const bool overlapping : {false, true})
      on_ranks(1, [&](World& world) {
        std::vector<Block> kept;
        Block large;
        for (std::size_t step = 1; step <= 100; ++step) {
          if (!overlapping) large.reset();
          large = take(world, step * 1900000);
          kept.push_back(take(world, small));
        }
      });
}

TEST_CASE("the pool holds under twice its peak while a cache for each layer grows") {
  on_ranks(1, [](World& world) {
    std::vector<Block> kept, caches(6);
    for (std::size_t step = 1; step <= 80; ++step) {
      for (Block& cache : caches) cache = take(world, step * 700000);
      kept.push_back(take(world, mebibyte + 4096));
    }
  });
}

TEST_CASE("steps that repeat their sizes come to take no more memory") {
  on_ranks(1, [](World& world) {
    const Values sizes = integers({200}, 1, 6000);
    std::vector<std::size_t> reserved;
    for (int step = 0; step < 6; ++step) {
      std::vector<Block> saved;
      for (const double size : sizes.data) {
        const Block scratch = take(world, static_cast<std::size_t>(size) * 3000);
        saved.push_back(take(world, static_cast<std::size_t>(size) * 500));
      }
      reserved.push_back(memory_of(world).reserved);
    }
    expect(reserved[2] == reserved[5]);
  });
}

}  // namespace tessera::test::tensor_growth
