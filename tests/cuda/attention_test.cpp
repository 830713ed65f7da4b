// Attention on the GPU, by cuDNN and by our own kernels, against its composition from batched products.

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <limits>

#include <tessera/device/cuda/attention.hpp>
#include <tessera/ops/detail/composed_attention.hpp>

#include "cuda/buffers.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/cudnn.hpp>
#endif

namespace tessera::test::cuda_attention {

using namespace cuda_buffers;
using detail::AttentionShape;
using Kernel = detail::Attention<Cuda>;

/// The query, the key and the value, and `dy`; or the three gradients and `y`.
using Four = std::array<Doubles, 4>;

Four inputs(const AttentionShape& shape) {
  Four values;
  for (std::size_t i = 0; i < 4; ++i) {
    values[i] = sixteenths(shape.batch * shape.strides(i % 3 == 0 ? shape.queries : shape.keys)[0], i + 1);
    for (double& value : values[i]) value /= 4;
  }
  return values;
}

Four composed(const AttentionShape& shape, const Four& given) {
  using Reference = detail::ComposedAttention<Cuda>;
  const Buffer<double> q(given[0]), k(given[1]), v(given[2]), dy(given[3]);
  const Buffer<double> dq(std::ssize(given[0])), dk(std::ssize(given[1])), dv(std::ssize(given[2]));
  const Buffer<double> y(std::ssize(given[3]));
  Reference::forward<double>(shape, {q.data(), k.data(), v.data()}, y.data());
  Reference::backward<double>(shape, {q.data(), k.data(), v.data()}, dy.data(), {dq.data(), dk.data(), dv.data()});
  return {dq.values(), dk.values(), dv.values(), y.values()};
}

/// `shift` misaligns the query.
template <class T>
void check(const AttentionShape& shape, const Four& given, double tolerance, Index shift = 0) {
  INFO(shape.queries, " queries, ", shape.keys, " keys, depth ", shape.depth);
  const Buffer<T> q(given[0], shift), k(given[1]), v(given[2]), dy(given[3]);
  const Buffer<T> dq(std::ssize(given[0])), dk(std::ssize(given[1])), dv(std::ssize(given[2]));
  const Buffer<T> y(std::ssize(given[3]));
  const detail::AttentionOperands<const T> x{q.data(), k.data(), v.data()};
  const detail::AttentionStatistics found = Kernel::forward(shape, x, y.data());
  Kernel::backward<T>(shape, x, y.data(), found, dy.data(), {dq.data(), dk.data(), dv.data()});
  const Four wanted = composed(shape, given);
  CHECK(y.faults(wanted[3], tolerance) == 0);
  CHECK(dq.faults(wanted[0], tolerance) == 0);
  CHECK(dk.faults(wanted[1], tolerance) == 0);
  CHECK(dv.faults(wanted[2], tolerance) == 0);
}

TEST_CASE_TEMPLATE("our attention covers partial tiles of tokens and features, masks and dropout", T, float, double,
                   Half) {
  const Gpu gpu;
  const double tolerance = std::is_same_v<T, double> ? 1e-13 : (std::is_same_v<T, float> ? 2e-6 : 0x1p-10);
  for (const AttentionShape& shape : {AttentionShape{1, 2, 131, 131, 8, true, true, 0.7, {}},
                                      {2, 2, 5, 67, 16, false, false, 0.3, {0.25, {7, 1}, 11, 3 * 5 * 67}},
                                      {1, 1, 70, 9, 69, true, true, 0.2, {}},
                                      {1, 1, 3, 70, 5, false, true, 1, {}},
                                      {1, 1, 4, 4, 3, false, false, 1, {1, {7, 1}, 0, 16}},
                                      {3, 1, 1, 1, 1, true, false, 1, {}}})
    check<T>(shape, inputs(shape), tolerance);
  const AttentionShape whole_vectors{1, 1, 64, 64, 8, true, true, 0.5, {}};
  check<T>(whole_vectors, inputs(whole_vectors), tolerance, 1);
}

TEST_CASE("our attention weighs huge scores exactly, and keeps NaN and infinity to their own queries") {
  const Gpu gpu;
  const AttentionShape shape{1, 1, 3, 70, 1, false, false, 0.3, {}};
  Four given = inputs(shape);
  given[0] = {0x1p40, -0x1p40, 1};
  given[1].assign(70, 0x1p20);
  const auto result = [&] {
    const Buffer<float> q(given[0]), k(given[1]), v(given[2]), dy(given[3]), y(3), dq(3), dk(70), dv(70);
    const detail::AttentionOperands<const float> x{q.data(), k.data(), v.data()};
    Kernel::backward<float>(shape, x, y.data(), Kernel::forward(shape, x, y.data()), dy.data(),
                            {dq.data(), dk.data(), dv.data()});
    const Four wanted = composed(shape, given);
    CHECK(y.faults(wanted[3], 1e-6) == 0);
    CHECK(dv.faults(wanted[2], 1e-6) == 0);
    return y.values();
  };
  CHECK(std::isfinite(result()[0]));
  // A whole tile of keys that the first query must ignore, and the second cannot.
  given[0] = {1, -1, not_a_number};
  std::fill_n(given[1].begin(), 64, -std::numeric_limits<double>::infinity());
  const Doubles y = result();
  CHECK((std::isfinite(y[0]) && std::isnan(y[1]) && std::isnan(y[2])));
}

TEST_CASE_TEMPLATE("cuDNN's attention takes what it can, and ours the rest", T, Half, BFloat16) {
  Gpu gpu;
  const double tolerance = std::is_same_v<T, Half> ? 0x1p-9 : 0x1p-6;
  const auto expect_calls = [&](const AttentionShape& shape, [[maybe_unused]] int plans, [[maybe_unused]] int calls) {
#ifdef TESSERA_TEST_DOUBLES
    doubles::cudnn_log() = {};
#endif
    check<T>(shape, inputs(shape), tolerance);
#ifdef TESSERA_TEST_DOUBLES
    CHECK(doubles::cudnn_log().graphs == plans);
    CHECK(doubles::cudnn_log().executions == calls);
#endif
  };
  const AttentionShape causal{2, 2, 64, 64, 8, true, true, 0.4, {}};
  expect_calls(causal, 2, 2);
  expect_calls(causal, 0, 2);
  gpu.runtime.options().deterministic = true;
  expect_calls(causal, 1, 2);
#ifdef TESSERA_TEST_DOUBLES
  CHECK(doubles::cudnn_log().last_engine == "attention");
#endif
  expect_calls({2, 3, 5, 64, 16, false, false, 0.3, {}}, 2, 2);
  // The doubles are an Ampere, whose backward stops at a depth of 128.
  const AttentionShape deep{1, 1, 2, 64, 136, false, false, 0.1, {}};
  expect_calls(deep, 2, 1);
  expect_calls(deep, 0, 1);
  expect_calls({1, 1, 2, 64, 264, false, false, 0.1, {}}, 1, 0);
  expect_calls({1, 1, 2, 64, 8, false, false, 1, {0.5, {7, 1}, 0, 128}}, 0, 0);
  expect_calls({1, 1, 9, 9, 8, false, true, 1, {}}, 0, 0);
}

}  // namespace tessera::test::cuda_attention
