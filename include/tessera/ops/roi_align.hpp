#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include <tessera/device/roi_align.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// As in torchvision.
struct RoiAlignOptions {
  /// The bins of a box: height, then width.
  PerAxis<2> output_size = 7;
  /// From the boxes' coordinates to the features'.
  double spatial_scale = 1;
  /// Samples along each axis of a bin. With 0 or less, as many as the bin is pixels long.
  std::int64_t sampling_ratio = -1;
  /// Put pixel centres at half-integer coordinates. Without it, a box is also at least one pixel each way.
  bool aligned = false;
};

namespace detail {

template <class W, class Coordinate>
struct NumberIfUnsound {
  RoiAlignShape shape;
  const Coordinate* boxes;

  TESSERA_HOST_DEVICE double operator()(std::int64_t number) const {
    return static_cast<double>(RoiBox<W>::at(boxes, number).is_sound(shape) ? shape.boxes : number);
  }
};

/// Puts after `found[0]` the fields of the box that it numbers, if there is one.
template <class Coordinate>
struct CopyFoundBox {
  const Coordinate* boxes;
  std::int64_t count;
  double* found;

  TESSERA_HOST_DEVICE void operator()(std::int64_t field) const {
    const bool is_box = found[0] < static_cast<double>(count);
    found[1 + field] = is_box ? convert<double>(boxes[5 * static_cast<std::int64_t>(found[0]) + field]) : 0;
  }
};

template <class D, class T, bool Last, class Coordinate>
class RoiAlignOp {
  using W = Wide<T>;
  using X = Shard<D, T, std::conditional_t<Last, ChannelsLast<4>, Contiguous<4>>>;
  using Boxes = Shard<D, Coordinate, Contiguous<2>>;
  using Plan = typename RoiAlign<D>::template Plan<W>;

 public:
  static constexpr std::string_view name = "roi_align";
  static constexpr bool floating_only = true;

  explicit RoiAlignOp(const RoiAlignOptions& options) : options_(options) {
    require(options.output_size[0] >= 1 && options.output_size[1] >= 1, "roi_align: output_size is ",
            options.output_size, ". Give 1 or more each way");
    require(options.spatial_scale > 0 && std::isfinite(static_cast<W>(options.spatial_scale)),
            "roi_align: spatial_scale is ", options.spatial_scale, ". Give a finite one above 0");
    require(options.sampling_ratio <= 4096, "roi_align: sampling_ratio is ", options.sampling_ratio,
            ". Give at most 4096, or 0 to adapt it to each box");
  }

  /// Split channels come first: where both operands are split, it is the boxes that are gathered.
  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    return {
        {{split(1), broadcast}, split(1)}, {{broadcast, split(0)}, split(0)}, {{partial_sum, broadcast}, partial_sum}};
  }

  [[nodiscard]] Shape<4> shape(const Shape<4>& features, const Shape<2>& boxes) const {
    require(boxes[1] == 5, "roi_align: the boxes are ", boxes, ". Give [K, 5]: image index, x1, y1, x2, y2");
    require(features[2] > 0 && features[3] > 0, "roi_align: the features ", features, " have no pixels to sample");
    const std::int64_t last_exact = std::is_same_v<Coordinate, BFloat16> ? 256 : 2048;
    require(!Narrow<Coordinate> || features[0] <= last_exact + 1, "roi_align: ", dtype_name<Coordinate>(),
            " boxes cannot number ", features[0], " images exactly. Keep the boxes in float");
    return {boxes[0], features[1], options_.output_size[0], options_.output_size[1]};
  }

  void forward(const OpContext& /*context*/, X& y, const X& features, const Boxes& boxes) {
    const Shape<4> x = features.shape();
    const RoiAlignShape shape{x[0],
                              x[2],
                              x[3],
                              x[1],
                              boxes.shape()[0],
                              options_.output_size[0],
                              options_.output_size[1],
                              Last,
                              options_.spatial_scale,
                              options_.sampling_ratio,
                              options_.aligned};
    check_boxes(shape, boxes);
    plan_ = std::make_unique<Plan>(shape, boxes.data());
    RoiAlign<D>::template forward<T>(*plan_, features.data(), y.data());
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dfeatures, Boxes& /*none*/) const {
    RoiAlign<D>::template backward<T>(*plan_, dy.data(), dfeatures.data());
  }

 private:
  static void check_boxes(const RoiAlignShape& shape, const Boxes& boxes) {
    const DeferredCheck<D, double, 6> found;
    const Strided<D, Counter> numbers({shape.boxes}, {Counter{}, {1}});
    reduce_elements<ReduceOp::min>(NumberIfUnsound<W, Coordinate>{shape, boxes.data()}, found[0], numbers);
    D::for_each(5, CopyFoundBox<Coordinate>{boxes.data(), shape.boxes, found[0].raw().first});
    found.check([shape, first = boxes.offset()[0]](const double* numbered) {
      if (numbered[0] >= static_cast<double>(shape.boxes)) return;
      const auto box = RoiBox<W>::at(numbered + 1, 0);
      const std::string which = text("roi_align: box ", first + static_cast<std::int64_t>(numbered[0]), " is ",
                                     list_text(std::span(numbered + 1, 5)));
      require(box.has_image(shape), which, ", but there is no image ", box.image, " among ", shape.images,
              ". Count whole images from 0");
      fail(which, ". Give finite coordinates, within 2^31 once scaled");
    });
  }

  RoiAlignOptions options_;
  std::unique_ptr<Plan> plan_;
};

template <class X, class Boxes>
using RoiAlignFor = RoiAlignOp<typename X::Device, typename X::Dtype,
                               std::is_same_v<typename X::Format, ChannelsLast<4>>, typename Boxes::Dtype>;

template <class X, class Boxes>
using RoiAlignResult = WithFormat<OpResult<RoiAlignFor<X, Boxes>, X, Boxes>, typename X::Format>;

}  // namespace detail

/// Averages each box of `features` [N, C, H, W] into a fixed grid; returns [boxes, C, height, width] in the features'
/// format. A row of `boxes` is an image index, x1, y1, x2, y2, in any float dtype; they get no gradient.
///
/// With split boxes every rank adds its own boxes' gradients, so the gradient of `features` is a partial sum.
template <AnyTensor X, AnyTensor Boxes>
detail::RoiAlignResult<X, Boxes> roi_align(const X& features, const Boxes& boxes, const RoiAlignOptions& options = {}) {
  static_assert(
      kit::axes_splitting(detail::sbp_of<X>, axis_set(0)) == 0,
      "With features split by batch, a box's image index could be global or the rank's own. Call "
      "to_global<Broadcast>(features) for global ones, or to_local on features and boxes for the rank's own.");
  static_assert(detail::is_float_tensor<Boxes>, "roi_align needs floating-point boxes. Use cast<float>(boxes) first.");
  if constexpr (detail::is_float_tensor<Boxes>) {
    return detail::in_format<typename X::Format>(
        apply(detail::RoiAlignFor<X, Boxes>(options), features, detach(boxes)));
  } else {
    return detail::RoiAlignResult<X, Boxes>(detail::VariablePtr());
  }
}

}  // namespace tessera
