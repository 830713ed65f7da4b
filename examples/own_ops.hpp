#pragma once

// Ops and an optimizer written outside the library, for any device. own_ops.cpp checks and uses them, and
// docs/extending.md walks through them.

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <vector>

#include <tessera/kit.hpp>
#include <tessera/ops/fuse.hpp>
#include <tessera/optim/optimizer.hpp>

namespace own {

using namespace tessera;

// [fuse]
/// `x`, let through by a gate, with a penalty where it exceeds `limit`.
struct Gated {
  double limit = 1;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, T gate) const {
    return x * sigmoid(gate) - where(x > limit, square(x - limit), 0);
  }
};

auto gated(const AnyTensor auto& x, const AnyTensor auto& gate) { return fuse(Gated{.limit = 0.5}, x, gate); }
// [fuse]

// [softplus]
struct Softplus : kit::FloatFunction {
  static constexpr std::string_view name = "softplus";
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    return x > 0 ? x + std::log1p(std::exp(-x)) : std::log1p(std::exp(x));
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return dy / (1 + std::exp(-x));
  }
};

template <AnyTensor X>
kit::UnaryResult<Softplus, X> softplus(const X& x) {
  return kit::unary<Softplus>(x);
}
// [softplus]

// [distance]
/// |a - b|, rounded off within `eps` of 0.
struct SmoothDistance : kit::FloatFunction {
  static constexpr std::string_view name = "smooth_distance";
  double eps = 1e-3;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return std::sqrt((a - b) * (a - b) + T(eps * eps));
  }
  template <class T>
  TESSERA_HOST_DEVICE T left(T dy, T a, T b) const {
    return dy * (a - b) / (*this)(a, b);
  }
  template <class T>
  TESSERA_HOST_DEVICE T right(T dy, T a, T b) const {
    return -left(dy, a, b);
  }
};

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<SmoothDistance, A, B> smooth_distance(const A& a, const B& b, double eps) {
  return kit::binary(a, b, SmoothDistance{{}, eps});
}
// [distance]

// [gram]
struct Plus {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// The dot products of all pairs of columns: `x` is [n, k], and the result is [k, k].
template <DevicePolicy D, FloatDtype T>
struct Gram {
  using Matrix = Shard<D, T, Contiguous<2>>;
  static constexpr std::string_view name = "gram";
  Matrix saved;

  static constexpr Signatures<1> signatures() { return {{{sbp::split(0)}, sbp::partial_sum}}; }

  static Shape<2> shape(const Shape<2>& x) { return {x[1], x[1]}; }

  void forward(const OpContext& /*context*/, Matrix& y, const Matrix& x) {
    kit::gemm(y, x, x, {.transpose_a = true});
    saved = x;
  }

  void backward(const OpContext& /*context*/, const Matrix& dy, Matrix& dx) const {
    Matrix symmetric = Matrix::empty(dy.shape());
    map_elements(Plus{}, symmetric, dy, dy.view().transpose(0, 1));
    kit::gemm(dx, saved, symmetric);
  }
};

template <AnyTensor X>
OpResult<Gram<typename X::Device, typename X::Dtype>, X> gram(const X& x) {
  return apply(Gram<typename X::Device, typename X::Dtype>{}, x);
}
// [gram]

// [jitter]
struct TimesNoise {
  kit::RandomDraw draw;
  double std;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, std::int64_t position) const {
    return x * (1 + T(std) * draw.normal<T>(position));
  }
};

/// Multiplies each element by a normal number around 1. `S` is the type of the shards.
template <class S>
struct Jitter {
  static constexpr std::string_view name = "jitter";
  static constexpr bool floating_only = true;
  TimesNoise kernel;

  static constexpr Signatures<1> signatures() { return kit::linear_signatures(S::axes); }
  static Shape<S::axes> shape(const Shape<S::axes>& x) { return x; }

  void forward(const OpContext& /*context*/, S& y, const S& x) const { map_elements(kernel, y, x, x.positions()); }
  void backward(const OpContext& context, const S& dy, S& dx) const { forward(context, dx, dy); }
};

template <AnyTensor X>
OpResult<Jitter<ShardOf<X>>, X> jitter(const X& x, double std) {
  return apply(Jitter<ShardOf<X>>{{kit::next_draw(x), std}}, x);
}
// [jitter]

