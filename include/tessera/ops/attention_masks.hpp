#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <type_traits>

#include <tessera/autograd/variable.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

/// No tensor, or one of `T` on `D` with `Least` to `Most` axes, in any format and under any SBP.
template <class D, class T, int Least, int Most = Least>
struct OptionalTensor {
  VariablePtr variable;
  const Dims* row_major = nullptr;  ///< The order of its axes if it were `Contiguous`.

  OptionalTensor() = default;
  OptionalTensor(std::nullopt_t /*none*/) {}

  template <AnyTensor X>
  OptionalTensor(const X& x) : variable(variable_of(x)), row_major(&order_of<Contiguous<X::axes>>) {
    constexpr bool device = std::same_as<typename X::Device, D>, dtype = std::same_as<typename X::Dtype, T>;
    constexpr bool axes = X::axes >= Least && X::axes <= Most;
    static_assert(device, "A mask is on another device than the query. Move it with to_device<D>(x).");
    static_assert(dtype,
                  "Attention's mask is bool, its bias has the query's dtype, and its other masks are std::int64_t. "
                  "Convert this one with cast<T>(x).");
    static_assert(axes,
                  "Attention's mask and bias have up to 4 axes, documents have 2, and key_lengths and query_offsets "
                  "have 1. Reshape this one with flatten, squeeze or unsqueeze.");
  }

  template <AnyTensor X>
  OptionalTensor(const std::optional<X>& x) : OptionalTensor(x ? OptionalTensor(*x) : OptionalTensor()) {}

  explicit operator bool() const { return variable != nullptr; }
};

}  // namespace detail

/// The tensors that decide which keys a query sees, as in `{.mask = allowed, .key_lengths = lengths}`. Each member
/// takes a tensor or a `std::optional` of one, under any SBP: it follows a split of the batch or of the heads. A query
/// sees the keys that all of them allow, and gives zeros if there is none.
template <DevicePolicy D, FloatDtype T>
struct AttentionMasks {
  /// True where a query may see a key. It broadcasts to [batch, heads, queries, keys]. Its batch may also be a divisor
  /// `n` of the query's, and then sample `i` uses mask `i % n`, as the windows of several images do.
  detail::OptionalTensor<D, bool, 0, 4> mask{};
  /// Added to the scaled scores. It broadcasts as `mask` does, and gets its gradient.
  detail::OptionalTensor<D, T, 0, 4> bias{};
  /// [batch]: only so many first keys of each sample count.
  detail::OptionalTensor<D, std::int64_t, 1> key_lengths{};
  /// [batch, keys]: each run of equal numbers is a document, and a query sees only its own.
  detail::OptionalTensor<D, std::int64_t, 2> documents{};
  /// [batch]: query `i` of a sample is at position `query_offsets + i` among its keys, as when it continues a cache.
  /// `is_causal`, `window` and `documents` go by that position.
  detail::OptionalTensor<D, std::int64_t, 1> query_offsets{};
};

/// The masks for a query of type `X`.
template <AnyTensor X>
using AttentionMasksFor =
    AttentionMasks<typename X::Device, std::conditional_t<FloatDtype<typename X::Dtype>, typename X::Dtype, float>>;

}  // namespace tessera
