#include "support/values.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <iomanip>
#include <random>
#include <sstream>

#include <tessera/comm/launch.hpp>

namespace tessera::test {
namespace {

using detail::Array;
using detail::Dims;

/// Calls `visit(T{})` for the array's dtype.
template <class Visit>
void with_dtype(const Array& array, const Visit& visit) {
  const auto among = [&](auto... each) {
    ((array.elements().dtype == detail::dtype_name<decltype(each)>() ? visit(each) : void()), ...);
  };
  among(float{}, double{}, Half{}, BFloat16{}, std::int32_t{}, std::int64_t{}, std::uint8_t{}, bool{});
}

/// The offset, under `strides`, of the `index`-th element of `shape` in row-major order.
std::int64_t offset_of(std::int64_t index, const Dims& shape, const Dims& strides) {
  std::int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; index /= shape[axis--]) offset += index % shape[axis] * strides[axis];
  return offset;
}

/// Summand `index` of `count` that add up to `value` exactly. All but the first are small integers.
double summand(double value, std::int64_t index, std::int64_t count, std::uint64_t seed) {
  std::minstd_rand engine(static_cast<std::uint32_t>(seed >> 16U));
  for (std::int64_t other = 1; other < count; ++other) {
    const double part = static_cast<double>(engine() % 7) - 3;
    if (other == index) return part;
    value -= part;
  }
  return value;
}

}  // namespace

Values sample(const Dims& shape, std::uint64_t seed, double low, double high) {
  const auto count = static_cast<std::size_t>(shape.product());
  const std::size_t slots = std::bit_ceil(std::max<std::size_t>(2 * count, 64));
  std::vector<double> grid(slots);
  for (std::size_t i = 0; i < slots; ++i)
    grid[i] = low + (high - low) * (static_cast<double>(i) + 0.5) / static_cast<double>(slots);
  std::mt19937_64 engine(seed);
  for (std::size_t i = 0; i < count; ++i) std::swap(grid[i], grid[i + engine() % (slots - i)]);
  grid.resize(count);
  return {shape, std::move(grid)};
}

Values integers(const Dims& shape, int low, int high, std::uint64_t seed) {
  Values values{shape, std::vector<double>(static_cast<std::size_t>(shape.product()))};
  std::mt19937_64 engine(seed);
  const int choices = high - low + 1;
  for (double& value : values.data) value = low + static_cast<double>(engine() % static_cast<std::uint64_t>(choices));
  return values;
}

std::ostream& operator<<(std::ostream& out, const Verdict& verdict) {
  return out << (verdict ? "no fault" : verdict.fault);
}

Verdict compare(const Values& got, const Values& want, double tolerance) {
  if (got.shape != want.shape || got.data.size() != want.data.size())
    return {detail::text(got.data.size(), " values as ", got.shape, ", not ", want.data.size(), " as ", want.shape)};
  for (std::size_t i = 0; i < want.data.size(); ++i) {
    const double a = got.data[i];
    const double b = want.data[i];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (std::isfinite(b) && std::abs(a - b) <= tolerance * std::max(1.0, std::abs(b))) continue;
    std::ostringstream fault;
    fault << std::setprecision(15) << "element " << i << " of " << to_string(want.shape) << " is " << a << ", not "
          << b;
    return {fault.str()};
  }
  return {};
}

void expect(const Verdict& verdict, std::source_location where) {
  require(verdict.fault.empty(), where.file_name(), ":", where.line(), ": ", verdict.fault);
}

void expect(bool holds, std::source_location where) { expect(Verdict{holds ? "" : "this does not hold"}, where); }

Verdict fails_with(const std::string& message, int ranks, detail::FunctionRef<void(World&)> body) {
  try {
    on_ranks(ranks, body);
  } catch (const Error& error) {
    if (std::string(error.what()).find(message) != std::string::npos) return {};
    return {detail::text("the error is: ", error.what())};
  }
  return {"there is no error"};
}

detail::ArrayPtr scatter(const Values& values, const detail::Layout& layout, std::uint64_t seed) {
  require(values.shape == layout.distribution.shape && std::ssize(values.data) == values.shape.product(),
          "scatter: ", values.data.size(), " values as ", values.shape, " do not fill ", layout.distribution.shape);
  detail::ArrayPtr array = detail::make_array(layout);
  const detail::Mesh* mesh = layout.distribution.mesh.get();
  const detail::AxisSet partial = detail::partial_axes(layout.distribution.sbp);
  const std::int64_t index = mesh != nullptr ? mesh->index_along(mesh->coordinate(), partial) : 0;
  const std::int64_t summands = mesh != nullptr ? mesh->size_along(partial) : 1;
  const detail::View<detail::Counter> positions = detail::positions_of(*array);
  std::vector<std::byte> host(layout.elements->bytes(array->count()));
  for (std::int64_t i = 0; i < array->count(); ++i) {
    const std::int64_t position = positions.first[offset_of(i, array->box.shape, positions.strides)];
    const double value =
        summand(values.data[static_cast<std::size_t>(position)], index, summands, detail::hash_combine(seed, position));
    const std::int64_t at = offset_of(i, array->box.shape, array->strides);
    with_dtype(*array, [&]<class T>(T) { reinterpret_cast<T*>(host.data())[at] = detail::convert<T>(value); });
  }
  layout.elements->upload({array->count()}, {array->data(), {1}}, {host.data(), {1}});
  return array;
}

Values shard_values(const Array& array) {
  Values values{array.box.shape, std::vector<double>(static_cast<std::size_t>(array.count()))};
  std::vector<std::byte> host(array.elements().bytes(array.count()));
  array.elements().download({array.count()}, {host.data(), {1}}, {array.data(), {1}});
  std::int64_t i = 0;
  for (double& value : values.data) {
    const std::int64_t at = offset_of(i++, array.box.shape, array.strides);
    with_dtype(array,
               [&]<class T>(T) { value = detail::convert<double>(reinterpret_cast<const T*>(host.data())[at]); });
  }
  return values;
}

Values whole_values(const detail::ArrayPtr& array) {
  const std::shared_ptr<const detail::Mesh>& mesh = array->distribution().mesh;
  if (!mesh) return shard_values(*array);
  const detail::Distribution everywhere(array->shape(), detail::communicator_of(*mesh, "gather").world(),
                                        Broadcast::value);
  return shard_values(*detail::redistribute(array, everywhere, "gather"));
}

}  // namespace tessera::test
