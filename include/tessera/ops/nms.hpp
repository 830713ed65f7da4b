#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <tessera/core/step_watch.hpp>
#include <tessera/ops/box_iou.hpp>
#include <tessera/ops/detail/host_values.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

// The size of the result depends on the values, which no shape rule can tell, and each step depends on the one before.
// So this is host code over whole tensors, not an op.

namespace tessera {
namespace detail {

/// Boxes of different `classes` leave each other alone. If there are none, all are of one class.
template <class T, class Score>
std::vector<std::int64_t> suppress(std::string_view op, const std::vector<T>& boxes, const std::vector<Score>& scores,
                                   const std::vector<std::int64_t>& classes, double threshold) {
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const std::span<const T> box(&boxes[4 * i], 4);
    if (std::isnan(widen(scores[i])) ||
        !std::all_of(box.begin(), box.end(), [](T x) { return std::isfinite(widen(x)); }))
      fail(op, ": box ", i, " is ", list_text(std::vector<double>(box.begin(), box.end())), " with score ",
           widen(scores[i]), ". Give finite coordinates, and a score that is a number");
  }
  const auto class_of = [&](std::size_t i) { return classes.empty() ? 0 : classes[i]; };
  const auto better = [&](std::size_t a, std::size_t b) {
    return scores[a] == scores[b] ? a < b : scores[a] > scores[b];
  };
  std::vector<std::size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return class_of(a) == class_of(b) ? better(a, b) : class_of(a) < class_of(b);
  });

  std::vector<std::size_t> kept;
  std::ptrdiff_t first_of_class = 0;
  for (const std::size_t i : order) {
    if (!kept.empty() && class_of(kept.back()) != class_of(i)) first_of_class = std::ssize(kept);
    const auto covers = [&](std::size_t j) { return BoxPair<T>{&boxes[4 * j], &boxes[4 * i]}.iou() > threshold; };
    if (std::none_of(kept.begin() + first_of_class, kept.end(), covers)) kept.push_back(i);
  }
  if (first_of_class > 0) std::sort(kept.begin(), kept.end(), better);
  return {kept.begin(), kept.end()};
}

template <class X>
std::vector<typename X::Dtype> all_values(std::string_view op, const X& x) {
  if constexpr (is_whole(sbp_of<X>)) {
    check_readable(op, array_of(x));
    return to_vector(x);
  } else {
    return all_values(op, to_global<Replicated<sbp_of<X>.mesh_axes>>(detach(x)));
  }
}

template <class Boxes, class Scores, class... Classes>
WholeIndex<Boxes> kept_boxes(std::string_view op, double iou_threshold, const Boxes& boxes, const Scores& scores,
                             const Classes&... classes) {
  static_assert(Boxes::axes == 2 && Scores::axes == 1 && is_float_tensor<Boxes> && is_float_tensor<Scores> &&
                    LocalTensor<Boxes> == LocalTensor<Scores>,
                "nms takes floating-point boxes [K, 4] and scores [K], both Local or both global. Convert them first.");
  refuse_in_captured_step(op);
  check_corners(op, boxes.shape());
  require(scores.shape()[0] == boxes.shape()[0], op, ": the boxes are ", boxes.shape(), " but the scores are ",
          scores.shape());
  (require(classes.shape()[0] == boxes.shape()[0], op, ": the boxes are ", boxes.shape(), " but the classes are ",
           classes.shape()),
   ...);
  require(iou_threshold >= 0 && iou_threshold <= 1, op, ": iou_threshold is ", iou_threshold, ". Give 0 to 1");
  const auto corners = all_values(op, boxes);
  const auto ratings = all_values(op, scores);
  std::vector<std::int64_t> groups;
  ((groups = all_values(op, classes)), ...);
  const std::vector<std::int64_t> kept = suppress(op, corners, ratings, groups, iou_threshold);
  return uploaded<WholeIndex<Boxes>>(
      {{std::ssize(kept)}, array_of(boxes).distribution().mesh, sbp_of<WholeIndex<Boxes>>}, kept);
}

}  // namespace detail

/// Non-maximum suppression: goes through `boxes` [K, 4] by falling `scores` [K], the first of equals first, and keeps
/// each whose IoU with all those kept is at most `iou_threshold`. Returns their indices in that order, `Local` for
/// `Local` operands and otherwise `Broadcast`. Only the ranks of the placement may call it.
template <AnyTensor Boxes, AnyTensor Scores>
detail::WholeIndex<Boxes> nms(const Boxes& boxes, const Scores& scores, double iou_threshold) {
  return detail::kept_boxes("nms", iou_threshold, boxes, scores);
}

/// `nms` among the boxes of each class, which the `int64_t` vector `classes` [K] gives. The indices of all that are
/// kept come by falling score.
template <AnyTensor Boxes, AnyTensor Scores, AnyTensor Classes>
detail::WholeIndex<Boxes> batched_nms(const Boxes& boxes, const Scores& scores, const Classes& classes,
                                      double iou_threshold) {
  constexpr bool fits = Classes::axes == 1 && std::is_same_v<typename Classes::Dtype, std::int64_t> &&
                        LocalTensor<Boxes> == LocalTensor<Classes>;
  static_assert(fits, "batched_nms takes int64_t classes [K], Local only if the boxes are. Convert them first.");
  if constexpr (fits) {
    return detail::kept_boxes("batched_nms", iou_threshold, boxes, scores, classes);
  } else {
    __builtin_unreachable();
  }
}

}  // namespace tessera
