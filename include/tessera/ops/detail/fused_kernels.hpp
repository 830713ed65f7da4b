#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/device/fusion.hpp>
#include <tessera/device/loops/lanes.hpp>
#include <tessera/ops/detail/dual.hpp>

// The kernels that call a fused function: on values alone for forward, and with their derivatives for backward.

namespace tessera::detail {

/// The base of a fused function that never branches on a value.
struct Branchless {};

/// `out = formula(in...)` on registers. If the function has branched where lanes disagree, it runs again for each lane,
/// with that lane's values in all: an element's bits then do not depend on its neighbours.
template <class Fn, class Formula, class V, std::size_t N, class... In>
[[gnu::always_inline]] inline void on_lanes([[maybe_unused]] const Formula& formula,
                                            [[maybe_unused]] std::array<V, N>& out, [[maybe_unused]] const In&... in) {
  if constexpr (math::compiles_lanes<V>) {
    using L = math::Lanes<sizeof(V)>;
    constexpr bool may_branch = !std::derived_from<Fn, Branchless>;
    if constexpr (may_branch) math::lanes_disagreed = false;
    formula.store(out, std::make_index_sequence<N>{}, L(in)...);
    if constexpr (may_branch) {
      if (!math::lanes_disagreed) return;
      for (int lane = 0; lane < L::size; ++lane) {
        std::array<V, N> alone;
        formula.store(alone, std::make_index_sequence<N>{}, L(float{in[lane]})...);
        for (std::size_t i = 0; i < N; ++i) out[i][lane] = alone[i][0];
      }
    }
  }
}

template <class Fn>
struct FusedValue {
  Fn function;

  template <class W, class... Others>
  TESSERA_HOST_DEVICE W operator()(W first, Others... others) const {
    using T = dual::Dual<W>;
    return T(function(T(first, {}), T(others, {})...)).value;
  }

  template <class V, class... In>
  [[gnu::always_inline]] void lanes(V& y, const In&... x) const {
    std::array<V, 1> out{};
    on_lanes<Fn>(*this, out, x...);
    y = out[0];
  }

  /// `flatten` inlines the function, whose author need not ask for that.
  template <class V, class... L>
  [[gnu::always_inline, gnu::flatten]] void store(std::array<V, 1>& y, std::index_sequence<0> /*result*/,
                                                  const L&... x) const {
    using T = dual::Dual<math::Lanes<sizeof(V)>>;
    y[0] = T(function(T(x, {})...)).value.raw;
  }
};

template <class Fn>
struct FusedGradient {
  Fn function;

  template <class W, std::size_t... I>
  TESSERA_HOST_DEVICE std::array<W, sizeof...(I)> operator()(std::index_sequence<I...> /*operands*/, W dy,
                                                             const std::array<W, sizeof...(I)>& x) const {
    using T = dual::Dual<W, I...>;
    const T y = function(T::operand(x[I], I)...);
    return {y.template by<I>().times(dy).value...};
  }

  template <class V, std::size_t N, class... In>
  [[gnu::always_inline]] void lanes(std::array<V, N>& dx, const V& dy, const In&... x) const {
    on_lanes<Fn>(*this, dx, dy, x...);
  }

  template <class V, std::size_t... I, class L, class... Ls>
  [[gnu::always_inline, gnu::flatten]] void store(std::array<V, sizeof...(I)>& dx,
                                                  std::index_sequence<I...> /*operands*/, const L& dy,
                                                  const Ls&... x) const {
    using T = dual::Dual<L, I...>;
    const T y = function(T::operand(x, I)...);
    ((dx[I] = y.template by<I>().times(dy).value.raw), ...);
  }
};

/// All gradients at one element of `dy`, on any device.
template <class Fn, class T, std::size_t N, int Axes>
struct FusedGradientsAt {
  using Steps = std::array<std::int64_t, Axes>;
  struct Operand {
    const T* x;
    Steps strides;
    T* dx;           ///< Lies like `x`,
    Wide<T>* terms;  ///< or like `dy`, to be summed. At most one is set.
  };

  FusedGradient<Fn> gradient;
  const T* dy;
  Steps extents;  ///< In the order of the memory of `dy`, as the strides are.
  bool all_lie_like_dy;
  std::array<Operand, N> operands;

  TESSERA_HOST_DEVICE void operator()(std::int64_t element) const {
    std::array<std::int64_t, N> at{};
    if (!all_lie_like_dy) {
      std::int64_t rest = element;
      TESSERA_UNROLL
      for (int axis = Axes - 1; axis >= 0; rest /= extents[axis--]) {
        TESSERA_UNROLL
        for (std::size_t k = 0; k < N; ++k) at[k] += rest % extents[axis] * operands[k].strides[axis];
      }
    }
    std::array<Wide<T>, N> x{};
    TESSERA_UNROLL
    for (std::size_t k = 0; k < N; ++k) x[k] = widen(operands[k].x[at[k] = all_lie_like_dy ? element : at[k]]);
    const std::array<Wide<T>, N> dx = gradient(std::make_index_sequence<N>{}, widen(dy[element]), x);
    TESSERA_UNROLL
    for (std::size_t k = 0; k < N; ++k) {
      if (operands[k].dx != nullptr) operands[k].dx[at[k]] = convert<T>(dx[k]);
      if (operands[k].terms != nullptr) operands[k].terms[element] = dx[k];
    }
  }
};

}  // namespace tessera::detail
