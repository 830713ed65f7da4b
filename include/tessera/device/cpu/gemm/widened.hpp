#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

// The tuned kernels exist for `float` and `double`. 16-bit operands pass through `float` copies.

namespace tessera::detail::tiled {

template <class To, class From>
void convert_all(To* to, const From* from, std::int64_t count) {
  parallel_for(count, 1 << 14, [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) to[i] = convert<To>(from[i]);
  });
}

/// An input of `count` elements, or null, as `Wide<T>`.
template <class T>
class WideInput {
 public:
  WideInput(const T* data, std::int64_t /*count*/) : data_(data) {}
  [[nodiscard]] const T* data() const { return data_; }

 private:
  const T* data_;
};

template <Narrow T>
class WideInput<T> {
 public:
  WideInput(const T* data, std::int64_t count) : present_(data != nullptr), copy_(present_ ? count : 0) {
    if (present_) convert_all(copy_.data(), data, count);
  }
  [[nodiscard]] const float* data() const { return present_ ? copy_.data() : nullptr; }

 private:
  bool present_;
  Scratch<Cpu, float> copy_;
};

/// Has `compute(Wide<T>*)` write the `count` elements of `out`.
template <class T, class Compute>
void write_wide(T* out, std::int64_t count, const Compute& compute) {
  if constexpr (Narrow<T>) {
    const Scratch<Cpu, float> wide(count);
    compute(wide.data());
    convert_all(out, wide.data(), count);
  } else {
    compute(out);
  }
}

}  // namespace tessera::detail::tiled
