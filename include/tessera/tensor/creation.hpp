#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/tensor/tensor.hpp>

// Making a tensor never communicates: each rank computes its own shard. A global tensor takes a placement first, and a
// `Local` one does not. A partial sum starts with its value on the first rank and zeros on the others.

namespace tessera {
namespace kit {

/// A plain number as an element of a tensor of `T`. An integer tensor refuses what it cannot hold exactly.
template <class T, Number V>
Wide<T> scalar_as(std::string_view op, V value) {
  if constexpr (!FloatDtype<T>) {
    const auto exact = static_cast<long double>(widen(value));
    require(exact == std::floor(exact) && exact >= static_cast<long double>(std::numeric_limits<T>::lowest()) &&
                exact <= static_cast<long double>(std::numeric_limits<T>::max()),
            op, ": ", widen(value), " is not a value of ", dtype_name<T>(), ". Use cast<float>(x) first");
  }
  return static_cast<Wide<T>>(widen(value));
}

/// Takes the random numbers for one call of an op on these operands. Every rank calls it, before `apply`.
///
/// Global tensors share one stream, so all ranks get the same draw. Beside a `Local` operand each rank has a stream of
/// its own. When `recompute` repeats a call, it gets the same draw again.
template <AnyTensor X, AnyTensor... Xs>
RandomDraw next_draw(const X& /*first*/, const Xs&... /*others*/) {
  return detail::next_draw((LocalTensor<X> || ... || LocalTensor<Xs>));
}

}  // namespace kit

namespace detail {

/// Zeroes a shard that must not hold a new value: of the summands of a partial sum, only the first does.
[[gnu::noinline]] inline bool takes_values(const Array& array) {
  const Distribution& where = array.distribution();
  if (!where.mesh || where.mesh->is_first_along(partial_axes(where.sbp))) return true;
  array.elements().zero(array.data(), array.count());
  return false;
}

/// Overwrites a tensor with `kernel(position)`.
template <class D, class T, class Kernel>
void generate(const Array& array, const Kernel& kernel) {
  if (takes_values(array))
    D::map(array.box.shape, kernel, View<T*>{static_cast<T*>(array.data()), array.strides}, positions_of(array));
}

template <class D, class T>
[[gnu::noinline]] void fill(const Array& array, Wide<T> value) {
  if (takes_values(array))
    D::map({array.count()}, Constant<Wide<T>>{value}, View<T*>{static_cast<T*>(array.data()), {1}});
}

[[gnu::noinline]] inline VariablePtr new_variable(std::string_view op, const Elements& elements, const Dims& order,
                                                  const Distribution& where) {
  check_shape(op, where.shape);
  if (where.mesh) communicator_of(*where.mesh, op);
  return make_variable(make_array({&elements, &order, where}));
}

template <class X>
X uninitialised(std::string_view op, const Distribution& where) {
  return X(new_variable(op, elements_of<typename X::Device, typename X::Dtype>, order_of<typename X::Format>, where));
}

template <class X, class V>
[[gnu::noinline]] X filled(const Distribution& where, V value) {
  X x = uninitialised<X>("new tensor", where);
  fill<typename X::Device, typename X::Dtype>(array_of(x), scalar_as<typename X::Dtype>("full", value));
  return x;
}

template <class X, class Kernel>
X generated(std::string_view op, const Distribution& where, const Kernel& kernel) {
  X x = uninitialised<X>(op, where);
  generate<typename X::Device, typename X::Dtype>(array_of(x), kernel);
  return x;
}

template <class Values>
using ValueIn = std::iter_value_t<decltype(std::begin(std::declval<const Values&>()))>;

/// Checks that there are `count` elements, and tells whether this rank has any to copy.
[[gnu::noinline]] inline bool awaits_upload(const Array& array, std::int64_t count) {
  require(count == array.shape().product(), "from_values: shape ", array.shape(), " needs ", array.shape().product(),
          " values, but ", count, " are given");
  return takes_values(array) && array.count() > 0;
}

/// Copies this rank's shard out of the whole tensor on the host.
[[gnu::noinline]] inline void upload_shard(const Array& array, const void* whole) {
  const View<Counter> mine = positions_of(array);
  array.elements().upload(array.box.shape, {array.data(), array.strides},
                          {array.elements().advance(whole, mine.first.start), mine.strides});
}

template <class X, class Values>
X uploaded(const Distribution& where, const Values& values) {
  using T = typename X::Dtype;
  X x = uninitialised<X>("from_values", where);
  stay_eager("calls from_values. Make the tensor before the step, or pass it as an argument");
  const auto count = std::ssize(values);
  if (!awaits_upload(array_of(x), count)) return x;
  if constexpr (requires {
                  { std::data(values) } -> std::same_as<const T*>;
                }) {
    upload_shard(array_of(x), std::data(values));
  } else {
    const auto dense = std::make_unique<T[]>(static_cast<std::size_t>(count));  // NOLINT(modernize-avoid-c-arrays)
    T* next = dense.get();
    for (const ValueIn<Values> value : values) *next++ = convert<T>(scalar_as<T>("from_values", value));
    upload_shard(array_of(x), dense.get());
  }
  return x;
}

template <class X, int N>
Distribution spread(const Placement<N>& placement, const Dims& shape) {
  static_assert(sbp_of<X>.mesh_axes == N,
                "The SBP does not fit this placement. Give one of Split, Broadcast and PartialSum for each mesh axis, "
                "as in Nd<Split<0>, Broadcast>, and no placement for Local.");
  return {shape, mesh_of(placement), sbp_of<X>};
}

template <class X>
Distribution unspread(const Dims& shape) {
  static_assert(is_local_tensor<X>, "A global tensor needs a placement. Pass world.placement() as the first argument.");
  return {shape, nullptr, Local::value};
}

/// Always true, for the reason that `check_policies` is.
template <class T>
constexpr bool check_drawable() {
  constexpr bool floating = FloatDtype<T>;
  static_assert(floating, "Random tensors are floating-point. Draw floats, then use cast<T>(x).");
  return true;
}

template <class T>
struct UniformKernel {
  static_assert(check_drawable<T>());
  /// With more digits, values could round up to 1.
  static constexpr unsigned digits = std::same_as<T, Half>       ? 11
                                     : std::same_as<T, BFloat16> ? 8
                                                                 : std::numeric_limits<T>::digits;
  RandomDraw draw;

  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t position) const {
    return draw.uniform<Wide<T>, digits>(position);
  }
};

template <class T>
struct NormalKernel {
  static_assert(check_drawable<T>());
  RandomDraw draw;
  Wide<T> mean = 0;
  Wide<T> std = 1;

  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t position) const {
    return mean + std * draw.normal<Wide<T>>(position);
  }
};

