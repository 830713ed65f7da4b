#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// A device and a dtype below the types: all that conversions, transports and autograd need to know of them, so that
/// those are compiled once.
struct Elements {
  std::string_view device;
  DtypeId dtype;
  std::size_t size;
  AllocatorSource allocator;
  void (*zero)(void* data, std::int64_t count);
  void (*copy)(const Dims& shape, const View<void*>& to, const View<const void*>& from);
  /// Combines dense arrays element by element, in the order given and in `Wide` precision. `out` may be one of them.
  void (*combine)(ReduceOp op, void* out, std::span<const void* const> in, std::int64_t count);
  /// Strided copies from and to host memory.
  void (*upload)(const Dims& shape, const View<void*>& to, const View<const void*>& from);
  void (*download)(const Dims& shape, const View<void*>& to, const View<const void*>& from);
  /// For the 16-bit dtypes, and null for the others: `float`, and the ways between dense arrays of the two.
  const Elements* wide = nullptr;
  void (*add_to_wide)(void* sum, const void* term, std::int64_t count) = nullptr;
  void (*round_from_wide)(void* out, const void* sum, std::int64_t count) = nullptr;

  [[nodiscard]] std::size_t bytes(std::int64_t count) const { return static_cast<std::size_t>(count) * size; }
  void* advance(void* data, std::int64_t count) const { return static_cast<std::byte*>(data) + bytes(count); }
  const void* advance(const void* data, std::int64_t count) const {
    return static_cast<const std::byte*>(data) + bytes(count);
  }
};

/// Combines by a `ReduceOp` that is known at run time.
template <class T>
struct CombineBy {
  ReduceOp op;

  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    switch (op) {
      case ReduceOp::min: return Combine<ReduceOp::min, T>{}(a, b);
      case ReduceOp::max: return Combine<ReduceOp::max, T>{}(a, b);
      case ReduceOp::product: return Combine<ReduceOp::product, T>{}(a, b);
      default: return Combine<ReduceOp::sum, T>{}(a, b);
    }
  }
};

template <class T>
struct DivideBy {
  std::int64_t divisor;

  TESSERA_HOST_DEVICE auto operator()(T value) const {
    return value / static_cast<std::common_type_t<T, int>>(divisor);
  }
};

template <class D, class T>
struct TypedElements {
  static void zero(void* data, std::int64_t count) {
    D::map({count}, Constant<Wide<T>>{}, dense(static_cast<T*>(data)));
  }

  static void copy(const Dims& shape, const View<void*>& to, const View<const void*>& from) {
    D::map(shape, Identity{}, typed(to), typed(from));
  }

  static void upload(const Dims& shape, const View<void*>& to, const View<const void*>& from) {
    D::upload(shape, typed(to), typed(from));
  }

  static void download(const Dims& shape, const View<void*>& to, const View<const void*>& from) {
    D::download(shape, typed(to), typed(from));
  }

  static void combine(ReduceOp op, void* out, std::span<const void* const> in, std::int64_t count) {
    const auto input = [&](std::size_t i) { return dense(static_cast<const T*>(in[i])); };
    const View<T*> result = dense(static_cast<T*>(out));
    if (in.size() == 2 && op == ReduceOp::sum) return fold(op, count, result, input(0), input(1));
    const Scratch<D, Wide<T>> scratch(count);
    const View<Wide<T>*> total = dense(scratch.data());
    const View<const Wide<T>*> so_far = dense<const Wide<T>>(scratch.data());
    D::map({count}, Identity{}, total, input(0));
    for (std::size_t i = 1; i < in.size(); ++i) fold(op, count, total, so_far, input(i));
    if (op != ReduceOp::mean) return D::map({count}, Identity{}, result, so_far);
    D::map({count}, DivideBy<Wide<T>>{static_cast<std::int64_t>(in.size())}, result, so_far);
  }

  static void add_to_wide(void* sum, const void* term, std::int64_t count) {
    fold(ReduceOp::sum, count, dense(static_cast<Wide<T>*>(sum)), dense(static_cast<const Wide<T>*>(sum)),
         dense(static_cast<const T*>(term)));
  }

  static void round_from_wide(void* out, const void* sum, std::int64_t count) {
    D::map({count}, Identity{}, dense(static_cast<T*>(out)), dense(static_cast<const Wide<T>*>(sum)));
  }

 private:
  static View<T*> typed(const View<void*>& view) { return {static_cast<T*>(view.first), view.strides}; }
  static View<const T*> typed(const View<const void*>& view) {
    return {static_cast<const T*>(view.first), view.strides};
  }

  template <class U>
  static View<U*> dense(U* data) {
    return {data, {1}};
  }

  template <class U>
  static void fold(ReduceOp op, std::int64_t count, const View<U*>& out, const View<const U*>& a,
                   const View<const T*>& b) {
    if (op == ReduceOp::sum) return D::map({count}, Combine<ReduceOp::sum, Wide<T>>{}, out, a, b);
    D::map({count}, CombineBy<Wide<T>>{op}, out, a, b);
  }
};

template <class D, class T>
constexpr Elements make_elements();

template <DevicePolicy D, DtypePolicy T>
inline constexpr Elements elements_of = make_elements<D, T>();

template <class D, class T>
constexpr Elements make_elements() {
  using Typed = TypedElements<D, T>;
  Elements elements{D::name,      dtype_id<T>,     sizeof(T),      &D::allocator,   &Typed::zero,
                    &Typed::copy, &Typed::combine, &Typed::upload, &Typed::download};
  if constexpr (Narrow<T>) {
    elements.wide = &elements_of<D, float>;
    elements.add_to_wide = &Typed::add_to_wide;
    elements.round_from_wide = &Typed::round_from_wide;
  }
  return elements;
}

}  // namespace tessera::detail
