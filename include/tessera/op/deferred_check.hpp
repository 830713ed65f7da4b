#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/core/reduce_op.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/op/shard.hpp>

namespace tessera::kit {

/// How an op checks values without making the host wait for the device: kernels leave `N` numbers here, and the host
/// judges them once they have arrived. That is at once on the `Cpu`. On a GPU the op goes on first, so its kernels
/// must stay in bounds whatever the values, and the error comes out of the next synchronisation.
template <DevicePolicy D, class T, std::size_t N = 1>
class DeferredCheck {
 public:
  /// Number `i`, as an operand without axes.
  [[nodiscard]] Strided<D, T*> operator[](std::size_t i) const { return {{}, {numbers_.data() + i, {}}}; }

  /// `judge(numbers)` throws if they are bad. It may outlive the op, so it captures by value.
  template <std::invocable<const T*> Judge>
  void check(const Judge& judge) const {
    D::read_later(numbers_.data(), sizeof(T) * N,
                  [judge](const void* numbers) { judge(static_cast<const T*>(numbers)); });
  }

 private:
  detail::Scratch<D, T> numbers_{N};
};

/// Calls `judge(least, largest)` with the extremes of `x` as `T`, unless it is empty. A NaN is both.
template <DtypePolicy T, detail::KernelOperand X, std::invocable<T, T> Judge>
void check_extremes(const X& x, const Judge& judge) {
  if (x.size() == 0) return;
  const DeferredCheck<typename X::Device, T, 2> found;
  reduce_elements<ReduceOp::min>(Identity{}, found[0], x);
  reduce_elements<ReduceOp::max>(Identity{}, found[1], x);
  found.check([judge](const T* extremes) { judge(extremes[0], extremes[1]); });
}

}  // namespace tessera::kit
