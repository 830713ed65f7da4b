#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/device/group_norm.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `group_norm` and `instance_norm`.
struct GroupNormOptions {
  double eps = 1e-5;  ///< Added to the variance.
};

namespace detail {

/// The gradients of a channel's weight and bias, from the terms that each sample has left.
template <class T>
struct SumPlaneTerms {
  NormedGroups<T> norm;
  T* dweight;
  T* dbias;

  TESSERA_HOST_DEVICE void operator()(std::int64_t channel) const {
    double for_bias = 0;
    double for_weight = 0;
    for (std::int64_t plane = channel; plane < norm.shape.planes(); plane += norm.shape.channels()) {
      for_bias += norm.first[plane];
      for_weight += norm.second[plane];
    }
    if (dweight != nullptr) dweight[channel] = convert<T>(for_weight);
    if (dbias != nullptr) dbias[channel] = convert<T>(for_bias);
  }
};

/// Samples and groups are independent. Ranks that split the pixels exchange three numbers a group forward, and two
/// backward. `Affine` is the weight and the bias, or nothing.
template <bool Instance, class D, class T, class F, class... Affine>
class GroupNormOp {
  static_assert(Instance || F::axes >= 2, "group_norm needs at least the axes [N, C]. Use unsqueeze first.");
  using X = Shard<D, T, F>;
  template <class U>
  using Table = Shard<D, U, Contiguous<2>>;
  static constexpr std::size_t arity = 1 + sizeof...(Affine);

 public:
  static constexpr std::string_view name = Instance ? "instance_norm" : "group_norm";
  static constexpr bool floating_only = true;
  static constexpr int grouped_axis = 1;
  static constexpr AxisSet gathers_across = first_axes(F::axes) & ~first_axes(2);

  /// `groups` counts only without `Instance`.
  GroupNormOp(std::int64_t groups, const GroupNormOptions& options) : groups_(groups), eps_(options.eps) {
    require(groups >= 1, name, ": there are ", groups, " groups. Give 1 or more");
    require(options.eps >= 0, name, ": eps is ", options.eps, ". Give 0 or more");
  }

  static constexpr Signatures<arity> signatures() {
    Signatures<3> list;
    for (int axis = 0; axis < F::axes; ++axis) {
      const AxisSbp per_channel = axis == 1 ? sbp::split(0) : sbp::broadcast;
      list.add({sbp::split(axis), per_channel, per_channel}, sbp::split(axis));
    }
    return first_operands<arity>(list);
  }

  [[nodiscard]] std::int64_t groups(std::int64_t channels) const { return Instance ? channels : groups_; }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x, const Shape<Affine::axes>&... affine) const {
    require(x[1] > 0 && x[1] % groups(x[1]) == 0, name, ": the ", x[1], " channels of ", x, " do not form ",
            groups(x[1]), " equal groups. Give a number that divides them");
    require(!Instance || pixels(x) != 1, name, ": each channel of ", x,
            " has one value, which has no variance. Give larger images, or use group_norm");
    (require(affine[0] == x[1], name, ": the input ", x, " has ", x[1], " channels, but a weight or bias is ", affine),
     ...);
    return x;
  }

  void forward(const OpContext& context, X& y, const X& x, const Affine&... affine) {
    const std::int64_t width = x.global_shape()[1] / groups(x.global_shape()[1]);
    shape_ = {x.shape()[0], x.shape()[1] / width, width, pixels(x.shape()), std::same_as<F, ChannelsLast<F::axes>>};
    x_ = x;
    BiasShard<D, T> bias;
    ((weight_ ? bias = affine : weight_ = affine), ...);
    statistics_ = Table<double>::empty({2, shape_.all_groups()});
    maps_ = Table<Wide<T>>::empty({3, shape_.planes()});
    auto sums = Table<double>::empty({2, shape_.planes()});
    auto moments = Table<double>::empty({shape_.all_groups(), 3});
    GroupForward<T> norm{normed(sums),  data_or_null<T>(bias), eps_,    moments.data(), moments.data(), 1,
                         row(maps_, 1), row(maps_, 2),         y.data()};
    const bool alone = context.ranks_splitting(gathers_across) == 1;
    if (!alone && shape_.planes() > 0) GroupNorm<D>::template forward<T>(norm, {true, false});
    const auto all = context.all_gather(moments, gathers_across);
    norm.all_moments = all.data();
    norm.ranks = all.shape()[0];
    if (shape_.planes() > 0) GroupNorm<D>::template forward<T>(norm, {alone, true});
  }

