#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string_view>

#include <tessera/tensor/op.hpp>

namespace tessera {

/// How Llama 3 stretches its context: slow rotations become `factor` times slower, and fast ones stay. The names are
/// those of `rope_scaling` in its `config.json`.
struct Llama3Scaling {
  double factor = 8;            ///< 1 changes nothing.
  double low_freq_factor = 1;   ///< A rotation with fewer turns than this in the original context is slow.
  double high_freq_factor = 4;  ///< One with more than this is fast. Those between are blended.
  std::int64_t original_max_position_embeddings = 8192;  ///< The original context.
};

/// For `rotary_embedding`.
struct RotaryOptions {
  /// Pair `i` of a head turns by `theta ^ (-2 i / depth)` radians from one position to the next.
  double theta = 10000;
  /// Whether a pair is two neighbouring features, as in GPT-J. Otherwise it has one from each half of the head, as in
  /// Hugging Face's Llama.
  bool interleaved = false;
  /// None by default.
  std::optional<Llama3Scaling> scaling{};
};

namespace detail {

/// The whole turns that a pair makes from one position to the next.
struct TurnRate {
  double theta;
  double pairs;
  Llama3Scaling scaling;

  TESSERA_HOST_DEVICE double operator()(std::int64_t pair) const {
    const double rate = std::pow(theta, -static_cast<double>(pair) / pairs) / (2 * std::numbers::pi);
    const double turns = rate * static_cast<double>(scaling.original_max_position_embeddings);
    const double blend = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
    const double kept = blend < 0 ? 0 : (blend > 1 ? 1 : blend);
    return rate * (kept + (1 - kept) / scaling.factor);
  }
};

/// Whole turns are dropped in `double`, so that late positions are as exact as early ones.
template <class W>
struct FindAngles {
  const double* rates;
  const std::int64_t* positions;  ///< If null, they count from `first`.
  std::int64_t first;
  std::int64_t pairs;
  W* cosines;
  W* sines;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t token = i / pairs, position = positions != nullptr ? positions[token] : first + token;
    const double turns = static_cast<double>(position) * rates[i - token * pairs];
    const auto angle = static_cast<W>((turns - std::rint(turns)) * (2 * std::numbers::pi));
    const W cosine = std::cos(angle), sine = std::sin(angle);
    cosines[i] = cosine, sines[i] = sine;
  }
};

template <class W>
struct Rotate {
  W sign;
  TESSERA_HOST_DEVICE W operator()(W own, W partner, W cosine, W sine) const {
    return own * cosine + sign * partner * sine;
  }
};

/// `x` is [batch, tokens, heads * depth] or [batch, heads, tokens, depth]. `Positions` is one shard, or none.
template <class D, class T, int N, class... Positions>
class RotaryEmbedding {
  using W = Wide<T>;
  using X = Shard<D, T, Contiguous<N>>;
  using Table = Shard<D, W, Contiguous<4>>;
  static constexpr int token_axis = N - 2;

 public:
  static constexpr std::string_view name = "rotary_embedding";
  static constexpr bool floating_only = true;
  static constexpr int grouped_axis = N == 3 ? 2 : 1;

  /// `heads` counts only for three axes.
  RotaryEmbedding(std::int64_t heads, const RotaryOptions& options)
      : heads_(heads),
        theta_(options.theta),
        interleaved_(options.interleaved),
        scaling_(options.scaling.value_or(Llama3Scaling{.factor = 1})) {
    const auto [factor, low, high, context] = scaling_;
    require(heads > 0, name, ": there are ", heads, " heads. Give 1 or more");
    require(theta_ > 0, name, ": theta is ", theta_, ". Give a positive one");
    require(factor > 0 && low < high && context > 0, name, ": the scaling has the factor ", factor,
            ", the frequency factors ", low, " and ", high, " and the context ", context,
            ". Give a positive factor and context, and a low_freq_factor below the high_freq_factor");
  }

  static constexpr Signatures<1 + sizeof...(Positions)> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    constexpr int position_axes = (0 + ... + Positions::axes);
    return first_operands<1 + sizeof...(Positions)>(
        Signatures<2>{{{split(0), position_axes == 2 ? split(0) : broadcast}, split(0)},
                      {{split(grouped_axis), broadcast}, split(grouped_axis)},
                      {{split(token_axis), split(position_axes - 1)}, split(token_axis)},
                      {{partial_sum, broadcast}, partial_sum}});
  }

  [[nodiscard]] std::int64_t groups(std::int64_t extent) const { return N == 3 && extent > 0 ? heads_ : extent; }

