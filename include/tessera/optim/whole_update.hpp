#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/array/jobs.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/optim/rule.hpp>
#include <tessera/optim/update.hpp>

// The update by a rule that looks at a whole parameter. One pass finds each element's direction, the ranks that share
// the parameter measure or transform it together, and a second pass takes the step.

namespace tessera::detail {

/// A 16-bit value counts as its master, as in `UpdateKernel`.
template <class T>
struct MasteredValues {
  T* values;
  Wide<T>* masters;

  [[gnu::always_inline]] TESSERA_HOST_DEVICE Wide<T> operator[](std::int64_t i) const {
    if constexpr (Narrow<T>) {
      return widen(convert<T>(masters[i])) == widen(values[i]) ? masters[i] : widen(values[i]);
    } else {
      return values[i];
    }
  }
};

template <class D, class T, class Rule, std::size_t... State>
struct FindDirections {
  MasteredValues<T> values;
  const T* gradients;
  std::array<Wide<T>*, sizeof...(State)> state;
  KernelFactor<D> factor;
  KernelValue<D, Rule> rule;
  Wide<T>* directions;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto scale = static_cast<Wide<T>>(factor.get());
    directions[i] = D::asynchronous && scale < 0
                        ? Wide<T>{}
                        : rule.get().direction(values[i], scale * widen(gradients[i]), state[State][i]...);
  }
};

struct SquareInDouble {
  TESSERA_HOST_DEVICE double operator()(double value) const { return value * value; }
};

/// Replaces the first of a parameter's two sums of squares with its gain.
template <class Rule>
struct FindGain {
  const Rule* rule;
  std::int64_t rows;
  std::int64_t columns;
  double* squares;

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    squares[0] = rule->gain({rows, columns, std::sqrt(squares[0]), std::sqrt(squares[1])});
  }
};

template <class D, class T, class Rule>
struct FollowDirections {
  MasteredValues<T> values;
  const Wide<T>* directions;
  KernelFactor<D> factor;
  KernelValue<D, Rule> rule;
  KernelValue<D, double> gain;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    if (D::asynchronous && factor.get() < 0) return;
    const Wide<T> value = rule.get()(values[i], static_cast<Wide<T>>(gain.get()) * directions[i]);
    if constexpr (Narrow<T>) values.masters[i] = value;
    values.values[i] = convert<T>(value);
  }
};

/// Gives `Rule::transform` the whole of a direction as a matrix, on every rank that holds a part.
template <class D, class W, class Rule>
void transform_whole(const ArrayPtr& direction) {
  const Distribution& where = direction->distribution();
  const Dims& shape = where.shape;
  if (shape.product() == 0) return;
  const ArrayPtr whole =
      where.mesh ? convert_array(direction, direction->layout.with_sbp({{}, where.sbp.mesh_axes}), "step") : direction;
  const std::int64_t rows = shape.size() > 0 ? shape[0] : 1;
  auto matrix = Shard<D, W, Contiguous<2>>::empty({rows, shape.product() / rows});
  const Dims strides = row_major_strides(shape);
  const Elements& elements = direction->elements();
  elements.copy(shape, {matrix.data(), strides}, {whole->data(), whole->strides});
  Rule::transform(matrix);
  if (direction->count() == 0) return;
  elements.copy(direction->box.shape, {direction->data(), direction->strides},
                {matrix.data() + dot(direction->box.offset, strides), strides});
}

/// The ranks whose shards make up one copy of `values`, or null if this rank has it all.
inline const Group* sharers_of(const Array& values) {
  const Distribution& where = values.distribution();
  const AxisSet split = axes_splitting(where.sbp, ~AxisSet{0});
  return where.mesh && where.mesh->size_along(split) > 1 ? &where.mesh->group(split) : nullptr;
}

