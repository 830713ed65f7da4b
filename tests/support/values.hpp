#pragma once

#include <cstdint>
#include <iosfwd>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/world.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>
#include <tessera/testing/values.hpp>

#include "support/transports.hpp"

// Whole tensors on the host, and the ways between them and the ranks' shards.
//
//     on_ranks(3, [](World& world) {
//       const auto x = make_tensor<X>(world.placement(), {{2, 2}, {1, -2, 3, -4}});
//       expect(compare(values_of(relu(x)), {{2, 2}, {1, 0, 3, 0}}));
//     });

namespace tessera::test {

using testing::Values;

/// Those of `testing`, compiled once: <random> would slow down every unit.
Values sample(const detail::Dims& shape, std::uint64_t seed = 0, double low = -2, double high = 2);
Values integers(const detail::Dims& shape, int low, int high, std::uint64_t seed = 0);

/// True if nothing is wrong. `CHECK(verdict)` prints what is.
struct [[nodiscard]] Verdict {
  std::string fault;

  explicit operator bool() const { return fault.empty(); }
  friend std::ostream& operator<<(std::ostream& out, const Verdict& verdict);
};

/// Whether shapes are equal, and values within `tolerance` times the larger of 1 and the wanted one. NaN equals NaN.
Verdict compare(const Values& got, const Values& want, double tolerance = 0);

/// For rank threads, where doctest's assertions do not belong: throws, which `launch` passes on to the test.
void expect(const Verdict& verdict, std::source_location where = std::source_location::current());
void expect(bool holds, std::source_location where = std::source_location::current());

/// The message of the `Error` that `check` throws, if it does.
Verdict verdict_of(detail::FunctionRef<void()> check);

/// Whether `body` ends in an `Error` whose message contains `message`.
Verdict fails_with(const std::string& message, int ranks, detail::FunctionRef<void(World&)> body);

/// This rank's part of `values`. The parts of a partial sum are seeded random summands.
detail::ArrayPtr scatter(const Values& values, const detail::Layout& layout, std::uint64_t seed = 0);

/// This rank's shard.
Values shard_values(const detail::Array& array);

/// The whole tensor. Every rank of the world must call it.
Values whole_values(const detail::ArrayPtr& array);

template <GlobalTensor X, int N>
X make_tensor(const Placement<N>& placement, const Values& values) {
  require(values.shape.size() == X::axes, "make_tensor: ", values.shape, " does not have ", X::axes, " axes");
  const detail::Distribution where = detail::spread<X>(placement, values.shape);
  return X(detail::make_variable(
      scatter(values, detail::layout_of<typename X::Device, typename X::Dtype, typename X::Format>(where))));
}

template <LocalTensor X>
X make_tensor(const Values& values) {
  require(values.shape.size() == X::axes, "make_tensor: ", values.shape, " does not have ", X::axes, " axes");
  const detail::Distribution where = detail::unspread<X>(values.shape);
  return X(detail::make_variable(
      scatter(values, detail::layout_of<typename X::Device, typename X::Dtype, typename X::Format>(where))));
}

template <AnyTensor X>
Values values_of(const X& x) {
  return whole_values(variable_of(x)->array);
}

}  // namespace tessera::test
