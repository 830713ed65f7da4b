#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <tessera/ops/detail/overlap.hpp>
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
  static constexpr AxisSet halo_axes = first_axes(F::axes) & ~first_axes(std::max(first_axis, 0));

  Pad(const std::array<std::int64_t, Count>& amounts, const PadOptions& options)
      : amounts_(amounts), mode_(options.mode), value_(scalar_as<T>(name, options.value)) {
    require(mode_ == PadMode::constant || options.value == 0, "pad: the value is ", options.value,
            ", but only PadMode::constant takes one");
    require(mode_ == PadMode::constant || padded <= most_resampled, "pad: ", padded,
            " axes are too many to reflect or replicate. Pad at most 3 at a time");
  }

  static constexpr Signatures<1> signatures() { return linear_signatures(F::axes); }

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
    const Shape<F::axes> whole = x.global_shape();
    if (mode_ != PadMode::constant) {
      Dims periods = Dims::filled(F::axes, 0);
      for (int axis = first_axis; axis < F::axes; ++axis)
        periods[axis] = mode_ == PadMode::circular ? kept(whole[axis], axis) : 0;
      const auto add_tap = [&](Taps<TapWeight<T>>& taps, int axis, std::int64_t output) {
        taps.add(source(output - before(axis), whole[axis] - 1), 1);
      };
      return resampling_.forward(name, y, x, add_tap, periods);
    }
    halo_ = Halo(name, y, x, halo_axes, [&](int axis, Range outputs) {
      return Range{std::max<std::int64_t>(outputs.begin - before(axis), 0),
                   std::min(outputs.end - before(axis), whole[axis])};
    });
    map_elements(Constant<Wide<T>>{context.is_first_summand() ? value_ : Wide<T>{}}, y);
    const X window = halo_.around(x);
    copy_overlap(*array_ptr_of(y), *array_ptr_of(window), corner_in(y));
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    if (mode_ != PadMode::constant) return resampling_.backward(dy, dx);
    halo_.backward(dx, [&](X& dwindow) { pad_or_crop(dwindow, dy, negated(corner_in(dy))); });
  }

 private:
  [[nodiscard]] std::int64_t before(int axis) const {
    return amounts_[2 * static_cast<std::size_t>(F::axes - 1 - axis)];
  }
  [[nodiscard]] std::int64_t after(int axis) const {
    return amounts_[2 * static_cast<std::size_t>(F::axes - 1 - axis) + 1];
  }

  /// The index that `i` reads, along an axis that ends at `last`. `Resampling` closes a circle.
  [[nodiscard]] std::int64_t source(std::int64_t i, std::int64_t last) const {
    if (mode_ == PadMode::circular) return i;
    return mode_ == PadMode::reflect ? last - std::abs(last - std::abs(i)) : std::clamp<std::int64_t>(i, 0, last);
  }

  /// How many of the operand's `extent` elements are not cropped.
  [[nodiscard]] std::int64_t kept(std::int64_t extent, int axis) const {
    return extent + std::min<std::int64_t>(before(axis), 0) + std::min<std::int64_t>(after(axis), 0);
  }

  /// Where the window of the operand starts within the shard `y`.
  [[nodiscard]] Dims corner_in(const X& y) const {
    Dims corner = Dims::filled(F::axes, 0);
    for (int axis = first_axis; axis < F::axes; ++axis)
      corner[axis] = halo_.range(axis).begin + before(axis) - y.offset()[axis];
    return corner;
  }

  std::array<std::int64_t, Count> amounts_;
  PadMode mode_;
  Wide<T> value_;
  Halo halo_;
  Resampling<X, std::min({padded, most_resampled, F::axes})> resampling_;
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
