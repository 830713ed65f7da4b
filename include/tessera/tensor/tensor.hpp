#pragma once

#include <type_traits>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/device.hpp>
#include <tessera/sbp/sbp.hpp>
#include <tessera/sbp/traced.hpp>

namespace tessera {

/// A namespace of its own keeps argument-dependent lookup on tensors out of `detail`.
namespace detail::tag {

/// Lets a deduction guide find the device of a braced list of tensors of different types.
template <class D>
struct OnDevice {};

}  // namespace detail::tag

namespace detail {

/// Fails to compile if the policies do not go together. It is true even then, because clang discards a class whose own
/// assertion fails, and reports every use of it.
template <class T, class F, class S>
constexpr bool check_policies() {
  static_assert(fits_axes(S::value, F::axes),
                "Split<k> names an axis that this tensor lacks. Choose k from 0 up to its number of axes, less one.");
  constexpr bool can_be_held = Summable<T> || partial_axes(S::value) == 0;
  static_assert(can_be_held, "bool and uint8_t have no partial sums. Use cast<std::int64_t>(x) first.");
  return true;
}

// Conditions for `static_assert`. Of a concept that fails there, compilers print every part.
template <class X>
inline constexpr bool is_float_tensor = FloatDtype<typename X::Dtype>;
template <class X>
inline constexpr bool is_local_tensor = X::Sbp::value.is_local();
template <class From, class To>
inline constexpr bool converts_by_itself = false;

}  // namespace detail

/// A shared handle to a tensor on device `D`, with elements `T` in memory format `F`, spread over its placement as `S`
/// says. Copies of the handle see the same elements and the same gradient.
template <DevicePolicy D, DtypePolicy T, FormatPolicy F, SbpPolicy S>
class Tensor : public detail::tag::OnDevice<D> {
  static_assert(detail::check_policies<T, F, S>());

 public:
  ///@{
  /// The four policies.
  using Device = D;
  using Dtype = T;
  using Format = F;
  using Sbp = S;
  ///@}
  using Gradient = Tensor<D, T, F, GradientSbp<S>>;  ///< What `grad()` gives.
  static constexpr int axes = F::axes;               ///< The number of axes.

  /// For the library. Make tensors with `zeros`, `from_values` and the like.
  explicit Tensor(detail::VariablePtr variable) : variable_(std::move(variable)) {}
  ///@{
  /// Copies the handle, and `clone` the elements. There are no moves, so a handle is never empty.
  Tensor(const Tensor&) = default;
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): `rebind` does.
  Tensor& operator=(const Tensor& other) & {
    detail::rebind(variable_, other.variable_);
    return *this;
  }
  ///@}
  /// A slice or a gradient is a copy, so assigning to it would change nothing. Compilers quote the line, with its
  /// remedy.
  void operator=(const Tensor&) && = delete;  // A slice or grad() is a copy. Use copy_slice_, copy_ or set_grad.
  ~Tensor() = default;

  /// Never compiles; it is here to name the remedy.
  template <class D2, class T2, class F2, class S2>
  Tensor(const Tensor<D2, T2, F2, S2>& /*other*/) {
    static_assert(detail::converts_by_itself<Tensor<D2, T2, F2, S2>, Tensor>,
                  "A tensor never converts to another type by itself. Use to_global<Sbp>(x), cast<T>(x), "
                  "to_format<F>(x) or to_device<D>(x) first.");
  }

  /// Never compiles; it is here to name the remedy.
  explicit operator bool() const {
    static_assert(detail::converts_by_itself<Tensor, bool>,
                  "A tensor is not a condition. Read its value with item(x), and test that.");
    return false;
  }

  /// The global shape, which every rank knows.
  [[nodiscard]] Shape<axes> shape() const { return array().shape().template as_shape<axes>(); }
  /// The shape of this rank's shard.
  [[nodiscard]] Shape<axes> local_shape() const { return array().box.shape.template as_shape<axes>(); }
  /// Where in the global tensor this rank's shard starts.
  [[nodiscard]] Shape<axes> local_offset() const { return array().box.offset.template as_shape<axes>(); }

  /// The ranks that hold it, as a `Placement` with an axis for each entry of the SBP.
  [[nodiscard]] auto placement() const
    requires GlobalSbp<S>
  {
    return PlacementFor<S>(array().distribution().mesh);
  }

  /// Whether it is a leaf that collects gradients, or was computed from one outside `NoGrad`.
  [[nodiscard]] bool requires_grad() const { return variable_->node != nullptr; }

  /// Makes this a leaf that collects gradients, or freezes it and drops its gradient.
  void set_requires_grad(bool wanted) {
    static_assert(detail::is_float_tensor<Tensor>,
                  "Only floating-point tensors have gradients. Use cast<float>(x) first.");
    detail::set_requires_grad(*variable_, wanted);
  }

