#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

// The tuned kernels exist for `float` and `double`. 16-bit operands pass through `float` copies.

namespace tessera::detail::tiled {

struct ConvertRun {
  template <int Bytes, class To, class From>
  [[gnu::always_inline]] static void run(To* to, const From* from, std::int64_t count) {
    constexpr int lanes = Bytes / sizeof(float);
    Vector<float, Bytes> wide;
    std::int64_t i = 0;
    for (; i + lanes <= count; i += lanes) load_wide<lanes>(wide, from + i), store_narrow<lanes>(to + i, wide);
    for (; i < count; ++i) to[i] = convert<To>(from[i]);
  }
};

/// Between `float` and a 16-bit type.
template <class To, class From>
void convert_all(To* to, const From* from, std::int64_t count) {
  parallel_for(count, 1 << 14,
               [&](Range range) { run_streaming<ConvertRun>(to + range.begin, from + range.begin, range.size()); });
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
