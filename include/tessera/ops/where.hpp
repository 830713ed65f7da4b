#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

/// `condition ? a : b` without a branch, which a processor could not predict for a mask.
template <class T>
TESSERA_HOST_DEVICE T either(bool condition, T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t,
                                  std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint8_t>>;
  const auto mask = static_cast<Bits>(Bits{0} - Bits{condition});
  return std::bit_cast<T>(static_cast<Bits>((std::bit_cast<Bits>(a) & mask) | (std::bit_cast<Bits>(b) & ~mask)));
}

struct Select {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(bool condition, T a, T b) const {
    return either(condition, a, b);
  }
};

struct KeepIf {
  bool wanted;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T dy, bool condition) const {
    return either(condition == wanted, dy, T{0});
  }
};

template <class D, class T, class Fc, class Fa, class Fb>
class Where {
  using Condition = Shard<D, bool, Fc>;
  using A = Shard<D, T, Fa>;
  using B = Shard<D, T, Fb>;
  using Y = Shard<D, T, typename WidestFormat<Fa, Fb, Fc>::Type>;

 public:
  static constexpr std::string_view name = "where";
  static constexpr bool broadcasts = true;

  static constexpr Signatures<3> signatures() {
    return elementwise_signatures<3>({Fc::axes, Fa::axes, Fb::axes})
        .add({sbp::broadcast, sbp::partial_sum, sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<Fc::axes>& condition, const Shape<Fa::axes>& a,
                                     const Shape<Fb::axes>& b) const {
    return broadcast_or_fail<Y::axes>(name, condition, a, b);
  }

  void forward(const OpContext& /*context*/, Y& y, const Condition& condition, const A& a, const B& b) {
    map_elements(Select{}, y, condition, a, b);
    condition_ = condition;
  }

  void backward(const OpContext& /*context*/, const Y& dy, Condition& /*none*/, A& da, B& db) const {
    if (da) map_or_sum(KeepIf{true}, da, dy, condition_);
    if (db) map_or_sum(KeepIf{false}, db, dy, condition_);
  }

 private:
  Condition condition_;
};

/// A scalar that every rank of a tensor `X` holds.
template <class X>
using ScalarLike = Tensor<typename X::Device, typename X::Dtype, Contiguous<0>, Replicated<X::Sbp::value.mesh_axes>>;

template <class X, class V>
ScalarLike<X> scalar_like([[maybe_unused]] const X& x, V value) {
  if constexpr (LocalTensor<X>) {
    return full<ScalarLike<X>>({}, value);
  } else {
    return full<ScalarLike<X>>(x.placement(), {}, value);
  }
}

template <class C, class A, class B>
using WhereFor =
    Where<typename C::Device, typename A::Dtype, typename C::Format, typename A::Format, typename B::Format>;

template <class C, class A, class B>
using WhereResult = OpResult<WhereFor<C, A, B>, C, A, B>;

template <class T>
struct SelectNumber {
  T a;
  T b;
  TESSERA_HOST_DEVICE T operator()(bool condition) const { return either(condition, a, b); }
};

template <class D, class T, class F>
struct WhereNumbers {
  static constexpr std::string_view name = "where";
  SelectNumber<Wide<T>> kernel;

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({F::axes}); }
  static Shape<F::axes> shape(const Shape<F::axes>& condition) { return condition; }

  void forward(const OpContext& /*context*/, Shard<D, T, F>& y, const Shard<D, bool, F>& condition) const {
    map_elements(kernel, y, condition);
  }
};

/// `T`, or if that is `void` the dtype that PyTorch gives to two numbers.
template <class T, class A, class B>
using NumbersDtype = std::conditional_t<
    !std::is_void_v<T>, T,
    std::conditional_t<!std::is_integral_v<A> || !std::is_integral_v<B>, float,
                       std::conditional_t<std::is_same_v<A, bool> && std::is_same_v<B, bool>, bool, std::int64_t>>>;

template <class T, class C, class A, class B>
using WhereNumbersFor = WhereNumbers<typename C::Device, NumbersDtype<T, A, B>, typename C::Format>;

}  // namespace detail

///@{
/// `a` where the `bool` tensor `condition` holds, and `b` elsewhere. All three broadcast.
template <AnyTensor C, AnyTensor A, AnyTensor B>
detail::WhereResult<C, A, B> where(const C& condition, const A& a, const B& b) {
  return apply(detail::WhereFor<C, A, B>{}, condition, a, b);
}

template <AnyTensor C, AnyTensor A, Number V>
detail::WhereResult<C, A, detail::ScalarLike<A>> where(const C& condition, const A& a, V b) {
  return where(condition, a, detail::scalar_like(a, b));
}

template <AnyTensor C, Number V, AnyTensor B>
detail::WhereResult<C, detail::ScalarLike<B>, B> where(const C& condition, V a, const B& b) {
  return where(condition, detail::scalar_like(b, a), b);
}
///@}

/// `where` of two numbers. The result is `float` unless both are integers, or name its dtype: `where<Half>(c, 0, -1)`.
template <class T = void, AnyTensor C, Number A, Number B>
  requires(std::is_void_v<T> || DtypePolicy<T>)
OpResult<detail::WhereNumbersFor<T, C, A, B>, C> where(const C& condition, A a, B b) {
  using U = detail::NumbersDtype<T, A, B>;
  return apply(detail::WhereNumbersFor<T, C, A, B>{{kit::scalar_as<U>("where", a), kit::scalar_as<U>("where", b)}},
               condition);
}

}  // namespace tessera
