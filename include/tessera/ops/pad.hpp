#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <tessera/ops/detail/resample.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// Before 1 2 3, `reflect` puts 3 2, `replicate` 1 1 and `circular` 2 3. Those take at most three axes.
enum class PadMode : std::uint8_t { constant, reflect, replicate, circular };

/// For `pad`.
struct PadOptions {
  PadMode mode = PadMode::constant;  ///< Where the new elements come from.
  double value = 0;                  ///< Of the new elements, for `constant` only.
};

namespace detail {

template <class D, class T, class F, std::size_t Count>
class Pad {
  static_assert(Count % 2 == 0 && Count <= 2 * F::axes,
                "pad takes two amounts for each axis, from the last axis back. Give pairs, at most one an axis.");
  using X = Shard<D, T, F>;
  static constexpr int padded = Count / 2;
  static constexpr int first_axis = F::axes - padded;
  static constexpr int most_resampled = 3;

 public:
  static constexpr std::string_view name = "pad";

  Pad(const std::array<std::int64_t, Count>& amounts, const PadOptions& options)
      : amounts_(amounts), mode_(options.mode), value_(scalar_as<T>(name, options.value)) {
    require(mode_ == PadMode::constant || options.value == 0, "pad: the value is ", options.value,
            ", but only PadMode::constant takes one");
    require(mode_ == PadMode::constant || padded <= most_resampled, "pad: ", padded,
            " axes are too many to reflect or replicate. Pad at most 3 at a time");
  }

  static constexpr Signatures<1> signatures() { return linear_signatures(first_axis); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const {
    Shape<F::axes> y = x;
    for (int axis = first_axis; axis < F::axes; ++axis) {
      const std::int64_t most = std::max(before(axis), after(axis));
      const bool sane = std::min(before(axis), after(axis)) >= -x[axis] && most <= std::int64_t{1} << 59;
      if (!sane || kept(x[axis], axis) < (mode_ == PadMode::constant ? 0 : 1))
        fail("pad: ", before(axis), " and ", after(axis), " do not fit axis ", axis, " of ", x,
             ". Crop no more than it has, and leave something to reflect or replicate");
      require(mode_ != PadMode::reflect || most < x[axis], "pad: axis ", axis, " of ", x, " is too short to reflect ",
              most, " elements. Give at most ", x[axis] - 1);
      require(mode_ != PadMode::circular || most <= kept(x[axis], axis), "pad: axis ", axis, " of ", x,
              " is too short to wrap ", most, " elements around. Give at most ", kept(x[axis], axis));
      y[axis] += before(axis) + after(axis);
    }
    return y;
  }

  void forward(const OpContext& context, X& y, const X& x) {
    if (mode_ == PadMode::constant) {
      map_elements(Constant<Wide<T>>{context.is_first_summand() ? value_ : Wide<T>{}}, y);
      return copy_into(common(y, x.shape(), 1), common(x, x.shape(), -1));
    }
    for (int axis = first_axis; axis < F::axes; ++axis) {
      Taps<TapWeight<T>>& taps = resampling_.taps[static_cast<std::size_t>(axis - first_axis)];
      const std::int64_t last = x.shape()[axis] - 1;
      for (std::int64_t i = -before(axis); i <= last + after(axis); ++i) {
        taps.add(source(i, last, kept(last + 1, axis)), 1);
        taps.end_output();
      }
    }
    resampling_.forward(y, x);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    if (mode_ != PadMode::constant) return resampling_.backward(dy, dx);
    zero(dx);
    copy_into(common(dx, dx.shape(), -1), common(dy, dx.shape(), 1));
  }

 private:
  [[nodiscard]] std::int64_t before(int axis) const {
    return amounts_[2 * static_cast<std::size_t>(F::axes - 1 - axis)];
  }
  [[nodiscard]] std::int64_t after(int axis) const {
    return amounts_[2 * static_cast<std::size_t>(F::axes - 1 - axis) + 1];
  }

  /// The index that `i` reads, along an axis that ends at `last`. A circle closes around the `period` that is kept.
  [[nodiscard]] std::int64_t source(std::int64_t i, std::int64_t last, std::int64_t period) const {
    if (mode_ == PadMode::circular) return i < 0 ? i + period : (i > last ? i - period : i);
    return mode_ == PadMode::reflect ? last - std::abs(last - std::abs(i)) : std::clamp<std::int64_t>(i, 0, last);
  }

  /// How many of the operand's `extent` elements are not cropped.
  [[nodiscard]] std::int64_t kept(std::int64_t extent, int axis) const {
    return extent + std::min<std::int64_t>(before(axis), 0) + std::min<std::int64_t>(after(axis), 0);
  }

  /// The elements that an operand of shape `x` and its result have in common: within the result for a `side` of 1, and
  /// within the operand for -1.
  template <class S>
  auto common(S& shard, const Shape<F::axes>& x, int side) const {
    auto window = shard.view();
    for (int axis = first_axis; axis < F::axes; ++axis)
      window = window.narrow(axis, std::max<std::int64_t>(side * before(axis), 0), kept(x[axis], axis));
    return window;
  }

  std::array<std::int64_t, Count> amounts_;
  PadMode mode_;
  Wide<T> value_;
  Resampling<D, T, std::min(padded, most_resampled)> resampling_{first_axis};
};

template <class X, std::size_t Count>
using PadFor = Pad<typename X::Device, typename X::Dtype, typename X::Format, Count>;

}  // namespace detail

/// Pads the last axes of `x`. As in PyTorch, the amounts start at the last axis, `{left, right, top, bottom}`, and
/// negative ones crop.
template <AnyTensor X, std::size_t Count>
OpResult<detail::PadFor<X, Count>, X> pad(
    const X& x, const std::int64_t (&amounts)[Count],  // NOLINT(modernize-avoid-c-arrays): it counts a braced list.
    const PadOptions& options = {}) {
  return apply(detail::PadFor<X, Count>(std::to_array(amounts), options), x);
}

}  // namespace tessera
