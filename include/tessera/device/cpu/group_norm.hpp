#pragma once

#include <algorithm>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cpu/batch_norm/channel_loops.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/past_caches.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/group_norm.hpp>
#include <tessera/device/loops/prefetch.hpp>

namespace tessera::detail {

/// Whole groups that lie together in memory. A thread makes both sweeps over one, the second from its cache.
struct GroupSlab {
  Range groups;
  std::int64_t plane;    ///< The first.
  std::int64_t element;  ///< The first.
  ChannelShape shape;
  bool shared;  ///< Whether all threads work on it, since there are too few slabs.
  bool past_caches;

  /// `bytes` are those of an element.
  static void for_each(const GroupShape& all, std::int64_t bytes, FunctionRef<void(const GroupSlab&)> body) {
    const bool rows = all.channels_last && all.pixels > 1;
    const std::int64_t step =
        rows ? all.groups : ceil_div(ChannelWork::least_elements, std::max<std::int64_t>(all.width * all.pixels, 1));
    const std::int64_t count = ceil_div(all.all_groups(), step);
    const bool shared = count < 4 * thread_count() && count % thread_count() != 0;
    const bool past_caches =
        all.planes() * all.pixels * bytes >= uncached_bytes && (rows ? all.channels() : all.pixels) % 8 == 0;
    const auto run = [&](Range slabs) {
      for (std::int64_t i = slabs.begin; i < slabs.end; ++i) {
        const Range groups{i * step, std::min((i + 1) * step, all.all_groups())};
        const std::int64_t planes = groups.size() * all.width;
        // Named, since nvcc 13 crashes on this choice inside the braces below.
        const ChannelShape shape = rows ? ChannelShape{all.pixels, planes, 1} : ChannelShape{1, planes, all.pixels};
        body({groups, groups.begin * all.width, groups.begin * all.width * all.pixels, shape, shared, past_caches});
      }
      if (past_caches) finish_stores_past_caches();
    };
    if (shared) return run({0, count});
    parallel_for(count, ceil_div(ChannelWork::least_elements, std::max<std::int64_t>(step * all.width * all.pixels, 1)),
                 run);
  }

  template <class W, class Op>
  void sum(const Op& op, double* sums, double* products) const {
    if (shared) return sum_channels<W>(shape, op, sums + plane, products + plane);
    std::fill_n(sums + plane, shape.channels, 0.0);
    std::fill_n(products + plane, shape.channels, 0.0);
    if (shape.inner > 0) run_streaming<SumChannels<W>>(shape, items(), op, sums + plane, products + plane);
  }

  template <class W, class Op>
  void map(const Op& op) const {
    if (shared) return map_channels<W>(shape, op);
    if (shape.inner > 0) run_streaming<MapChannels<W>>(shape, items(), past_caches, op);
  }

  /// How far ahead the second sweep fetches, so that memory is read while it writes: the next slab, if both fit the
  /// cache.
  [[nodiscard]] std::int64_t ahead() const {
    const std::int64_t size = shape.outer * shape.channels * shape.inner;
    return size <= 1 << 15 ? size : 0;
  }

 private:
  [[nodiscard]] Range items() const { return {0, ChannelWork(shape).items}; }
};

/// Memory is read once each way. Sums run in double.
template <>
struct GroupNorm<Cpu> {
  template <FloatDtype T>
  static void forward(const GroupForward<T>& norm, GroupSweeps sweeps);

  template <FloatDtype T>
  static void backward(const GroupBackward<T>& norm, GroupSweeps sweeps);

 private:
  template <class T>
  struct Centered {
    const T* x;
    const Wide<T>* centers;

    template <class Lanes, class V>
    [[gnu::always_inline]] void read(Lanes lanes, V& to) const {
      V center;
      lanes.read(to, x);
      lanes.read_per_channel(center, centers);
      to -= center;
    }

    template <class Lanes, class V>
    [[gnu::always_inline]] void read(Lanes lanes, V& to, const Wide<T>* scales, const Wide<T>* shifts) const {
      V scale;
      V shift;
      read(lanes, to);
      lanes.read_per_channel(scale, scales);
      lanes.read_per_channel(shift, shifts);
      to = to * scale + shift;
    }

    /// The terms of the moments.
    template <class Lanes, class V>
    [[gnu::always_inline]] void operator()(Lanes lanes, V& deviation, V& again) const {
      read(lanes, deviation);
      again = deviation;
    }
  };

