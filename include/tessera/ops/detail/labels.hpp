#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/core/on_demand.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/detail/cross_entropy_kernels.hpp>
#include <tessera/ops/reduction.hpp>
#include <tessera/tensor/op.hpp>

// What the losses of scores [N, C, ...], labels [N, ...] and class weights [C] share.

namespace tessera::detail {

template <Reduction R>
constexpr void check_label_reduction() {
  static_assert(R != Reduction::batchmean,
                "A loss on labels has no batchmean. Use Reduction::mean, which is over samples.");
}

/// With split classes each rank adds up the terms of its own.
template <Reduction R>
constexpr Signatures<3> label_signatures(int axes) {
  check_label_reduction<R>();
  Signatures<3> list;
  for (int axis = 0; axis < axes; ++axis) {
    const AxisSbp labels = axis == 1 ? sbp::broadcast : sbp::split(axis == 0 ? 0 : axis - 1);
    list.add({sbp::split(axis), labels, sbp::broadcast}, R == Reduction::none && axis != 1 ? labels : sbp::partial_sum);
  }
  return list;
}

template <class... Weight>
void check_class_weights([[maybe_unused]] std::string_view op, [[maybe_unused]] std::string_view scores,
                         [[maybe_unused]] const Dims& x, const Weight&... weight) {
  (require(weight[0] == x[1], op, ": ", scores, " ", x, " need ", x[1], " class weights, not ", weight), ...);
}

template <class... Weight>
void check_label_shapes(std::string_view op, std::string_view scores, const Dims& x, const Dims& labels,
                        const Weight&... weight) {
  Dims samples;
  for (int axis = 0; axis < x.size(); ++axis)
    if (axis != 1) samples.push_back(x[axis]);
  require(labels == samples, op, ": ", scores, " ", x, " need labels ", samples, ", not ", labels);
  check_class_weights(op, scores, x, weight...);
}

template <class = OnDemand>
void check_smoothing(double smoothing) {
  require(smoothing >= 0 && smoothing <= 1, "cross_entropy: label_smoothing is ", smoothing, ". Give 0 to 1");
}

/// `op` must be a static text.
template <class Labels>
void check_labels(std::string_view op, const Labels& labels, std::int64_t classes, std::int64_t ignored) {
  const PositionIfBadLabel find{classes, ignored};
  const DeferredCheck<typename Labels::Device, std::int64_t, 2> found;
  reduce_elements<ReduceOp::min>(find, found[0], labels, labels.positions());
  reduce_elements<ReduceOp::sum>(LabelAt{}, found[1], labels, labels.positions(), found[0]);
  found.check([op, find](const std::int64_t* bad) {
    require(bad[0] == PositionIfBadLabel::none, op, ": label ", bad[1], " at position ", bad[0],
            " is out of range for ", find.classes, " classes. Use 0 to ", find.classes - 1, ", or the ignore_index ",
            find.ignored);
  });
}

}  // namespace tessera::detail
