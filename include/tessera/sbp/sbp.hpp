#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include <tessera/core/error.hpp>

namespace tessera {

/// The most axes that a mesh of ranks can have.
inline constexpr int max_mesh_axes = 3;

/// How a tensor lies along one axis of a mesh, as a value. Ops write their signatures with these.
struct AxisSbp {
  /// One for each of `Broadcast`, `Split` and `PartialSum`.
  enum class Kind : std::uint8_t { broadcast, split, partial_sum };

  Kind kind = Kind::broadcast;  ///< A default `AxisSbp` is `sbp::broadcast`.
  int axis = 0;                 ///< The tensor axis that is split; 0 for the other kinds.

  ///@{
  /// Tests `kind`.
  [[nodiscard]] constexpr bool is_split() const { return kind == Kind::split; }
  [[nodiscard]] constexpr bool is_broadcast() const { return kind == Kind::broadcast; }
  [[nodiscard]] constexpr bool is_partial() const { return kind == Kind::partial_sum; }
  ///@}
  /// Whether it is a split of that very axis.
  [[nodiscard]] constexpr bool splits(int tensor_axis) const { return is_split() && axis == tensor_axis; }
  /// Splits of different axes differ.
  friend constexpr bool operator==(const AxisSbp&, const AxisSbp&) = default;

  /// As the policy is written in code, such as `Split<0>`.
  friend std::string to_string(const AxisSbp& sbp) {
    if (sbp.is_split()) return detail::text("Split<", sbp.axis, ">");
    return detail::text(sbp.is_partial() ? "PartialSum" : "Broadcast");
  }
};

/// The policies as values, for signatures.
namespace sbp {
/// The value of `Split<axis>`.
constexpr AxisSbp split(int axis) { return {AxisSbp::Kind::split, axis}; }
/// The value of `Broadcast`.
inline constexpr AxisSbp broadcast{AxisSbp::Kind::broadcast};
/// The value of `PartialSum`.
inline constexpr AxisSbp partial_sum{AxisSbp::Kind::partial_sum};
}  // namespace sbp

/// An SBP policy as a value: one `AxisSbp` for each mesh axis, and none for `Local`.
struct MeshSbp {
  std::array<AxisSbp, max_mesh_axes> along{};  ///< Outermost first, and `Broadcast` past `mesh_axes`.
  int mesh_axes = 0;                           ///< How many of them count.

  ///@{
  /// The entries in use, by mesh axis.
  constexpr AxisSbp& operator[](int mesh_axis) { return along[static_cast<std::size_t>(mesh_axis)]; }
  constexpr AxisSbp operator[](int mesh_axis) const { return along[static_cast<std::size_t>(mesh_axis)]; }
  [[nodiscard]] constexpr const AxisSbp* begin() const { return along.data(); }
  [[nodiscard]] constexpr const AxisSbp* end() const { return along.data() + mesh_axes; }
  ///@}
  /// Whether it is the value of `Local`.
  [[nodiscard]] constexpr bool is_local() const { return mesh_axes == 0; }
  /// Equal if the policies are.
  friend constexpr bool operator==(const MeshSbp&, const MeshSbp&) = default;

