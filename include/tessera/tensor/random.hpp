#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/core/philox.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/random.hpp>
#include <tessera/device/streaming.hpp>
#include <tessera/tensor/creation.hpp>

// More random tensors. As for `rand`, no rank communicates, and a global tensor is the same on any number of ranks.

namespace tessera {
namespace detail {

/// A new tensor, whose elements `fill(shape, draw, positions, out)` writes.
template <class X, class Fill>
X drawn_by(std::string_view op, const Distribution& where, const Fill& fill) {
  using T = typename X::Dtype;
  X x = uninitialised<X>(op, where);
  const RandomDraw draw = next_draw(is_local_tensor<X>);
  const Array& array = array_of(x);
  if (takes_values(array))
    fill(array.box.shape, draw, positions_of(array), View<T*>{static_cast<T*>(array.data()), array.strides});
  return x;
}

template <class X, class Kernel>
X drawn_from_bits(std::string_view op, const Distribution& where, const Kernel& kernel) {
  return drawn_by<X>(op, where, [&](const Dims& shape, RandomDraw draw, const auto& positions, const auto& out) {
    RandomMaps<typename X::Device>::of_bits(shape, draw, positions, kernel, out);
  });
}

template <class T>
struct FractionOfBits {
  TESSERA_HOST_DEVICE Wide<T> operator()(std::uint64_t bits) const {
    return fraction_of<Wide<T>, UniformKernel<T>::digits>(bits);
  }
};

/// Uniform from 0 to below `count`.
TESSERA_HOST_DEVICE inline std::uint64_t index_below(std::uint64_t count, std::uint64_t bits) {
  return static_cast<std::uint64_t>(__uint128_t{bits} * count >> 64U);
}

struct IntegerOfBits {
  std::uint64_t low, count;
  TESSERA_HOST_DEVICE std::int64_t operator()(std::uint64_t bits) const {
    return static_cast<std::int64_t>(low + index_below(count, bits));
  }
};

/// Refuses a range in which `T` lacks an integer.
template <class T>
void check_holds_integers(std::string_view op, std::int64_t first, std::int64_t last) {
  std::int64_t least = 0, largest = 0;
  if constexpr (FloatDtype<T>) {
    largest = std::int64_t{1} << UniformKernel<T>::digits, least = -largest;
  } else {
    largest = Combine<ReduceOp::max, T>::highest, least = Combine<ReduceOp::max, T>::lowest;
  }
  require(first >= least && last <= largest, op, ": ", dtype_name<T>(), " does not hold every integer from ", first,
          " to ", last, ". Name a wider dtype");
}

template <class X>
X random_integers(const Distribution& where, std::int64_t low, std::int64_t high) {
  require(low < high, "randint: there is no integer from ", low, " to below ", high, ". Give a high above low");
  check_holds_integers<typename X::Dtype>("randint", low, high - 1);
  const auto first = static_cast<std::uint64_t>(low);
  return drawn_from_bits<X>("randint", where, IntegerOfBits{first, static_cast<std::uint64_t>(high) - first});
}

/// A random permutation that is computed at each position alone. A Feistel network shuffles a grid of at least `count`
/// cells, and an index that lands beyond `count` goes through it again. A call takes `width` positions side by side.
template <class T>
struct Shuffle {
  static constexpr int most_rounds = 16;
  static constexpr std::size_t width = 16;
  const std::uint64_t* keys;
  std::uint64_t count;
  Range held;
  T* out;
  unsigned column_bits = static_cast<unsigned>(std::bit_width(count | 255U)) / 2;
  std::uint32_t rows = count < 256 ? 16 : static_cast<std::uint32_t>((count - 1) >> column_bits) + 1;
  int rounds = count < (1U << 16U) ? most_rounds : 6;  ///< A small grid mixes slowly.

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t first = held.begin + call * std::int64_t{width};
    std::array<std::uint64_t, width> indices{};
    for (std::size_t i = 0; i < width; ++i) indices[i] = static_cast<std::uint64_t>(first) + i;
    shuffle(indices);
    for (std::int64_t i = 0; i < std::int64_t{width} && first + i < held.end; ++i) {
      std::array<std::uint64_t, 1> index{indices[static_cast<std::size_t>(i)]};
      while (index[0] >= count) shuffle(index);
      out[first - held.begin + i] = convert<T>(index[0]);
    }
  }

 private:
  TESSERA_HOST_DEVICE static std::uint32_t hash(std::uint32_t x, std::uint64_t key) {
    x = (x + static_cast<std::uint32_t>(key)) * 0x9E3779B1U;
    x = (x ^ (x >> 16U) ^ static_cast<std::uint32_t>(key >> 32U)) * 0x85EBCA6BU;
    return x ^ (x >> 16U);
  }