  void backward(const OpContext& context, const X& dy, X& dx, Affine&... daffine) {
    auto terms = Table<double>::empty({2, shape_.planes()});
    auto sums = Table<double>::empty({shape_.all_groups(), 2});
    auto maps = Table<Wide<T>>::empty({4, shape_.planes()});
    const auto count = static_cast<double>(shape_.width * pixels(dy.global_shape()));
    const GroupBackward<T> norm{normed(terms), dy.data(),    count > 0 ? 1 / count : 0,
                                sums.data(),   row(maps, 0), row(maps, 1),
                                row(maps, 2),  row(maps, 3), data_or_null<T>(dx)};
    const bool exchanges = dx && context.ranks_splitting(gathers_across) > 1;
    if (shape_.planes() > 0) GroupNorm<D>::template backward<T>(norm, {true, dx && !exchanges});
    if (exchanges) context.all_reduce(ReduceOp::sum, sums, gathers_across);
    if (exchanges && shape_.planes() > 0) GroupNorm<D>::template backward<T>(norm, {false, true});
    if constexpr (arity > 1)
      D::for_each(shape_.channels(), SumPlaneTerms<T>{norm, data_or_null<T>(daffine)...}, shape_.samples);
  }

 private:
  static std::int64_t pixels(const Shape<F::axes>& x) {
    std::int64_t count = 1;
    for (int axis = 2; axis < F::axes; ++axis) count *= x[axis];
    return count;
  }

  template <class U>
  static U* row(Table<U>& table, std::int64_t index) {
    return table.data() + index * table.shape()[1];
  }

  NormedGroups<T> normed(Table<double>& sums) {
    return {
        shape_,       x_.data(),   data_or_null<T>(weight_), row(statistics_, 0), row(statistics_, 1), row(maps_, 0),
        row(sums, 0), row(sums, 1)};
  }

  std::int64_t groups_;
  double eps_;
  GroupShape shape_;
  X x_;
  BiasShard<D, T> weight_;
  Table<double> statistics_;
  Table<Wide<T>> maps_;  ///< Each plane's center, scale and shift.
};

template <bool Instance, class X, class... Affine>
using GroupNormFor = GroupNormOp<Instance, typename X::Device, typename X::Dtype,
                                 typename UsualFormat<typename X::Format>::Type, BiasFor<X, Affine>...>;

template <bool Instance, class X, class... Affine>
using GroupNormResult = WithFormat<OpResult<GroupNormFor<Instance, X, Affine...>, X, Affine...>, typename X::Format>;

template <bool Instance, class X, class... Affine>
GroupNormResult<Instance, X, Affine...> normalize_groups(std::int64_t groups, const GroupNormOptions& options,
                                                         const X& x, const Affine&... affine) {
  static_assert(!Instance || X::axes >= 3, "instance_norm needs [N, C] and a spatial axis. Use unsqueeze first.");
  return in_format<typename X::Format>(apply(GroupNormFor<Instance, X, Affine...>(groups, options), x, affine...));
}

}  // namespace detail

///@{
/// Cuts the channels of each sample of `x` [N, C, ...] into `groups`, and gives each group mean 0 and variance 1. Then
/// it multiplies by `weight` [C] and adds `bias` [C]. A split of the channels keeps whole groups.
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::GroupNormResult<false, X, W, B> group_norm(const X& x, std::int64_t groups, const W& weight, const B& bias,
                                                   const GroupNormOptions& options = {}) {
  return detail::normalize_groups<false>(groups, options, x, weight, bias);
}

template <AnyTensor X>
detail::GroupNormResult<false, X> group_norm(const X& x, std::int64_t groups, const GroupNormOptions& options = {}) {
  return detail::normalize_groups<false>(groups, options, x);
}
///@}

///@{
/// `group_norm` with a group for each channel.
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::GroupNormResult<true, X, W, B> instance_norm(const X& x, const W& weight, const B& bias,
                                                     const GroupNormOptions& options = {}) {
  return detail::normalize_groups<true>(1, options, x, weight, bias);
}

template <AnyTensor X>
detail::GroupNormResult<true, X> instance_norm(const X& x, const GroupNormOptions& options = {}) {
  return detail::normalize_groups<true>(1, options, x);
}
///@}

}  // namespace tessera
