#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <tessera/device/loops/unrolled.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/cat.hpp>
#include <tessera/ops/detail/scattering.hpp>
#include <tessera/ops/expand.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/ops/where.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `index_put_`.
struct IndexPutOptions {
  bool accumulate = false;  ///< Add the values, in their order. Otherwise the last for a place wins.
};

namespace detail {

/// Numbers the places of a shard's first `K` axes. One that another rank holds is -2, and one that none does -1.
template <std::size_t K>
struct PlaceInShard {
  const std::int64_t* indices;
  std::int64_t count;
  std::int64_t* places;
  std::array<std::int64_t, K> extents{};
  std::array<Range, K> held{};

  [[gnu::flatten]] TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    std::uint64_t place = 0;
    bool valid = true, inside = true;
    unrolled<K>([&](std::size_t axis) {
      const std::int64_t index = indices[static_cast<std::int64_t>(axis) * count + i];
      const auto at = static_cast<std::uint64_t>(index + (index < 0 ? extents[axis] : 0));
      const auto size = static_cast<std::uint64_t>(held[axis].end - held[axis].begin);
      const std::uint64_t own = at - static_cast<std::uint64_t>(held[axis].begin);
      valid &= at < static_cast<std::uint64_t>(extents[axis]);
      inside &= own < size;
      place = place * size + own;
    });
    places[i] = inside ? static_cast<std::int64_t>(place) : (valid ? -2 : -1);
  }
};

template <int Axes, int K>
constexpr int checked_index_count() {
  static_assert(K <= Axes,
                "index_put_ got more index vectors than the tensor has axes. Give one for each leading axis.");
  return K <= Axes ? K : Axes;
}

/// The indices are [K, n], and the values [n, ...]. To the kernels a shard is a matrix, with a row for each place.
template <class X, int K>
class IndexPut {
  using D = typename X::Device;
  using Indices = Shard<D, std::int64_t, Contiguous<2>>;
  using Places = Shard<D, std::int64_t, Contiguous<1>>;
  using Rows = Shard<D, typename X::Dtype, Contiguous<2>>;
  using RowMajor = Shard<D, typename X::Dtype, Contiguous<X::axes>>;

 public:
  using Values = Shard<D, typename X::Dtype, Contiguous<X::axes - K + 1>>;
  static constexpr std::string_view name = "index_put_";

  explicit IndexPut(bool accumulate) : accumulate_(accumulate) {}