/// Updates the shards `which`. They have the same sharers, and all their norms take one all-reduce.
template <class D, class Rule, std::size_t States, std::size_t... State>
void update_together(const ParameterShards<States>& shards, const List<std::size_t>& which, const Rule* rules,
                     std::index_sequence<State...> /*used*/) {
  using Loops = std::conditional_t<HeavyRule<Rule>, Streaming<D>, D>;
  const KernelFactor<D> factor(shards.factor);
  List<const Array*> values;
  List<ArrayPtr> directions;
  for (const std::size_t i : which) {
    const Array& own = *shards.values[i];
    values.push_back(&own);
    directions.push_back(
        make_array(own.elements().wide != nullptr ? own.layout.with(*own.elements().wide) : own.layout));
  }
  const auto mastered = [&]<class T>(T, std::size_t k) {
    return MasteredValues<T>{static_cast<T*>(values[k]->data()),
                             Narrow<T> ? static_cast<Wide<T>*>(shards.states[which[k]]->master->data()) : nullptr};
  };
  run_by_dtype<Loops>(values, [&]<class T>(T dtype, std::size_t k) {
    return Job<FindDirections<D, T, Rule, State...>>{
        values[k]->count(),
        {mastered(dtype, k),
         static_cast<const T*>(shards.gradients[which[k]]->data()),
         {static_cast<Wide<T>*>(shards.states[which[k]]->arrays[State]->data())...},
         factor,
         KernelValue<D, Rule>(rules + which[k]),
         static_cast<Wide<T>*>(directions[k]->data())}};
  });

  const std::int64_t sums = 2 * std::ssize(which);
  const Scratch<D, double> squares(sums);
  List<Job<FindGain<Rule>>> gains;
  for (std::size_t k = 0; k < which.size(); ++k) {
    double* own = squares.data() + 2 * k;
    const auto measure = [&]<class T>(const T* data, double* total) {
      D::template reduce<ReduceOp::sum>({values[k]->count()}, SquareInDouble{}, View<double*>{total, {0}}, 1,
                                        View<const T*>{data, {1}});
    };
    for_each_float_dtype([&]<class T>(T) {
      if (values[k]->elements().dtype != dtype_id<T>) return;
      if constexpr (requires(Shard<D, Wide<T>, Contiguous<2>> matrix) { Rule::transform(matrix); })
        transform_whole<D, Wide<T>, Rule>(directions[k]);
      measure(static_cast<const T*>(values[k]->data()), own);
      measure(static_cast<const Wide<T>*>(directions[k]->data()), own + 1);
    });
    const Dims& shape = values[k]->shape();
    const std::int64_t rows = shape.size() > 0 ? shape[0] : 1;
    gains.push_back({1, {rules + which[k], rows, rows > 0 ? shape.product() / rows : 0, own}});
  }
  if (const Group* sharers = sharers_of(*values[0])) {
    const Segment all{squares.data(), squares.data(), sums};
    communicator_of(*values[0]->distribution().mesh, "step")
        .all_reduce(*sharers, {Collective::all_reduce, "step", &elements_of<D, double>, Dims{sums}}, {&all, 1});
  }
  D::for_each_of(gains);

  run_by_dtype<Loops>(values, [&]<class T>(T dtype, std::size_t k) {
    return Job<FollowDirections<D, T, Rule>>{
        values[k]->count(),
        {mastered(dtype, k), static_cast<const Wide<T>*>(directions[k]->data()), factor,
         KernelValue<D, Rule>(rules + which[k]), KernelValue<D, double>(squares.data() + 2 * k)}};
  });
}

/// Parameters go in batches, which bound the memory of the directions. A host takes those that need no other rank one
/// by one, so that they stay in its cache.
template <class D, class Rule, std::size_t States, std::size_t... State>
  requires WholeTensorRule<Rule>
void run_updates(const typename Rule::Options& options, const ParameterShards<States>& shards,
                 std::index_sequence<State...> used) {
  constexpr std::int64_t batch_elements = std::int64_t{1} << 25;
  if (!D::asynchronous && KernelFactor<D>(shards.factor).get() < 0) return;
  const Scratch<D, Rule> rules(std::ssize(shards.states));
  begin_steps<D>(options, shards, rules.data());
  List<bool> done(shards.values.size());
  for (std::size_t first = 0; first < done.size(); ++first) {
    if (done[first]) continue;
    const Group* sharers = sharers_of(*shards.values[first]);
    std::int64_t room = D::asynchronous || sharers != nullptr ? batch_elements : 0;
    List<std::size_t> batch;
    for (std::size_t i = first; i < done.size() && (i == first || room > 0); ++i) {
      if (done[i] || sharers_of(*shards.values[i]) != sharers) continue;
      done[i] = true;
      batch.push_back(i);
      room -= shards.values[i]->shape().product();
    }
    update_together<D>(shards, batch, rules.data(), used);
  }
}

}  // namespace tessera::detail
