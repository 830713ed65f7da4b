#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/core/philox.hpp>
#include <tessera/ops/dropout.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class W>
struct GainOfSample {
  Survives survives;
  W gain;
  TESSERA_HOST_DEVICE W operator()(std::int64_t sample) const { return survives(sample) ? gain : W{}; }
};

struct TimesGain {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W x, W gain) const {
    return x * gain;
  }
  template <class V>
  [[gnu::always_inline]] void lanes(V& y, const V& x, const V& gain) const {
    y = x * gain;
  }
};

template <class D, class T, class F>
class DropPath {
  static_assert(F::axes >= 1, "drop_path needs an axis of samples. Use unsqueeze<0>(x) first.");
  using X = Shard<D, T, F>;
  using Gains = Shard<D, Wide<T>, Contiguous<1>>;

 public:
  static constexpr std::string_view name = "drop_path";
  static constexpr bool floating_only = true;

  DropPath(RandomDraw draw, double p)
      : gain_{{draw, static_cast<float>(p)}, static_cast<Wide<T>>(p < 1 ? 1 / (1 - p) : 0)} {}

  static constexpr Signatures<1> signatures() { return linear_signatures(F::axes); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const { return x; }

  void forward(const OpContext& context, X& y, const X& x) {
    gains_ = Gains::empty({x.shape()[0]});
    map_elements(gain_, gains_, along<D>(0, gains_.shape(), Counter{x.offset()[0]}));
    backward(context, x, y);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    map_elements(TimesGain{}, dx, dy, along<D>(0, dy.shape(), gains_.data()));
  }

 private:
  GainOfSample<Wide<T>> gain_;
  Gains gains_;
};

template <class X>
using DropPathFor = DropPath<typename X::Device, typename X::Dtype, typename X::Format>;

}  // namespace detail

/// Stochastic depth: multiplies each sample of `x` [N, ...] by 0 with the chance `p`, and otherwise by 1 / (1 - p).
/// When not training it returns `x` itself.
template <AnyTensor X>
OpResult<detail::DropPathFor<X>, X> drop_path(const X& x, const DropoutOptions& options) {
  require(options.p >= 0 && options.p <= 1, "drop_path: p is ", options.p, ". Give a chance from 0 to 1");
  if (!options.training || options.p == 0) return OpResult<detail::DropPathFor<X>, X>(variable_of(x));
  return apply(detail::DropPathFor<X>(kit::next_draw(x), options.p), x);
}

}  // namespace tessera
