#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include <tessera/core/step_watch.hpp>
#include <tessera/ops/box_iou.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

// The size of the result depends on the values, which no shape rule can tell, and each step depends on the one before.
// So this is host code over whole tensors, not an op.

namespace tessera {
namespace detail {

template <class T, class Score>
std::vector<std::int64_t> suppress(const std::vector<T>& boxes, const std::vector<Score>& scores, double threshold) {
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const std::span<const T> box(&boxes[4 * i], 4);
    if (std::isnan(widen(scores[i])) ||
        !std::all_of(box.begin(), box.end(), [](T x) { return std::isfinite(widen(x)); }))
      fail("nms: box ", i, " is ", list_text(std::vector<double>(box.begin(), box.end())), " with score ",
           widen(scores[i]), ". Give finite coordinates, and a score that is a number");
  }
  std::vector<std::size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](std::size_t a, std::size_t b) { return scores[a] == scores[b] ? a < b : scores[a] > scores[b]; });

  std::vector<std::int64_t> kept;
  for (const std::size_t i : order) {
    const auto covers = [&](std::int64_t j) {
      return BoxPair<T>{boxes.data() + 4 * j, &boxes[4 * i]}.iou() > threshold;
    };
    if (std::none_of(kept.begin(), kept.end(), covers)) kept.push_back(static_cast<std::int64_t>(i));
  }
  return kept;
}

template <class X>
using KeptBoxes = Tensor<typename X::Device, std::int64_t, Contiguous<1>, Replicated<sbp_of<X>.mesh_axes>>;

template <class X>
std::vector<typename X::Dtype> all_values(const X& x) {
  if constexpr (is_whole(sbp_of<X>)) {
    check_readable("nms", array_of(x));
    return to_vector(x);
  } else {
    return all_values(to_global<Replicated<sbp_of<X>.mesh_axes>>(detach(x)));
  }
}

}  // namespace detail

/// Non-maximum suppression: goes through `boxes` [K, 4] by falling `scores` [K], the first of equals first, and keeps
/// each whose IoU with all those kept is at most `iou_threshold`. Returns their indices in that order, `Local` for
/// `Local` operands and otherwise `Broadcast`. Only the ranks of the placement may call it.
template <AnyTensor Boxes, AnyTensor Scores>
detail::KeptBoxes<Boxes> nms(const Boxes& boxes, const Scores& scores, double iou_threshold) {
  static_assert(Boxes::axes == 2 && Scores::axes == 1 && detail::is_float_tensor<Boxes> &&
                    detail::is_float_tensor<Scores> && LocalTensor<Boxes> == LocalTensor<Scores>,
                "nms takes floating-point boxes [K, 4] and scores [K], both Local or both global. Convert them first.");
  detail::refuse_in_captured_step("nms");
  detail::check_corners("nms", boxes.shape());
  require(scores.shape()[0] == boxes.shape()[0], "nms: the boxes are ", boxes.shape(), " but the scores are ",
          scores.shape());
  require(iou_threshold >= 0 && iou_threshold <= 1, "nms: iou_threshold is ", iou_threshold, ". Give 0 to 1");
  const auto corners = detail::all_values(boxes);
  const std::vector<std::int64_t> kept = detail::suppress(corners, detail::all_values(scores), iou_threshold);
  if constexpr (LocalTensor<Boxes>) {
    return from_values<detail::KeptBoxes<Boxes>>({kept.size()}, kept);
  } else {
    return from_values<detail::KeptBoxes<Boxes>>(boxes.placement(), {kept.size()}, kept);
  }
}

}  // namespace tessera