  static constexpr Signatures<3> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<3> list;
    for (int axis = 0; axis < X::axes; ++axis)
      list.add({split(axis), broadcast, axis < K ? broadcast : split(axis - K + 1)}, split(axis));
    return list.add({partial_sum, broadcast, partial_sum}, partial_sum);
  }

  static Shape<Values::axes> values_shape(const Shape<X::axes>& x, std::int64_t count) {
    Dims values{count};
    for (int axis = K; axis < X::axes; ++axis) values.push_back(x[axis]);
    return values.as_shape<Values::axes>();
  }

  static Shape<X::axes> shape(const Shape<X::axes>& x, const Shape<2>& /*indices*/,
                              const Shape<Values::axes>& /*values*/) {
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Indices& indices, const Values& values) {
    if (y.data() != x.data()) copy_into(y, x);
    find_places(indices, x);
    const Rows source = reshaped<2>(values, {places_.size(), row_shape(y)[1]});
    Rows rows = rows_of(y);
    accumulate_ ? scatter_into<true>(rows, source, places_, 0) : scatter_into<false>(rows, source, places_, 0);
    write_back(y, rows);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Indices& /*none*/, Values& dvalues) const {
    const Shape<2> shape{places_.size(), row_shape(dy)[1]};
    Rows taken = dvalues ? reshaped<2>(dvalues, shape) : Rows::empty(shape);
    if (accumulate_) {
      if (dx) dx.share(dy);
      return pick_slices(taken, rows_of(dy), 0, places_.data());
    }
    Rows kept = Rows::empty(row_shape(dy));
    take_back(kept, taken, rows_of(dy), places_, 0);
    if (dx) copy_into(dx, reshaped<X::axes>(kept, dx.shape()));
  }

 private:
  static Shape<2> row_shape(const X& x) {
    Shape<2> shape{1, 1};
    for (int axis = 0; axis < X::axes; ++axis) shape[axis < K ? 0 : 1] *= x.shape()[axis];
    return shape;
  }

  /// In the same memory if the format allows.
  static Rows rows_of(const X& x) {
    if constexpr (is_row_major<typename X::Format>()) {
      return reshaped<2>(x, row_shape(x));
    } else {
      RowMajor copy = RowMajor::empty(x.shape());
      copy_into(copy, x);
      return reshaped<2>(copy, row_shape(x));
    }
  }

  static void write_back(X& x, const Rows& rows) {
    if (x.data() != rows.data()) copy_into(x, reshaped<X::axes>(rows, x.shape()));
  }

  void find_places(const Indices& indices, const X& x) {
    const std::int64_t count = indices.shape()[1];
    places_ = Places::empty({count});
    if (count == 0) return;
    PlaceInShard<K> kernel{indices.data(), count, places_.data()};
    for (int axis = 0; axis < K; ++axis) {
      const auto k = static_cast<std::size_t>(axis);
      kernel.extents[k] = x.global_shape()[axis];
      kernel.held[k] = {x.offset()[axis], x.offset()[axis] + x.shape()[axis]};
    }
    D::for_each(count, kernel);
    if constexpr (!D::asynchronous) {
      auto worst = Shard<D, std::int64_t, Contiguous<0>>::empty({});
      find_worst_index(worst, places_);
      if (FlipSign{}(*worst.data()) != -1) return;
    }
    check_range(indices, x);
  }

  static void check_range(const Indices& indices, const X& x) {
    const DeferredCheck<D, std::int64_t, 2 * K> extremes;
    for (int axis = 0; axis < K; ++axis) {
      const auto k = static_cast<std::size_t>(axis);
      reduce_elements<ReduceOp::min>(Identity{}, extremes[2 * k], indices.view().narrow(0, axis, 1));
      reduce_elements<ReduceOp::max>(Identity{}, extremes[2 * k + 1], indices.view().narrow(0, axis, 1));
    }
    extremes.check([shape = x.global_shape()](const std::int64_t* found) {
      for (int i = 0; i < 2 * K; ++i)
        require(found[i] >= -shape[i / 2] && found[i] < shape[i / 2], name, ": index ", found[i],
                " is out of range for axis ", i / 2, " of ", shape, ". Give ", -shape[i / 2],
                " or more, and less than ", shape[i / 2]);
    });
  }

  bool accumulate_;
  Places places_;
};

}  // namespace detail

/// `x[indices[0], indices[1], ...] = values`, as in `index_put_(x, {rows, columns}, values)`. The indices are `int64_t`
/// vectors of one length n, for the first axes, and negative ones count from the end. `values` broadcasts to n and the
/// remaining axes, or is a number. Each rank writes the places that it holds, so no index may be split.
template <AnyTensor X, AnyTensor I, std::size_t K, class V>
  requires(AnyTensor<V> || Number<V>)
X& index_put_(X& x, const I (&indices)[K],  // NOLINT(modernize-avoid-c-arrays): it counts a braced list.
              const V& values, const IndexPutOptions& options = {}) {
  constexpr bool are_whole = kit::axes_splitting(I::Sbp::value, ~0U) == 0;
  static_assert(are_whole, "index_put_ needs indices that are not split. Call to_global<Broadcast> on them first.");
  if constexpr (!are_whole) {
    return x;
  } else if constexpr (AnyTensor<V>) {
    using Op = detail::IndexPut<ShardOf<X>, detail::checked_index_count<X::axes, K>()>;
    for (const I& index : indices)
      require(index.shape() == indices[0].shape(), "index_put_: the indices are ", indices[0].shape(), " and ",
              index.shape(), ". Give vectors of one length");
    const auto shape = Op::values_shape(x.shape(), indices[0].shape()[0]);
    const auto wide = detail::broadcast_shape({shape, values.shape()});
    require(wide && *wide == shape, "index_put_: the values ", values.shape(), " do not broadcast to ", shape);
    const auto all = stack<0>(std::vector<I>(indices, indices + K));
    if constexpr (V::axes == Op::Values::axes) {
      if (values.shape() == shape) return apply_(Op(options.accumulate), x, all, detail::unaliased(values, x));
    }
    return apply_(Op(options.accumulate), x, all, expand(values, shape));
  } else {
    return index_put_(x, indices, detail::scalar_like(x, values), options);
  }
}

}  // namespace tessera