  [[nodiscard]] Shape<N> shape(const Shape<N>& x, const Shape<Positions::axes>&... positions) const {
    require(x[N - 1] % heads_ == 0 && x[N - 1] / heads_ % 2 == 0, name, ": the ", x[N - 1], " features of ", x,
            " do not make ", heads_, " heads of an even depth");
    (require(Dims(positions) == (Positions::axes == 2 ? Dims{x[0], x[token_axis]} : Dims{x[token_axis]}), name,
             ": the positions are ", positions, ", but the input ", x, " has ", x[0], " samples of ", x[token_axis],
             " tokens. Give [batch, tokens] or [tokens]"),
     ...);
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Positions&... positions) {
    if (x.size() == 0) return;
    const std::int64_t pairs = x.global_shape()[N - 1] / heads_ / 2;
    auto rates = Shard<D, double, Contiguous<1>>::empty({pairs});
    map_elements(TurnRate{theta_, static_cast<double>(pairs), scaling_}, rates, rates.positions());
    const Shape<4> angles{((Positions::axes == 2) || ...) ? x.shape()[0] : 1, x.shape()[token_axis], 1, pairs};
    cosines_ = Table::empty(angles);
    sines_ = Table::empty(angles);
    D::for_each(sines_.size(), FindAngles<W>{rates.data(), data_or_null<std::int64_t>(positions...),
                                             x.offset()[token_axis], pairs, cosines_.data(), sines_.data()});
    rotate(y, x, 1);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Positions&... /*none*/) const {
    if (dy.size() > 0) rotate(dx, dy, -1);
  }

 private:
  /// The first or the second of each pair, as [batch, tokens, heads, pairs].
  template <class E>
  [[nodiscard]] Strided<D, E*> members(E* data, const X& like, int which) const {
    const std::int64_t pairs = sines_.shape()[3];
    const Shape<N> shape = like.shape(), strides = like.strides();
    return {{shape[0], shape[token_axis], N == 3 ? shape[2] / (2 * pairs) : shape[1], pairs},
            {data + which * (interleaved_ ? 1 : pairs),
             {strides[0], strides[token_axis], N == 3 ? 2 * pairs : strides[1], interleaved_ ? 2 : 1}}};
  }

  void rotate(X& y, const X& x, W direction) const {
    for (const int which : {0, 1})
      map_elements(Rotate<W>{which == 0 ? -direction : direction}, members(y.data(), x, which),
                   members(x.data(), x, which), members(x.data(), x, 1 - which), cosines_, sines_);
  }

  std::int64_t heads_;
  double theta_;
  bool interleaved_;
  Llama3Scaling scaling_;
  Table cosines_;
  Table sines_;
};

template <class X, int N, class... Positions>
using RotaryFor = RotaryEmbedding<typename X::Device, typename X::Dtype, N,
                                  Shard<typename X::Device, std::int64_t, Contiguous<Positions::axes == 1 ? 1 : 2>>...>;

}  // namespace detail

///@{
/// Turns each pair of features of each head by an angle that grows with the token's position (Su et al., 2021). `x` is
/// a query or a key, [batch, tokens, heads * depth]. `positions` are `int64_t` [batch, tokens] or [tokens], and without
/// them tokens count from 0. The batch, the tokens and the heads may be split.
template <AnyTensor X, AnyTensor Positions>
  requires(X::axes == 3)
OpResult<detail::RotaryFor<X, 3, Positions>, X, Positions> rotary_embedding(const X& x, const Positions& positions,
                                                                            std::int64_t heads,
                                                                            const RotaryOptions& options = {}) {
  return apply(detail::RotaryFor<X, 3, Positions>(heads, options), x, positions);
}

template <AnyTensor X>
  requires(X::axes == 3)
OpResult<detail::RotaryFor<X, 3>, X> rotary_embedding(const X& x, std::int64_t heads,
                                                      const RotaryOptions& options = {}) {
  return apply(detail::RotaryFor<X, 3>(heads, options), x);
}
///@}

///@{
/// The same for `x` [batch, heads, tokens, depth].
template <AnyTensor X, AnyTensor Positions>
  requires(X::axes == 4)
OpResult<detail::RotaryFor<X, 4, Positions>, X, Positions> rotary_embedding(const X& x, const Positions& positions,
                                                                            const RotaryOptions& options = {}) {
  return apply(detail::RotaryFor<X, 4, Positions>(1, options), x, positions);
}

template <AnyTensor X>
  requires(X::axes == 4)
OpResult<detail::RotaryFor<X, 4>, X> rotary_embedding(const X& x, const RotaryOptions& options = {}) {
  return apply(detail::RotaryFor<X, 4>(1, options), x);
}
///@}

}  // namespace tessera
