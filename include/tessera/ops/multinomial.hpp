#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/core/philox.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/device/random.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/detail/scan.hpp>
#include <tessera/ops/detail/sorting.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/random.hpp>

namespace tessera {

/// For `multinomial`.
struct MultinomialOptions {
  bool replacement = false;  ///< A class may be drawn several times.
};

namespace detail {

/// A weight as an integer, so that running sums are the same however the classes are split. A row's largest is `unit`.
template <class T>
struct WholeWeight {
  double unit;
  TESSERA_HOST_DEVICE std::int64_t operator()(Wide<T> weight, Wide<T> largest) const {
    const Wide<T> share = weight / largest;
    return share > 0 ? static_cast<std::int64_t>(share * static_cast<Wide<T>>(unit)) : 0;
  }
};

/// How many of this rank's classes end at or below a random point of the row's total.
struct ClassesBelow {
  const std::int64_t* ends;
  std::int64_t classes;
  TESSERA_HOST_DEVICE std::int64_t operator()(std::uint64_t bits, std::int64_t row, std::int64_t total) const {
    const auto point = static_cast<std::int64_t>(index_below(static_cast<std::uint64_t>(total), bits));
    return count_leading(classes, [&](std::int64_t i) { return ends[row + i] <= point; });
  }
};

template <class W>
struct OpenFraction {
  TESSERA_HOST_DEVICE W operator()(std::uint64_t bits) const { return radius_of<W>(bits) * (1 - W{0x1p-24}); }
};

/// Classes arrive after exponential times at their weights' rates, and the first to arrive has the highest speed.
struct Speed {
  template <class T>
  TESSERA_FORMULA T operator()(const T& weight, const T& largest, const T& fraction) const {
    return weight / largest / -math::log1p(-fraction);
  }
};

struct PlusOffset {
  std::int64_t offset;
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t index) const { return index + offset; }
};

/// With split classes the ranks exchange a few values for each row and sample, and the result is `Broadcast`.
template <class D, class T, int N>
class Multinomial {
  template <class U>
  using Of = Shard<D, U, Contiguous<N>>;
  using Indices = Of<std::int64_t>;
  using Values = Of<Wide<T>>;
  static constexpr int last = N - 1;

 public:
  static constexpr std::string_view name = "multinomial";
  static constexpr AxisSet reduces_across = axis_set(last);

  Multinomial(RandomDraw draw, std::int64_t samples, bool replacement)
      : draw_(draw), samples_(samples), replacement_(replacement) {}

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    for (int axis = 0; axis < N; ++axis) list.add({sbp::split(axis)}, axis == last ? sbp::broadcast : sbp::split(axis));
    return list;
  }

  [[nodiscard]] Shape<N> shape(Shape<N> x) const {
    require(samples_ > 0 && x[last] > 0, "multinomial: cannot draw ", samples_, " samples from ", x,
            ". Give 1 or more, and at least one class");
    require(replacement_ || samples_ <= x[last], "multinomial: ", x, " has fewer classes than the ", samples_,
            " samples. Draw fewer, or pass {.replacement = true}");
    x[last] = samples_;
    return x;
  }

  void forward(const OpContext& context, Indices& y, const Of<T>& weights) const {
    Values largest = Values::empty(with_length(y, 1));
    reduce_elements<ReduceOp::max>(Element{}, largest, weights);
    context.all_reduce(ReduceOp::max, largest, reduces_across);
    check(weights, largest);
    if (replacement_ || samples_ == 1) return by_totals(context, y, weights, largest);
    by_race(context, y, weights, largest);
  }

 private:
  static Shape<N> with_length(const Indices& y, std::int64_t length) {
    Shape<N> shape = y.shape();
    shape[last] = length;
    return shape;
  }

  static void check(const Of<T>& weights, const Values& largest) {
    const DeferredCheck<D, Wide<T>> least;
    reduce_elements<ReduceOp::min>(Element{}, least[0], weights);
    least.check([](const Wide<T>* value) {
      require(*value >= 0, "multinomial: a weight is ", *value, ". Give finite numbers from 0");
    });
    check_extremes<Wide<T>>(largest, [](double low, double high) {
      require(high < INFINITY, "multinomial: a weight is ", high, ". Give finite numbers from 0");
      require(low > 0, "multinomial: a row has no weight above 0. Give each row at least one");
    });
  }