  /// As the policy is written in code, such as `Nd<Split<0>, Broadcast>`.
  friend std::string to_string(const MeshSbp& sbp) {
    if (sbp.mesh_axes < 2) return sbp.is_local() ? detail::text("Local") : to_string(sbp[0]);
    std::string items;
    for (const AxisSbp each : sbp) detail::append_all(items, {items.empty() ? "" : ", ", each});
    return detail::text("Nd<", items, ">");
  }
};

/// Each rank holds a contiguous range of tensor axis `Axis`, in rank order.
template <int Axis>
struct Split {
  static constexpr MeshSbp value{{sbp::split(Axis)}, 1};  ///< For `constexpr` code.
};

/// Each rank holds the whole tensor.
struct Broadcast {
  static constexpr MeshSbp value{{sbp::broadcast}, 1};  ///< For `constexpr` code.
};

/// Each rank holds a summand of the whole shape; the tensor is their sum.
struct PartialSum {
  static constexpr MeshSbp value{{sbp::partial_sum}, 1};  ///< For `constexpr` code.
};

/// One rank's own data, unrelated to what other ranks hold. It has no placement.
struct Local {
  static constexpr MeshSbp value{};  ///< For `constexpr` code.
};

/// `Split<Axis>`, `Broadcast`, `PartialSum`, an `Nd` of those, or `Local`.
template <class S>
concept SbpPolicy = std::is_same_v<decltype(S::value), const MeshSbp>;

/// Any SBP policy but `Local`.
template <class S>
concept GlobalSbp = SbpPolicy<S> && S::value.mesh_axes > 0;

/// One of `Split`, `Broadcast` and `PartialSum` for each axis of a mesh, outermost first.
template <SbpPolicy... Axes>
struct Nd {
  static_assert(sizeof...(Axes) >= 2 && sizeof...(Axes) <= max_mesh_axes && ((Axes::value.mesh_axes == 1) && ...),
                "Nd takes two or three of Split, Broadcast and PartialSum. On a 1-d placement, write the one alone.");
  static constexpr MeshSbp value{{Axes::value[0]...}, sizeof...(Axes)};  ///< For `constexpr` code.
};

namespace kit {

/// A set of axes, of a mesh or a tensor: bit k stands for axis k. `axis_set` makes one.
using AxisSet = unsigned;

/// Whether `axis` is in the set.
constexpr bool contains(AxisSet set, int axis) { return (set >> static_cast<unsigned>(axis) & 1U) != 0; }
/// The axes from 0 up to `count`.
constexpr AxisSet first_axes(int count) { return (1U << static_cast<unsigned>(count)) - 1; }

}  // namespace kit

namespace detail {

constexpr AxisSet axis_bit(int axis) { return 1U << static_cast<unsigned>(axis); }

constexpr AxisSet mesh_axes_of_kind(const MeshSbp& sbp, AxisSbp::Kind kind) {
  AxisSet set = 0;
  for (int k = 0; k < sbp.mesh_axes; ++k)
    if (sbp[k].kind == kind) set |= axis_bit(k);
  return set;
}

constexpr AxisSet partial_axes(const MeshSbp& sbp) { return mesh_axes_of_kind(sbp, AxisSbp::Kind::partial_sum); }
constexpr bool fits_axes(const MeshSbp& sbp, int tensor_axes) {
  for (const AxisSbp each : sbp)
    if (each.is_split() && (each.axis < 0 || each.axis >= tensor_axes)) return false;
  return true;
}

/// `Broadcast` and `PartialSum` are each other's gradients; a split is its own.
constexpr MeshSbp gradient_of(MeshSbp of) {
  for (int k = 0; k < of.mesh_axes; ++k)
    if (!of[k].is_split()) of[k] = of[k].is_partial() ? sbp::broadcast : sbp::partial_sum;
  return of;
}

/// An SBP as a template argument: one hexadecimal digit for each mesh axis, the first axis lowest. (g++ 12 crashes on
/// the `MeshSbp` itself.)
constexpr int encode(const MeshSbp& of) {
  int code = 0;
  for (int k = of.mesh_axes - 1; k >= 0; --k)
    code = 16 * code + (of[k].is_split() ? 3 + of[k].axis : (of[k].is_partial() ? 2 : 1));
  return code;
}

template <int Digit>
using AxisPolicy =
    std::conditional_t<Digit == 1, Broadcast, std::conditional_t<Digit == 2, PartialSum, Split<Digit - 3>>>;

template <int Code>
constexpr auto decode() {
  if constexpr (Code < 0x10) {
    return std::conditional_t<Code == 0, Local, AxisPolicy<Code>>{};
  } else if constexpr (Code < 0x100) {
    return Nd<AxisPolicy<Code % 16>, AxisPolicy<Code / 16>>{};
  } else {
    return Nd<AxisPolicy<Code % 16>, AxisPolicy<Code / 16 % 16>, AxisPolicy<Code / 256>>{};
  }
}

/// The policy with the given code.
template <int Code>
using PolicyOf = decltype(decode<Code>());

}  // namespace detail

namespace kit {

/// The mesh axes along which `sbp` is `Broadcast`.
constexpr AxisSet broadcast_axes(const MeshSbp& sbp) {
  return detail::mesh_axes_of_kind(sbp, AxisSbp::Kind::broadcast);
}

/// The mesh axes that split any of `tensor_axes`.
constexpr AxisSet axes_splitting(const MeshSbp& sbp, AxisSet tensor_axes) {
  AxisSet set = 0;
  for (int k = 0; k < sbp.mesh_axes; ++k)
    if (sbp[k].is_split() && contains(tensor_axes, sbp[k].axis)) set |= detail::axis_bit(k);
  return set;
}

/// Whether one rank holds every value: `Broadcast` along all mesh axes, or `Local`.
constexpr bool is_whole(const MeshSbp& sbp) { return broadcast_axes(sbp) == first_axes(sbp.mesh_axes); }

/// `Broadcast` on every axis of a mesh with `MeshAxes` axes, or `Local` for 0.
template <int MeshAxes>
using Replicated = detail::PolicyOf<detail::encode(MeshSbp{{}, MeshAxes})>;

}  // namespace kit

/// The SBP of the gradient of a tensor with SBP `S`.
template <SbpPolicy S>
using GradientSbp = detail::PolicyOf<detail::encode(detail::gradient_of(S::value))>;

}  // namespace tessera
