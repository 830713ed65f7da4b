#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// A bias of `count` elements, or null, in the type of the sums.
template <class T>
class WideBias {
 public:
  WideBias(const T* bias, std::int64_t count) : copy_(Narrow<T> && bias != nullptr ? count : 0) {
    if constexpr (!Narrow<T>) {
      data_ = bias;
    } else if (bias != nullptr) {
      for (std::int64_t i = 0; i < count; ++i) copy_.data()[i] = widen(bias[i]);
      data_ = copy_.data();
    }
  }

  [[nodiscard]] const Wide<T>* data() const { return data_; }

 private:
  Scratch<Cpu, Wide<T>> copy_;
  const Wide<T>* data_ = nullptr;
};

}  // namespace tessera::detail::tiled