  template <class T>
  struct Normalize {
    Centered<T> x;
    const Wide<T>* scale;
    const Wide<T>* shift;
    T* y;
    std::int64_t ahead;

    template <class Lanes, class V = Pack<Wide<T>, Lanes::size>>
    [[gnu::always_inline]] void operator()(Lanes lanes) const {
      V value;
      prefetch<2>(x.x, lanes.offset + ahead);
      x.read(lanes, value, scale, shift);
      lanes.write(y, value);
    }
  };

  template <class T>
  struct GradientTerms {
    Centered<T> x;
    const T* dy;

    template <class Lanes, class V>
    [[gnu::always_inline]] void operator()(Lanes lanes, V& gradient, V& centered) const {
      lanes.read(gradient, dy);
      x.read(lanes, centered);
    }
  };

  template <class T>
  struct InputGradient {
    GradientTerms<T> terms;
    const Wide<T>* scales;
    const Wide<T>* slopes;
    const Wide<T>* shifts;
    const Wide<T>* gains;
    T* dx;
    std::int64_t ahead;

    template <class Lanes, class V = Pack<Wide<T>, Lanes::size>>
    [[gnu::always_inline]] void operator()(Lanes lanes) const {
      V gradient;
      V correction;
      V scale;
      V gain;
      prefetch<2>(terms.x.x, lanes.offset + ahead);
      prefetch<2>(terms.dy, lanes.offset + ahead);
      lanes.read(gradient, terms.dy);
      terms.x.read(lanes, correction, slopes, shifts);
      lanes.read_per_channel(scale, scales);
      lanes.read_per_channel(gain, gains);
      lanes.write(dx, gradient * scale + correction * gain);
    }
  };
};

/// Each plane is measured from its first value, so no digits are lost to a large mean.
template <FloatDtype T>
void GroupNorm<Cpu>::forward(const GroupForward<T>& norm, GroupSweeps sweeps) {
  using W = Wide<T>;
  const std::int64_t pixels = norm.shape.pixels;
  GroupSlab::for_each(norm.shape, sizeof(T), [&](const GroupSlab& slab) {
    const Centered<T> x{norm.x + slab.element, norm.center + slab.plane};
    if (sweeps.sum) {
      for (std::int64_t c = 0; c < slab.shape.channels; ++c)
        norm.center[slab.plane + c] = pixels > 0 ? widen(x.x[c * slab.shape.inner]) : W{};
      slab.sum<W>(x, norm.first, norm.second);
      for (std::int64_t plane = slab.plane; plane < slab.plane + slab.shape.channels && pixels > 0; ++plane) {
        const double offset = norm.first[plane] / static_cast<double>(pixels);
        norm.second[plane] = std::max(norm.second[plane] - offset * norm.first[plane], 0.0);
        norm.first[plane] = norm.center[plane] + offset;
      }
      for (std::int64_t group = slab.groups.begin; group < slab.groups.end; ++group) norm.pool(group);
    }
    if (!sweeps.map) return;
    for (std::int64_t group = slab.groups.begin; group < slab.groups.end; ++group) norm.spread(group);
    slab.map<W>(Normalize<T>{x, norm.scale + slab.plane, norm.shift + slab.plane, norm.y + slab.element, slab.ahead()});
  });
}

template <FloatDtype T>
void GroupNorm<Cpu>::backward(const GroupBackward<T>& norm, GroupSweeps sweeps) {
  GroupSlab::for_each(norm.shape, sizeof(T), [&](const GroupSlab& slab) {
    const GradientTerms<T> terms{{norm.x + slab.element, norm.center + slab.plane}, norm.dy + slab.element};
    if (sweeps.sum) {
      slab.sum<Wide<T>>(terms, norm.first, norm.second);
      for (std::int64_t group = slab.groups.begin; group < slab.groups.end; ++group) norm.pool(group);
    }
    if (!sweeps.map) return;
    for (std::int64_t group = slab.groups.begin; group < slab.groups.end; ++group) norm.spread(group);
    slab.map<Wide<T>>(InputGradient<T>{terms, norm.scale + slab.plane, norm.slope + slab.plane, norm.shift + slab.plane,
                                       norm.gain + slab.plane, norm.dx + slab.element, slab.ahead()});
  });
}

TESSERA_COMPILE_ONCE(GroupNorm<Cpu>::forward)
TESSERA_COMPILE_ONCE(GroupNorm<Cpu>::backward)

}  // namespace tessera::detail