  /// Whether `grad()` has anything to give.
  [[nodiscard]] bool has_grad() const { return requires_grad() && static_cast<bool>(variable_->node->gradient); }

  /// A copy of the gradient that this leaf has collected. It does not communicate.
  [[nodiscard]] Gradient grad() const {
    const detail::ArrayPtr held = leaf("grad").gradient.value();
    require(held != nullptr, "grad: this tensor has no gradient yet. Call backward first, or ask has_grad()");
    const detail::ArrayPtr typed = detail::convert_array(held, array().layout.gradient(), "grad");
    return Gradient(detail::make_variable(typed == held ? detail::copy_of(*held) : typed));
  }

  /// Replaces this leaf's gradient with a copy of `gradient`.
  void set_grad(const Gradient& gradient) {
    const detail::ArrayPtr& given = variable_of(gradient)->array;
    require(given->shape() == array().shape(), "set_grad: the gradient is ", given->shape(), " but the tensor is ",
            array().shape());
    leaf("set_grad").gradient = detail::copy_of(*detail::convert_array(given, array().layout.gradient(), "set_grad"));
  }

  /// Frees this leaf's gradient, as PyTorch's `set_to_none` does.
  void zero_grad() {
    if (requires_grad()) variable_->node->gradient = nullptr;
  }

  /// For the library: the tensor below the types.
  friend const detail::VariablePtr& variable_of(const Tensor& tensor) { return tensor.variable_; }

 private:
  [[nodiscard]] const detail::Array& array() const { return *variable_->array; }

  detail::Node& leaf(const char* op) const {
    require(requires_grad(), op, ": this tensor collects no gradient. Call set_requires_grad(true) before using it");
    require(variable_->node->is_leaf(), op,
            ": this tensor is the result of an op, and only leaves keep gradients. Make one with detach(x) and "
            "set_requires_grad(true)");
    return *variable_->node;
  }

  detail::VariablePtr variable_;
};

namespace detail {

template <class X>
inline constexpr bool is_tensor = false;
template <class D, class T, class F, class S>
inline constexpr bool is_tensor<Tensor<D, T, F, S>> = true;

}  // namespace detail

/// Any `Tensor`.
template <class X>
concept AnyTensor = detail::is_tensor<std::remove_cv_t<X>>;

/// A tensor with a placement.
template <class X>
concept GlobalTensor = AnyTensor<X> && GlobalSbp<typename X::Sbp>;

/// \cond
/// A function that returns the type of its operand, as `dropout` does, compiles for placeholders too. It never runs.
template <class D, class T, class F, class S, class Step, class OtherStep>
inline constexpr bool detail::converts_by_itself<Tensor<D, T, F, detail::Traced<S, Step>>,
                                                 Tensor<D, T, F, detail::Traced<S, OtherStep>>> = true;
/// \endcond

/// A tensor whose SBP is `Local`.
template <class X>
concept LocalTensor = AnyTensor<X> && !GlobalSbp<typename X::Sbp>;

/// `X` with another dtype.
template <AnyTensor X, DtypePolicy T>
using WithDtype = Tensor<typename X::Device, T, typename X::Format, typename X::Sbp>;
/// `X` in another format.
template <AnyTensor X, FormatPolicy F>
using WithFormat = Tensor<typename X::Device, typename X::Dtype, F, typename X::Sbp>;
/// `X` under another SBP.
template <AnyTensor X, SbpPolicy S>
using WithSbp = Tensor<typename X::Device, typename X::Dtype, typename X::Format,
                       detail::TracedLike<S, detail::ConvertedFrom<typename X::Sbp>, typename X::Sbp>>;

namespace detail {

template <class X>
const Array& array_of(const X& tensor) {
  return *variable_of(tensor)->array;
}

template <class X>
inline constexpr MeshSbp sbp_of = X::Sbp::value;

/// `to_format` for an op's result, where the op has reported a wrong number of axes already.
template <class F, class X>
WithFormat<X, F> in_format(const X& x) {
  const Layout& from = array_of(x).layout;
  return WithFormat<X, F>(
      convert_variable(variable_of(x), {from.elements, &order_of<F>, from.distribution}, "to_format"));
}

}  // namespace detail

/// The same memory, outside the autograd graph.
template <AnyTensor X>
X detach(const X& x) {
  return X(detail::make_variable(variable_of(x)->array));
}

/// A copy with memory of its own, through which gradients flow.
template <AnyTensor X>
X clone(const X& x) {
  return X(detail::clone_variable(*variable_of(x), "clone"));
}

/// The same values in memory format `F`; `x` itself if the order of its axes is that already.
template <FormatPolicy F, AnyTensor X>
WithFormat<X, F> to_format(const X& x) {
  static_assert(F::axes == X::axes, "to_format keeps the number of axes. Use flatten or unflatten to change it.");
  return detail::in_format<F>(x);
}

}  // namespace tessera
