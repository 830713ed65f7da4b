#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/host_values.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/detail/scattering.hpp>
#include <tessera/ops/detail/sorting.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `bincount`.
struct BincountOptions {
  std::int64_t minlength = 0;  ///< The least number of bins.
};

namespace detail {

/// A call counts one of `parts` of the values, in bins of its own.
struct CountPart {
  const std::int64_t* values;
  std::int64_t count;
  std::int64_t parts;
  std::int64_t bins;
  std::int64_t* counts;

  [[gnu::noinline]] void operator()(std::int64_t part) const {
    const Range own = balanced_part({0, count}, parts, part);
    std::int64_t* const own_counts = counts + part * bins;
    const std::int64_t* const end = values + own.end;
    for (const std::int64_t* value = values + own.begin; value != end; ++value) ++own_counts[*value];
  }
};

struct CountSorted {
  SortedPicks picks;
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t bin) const { return picks(0, bin + 1) - picks(0, bin); }
};

/// The `FlipSign` of the largest value, or of a negative one.
template <class D>
struct WorstBin {
  static constexpr std::string_view name = "bincount";
  static constexpr AxisSet reduces_across = 1;

  static constexpr Signatures<1> signatures() { return {{{sbp::split(0)}, sbp::broadcast}}; }
  static Shape<0> shape(const Shape<1>& /*x*/) { return {}; }

  static void forward(const OpContext& context, Shard<D, std::int64_t, Contiguous<0>>& y,
                      const Shard<D, std::int64_t, Contiguous<1>>& x) {
    find_worst_index(y, x);
    context.all_reduce(ReduceOp::max, y, reduces_across);
  }
};

template <class D>
struct Bincount {
  using Vector = Shard<D, std::int64_t, Contiguous<1>>;
  static constexpr std::string_view name = "bincount";
  std::int64_t bins;

  static constexpr Signatures<1> signatures() { return {{{sbp::split(0)}, sbp::partial_sum}}; }
  [[nodiscard]] Shape<1> shape(const Shape<1>& /*x*/) const { return bins; }

  static void forward(const OpContext& /*context*/, Vector& y, const Vector& x) {
    if constexpr (loops_freely<D>) {
      const std::int64_t parts =
          std::clamp<std::int64_t>(x.size() / std::max<std::int64_t>(32 * y.size(), 1 << 15), 1, 64);
      auto counts =
          parts > 1 ? Shard<D, std::int64_t, Contiguous<2>>::empty({parts, y.size()}) : reshaped<2>(y, {1, y.size()});
      zero(counts);
      D::for_each(parts, CountPart{x.data(), x.size(), parts, y.size(), counts.data()}, x.size() / parts);
      if (parts > 1) reduce_elements<ReduceOp::sum>(Identity{}, y.view().unsqueeze(axis_set(0)), counts);
    } else {
      Vector order = Vector::empty(x.shape());
      sort_positions(order, x, 0, false);
      map_elements(CountSorted{{x.data(), order.data(), {order, 0}}}, y, y.positions());
    }
  }
};

template <class D, class T>
struct WeightedBincount {
  using Index = Shard<D, std::int64_t, Contiguous<1>>;
  using Vector = Shard<D, T, Contiguous<1>>;
  static constexpr std::string_view name = "bincount";
  static constexpr bool floating_only = true;
  std::int64_t bins;
  Index saved{};

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    return {{{split(0), split(0)}, partial_sum}, {{broadcast, partial_sum}, partial_sum}};
  }

  [[nodiscard]] Shape<1> shape(const Shape<1>& x, const Shape<1>& weights) const {
    require(x == weights, "bincount: the values are ", x, " but the weights are ", weights);
    return bins;
  }

  void forward(const OpContext& /*context*/, Vector& y, const Index& x, const Vector& weights) {
    zero(y);
    scatter_into<true>(y, weights, x, 0);
    saved = x;
  }

  void backward(const OpContext& /*context*/, const Vector& dy, Index& /*none*/, Vector& dweights) const {
    pick(dweights, dy, 0, saved);
  }
};

template <class X>
std::int64_t bins_for(const X& x, const BincountOptions& options) {
  require(options.minlength >= 0, "bincount: minlength is ", options.minlength, ". Give 0 or more");
  refuse_in_captured_step("bincount");
  if (x.shape().numel() == 0) return options.minlength;
  const std::int64_t largest = FlipSign{}(values_for_shape("bincount", apply(WorstBin<typename X::Device>{}, x))[0]);
  require(largest >= 0, "bincount: a value is ", largest, ". Give 0 or more");
  return std::max(options.minlength, std::min(largest, std::int64_t{1} << 60) + 1);
}

}  // namespace detail

///@{
/// How often each number from 0 up to the largest occurs in the `int64_t` vector `x`, or the sum of its `weights`. For
/// a split `x` the result is a partial sum. The host waits for the largest, and every rank of the world calls it.
template <AnyTensor X>
OpResult<detail::Bincount<typename X::Device>, X> bincount(const X& x, const BincountOptions& options = {}) {
  return apply(detail::Bincount<typename X::Device>{detail::bins_for(x, options)}, x);
}

template <AnyTensor X, AnyTensor W>
OpResult<detail::WeightedBincount<typename X::Device, typename W::Dtype>, X, W> bincount(
    const X& x, const W& weights, const BincountOptions& options = {}) {
  return apply(detail::WeightedBincount<typename X::Device, typename W::Dtype>{detail::bins_for(x, options)}, x,
               weights);
}
///@}

}  // namespace tessera
