#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/roll.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Along a split axis each rank keeps what it holds of the slice, so nothing is sent and the shards may be uneven.
template <class D, class T, class F, int Axis>
class Slice {
  using X = Shard<D, T, F>;

 public:
  static constexpr std::string_view name = "slice";
  static constexpr int shifted_axis = Axis;

  Slice(std::int64_t extent, std::int64_t start, std::int64_t stop, std::int64_t step)
      : start_(bound(start, extent)), stop_(std::max(start_, bound(stop, extent))), step_(std::min(step, extent + 1)) {
    require(step > 0, "slice: the step is ", step, ". Give 1 or more, or a negative one to go backward");
  }

  /// The elements of a slice with a negative `step`, in rising order.
  static Slice reverse_of(std::int64_t extent, std::int64_t start, std::int64_t stop, std::int64_t step) {
    const auto past = [&](std::int64_t index) {
      return std::clamp<std::int64_t>(index < 0 ? index + extent : index, -1, extent - 1) + 1;
    };
    const std::int64_t gap = -std::max(step, -extent - 1), end = past(start), span = end - past(stop);
    return Slice(extent, span > 0 ? end - 1 - (span - 1) / gap * gap : end, end, gap);
  }

  static constexpr Signatures<1> signatures() { return linear_signatures(F::axes); }

  [[nodiscard]] Shape<F::axes> shape(Shape<F::axes> x) const {
    x[Axis] = result_boundary(stop_);
    return x;
  }

  /// How many indices of the slice lie before `boundary`.
  [[nodiscard]] std::int64_t result_boundary(std::int64_t boundary) const {
    return ceil_div(std::clamp(boundary, start_, stop_) - start_, step_);
  }

  void forward(const OpContext& /*context*/, X& y, const X& x) const { copy_into(y, window(x, y)); }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    zero(dx);
    copy_into(window(dx, dy), dy);
  }

 private:
  static std::int64_t bound(std::int64_t index, std::int64_t extent) {
    return std::clamp<std::int64_t>(index < 0 ? index + extent : index, 0, extent);
  }

  template <class Whole>
  auto window(Whole& whole, const X& part) const {
    const std::int64_t first = start_ + part.offset()[Axis] * step_ - whole.offset()[Axis];
    return whole.view().narrow(Axis, first, part.shape()[Axis], step_);
  }

  std::int64_t start_;
  std::int64_t stop_;
  std::int64_t step_;
};

}  // namespace detail

/// A copy of `start:stop:step` along `Axis`, as in Python: negative bounds count from the end, and bounds past an end
/// stop there. With a negative `step`, a `stop` below minus the extent goes back as far as the first element.
template <int Axis, AnyTensor X>
X slice(const X& x, std::int64_t start, std::int64_t stop = std::numeric_limits<std::int64_t>::max(),
        std::int64_t step = 1) {
  constexpr int axis = kit::axis_of<Axis, X::axes>;
  using Op = detail::Slice<typename X::Device, typename X::Dtype, typename X::Format, axis>;
  const std::int64_t extent = x.shape()[axis];
  if (step >= 0) return apply(Op(extent, start, stop, step), x);
  return flip<axis>(apply(Op::reverse_of(extent, start, stop, step), x));
}

}  // namespace tessera
