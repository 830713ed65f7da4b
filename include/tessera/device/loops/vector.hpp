#pragma once

// The compiler's vector types, in which a functor's `lanes` and the tuned CPU kernels are written.

namespace tessera::detail {

template <class T, int Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
  using Unaligned [[gnu::vector_size(Bytes), gnu::aligned(alignof(T)), gnu::may_alias]] = T;
};

/// A register of `Bytes` bytes. Pass it by reference: by value, its calling convention depends on the target.
template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class V, class T>
[[gnu::always_inline]] inline void load(V& to, const T* from) {
  to = *reinterpret_cast<const typename VectorOf<T, sizeof(V)>::Unaligned*>(from);
}

template <class V, class T>
[[gnu::always_inline]] inline void store(T* to, const V& from) {
  *reinterpret_cast<typename VectorOf<T, sizeof(V)>::Unaligned*>(to) = from;
}

}  // namespace tessera::detail