  void by_totals(const OpContext& context, Indices& y, const Of<T>& weights, const Values& largest) const {
    const std::int64_t held = weights.shape()[last];
    const auto classes = static_cast<std::uint64_t>(weights.global_shape()[last]);
    Indices ends = Indices::empty(weights.shape()), totals = Indices::empty(largest.shape());
    map_elements(WholeWeight<T>{std::ldexp(1.0, 62 - static_cast<int>(std::bit_width(classes)))}, ends, weights,
                 largest);
    scan(context, Accumulate<ReduceOp::sum, std::int64_t, std::int64_t>{ends.data(), ends.data()}, weights, last);
    reduce_elements<ReduceOp::max>(Identity{}, totals,
                                   ends.view().narrow(last, held - 1, std::min<std::int64_t>(held, 1)));
    context.all_reduce(ReduceOp::max, totals, reduces_across);
    Dims rows = ends.strides();
    rows[last] = 0;
    RandomMaps<D>::of_bits(y.shape(), draw_, y.positions().raw(), ClassesBelow{ends.data(), held}, y.view().raw(),
                           View<Counter>{{}, rows}, input_view(totals.view(), y.shape()));
    context.all_reduce(ReduceOp::sum, y, reduces_across);
  }

  void by_race(const OpContext& context, Indices& y, const Of<T>& weights, const Values& largest) const {
    Values speeds = Values::empty(weights.shape());
    RandomMaps<D>::of_bits(weights.shape(), draw_, weights.positions().raw(), OpenFraction<Wide<T>>{},
                           speeds.view().raw());
    map_elements(Vectorized<Speed>{}, speeds, weights, largest, speeds);

    // A rank with fewer classes than samples fills up with speeds of 0.
    const std::int64_t found = std::min(samples_, weights.shape()[last]);
    Indices own = Indices::empty(with_length(y, found));
    Values fastest = Values::empty(own.shape()), best = Values::empty(y.shape());
    sort_positions(own, speeds, last, true);
    pick(fastest, speeds, last, own);
    zero(best), zero(y);
    copy_into(best.view().narrow(last, 0, found), fastest);
    map_elements(PlusOffset{weights.offset()[last]}, y.view().narrow(last, 0, found), own);

    if (context.ranks_splitting(reduces_across) > 1) {
      const Values all_speeds = side_by_side(context, best);
      const Indices all_classes = side_by_side(context, y);
      Indices winners = Indices::empty(y.shape()), classes = Indices::empty(y.shape());
      sort_positions(winners, all_speeds, last, true);
      pick(best, all_speeds, last, winners), pick(classes, all_classes, last, winners);
      copy_into(y, classes);
    }
    check_extremes<Wide<T>>(best, [samples = samples_](double slowest, double /*fastest*/) {
      require(slowest > 0, "multinomial: a row has fewer weights above 0 than the ", samples,
              " samples. Draw fewer, or pass {.replacement = true}");
    });
  }

  /// The ranks' rows, joined.
  template <class U>
  [[nodiscard]] Of<U> side_by_side(const OpContext& context, const Of<U>& own) const {
    const std::int64_t rows = own.size() / samples_, ranks = context.ranks_splitting(reduces_across);
    const auto all = context.all_gather(reshaped<2>(own, {rows, samples_}), reduces_across);
    Shape<N> shape = own.shape();
    shape[last] *= ranks;
    Of<U> joined = Of<U>::empty(shape);
    copy_into(reshaped<3>(joined, {rows, ranks, samples_}), all.view().transpose(0, 1));
    return joined;
  }

  RandomDraw draw_;
  std::int64_t samples_;
  bool replacement_;
};

/// A scalar or an integer tensor stands in as a vector of `float`, so that `apply` refuses it.
template <class X>
using MultinomialFor =
    Multinomial<typename X::Device, std::conditional_t<FloatDtype<typename X::Dtype>, typename X::Dtype, float>,
                (X::axes > 0 ? X::axes : 1)>;

}  // namespace detail

/// Draws `samples` classes for each row of `weights` [..., classes], with chances in proportion to them, and gives
/// `int64_t` [..., samples]. The weights are finite, not negative, and need not add up to 1.
template <AnyTensor X>
OpResult<detail::MultinomialFor<X>, X> multinomial(const X& weights, std::int64_t samples,
                                                   const MultinomialOptions& options = {}) {
  return apply(detail::MultinomialFor<X>(kit::next_draw(weights), samples, options.replacement), weights);
}

}  // namespace tessera
