#pragma once

#include <cmath>
#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/ops/detail/added_up.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/fuse.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `normalize`.
struct NormalizeOptions {
  double p = 2;        ///< As for `norm`.
  double eps = 1e-12;  ///< A lesser norm counts as this.
};

/// For `cosine_similarity`.
struct CosineSimilarityOptions {
  double eps = 1e-8;  ///< A lesser norm counts as this.
};

namespace detail {

struct AbsoluteValue {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return math::abs(x);
  }
};

/// What is summed for any other p than 1 and 2. With an infinite one, it counts the elements that equal the norm.
struct NormTerm {
  double p;
  TESSERA_HOST_DEVICE double operator()(double x, double norm = 0) const {
    if (std::isinf(p)) return std::abs(x) == norm || std::isnan(x) ? 1 : 0;
    return p == 0 ? (x != 0 ? 1 : 0) : (p == 3 ? std::abs(x) * x * x : std::pow(std::abs(x), p));
  }
};

struct NormOfTotal {
  double p;
  TESSERA_HOST_DEVICE double operator()(double total) const {
    return p == 2 ? std::sqrt(total) : (p == 0 || p == 1 || std::isinf(p) ? total : std::pow(total, 1 / p));
  }
};

struct EuclideanGradient {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& norm, const T& dy) const {
    return math::where(norm == 0, T(0), x / norm * dy);
  }
};

struct SignGradient {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& dy) const {
    return math::where(x > 0, dy, math::where(x < 0, -dy, T(0)));
  }
};

struct NormGradient {
  double p;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, T norm, T dy, double ties) const {
    if (p == 0 || x == 0 || norm == 0) return 0;
    const T factor = std::isinf(p) ? static_cast<T>(NormTerm{p}(x, norm) / ties)
                                   : std::pow(std::abs(x) / norm, static_cast<T>(p - 1));
    return SignGradient{}(x, dy) * factor;
  }
};

/// Over a split axis the ranks exchange one total for each result, which is `Broadcast`.
template <class D, class T, class Axes>
class VectorNorm {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, T, typename Axes::Format>;
  using Norms = Shard<D, Wide<T>, typename Axes::Format>;
  using Totals = Shard<D, double, typename Axes::Format>;

 public:
  static constexpr std::string_view name = "norm";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = Axes::over;

  explicit VectorNorm(double p) : p_(p) { require(!std::isnan(p), "norm: p is NaN. Give a number or an infinity"); }

  static constexpr Signatures<1> signatures() { return Axes::signatures(sbp::broadcast); }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const {
    require(Axes::terms(x) > 0 || (p_ >= 0 && !std::isinf(p_)), "norm: p is ", p_,
            ", which needs values, but the reduced axes of ", x, " have none");
    return Axes::shape(x);
  }

  void forward(const OpContext& context, Y& y, const X& x) {
    norms_ = Norms::empty(y.shape());
    if (std::isinf(p_)) {
      if (p_ > 0) reduce_elements<ReduceOp::max>(Vectorized<AbsoluteValue>{}, Axes::aligned(norms_), x);
      if (p_ < 0) reduce_elements<ReduceOp::min>(Vectorized<AbsoluteValue>{}, Axes::aligned(norms_), x);
      context.all_reduce(p_ > 0 ? ReduceOp::max : ReduceOp::min, norms_, Axes::over);
    } else {
      const Totals totals = p_ == 2   ? total(context, Squared<Element>{}, x)
                            : p_ == 1 ? total(context, Vectorized<AbsoluteValue>{}, x)
                                      : total(context, NormTerm{p_}, x);
      map_elements(NormOfTotal{p_}, norms_, totals);
    }
    copy_into(y, norms_);
    x_ = x;
  }

