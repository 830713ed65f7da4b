#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include <tessera/array/array.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/testing/values.hpp>

// The ways between whole values on the host and one rank's shard of them.

namespace tessera::detail::checks {

using testing::Values;

/// Calls `visit(T{})` for the array's dtype.
template <class Visit>
void with_dtype(const Array& array, const Visit& visit) {
  const auto among = [&](auto... each) {
    ((array.elements().dtype == dtype_id<decltype(each)> ? visit(each) : void()), ...);
  };
  among(float{}, double{}, Half{}, BFloat16{}, std::int32_t{}, std::int64_t{}, std::uint8_t{}, bool{});
}

/// The offset, under `strides`, of the `index`-th element of `shape` in row-major order.
inline std::int64_t offset_of(std::int64_t index, const Dims& shape, const Dims& strides) {
  std::int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; index /= shape[axis--]) offset += index % shape[axis] * strides[axis];
  return offset;
}

/// Summand `index` of `count` that add up to `value` exactly. All but the first are small integers.
inline double summand(double value, std::int64_t index, std::int64_t count, std::uint64_t seed) {
  // Folded and multiplied, or neighbouring elements would get the same summands.
  std::minstd_rand engine(static_cast<std::uint32_t>((seed ^ (seed >> 32U)) * 0x9e3779b97f4a7c15U >> 32U));
  for (std::int64_t other = 1; other < count; ++other) {
    const double part = static_cast<double>(engine() % 7) - 3;
    if (other == index) return part;
    value -= part;
  }
  return value;
}

/// This rank's part of `values`. The parts of a partial sum are seeded random summands.
inline ArrayPtr scatter(const Values& values, const Layout& layout, std::uint64_t seed) {
  require(values.shape == layout.distribution.shape && std::ssize(values.data) == values.shape.product(),
          "scatter: ", values.data.size(), " values as ", values.shape, " do not fill ", layout.distribution.shape);
  ArrayPtr array = make_array(layout);
  const Mesh* mesh = layout.distribution.mesh.get();
  const AxisSet partial = partial_axes(layout.distribution.sbp);
  const std::int64_t index = mesh != nullptr ? mesh->index_along(mesh->coordinate(), partial) : 0;
  const std::int64_t summands = mesh != nullptr ? mesh->size_along(partial) : 1;
  const View<Counter> positions = positions_of(*array);
  std::vector<std::byte> host(layout.elements->bytes(array->count()));
  for (std::int64_t i = 0; i < array->count(); ++i) {
    const std::int64_t position = positions.first[offset_of(i, array->box.shape, positions.strides)];
    const double value =
        summand(values.data[static_cast<std::size_t>(position)], index, summands, hash_combine(seed, position));
    const std::int64_t at = offset_of(i, array->box.shape, array->strides);
    with_dtype(*array, [&]<class T>(T) { reinterpret_cast<T*>(host.data())[at] = convert<T>(value); });
  }
  layout.elements->upload({array->count()}, {array->data(), {1}}, {host.data(), {1}});
  return array;
}

inline Values shard_values(const Array& array) {
  Values values{array.box.shape, std::vector<double>(static_cast<std::size_t>(array.count()))};
  std::vector<std::byte> host(array.elements().bytes(array.count()));
  array.elements().download({array.count()}, {host.data(), {1}}, {array.data(), {1}});
  std::int64_t i = 0;
  for (double& value : values.data) {
    const std::int64_t at = offset_of(i++, array.box.shape, array.strides);
    with_dtype(array, [&]<class T>(T) { value = convert<double>(reinterpret_cast<const T*>(host.data())[at]); });
  }
  return values;
}

}  // namespace tessera::detail::checks