// [margins]
/// The sum of each row of a matrix, and the sum of each column.
template <DevicePolicy D, FloatDtype T>
struct Margins {
  using Matrix = Shard<D, T, Contiguous<2>>;
  using Both = std::tuple<Shard<D, T, Contiguous<1>>, Shard<D, T, Contiguous<1>>>;
  static constexpr std::string_view name = "margins";

  static constexpr Signatures<1, 2> signatures() {
    using sbp::split, sbp::partial_sum;
    return {{{split(0)}, {split(0), partial_sum}},
            {{split(1)}, {partial_sum, split(0)}},
            {{partial_sum}, {partial_sum, partial_sum}}};
  }

  static std::tuple<Shape<1>, Shape<1>> shape(const Shape<2>& x) { return {x[0], x[1]}; }

  static void forward(const OpContext& /*context*/, Both& y, const Matrix& x) {
    auto& [rows, columns] = y;
    reduce_elements<ReduceOp::sum>(kit::Identity{}, rows.view().unsqueeze(axis_set(1)), x);
    reduce_elements<ReduceOp::sum>(kit::Identity{}, columns, x);
  }

  static void backward(const OpContext& /*context*/, const Both& dy, Matrix& dx) {
    const auto& [drows, dcolumns] = dy;
    map_elements(Plus{}, dx, drows.view().unsqueeze(axis_set(1)), dcolumns);
  }
};

template <AnyTensor X>
OpResult<Margins<typename X::Device, typename X::Dtype>, X> margins(const X& x) {
  return apply(Margins<typename X::Device, typename X::Dtype>{}, x);
}
// [margins]

struct Magnitude {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    return std::abs(x);
  }
};

struct Quotient {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    return a / b;
  }
};

// [peak]
/// Divides `x` by the scalar `peak`, and then raises `peak` to the largest magnitude in `x`.
template <class S>
struct ScaleByPeak {
  using Scalar = Shard<typename S::Device, typename S::Dtype, Contiguous<0>>;
  static constexpr std::string_view name = "scale_by_peak";
  static constexpr kit::AxisSet reduces_across = kit::first_axes(S::axes);
  Scalar divisor;

  static constexpr Signatures<2> signatures() { return elementwise_signatures<2>({S::axes, 0}); }
  static Shape<S::axes> shape(const Shape<S::axes>& x, const Shape<0>& /*peak*/) { return x; }

  void forward(const OpContext& context, S& y, const S& x, Scalar& peak) {  // Not const: the op updates it.
    divisor = Scalar::empty({});
    kit::copy_into(divisor, peak);
    map_elements(Quotient{}, y, x, divisor);

    Scalar largest = Scalar::empty({});
    reduce_elements<ReduceOp::max>(Magnitude{}, largest, x);
    context.all_reduce(ReduceOp::max, largest, reduces_across);
    map_elements(kit::Combine<ReduceOp::max, Wide<typename S::Dtype>>{}, peak, peak, largest);
  }

  void backward(const OpContext& /*context*/, const S& dy, S& dx, Scalar& /*none*/) const {
    map_elements(Quotient{}, dx, dy, divisor);
  }
};

template <AnyTensor X, AnyTensor Peak>
OpResult<ScaleByPeak<ShardOf<X>>, X, Peak> scale_by_peak(const X& x, const Peak& peak) {
  return apply(ScaleByPeak<ShardOf<X>>{}, x, peak);
}
// [peak]

// [lion]
/// Lion (Chen et al., 2023): every element moves by the learning rate, against a blend of its momentum and gradient.
struct Lion {
  struct Options {
    double lr = 1e-4, beta1 = 0.9, beta2 = 0.99, weight_decay = 0;
    bool split_state = false;
  } options;
  static constexpr std::string_view name = "Lion";
  static constexpr std::array state{"exp_avg"};

  static std::vector<optim::NamedOption> describe(Options& given) {
    return {{"beta1", &given.beta1}, {"beta2", &given.beta2}, {"weight_decay", &given.weight_decay}};
  }

  TESSERA_HOST_DEVICE Lion(const Options& given, std::int64_t /*step*/) : options(given) {}

  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W gradient, W& momentum) const {
    const W blend = W(options.beta1) * momentum + W(1 - options.beta1) * gradient;
    momentum = W(options.beta2) * momentum + W(1 - options.beta2) * gradient;
    return value - W(options.lr) * (W((blend > 0) - (blend < 0)) + W(options.weight_decay) * value);
  }
};
// [lion]

}  // namespace own