  /// Under an infinite p, equal elements share the gradient. At a norm of 0 it is 0.
  void backward(const OpContext& context, const Y& dy, X& dx) const {
    const Norms whole = whole_gradient(context, dy, Axes::over);
    if (p_ == 2)
      return map_elements(Vectorized<EuclideanGradient>{}, dx, x_, Axes::aligned(norms_), Axes::aligned(whole));
    if (p_ == 1) return map_elements(Vectorized<SignGradient>{}, dx, x_, Axes::aligned(whole));
    Totals ties = Totals::empty(dy.shape());
    zero(ties);
    if (std::isinf(p_)) ties = total(context, NormTerm{p_}, x_, Axes::aligned(norms_));
    map_elements(NormGradient{p_}, dx, x_, Axes::aligned(norms_), Axes::aligned(whole), Axes::aligned(ties));
  }

 private:
  template <class Kernel, class... In>
  [[nodiscard]] Totals total(const OpContext& context, const Kernel& kernel, const In&... in) const {
    Totals totals = Totals::empty(norms_.shape());
    reduce_elements<ReduceOp::sum>(kernel, Axes::aligned(totals), in...);
    context.all_reduce(ReduceOp::sum, totals, Axes::over);
    return totals;
  }

  double p_;
  X x_;
  Norms norms_;
};

template <class X, bool Keep, int... Axes>
using VectorNormFor = VectorNorm<typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>>;

struct OverNorm : Branchless {
  static constexpr std::string_view name = "normalize";
  double eps = 0;
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& norm) const {
    return x / where(norm < eps, eps, norm);
  }
};

struct CosineTerm : OverNorm {
  static constexpr std::string_view name = "cosine_similarity";
  template <class T>
  TESSERA_FORMULA T operator()(const T& a, const T& a_norm, const T& b, const T& b_norm) const {
    return OverNorm::operator()(a, a_norm) * OverNorm::operator()(b, b_norm);
  }
};

}  // namespace detail

///@{
/// The `p`-norm of the vectors along `Axes`, or of all elements; `p` is 2 unless given. An infinite `p` gives the
/// largest or the least magnitude, and 0 counts the elements that are not 0.
template <int... Axes, AnyTensor X, Number P, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::VectorNormFor<X, sizeof...(Keep) == 1, Axes...>, X> norm(const X& x, P p, Keep... /*keepdim*/) {
  return apply(detail::VectorNormFor < X, sizeof...(Keep) == 1, Axes... > (static_cast<double>(p)), x);
}

template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::VectorNormFor<X, sizeof...(Keep) == 1, Axes...>, X> norm(const X& x, Keep... keep) {
  return norm<Axes...>(x, 2, keep...);
}
///@}

/// `x` over its `norm` along `Axis`, which stays split if it is.
template <int Axis = 1, AnyTensor X>
auto normalize(const X& x, const NormalizeOptions& options = {}) {
  require(options.eps >= 0, "normalize: eps is ", options.eps, ". Give 0 or more");
  const auto whole = detail::added_up("normalize", x);
  return fuse(detail::OverNorm{{}, options.eps}, whole, norm<Axis>(whole, options.p, keepdim));
}

/// The cosines of the angles between the vectors along `Axis`, which the result lacks. The other axes broadcast.
template <int Axis = 1, AnyTensor A, AnyTensor B>
auto cosine_similarity(const A& a, const B& b, const CosineSimilarityOptions& options = {}) {
  constexpr int axes = A::axes > B::axes ? A::axes : B::axes;
  constexpr int from_back = kit::axis_of<Axis, axes> - axes;
  require(options.eps >= 0, "cosine_similarity: eps is ", options.eps, ". Give 0 or more");
  require(a.shape()[from_back] == b.shape()[from_back], "cosine_similarity: the vectors along axis ", Axis, " of ",
          a.shape(), " and ", b.shape(), " differ in length");
  kit::broadcast_or_fail<axes>("cosine_similarity", a.shape(), b.shape());
  const auto first = detail::added_up("cosine_similarity", a);
  const auto second = detail::added_up("cosine_similarity", b);
  const auto first_norm = norm<from_back>(first, keepdim);
  return sum<from_back>(
      fuse(detail::CosineTerm{{{}, options.eps}}, first, first_norm, second, norm<from_back>(second, keepdim)));
}

}  // namespace tessera
