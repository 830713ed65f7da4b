#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/op/deferred_check.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// The tokens are [samples, rows, `length`] and the cache [samples, rows, `capacity`], each counted in elements.
template <class T>
struct WriteTokens {
  T* cache;
  const T* tokens;
  const std::int64_t* offsets;
  std::int64_t rows, length, capacity, width;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t row = i / length, offset = offsets[row / rows];
    if (offset >= 0 && offset <= capacity && offset * width + length <= capacity)
      cache[row * capacity + offset * width + (i - row * length)] = tokens[i];
  }
};

/// It runs only in place.
template <class D, class T, int N>
struct UpdateCache {
  static_assert(N == 3 || N == 4, "A cache is [batch, tokens, features] or [batch, heads, tokens, depth].");
  using X = Shard<D, T, Contiguous<N>>;
  using Offsets = Shard<D, std::int64_t, Contiguous<1>>;
  static constexpr std::string_view name = "update_cache_";
  static constexpr int token_axis = N - 2;

  static constexpr Signatures<3> signatures() {
    Signatures<3> list;
    for (int axis = 0; axis < N; ++axis) {
      const AxisSbp split = sbp::split(axis);
      if (axis != token_axis) list.add({split, split, axis == 0 ? split : sbp::broadcast}, split);
    }
    return list;
  }

  static Shape<N> shape(const Shape<N>& cache, const Shape<N>& tokens, const Shape<1>& offsets) {
    Shape<N> fitting = tokens;
    fitting[token_axis] = cache[token_axis];
    require(fitting == cache && offsets[0] == cache[0], name, ": the cache is ", cache, ", the tokens ", tokens,
            " and the offsets ", offsets, ". Only axis ", token_axis, " may differ, and each sample has one offset");
    return cache;
  }

  static void forward(const OpContext& /*context*/, X& y, const X& /*cache*/, const X& tokens, const Offsets& offsets) {
    const std::int64_t count = tokens.shape()[token_axis], capacity = y.shape()[token_axis], width = y.shape()[N - 1];
    check_extremes<std::int64_t>(offsets, [=](std::int64_t least, std::int64_t most) {
      require(least >= 0 && most <= capacity - count, name, ": ", count, " tokens at offset ", least < 0 ? least : most,
              " do not fit a cache of ", capacity, ". Give 0 or more, and a cache that is long enough");
    });
    D::for_each(tokens.size(), WriteTokens<T>{y.data(), tokens.data(), offsets.data(), N == 4 ? y.shape()[1] : 1,
                                              count * width, capacity * width, width});
  }
};

}  // namespace detail

/// Writes the keys or values of new `tokens` into `cache`, those of sample `i` from position `offsets[i]` on, and
/// touches nothing else. Both are [batch, tokens, features] or [batch, heads, tokens, depth], and `offsets` is
/// `int64_t` [batch]. No gradient passes through a cache, so call it under `NoGrad`.
template <AnyTensor Cache, AnyTensor X, AnyTensor Offsets>
Cache& update_cache_(Cache& cache, const X& tokens, const Offsets& offsets) {
  require(!variable_of(cache)->is_recorded() && !variable_of(tokens)->is_recorded(),
          "update_cache_: no gradient passes through a cache. Call it under NoGrad, or pass detach(x)");
  return apply_(detail::UpdateCache<typename Cache::Device, typename Cache::Dtype, Cache::axes>{}, cache, tokens,
                offsets);
}

}  // namespace tessera
