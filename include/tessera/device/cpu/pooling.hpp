#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/pooling/loops.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/pooling.hpp>

namespace tessera::detail {

/// Taps are numbered in row-major order over the kernel's depth, height and width. A window that meets no input gives
/// 0. Results do not depend on the number of threads.
template <>
struct Pooling<Cpu> {
  template <FloatDtype T>
  static void max_forward(const PoolingShape& shape, const T* x, T* y, std::int32_t* taps);

  template <FloatDtype T>
  static void max_backward(const PoolingShape& shape, const T* dy, const std::int32_t* taps, T* dx);

  template <FloatDtype T>
  static void average_forward(const PoolingShape& shape, const T* x, T* y);

  template <FloatDtype T>
  static void average_backward(const PoolingShape& shape, const T* dy, T* dx);

 private:
  /// Windows hop back and forth within a page, which the hardware's prefetcher does not follow.
  [[gnu::always_inline]] static void prefetch_beyond(const void* element) {
    prefetch(static_cast<const std::byte*>(element), 2048);
  }

  /// Taps are held as wide as the values, so that one comparison selects both.
  template <class T>
  using Tap = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;

  template <class T>
  struct MaxForward {
    const T* x;
    T* y;
    std::int32_t* taps;

    template <int N>
    struct State {
      using Values = Pack<Wide<T>, N>;
      using Taps = Pack<Tap<T>, N>;
      Values best;
      Taps winner;

      [[gnu::always_inline]] void start(PoolingLink first) {
        fill_lanes(best, -std::numeric_limits<Wide<T>>::infinity());
        fill_lanes(winner, Tap<T>{first.tap});
      }

      [[gnu::always_inline]] void add(const MaxForward& op, PoolingLink link) {
        Values value;
        load_wide<N>(value, op.x + link.offset);
        prefetch_beyond(op.x + link.offset);
        const auto wins = (value > best) | (value != value);  // NOLINT(misc-redundant-expression): a test for NaN.
        best = wins ? value : best;
        winner = wins ? Taps{} + link.tap : winner;  // nvcc wants a vector on both sides.
      }

      [[gnu::always_inline]] void finish(const MaxForward& op, std::int64_t at) const {
        store_narrow<N>(op.y + at, best);
        if (op.taps == nullptr) return;
        Pack<std::int32_t, N> tap;
        convert_lanes(tap, winner);
        store_narrow<N>(op.taps + at, tap);
      }
    };
  };

  template <class T>
  struct MaxBackward {
    const T* dy;
    const std::int32_t* taps;
    T* dx;

    template <int N>
    struct State {
      using Values = Pack<Wide<T>, N>;
      Values sum;

      [[gnu::always_inline]] void start(PoolingLink /*first*/) {}

      [[gnu::always_inline]] void add(const MaxBackward& op, PoolingLink link) {
        Values gradient;
        Pack<std::int32_t, N> stored;
        Pack<Tap<T>, N> winner;
        load_wide<N>(gradient, op.dy + link.offset);
        load_wide<N>(stored, op.taps + link.offset);
        convert_lanes(winner, stored);
        sum += winner == link.tap ? gradient : Values{};
      }

      [[gnu::always_inline]] void finish(const MaxBackward& op, std::int64_t at) const {
        store_narrow<N>(op.dx + at, sum);
      }
    };
  };

  /// Forward, all links have one divisor, which is applied last. Backward, each has its own. Sums are in S.
  template <class T, class S, bool Forward>
  struct Average {
    const T* in;
    T* out;

    template <int N>
    struct State {
      Pack<S, N> sum;
      S divisor = 1;

      [[gnu::always_inline]] void start(PoolingLink first) { divisor = static_cast<S>(1 / first.share); }

      [[gnu::always_inline]] void add(const Average& op, PoolingLink link) {
        Pack<Wide<T>, N> value;
        Pack<S, N> term;
        load_wide<N>(value, op.in + link.offset);
        convert_lanes(term, value);
        if constexpr (Forward) prefetch_beyond(op.in + link.offset);
        sum += term * (Forward ? 1 : static_cast<S>(link.share));
      }

      [[gnu::always_inline]] void finish(const Average& op, std::int64_t at) const {
        Pack<Wide<T>, N> result;
        convert_lanes(result, sum / (Forward ? divisor : 1));
        store_narrow<N>(op.out + at, result);
      }
    };
  };

  template <bool Forward, class T>
  static void average(const PoolingShape& shape, const T* in, T* out) {
    const PoolingDirection direction = Forward ? PoolingDirection::forward : PoolingDirection::backward;
    if (has_large_windows(shape)) return gather_windows<double>(shape, direction, Average<T, double, Forward>{in, out});
    gather_windows<Wide<T>>(shape, direction, Average<T, Wide<T>, Forward>{in, out});
  }
};

template <FloatDtype T>
void Pooling<Cpu>::max_forward(const PoolingShape& shape, const T* x, T* y, std::int32_t* taps) {
  gather_windows<Wide<T>>(shape, PoolingDirection::forward, MaxForward<T>{x, y, taps});
}

template <FloatDtype T>
void Pooling<Cpu>::max_backward(const PoolingShape& shape, const T* dy, const std::int32_t* taps, T* dx) {
  gather_windows<Wide<T>>(shape, PoolingDirection::backward, MaxBackward<T>{dy, taps, dx});
}

template <FloatDtype T>
void Pooling<Cpu>::average_forward(const PoolingShape& shape, const T* x, T* y) {
  average<true>(shape, x, y);
}

template <FloatDtype T>
void Pooling<Cpu>::average_backward(const PoolingShape& shape, const T* dy, T* dx) {
  average<false>(shape, dy, dx);
}

TESSERA_COMPILE_ONCE(Pooling<Cpu>::max_forward)
TESSERA_COMPILE_ONCE(Pooling<Cpu>::max_backward)
TESSERA_COMPILE_ONCE(Pooling<Cpu>::average_forward)
TESSERA_COMPILE_ONCE(Pooling<Cpu>::average_backward)

}  // namespace tessera::detail
