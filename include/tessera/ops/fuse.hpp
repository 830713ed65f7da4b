#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tessera/device/fusion.hpp>
#include <tessera/op/broadcast.hpp>
#include <tessera/ops/detail/dual.hpp>
#include <tessera/ops/detail/dual_functions.hpp>
#include <tessera/ops/detail/fused_kernels.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class Fn>
constexpr std::string_view fused_name() {
  if constexpr (requires { std::string_view(Fn::name); }) {
    return Fn::name;
  } else {
    return "fuse";
  }
}

/// It saves the operands and nothing else: backward computes the function again, with its derivatives.
template <class Fn, class D, class T, class... Fs>
class Fused {
  using F = typename WidestFormat<Fs...>::Type;
  using Y = Shard<D, T, F>;
  static constexpr std::size_t arity = sizeof...(Fs);

 public:
  static constexpr std::string_view name = fused_name<Fn>();
  static constexpr bool floating_only = true;
  static constexpr bool broadcasts = true;

  explicit Fused(const Fn& function = {}) : function_(function) {}

  static constexpr Signatures<arity> signatures() { return elementwise_signatures<arity>({Fs::axes...}); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<Fs::axes>&... x) const {
    return broadcast_or_fail<F::axes>(name, x...);
  }

  void forward(const OpContext& context, Y& y, const Shard<D, T, Fs>&... x) {
    map_elements(FusedValue<Fn>{function_}, y, x...);
    if (context.needs_gradient()) saved_ = {x...};
  }

  void backward(const OpContext& /*context*/, const Y& dy, Shard<D, T, Fs>&... dx) const {
    if (dy.size() == 0) return ((dx ? zero(dx) : void()), ...);
    const Dims shape = dy.shape();
    const FusedOperands<T> all = std::apply(
        [&](const auto&... x) -> FusedOperands<T> {
          return {shape, dy.view().raw(), arity, {{{input_view(x.view(), shape), data_or_null<T>(dx), x.size()}...}}};
        },
        saved_);
    if constexpr (FusedGradients<D>::exists && std::same_as<Wide<T>, float>) {
      FusedGradients<D>::template run<arity>(all, FusedGradient<Fn>{function_});
    } else {
      by_elements(all);
    }
  }

 private:
  /// The gradient of an operand that was broadcast takes a second pass, to sum its terms.
  void by_elements(const FusedOperands<T>& all) const {
    using Terms = Shard<D, Wide<T>, F>;
    std::array<Terms, arity> terms;
    FusedGradientsAt<Fn, T, arity, F::axes> kernel{{function_}, all.dy.first, {}, true, {}};
    for (std::size_t k = 0; k < arity; ++k) {
      const auto& [x, dx, size] = all.operands[k];
      if (dx != nullptr && size < all.shape.product()) terms[k] = Terms::empty(all.shape.template as_shape<F::axes>());
      kernel.operands[k] = {x.first, {}, terms[k] ? nullptr : dx, data_or_null<Wide<T>>(terms[k])};
      std::size_t level = 0;
      for (const int axis : F::order) {
        kernel.extents[level] = all.shape[axis];
        kernel.operands[k].strides[level++] = x.strides[axis];
        if (all.shape[axis] > 1 && x.strides[axis] != all.dy.strides[axis]) kernel.all_lie_like_dy = false;
      }
    }
    D::for_each(all.shape.product(), kernel);
    for (std::size_t k = 0; k < arity; ++k) {
      const auto& [x, dx, size] = all.operands[k];
      if (terms[k])
        D::template reduce<ReduceOp::sum>(all.shape, Identity{}, View<T*>{dx, x.strides}, size,
                                          input_view(terms[k].view(), all.shape));
    }
  }

  Fn function_;
  std::tuple<Shard<D, T, Fs>...> saved_;
};

template <class Fn, class X, class... Xs>
using FusedFor = Fused<Fn, typename X::Device, typename X::Dtype, typename X::Format, typename Xs::Format...>;

template <class Fn, class X, class... Xs>
using FuseResult = OpResult<FusedFor<Fn, X, Xs...>, X, Xs...>;

template <class Fn, class... Xs>
constexpr bool check_fusable() {
  using T = dual::Dual<double>;
  constexpr bool few = sizeof...(Xs) <= max_fused_operands;
  constexpr bool copyable = std::is_trivially_copyable_v<Fn>;
  constexpr bool callable = std::is_invocable_r_v<T, const Fn&, std::conditional_t<true, T, Xs>...>;
  static_assert(few, "fuse takes at most 5 tensors. Make numbers members of the functor, or fuse in two steps.");
  static_assert(copyable, "A fused function is copied to the device byte by byte. Let it hold only numbers.");
  static_assert(callable,
                "This function cannot be fused. Declare template <class T> T operator()(T, ...) const, with one "
                "argument for each tensor.");
  return few && copyable && callable;
}

}  // namespace detail

/// Runs an elementwise function of up to five floating-point tensors, which broadcast, in one pass over memory.
/// Backward takes one more pass, and is derived from the function.
///
///     struct Gate {
///       template <class T>
///       TESSERA_HOST_DEVICE T operator()(T x, T gate) const { return x * sigmoid(2 * gate); }
///     };
///     const auto y = fuse(Gate{}, x, gate);
///
/// `T` is a number that carries derivatives. It has arithmetic and comparisons, with plain numbers too, and the
/// elementwise ops under their own names, without `std::`. The function may branch, but on the CPU `where` is faster.
/// The functor's members are its options, and a `static constexpr std::string_view name` names it in errors and plans.
template <std::copy_constructible Fn, AnyTensor X, AnyTensor... Xs>
detail::FuseResult<Fn, X, Xs...> fuse(const Fn& function, const X& first, const Xs&... others) {
  if constexpr (detail::check_fusable<Fn, X, Xs...>()) {
    // A mistake in the function then shows here, and not deep in a kernel.
    using Number = detail::dual::Dual<double>;
    [[maybe_unused]] const auto try_out = [&] { function(Number(), std::conditional_t<true, Number, Xs>()...); };
    return apply(detail::FusedFor<Fn, X, Xs...>(function), first, others...);
  } else {
    __builtin_unreachable();
  }
}

}  // namespace tessera
