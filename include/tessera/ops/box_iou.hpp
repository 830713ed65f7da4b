#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include <tessera/op/deferred_check.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Two boxes, each x1, y1, x2, y2.
template <class T>
struct BoxPair {
  using W = Wide<T>;
  const T* own;
  const T* other;

  TESSERA_HOST_DEVICE static W side(const T* box, std::int64_t axis) { return widen(box[axis + 2]) - widen(box[axis]); }

  /// Negative if there is a gap.
  [[nodiscard]] TESSERA_HOST_DEVICE W overlap(std::int64_t axis) const {
    const W from = widen(own[axis] > other[axis] ? own[axis] : other[axis]);
    return widen(own[axis + 2] < other[axis + 2] ? own[axis + 2] : other[axis + 2]) - from;
  }

  [[nodiscard]] TESSERA_HOST_DEVICE W intersection() const {
    return overlap(0) < 0 || overlap(1) < 0 ? 0 : overlap(0) * overlap(1);
  }

  [[nodiscard]] TESSERA_HOST_DEVICE W areas() const {
    return side(own, 0) * side(own, 1) + side(other, 0) * side(other, 1);
  }

  [[nodiscard]] TESSERA_HOST_DEVICE W iou() const { return intersection() / (areas() - intersection()); }

  /// The derivative of `iou` by a coordinate of `own`. Edges that coincide share that of the intersection.
  [[nodiscard]] TESSERA_HOST_DEVICE W slope(std::int64_t coordinate) const {
    const W outward = coordinate < 2 ? -1 : 1;
    const std::int64_t across = 1 - coordinate % 2;
    const W beyond = outward * (widen(own[coordinate]) - widen(other[coordinate]));
    const W share = overlap(0) < 0 || overlap(1) < 0 || beyond > 0 ? 0 : (beyond == 0 ? W{0.5} : 1);
    const W both = areas() - intersection();
    return outward * (share * overlap(across) * areas() - side(own, across) * intersection()) / (both * both);
  }
};

/// Both kernels take the offsets of two boxes.
template <class T>
struct IouOf {
  BoxPair<T> firsts;
  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t i, std::int64_t j) const {
    return BoxPair<T>{firsts.own + i, firsts.other + j}.iou();
  }
};

template <class T>
struct IouGradient {
  BoxPair<T> firsts;
  TESSERA_HOST_DEVICE Wide<T> operator()(Wide<T> dy, std::int64_t i, std::int64_t j, std::int64_t coordinate) const {
    return dy * BoxPair<T>{firsts.own + i, firsts.other + j}.slope(coordinate);
  }
};

inline void check_corners(std::string_view op, const Shape<2>& boxes) {
  require(boxes[1] == 4, op, ": the boxes are ", boxes, ". Give [K, 4]: x1, y1, x2, y2");
}

struct RowIfNotFinite {
  static constexpr std::int64_t none = Combine<ReduceOp::min, std::int64_t>::identity;
  TESSERA_HOST_DEVICE std::int64_t operator()(double coordinate, std::int64_t row) const {
    return std::isfinite(coordinate) ? none : row;
  }
};

template <class D, class T>
class BoxIou {
  using X = Shard<D, T, Contiguous<2>>;

 public:
  static constexpr std::string_view name = "box_iou";
  static constexpr bool floating_only = true;

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast;
    return {{{split(0), broadcast}, split(0)}, {{broadcast, split(0)}, split(1)}};
  }

  [[nodiscard]] Shape<2> shape(const Shape<2>& a, const Shape<2>& b) const {
    check_corners(name, a);
    check_corners(name, b);
    return {a[0], b[0]};
  }

  void forward(const OpContext& /*context*/, X& y, const X& a, const X& b) {
    check_finite(a);
    check_finite(b);
    map_elements(IouOf<T>{{a.data(), b.data()}}, y, offsets<D>(y.shape(), {4, 0}), offsets<D>(y.shape(), {0, 4}));
    a_ = a;
    b_ = b;
  }

  void backward(const OpContext& /*context*/, const X& dy, X& da, X& db) const {
    if (da) gradient(dy.view(), a_, b_, da);
    if (db) gradient(dy.view().transpose(0, 1), b_, a_, db);
  }

 private:
  static void check_finite(const X& boxes) {
    const DeferredCheck<D, std::int64_t> found;
    reduce_elements<ReduceOp::min>(RowIfNotFinite{}, found[0], boxes, boxes.positions(axis_set(0)));
    found.check([shape = boxes.global_shape()](const std::int64_t* box) {
      require(*box == RowIfNotFinite::none, "box_iou: box ", *box, " of ", shape,
              " has a NaN or an infinity. Give finite coordinates");
    });
  }

  /// Sums [own, other, 4] over the other boxes.
  static void gradient(const Strided<D, const T*>& dy, const X& own, const X& other, X& out) {
    const Dims all{dy.dims()[0], dy.dims()[1], 4};
    reduce_elements<ReduceOp::sum>(IouGradient<T>{{own.data(), other.data()}}, out.view().unsqueeze(axis_set(1)),
                                   dy.unsqueeze(axis_set(2)), offsets<D>(all, {4, 0, 0}), offsets<D>(all, {0, 4, 0}),
                                   offsets<D>(all, {0, 0, 1}));
  }

  X a_;
  X b_;
};

template <class X>
using BoxIouFor = BoxIou<typename X::Device, typename X::Dtype>;

}  // namespace detail

/// The intersection over union of each of `a` [N, 4] with each of `b` [M, 4]; returns [N, M]. A box is x1, y1, x2, y2.
/// As in torchvision, two boxes without area give NaN.
template <AnyTensor A, AnyTensor B>
OpResult<detail::BoxIouFor<A>, A, B> box_iou(const A& a, const B& b) {
  return apply(detail::BoxIouFor<A>{}, a, b);
}

}  // namespace tessera
