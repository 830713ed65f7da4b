#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Between a deep tensor [..., C r r, H, W] and a wide one [..., C, H r, W r]. Any split stays, at scaled boundaries.
template <class S, bool Widens>
struct PixelShuffle {
  static constexpr std::string_view name = Widens ? "pixel_shuffle" : "pixel_unshuffle";
  std::int64_t factor;

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }

  [[nodiscard]] Shape<S::axes> shape(const Shape<S::axes>& x) const {
    require(factor > 0 && factor < 1 << 15, name, ": the factor is ", factor, ". Give 1 to 32767");
    const std::int64_t area = factor * factor;
    require(Widens ? x[-3] % area == 0 : x[-2] % factor == 0 && x[-1] % factor == 0, name, ": with a factor of ",
            factor, Widens ? ", the channels of " : ", the height and width of ", x, " must be multiples of ",
            Widens ? area : factor);
    Shape<S::axes> y = x;
    for (const int axis : {-3, -2, -1}) {
      const std::int64_t scale = axis == -3 ? area : factor;
      y[axis] = Widens == (axis == -3) ? x[axis] / scale : x[axis];
      require(Widens == (axis == -3) || !__builtin_mul_overflow(x[axis], scale, &y[axis]), name, ": ", x,
              too_many_elements);
    }
    return y;
  }

  void forward(const OpContext& /*context*/, S& y, const S& x) const {
    copy_into(window(y, Widens), window(x, !Widens));
  }
  void backward(const OpContext& /*context*/, const S& dy, S& dx) const {
    copy_into(window(dx, !Widens), window(dy, Widens));
  }

  /// As [..., C, H, W, r, r].
  template <class Either>
  auto window(Either& x, bool wide) const {
    constexpr int channels = S::axes - 3, rows = S::axes - 2, columns = S::axes - 1;
    Dims shape = x.shape(), strides = x.strides();
    strides.push_back(wide ? strides[rows] : strides[channels] * factor);
    strides.push_back(wide ? strides[columns] : strides[channels]);
    for (const int axis : {wide ? rows : channels, wide ? columns : channels}) {
      shape[axis] /= factor;
      strides[axis] *= factor;
      shape.push_back(factor);
    }
    return Strided<typename S::Device, decltype(x.data())>(shape, {x.data(), strides});
  }
};

template <class X, bool Widens>
using PixelShuffleFor =
    PixelShuffle<Shard<typename X::Device, typename X::Dtype, FormatIf<X, X::axes >= 3 && X::axes <= max_axes - 2, 4>>,
                 Widens>;

}  // namespace detail

/// Turns [..., C r r, H, W], with at most 6 axes, into [..., C, H r, W r], where r is `factor`: each r x r channels
/// become a square of pixels.
template <AnyTensor X>
OpResult<detail::PixelShuffleFor<X, true>, X> pixel_shuffle(const X& x, std::int64_t factor) {
  return apply(detail::PixelShuffleFor<X, true>{factor}, x);
}

/// Undoes `pixel_shuffle`.
template <AnyTensor X>
OpResult<detail::PixelShuffleFor<X, false>, X> pixel_unshuffle(const X& x, std::int64_t factor) {
  return apply(detail::PixelShuffleFor<X, false>{factor}, x);
}

}  // namespace tessera