  /// Rows and columns move in turn, each by a hash of the other.
  template <std::size_t N>
  TESSERA_HOST_DEVICE void shuffle(std::array<std::uint64_t, N>& indices) const {
    const std::uint32_t mask = (1U << column_bits) - 1;
    const float scale = static_cast<float>(rows) * 0x1.fffff8p-25F;  // 24 bits times this stay below `rows`.
    std::array<std::uint32_t, N> row{}, column{};
    for (std::size_t i = 0; i < N; ++i)
      row[i] = static_cast<std::uint32_t>(indices[i] >> column_bits),
      column[i] = static_cast<std::uint32_t>(indices[i]) & mask;
    for (int round = 0; round < rounds; round += 2) {
      const std::uint64_t row_key = keys[round], column_key = keys[round + 1];
      for (std::size_t i = 0; i < N; ++i) {
        const auto bits = static_cast<float>(static_cast<std::int32_t>(hash(column[i], row_key) >> 8U));
        const std::uint32_t moved = row[i] + static_cast<std::uint32_t>(static_cast<std::int32_t>(bits * scale));
        row[i] = moved - rows < moved ? moved - rows : moved;
        column[i] = (column[i] + hash(row[i], column_key)) & mask;
      }
    }
    for (std::size_t i = 0; i < N; ++i) indices[i] = std::uint64_t{row[i]} << column_bits | column[i];
  }
};

template <class X>
X random_permutation(const Distribution& where) {
  using D = typename X::Device;
  using Kernel = Shuffle<typename X::Dtype>;
  static_assert(X::axes == 1, "randperm makes a vector. Name a type with one axis, then use unflatten.");
  if (where.shape[0] > 0) check_holds_integers<typename X::Dtype>("randperm", 0, where.shape[0] - 1);
  return drawn_by<X>("randperm", where,
                     [&](const Dims& shape, RandomDraw draw, const auto& positions, const auto& out) {
                       const Scratch<D, std::uint64_t> keys(Kernel::most_rounds);
                       D::map({Kernel::most_rounds}, WithBits<Identity>{draw, {}},
                              View<std::uint64_t*>{keys.data(), {1}}, View<Counter>{{}, {1}});
                       const Range held{positions.first.start, positions.first.start + shape[0]};
                       const Kernel kernel{keys.data(), static_cast<std::uint64_t>(where.shape[0]), held, out.first};
                       Streaming<D>::for_each_of(List<Job<Kernel>>{{ceil_div(shape[0], Kernel::width), kernel}});
                     });
}

}  // namespace detail

///@{
/// Integers from `low` to below `high`, each as likely as another. Any dtype that holds them all will do.
template <AnyTensor X, int N>
X randint(const Placement<N>& placement, const Shape<X::axes>& shape, std::integral auto low, std::integral auto high) {
  return detail::random_integers<X>(detail::spread<X>(placement, shape), low, high);
}
template <AnyTensor X>
X randint(const Shape<X::axes>& shape, std::integral auto low, std::integral auto high) {
  return detail::random_integers<X>(detail::unspread<X>(shape), low, high);
}
///@}

///@{
/// The integers from 0 to below `count` in a random order. Each rank computes only its own shard of them.
template <AnyTensor X, int N>
X randperm(const Placement<N>& placement, std::int64_t count) {
  return detail::random_permutation<X>(detail::spread<X>(placement, {count}));
}
template <AnyTensor X>
X randperm(std::int64_t count) {
  return detail::random_permutation<X>(detail::unspread<X>({count}));
}
///@}

///@{
/// `rand`, `randn` and `randint` with the type, placement, shape and boundaries of `x`.
template <AnyTensor X>
X rand_like(const X& x) {
  return detail::drawn_from_bits<X>("rand_like", detail::array_of(x).distribution(),
                                    detail::FractionOfBits<typename X::Dtype>{});
}
template <AnyTensor X>
X randn_like(const X& x) {
  static_assert(detail::check_drawable<typename X::Dtype>());
  return detail::drawn_by<X>("randn_like", detail::array_of(x).distribution(),
                             &detail::RandomMaps<typename X::Device>::template normal<typename X::Dtype>);
}
template <AnyTensor X>
X randint_like(const X& x, std::int64_t low, std::int64_t high) {
  return detail::random_integers<X>(detail::array_of(x).distribution(), low, high);
}
///@}

}  // namespace tessera
