#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/core/philox.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `dropout`.
struct DropoutOptions {
  double p = 0.5;        ///< The chance that an element is dropped.
  bool training = true;  ///< Without it nothing is dropped.
};

namespace detail {

struct Survives {
  RandomDraw draw;
  float p;
  TESSERA_HOST_DEVICE bool operator()(std::int64_t position) const { return draw.uniform<float>(position) >= p; }
};

struct ScaleSurvivors {
  double scale;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, bool survives) const {
    return survives ? x * static_cast<T>(scale) : T{0};
  }
};

/// The mask depends on positions alone, so every summand of a partial sum gets the same one.
template <class D, class T, class F>
class Dropout {
  using X = Shard<D, T, F>;
  using Mask = Shard<D, bool, F>;

 public:
  static constexpr std::string_view name = "dropout";
  static constexpr bool floating_only = true;

  Dropout(RandomDraw draw, double p) : survives_{draw, static_cast<float>(p)}, scale_{p < 1 ? 1 / (1 - p) : 0} {}

  static constexpr Signatures<1> signatures() { return linear_signatures(F::axes); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const { return x; }

  void forward(const OpContext& /*context*/, X& y, const X& x) {
    mask_ = Mask::empty(x.shape());
    map_elements(survives_, mask_, x.positions());
    map_elements(scale_, y, x, mask_);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const { map_elements(scale_, dx, dy, mask_); }

 private:
  Survives survives_;
  ScaleSurvivors scale_;
  Mask mask_;
};

}  // namespace detail

///@{
/// Zeroes elements at random and scales the others by 1 / (1 - p). When not training it returns `x` itself.
template <AnyTensor X>
X dropout(const X& x, const DropoutOptions& options = {}) {
  require(options.p >= 0 && options.p <= 1, "dropout: p is ", options.p, ". Give a chance from 0 to 1");
  if (!options.training || options.p == 0) return x;
  using Op = detail::Dropout<typename X::Device, typename X::Dtype, typename X::Format>;
  return apply(Op(kit::next_draw(x), options.p), x);
}

template <AnyTensor X, Number P>
X dropout(const X& x, P p) {
  return dropout(x, {.p = static_cast<double>(p)});
}
///@}

}  // namespace tessera