template <class X, template <class> class Kernel>
X drawn(std::string_view op, const Distribution& where) {
  if constexpr (check_drawable<typename X::Dtype>() && is_float_tensor<X>) {
    return generated<X>(op, where, Kernel<typename X::Dtype>{next_draw(is_local_tensor<X>)});
  } else {
    return X(VariablePtr());
  }
}

struct Spaced {
  double origin, step;

  /// A sum with 1.5 * 2^52 has an integer in its low bits. Compilers vectorise that where they do not a cast.
  TESSERA_HOST_DEVICE double operator()(std::int64_t steps) const {
    return origin + (std::bit_cast<double>(steps + 0x4338000000000000) - 0x1.8p52) * step;
  }
};

/// The second half is measured from the end, so that both ends are exact.
template <class X>
X spaced(const Distribution& where, double start, double end) {
  using T = typename X::Dtype;
  constexpr bool fits = X::axes == 1 && is_float_tensor<X>;
  static_assert(fits, "linspace makes a floating-point vector. Name such a type, then use cast or unflatten.");
  X x = uninitialised<X>("linspace", where);
  const Array& array = array_of(x);
  if (!takes_values(array)) return x;
  const std::int64_t last = where.shape[0] - 1, first = array.box.offset[0];
  const std::int64_t early = std::clamp<std::int64_t>(last / 2 + 1 - first, 0, array.count());
  const double step = last > 0 ? (end - start) / static_cast<double>(last) : 0;
  T* values = static_cast<T*>(array.data());
  X::Device::map({early}, Spaced{start, step}, View<T*>{values, {1}}, View<Counter>{{first}, {1}});
  X::Device::map({array.count() - early}, Spaced{end, step}, View<T*>{values + early, {1}},
                 View<Counter>{{first + early - last}, {1}});
  return x;
}

template <class X>
X diagonal_ones(const Distribution& where) {
  using T = typename X::Dtype;
  static_assert(X::axes == 2, "eye makes a matrix. Name a type with two axes, then use unsqueeze.");
  X x = uninitialised<X>("eye", where);
  const Array& array = array_of(x);
  const auto& [offset, shape] = array.box;
  const std::int64_t first = std::max(offset[0], offset[1]);
  const std::int64_t count = std::min(offset[0] + shape[0], offset[1] + shape[1]) - first;
  if (!takes_values(array)) return x;
  array.elements().zero(array.data(), array.count());
  if (count <= 0) return x;
  T* corner = static_cast<T*>(array.data()) + dot({first - offset[0], first - offset[1]}, array.strides);
  X::Device::map({count}, Constant<Wide<T>>{1}, View<T*>{corner, {array.strides[0] + array.strides[1]}});
  return x;
}

template <class Values>
concept Numbers = requires(const Values& values) { std::ssize(values); } && Number<ValueIn<Values>>;

}  // namespace detail

