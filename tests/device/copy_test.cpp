// The CPU's strided copies, against a plain loop.
#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include <tessera/core/format.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::test::device_copy {

using detail::Dims;

/// Strides in a random order of the axes, some with gaps, and for a source some reversed or repeated. `first` becomes
/// the offset of element 0, and `size` that of the memory.
Dims random_strides(const Dims& shape, bool is_source, std::mt19937& engine, std::int64_t& first, std::int64_t& size) {
  Dims order{0, 1, 2}, strides = shape;
  for (int i = 2; i > 0; --i) std::swap(order[i], order[static_cast<int>(engine() % 3) % (i + 1)]);
  first = 0, size = 1;
  for (const std::int64_t axis : order) {
    const auto kind = engine() % 8;
    strides[axis] = kind == 0 ? 2 * size : size;
    size = strides[axis] * shape[axis];
    if (is_source && kind == 1) strides[axis] = 0;
    if (is_source && kind == 2) first += strides[axis] * (shape[axis] - 1), strides[axis] *= -1;
  }
  return strides;
}

template <class T>
bool copies_right(const Dims& shape, std::mt19937& engine) {
  std::int64_t first = 0, size = 0, to_first = 0, to_size = 0;
  const Dims strides = random_strides(shape, true, engine, first, size);
  const Dims to_strides = random_strides(shape, false, engine, to_first, to_size);
  std::vector<T> from(static_cast<std::size_t>(size)), to(static_cast<std::size_t>(to_size), T{1}), wanted = to;
  for (T& value : from) value = static_cast<T>(engine() % 4 == 0 ? 0 : engine());
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    const Dims at{i % shape[0], i / shape[0] % shape[1], i / shape[0] / shape[1]};
    wanted.data()[detail::dot(at, to_strides)] = from.data()[first + detail::dot(at, strides)];
  }
  Cpu::map(shape, kit::Identity{}, detail::View<T*>{to.data(), to_strides},
           detail::View<const T*>{from.data() + first, strides});
  return to == wanted;
}

TEST_CASE("a copy puts each element in its place, and touches no other") {
  const detail::CpuRuntime runtime(2, false);
  std::mt19937 engine(0);
  for (const Dims& shape : {Dims{1, 1, 1}, Dims{7, 3, 70}, Dims{2, 67, 263}, Dims{1, 2, 17001}}) {
    for (int trial = 0; trial < 24; ++trial) {
      CHECK(copies_right<std::uint8_t>(shape, engine));
      CHECK(copies_right<std::uint16_t>(shape, engine));
      CHECK(copies_right<std::int32_t>(shape, engine));
      CHECK(copies_right<std::int64_t>(shape, engine));
    }
  }
}

}  // namespace tessera::test::device_copy
