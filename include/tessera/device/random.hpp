#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/family.hpp>
#include <tessera/device/loops/view.hpp>

namespace tessera::detail {

template <class Kernel>
struct WithBits {
  RandomDraw draw;
  Kernel kernel;
  template <class... T>
  TESSERA_HOST_DEVICE auto operator()(std::int64_t position, T... x) const {
    return kernel(draw.bits(position), x...);
  }
};

template <class W>
struct NormalAt {
  RandomDraw draw;
  TESSERA_HOST_DEVICE W operator()(std::int64_t position) const { return draw.normal<W>(position); }
};

/// Maps over a draw's numbers, which a device may make faster in bulk than one by one.
template <class D>
struct RandomMaps {
  /// `out = kernel(draw.bits(position), in...)`.
  template <class Kernel, class T, class... In>
  static void of_bits(const Dims& shape, RandomDraw draw, const View<Counter>& positions, const Kernel& kernel,
                      const View<T*>& out, const View<In>&... in) {
    D::map(shape, WithBits<Kernel>{draw, kernel}, out, positions, in...);
  }

  /// `out = draw.normal(position)`, up to rounding.
  template <class T>
  static void normal(const Dims& shape, RandomDraw draw, const View<Counter>& positions, const View<T*>& out) {
    D::map(shape, NormalAt<Wide<T>>{draw}, out, positions);
  }
};

template <>
struct RandomMaps<Cpu>;

}  // namespace tessera::detail
