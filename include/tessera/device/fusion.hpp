#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/family.hpp>
#include <tessera/device/loops/view.hpp>

namespace tessera::detail {

inline constexpr std::size_t max_fused_operands = 5;

/// What the backward of an elementwise function of several tensors works on. The views are broadcast to `shape`.
template <class T>
struct FusedOperands {
  struct Operand {
    View<const T*> x;
    T* dx = nullptr;        ///< Lies like `x`. Null if it is not needed.
    std::int64_t size = 0;  ///< Of both. If `shape` has more elements, `dx` is their sum.
  };

  Dims shape;  ///< Not empty.
  View<const T*> dy;
  std::size_t count = 0;
  std::array<Operand, max_fused_operands> operands{};
};

/// A pass that gives all those gradients and their sums, for the dtypes that compute in `float`, where a device has it.
///
/// - `run<N>(operands, kernel)`, where `kernel.lanes(dx, dy, x...)` fills an array of `N` registers.
template <class D>
struct FusedGradients {
  static constexpr bool exists = false;
};

template <>
struct FusedGradients<Cpu>;

}  // namespace tessera::detail
