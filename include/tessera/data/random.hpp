#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/philox.hpp>

namespace tessera::data {

/// The random numbers of one sample in one epoch. The distributions of `<random>` accept it too, but their results
/// differ between standard libraries.
class Random {
 public:
  using result_type = std::uint64_t;  ///< All its bits are random.

  /// The same three numbers give the same draws, on any rank.
  explicit Random(std::uint64_t seed = 0, std::int64_t epoch = 0, std::int64_t sample = 0) {
    // The complement keeps these numbers apart from those of random tensors, which have the same seed.
    const detail::PhiloxBlock key =
        detail::philox({static_cast<std::uint64_t>(sample), ~static_cast<std::uint64_t>(epoch)}, seed);
    draw_ = {key.low, key.high};
  }

  ///@{
  /// As `std::uniform_random_bit_generator` requires.
  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return std::numeric_limits<result_type>::max(); }
  result_type operator()() { return draw_.bits(next_++); }
  ///@}

  /// Uniform on [low, high).
  double uniform(double low = 0, double high = 1) { return low + (high - low) * draw_.uniform<double>(next_++); }
  /// Normally distributed.
  double normal(double mean = 0, double std = 1) { return mean + std * draw_.normal<double>(next_++); }
  /// True with that probability.
  bool chance(double probability) { return uniform() < probability; }

  /// One of 0, 1, ..., count - 1.
  std::int64_t below(std::int64_t count) {
    require(count > 0, "below: there is no integer from 0 up to ", count, ". Give a count of 1 or more");
    return static_cast<std::int64_t>((*this)() % static_cast<std::uint64_t>(count));
  }

 private:
  detail::RandomDraw draw_;
  std::int64_t next_ = 0;
};

}  // namespace tessera::data

namespace tessera::detail {

/// The sample at `position` of an epoch's random order of `count`. The order is a Feistel cipher, applied until its
/// result is below `count`, so it takes no memory and starts anywhere at no cost.
inline std::int64_t shuffled_index(std::int64_t position, std::int64_t count, std::uint64_t seed, std::int64_t epoch) {
  const std::uint64_t key = data::Random(seed, epoch, -1)();
  // Halves of very few bits would favour some orders.
  const auto half = std::max(3U, (static_cast<unsigned>(std::bit_width(static_cast<std::uint64_t>(count))) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  auto index = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = index >> half, right = index & mask;
    for (std::uint64_t round = 0; round < 8; ++round)
      left = std::exchange(right, left ^ (philox({right, round}, key).low & mask));
    index = (left << half) | right;
  } while (index >= static_cast<std::uint64_t>(count));
  return static_cast<std::int64_t>(index);
}

}  // namespace tessera::detail