///@{
/// A tensor with every element equal to `value`.
template <AnyTensor X, int N, Number V>
X full(const Placement<N>& placement, const Shape<X::axes>& shape, V value) {
  return detail::filled<X>(detail::spread<X>(placement, shape), value);
}
template <AnyTensor X, Number V>
X full(const Shape<X::axes>& shape, V value) {
  return detail::filled<X>(detail::unspread<X>(shape), value);
}
///@}

///@{
/// `full` with the value 0.
template <AnyTensor X, int N>
X zeros(const Placement<N>& placement, const Shape<X::axes>& shape) {
  return full<X>(placement, shape, 0);
}
template <AnyTensor X>
X zeros(const Shape<X::axes>& shape) {
  return full<X>(shape, 0);
}
///@}

///@{
/// `full` with the value 1.
template <AnyTensor X, int N>
X ones(const Placement<N>& placement, const Shape<X::axes>& shape) {
  return full<X>(placement, shape, 1);
}
template <AnyTensor X>
X ones(const Shape<X::axes>& shape) {
  return full<X>(shape, 1);
}
///@}

/// A tensor with the type, placement, shape and boundaries of `x`, and every element equal to `value`.
template <AnyTensor X, Number V>
X full_like(const X& x, V value) {
  return detail::filled<X>(detail::array_of(x).distribution(), value);
}

///@{
/// `full_like` with the value 0 or 1.
template <AnyTensor X>
X zeros_like(const X& x) {
  return full_like(x, 0);
}
template <AnyTensor X>
X ones_like(const X& x) {
  return full_like(x, 1);
}
///@}

///@{
/// 0, 1, 2, ... in row-major order of `shape`.
template <AnyTensor X, int N>
X arange(const Placement<N>& placement, const Shape<X::axes>& shape) {
  return detail::generated<X>("arange", detail::spread<X>(placement, shape), detail::Identity{});
}
template <AnyTensor X>
X arange(const Shape<X::axes>& shape) {
  return detail::generated<X>("arange", detail::unspread<X>(shape), detail::Identity{});
}
///@}

///@{
/// `steps` evenly spaced values from `start` to `end`, both included, as a floating-point vector.
template <AnyTensor X, int N, Number V>
X linspace(const Placement<N>& placement, V start, double end, std::int64_t steps) {
  return detail::spaced<X>(detail::spread<X>(placement, {steps}), static_cast<double>(start), end);
}
template <AnyTensor X, Number V>
X linspace(V start, double end, std::int64_t steps) {
  return detail::spaced<X>(detail::unspread<X>({steps}), static_cast<double>(start), end);
}
///@}

///@{
/// A matrix of `shape`, or of `size` rows and columns, with ones on the diagonal and zeros elsewhere.
template <AnyTensor X, int N>
X eye(const Placement<N>& placement, const Shape<2>& shape) {
  return detail::diagonal_ones<X>(detail::spread<X>(placement, shape));
}
template <AnyTensor X>
X eye(const Shape<2>& shape) {
  return detail::diagonal_ones<X>(detail::unspread<X>(shape));
}
template <AnyTensor X, int N>
X eye(const Placement<N>& placement, std::int64_t size) {
  return eye<X>(placement, {size, size});
}
template <AnyTensor X>
X eye(std::int64_t size) {
  return eye<X>({size, size});
}
///@}

///@{
/// Uniform on [0, 1). A global tensor depends on the seed and on how many were drawn before it, and on nothing else.
/// `Local` ones come from a stream for each rank.
template <AnyTensor X, int N>
X rand(const Placement<N>& placement, const Shape<X::axes>& shape) {
  return detail::drawn<X, detail::UniformKernel>("rand", detail::spread<X>(placement, shape));
}
template <AnyTensor X>
X rand(const Shape<X::axes>& shape) {
  return detail::drawn<X, detail::UniformKernel>("rand", detail::unspread<X>(shape));
}
///@}

///@{
/// Standard normal, drawn as for `rand`.
template <AnyTensor X, int N>
X randn(const Placement<N>& placement, const Shape<X::axes>& shape) {
  return detail::drawn<X, detail::NormalKernel>("randn", detail::spread<X>(placement, shape));
}
template <AnyTensor X>
X randn(const Shape<X::axes>& shape) {
  return detail::drawn<X, detail::NormalKernel>("randn", detail::unspread<X>(shape));
}
///@}

///@{
/// A tensor of the given host values, in row-major order of the logical axes whatever the format. Each rank passes the
/// whole tensor and copies its own shard of it.
template <AnyTensor X, int N, detail::Numbers Values = std::initializer_list<typename X::Dtype>>
X from_values(const Placement<N>& placement, const Shape<X::axes>& shape, const Values& values) {
  return detail::uploaded<X>(detail::spread<X>(placement, shape), values);
}
template <AnyTensor X, detail::Numbers Values = std::initializer_list<typename X::Dtype>>
X from_values(const Shape<X::axes>& shape, const Values& values) {
  return detail::uploaded<X>(detail::unspread<X>(shape), values);
}
///@}

}  // namespace tessera
