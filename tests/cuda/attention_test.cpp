// Attention on the GPU, by cuDNN and by our own kernels, against plain loops.

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <vector>

#include <tessera/device/cuda/attention.hpp>

#include "cuda/buffers.hpp"
#include "support/plain_attention.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/cudnn.hpp>
#endif

namespace tessera::test::cuda_attention {

using namespace cuda_buffers;
using detail::AttentionShape;
using Kernel = detail::Attention<Cuda>;

/// The query, the key, the value and `dy`.
using Four = std::array<Doubles, 4>;

/// Values that `Buffer` cannot hold, since they have no NaN.
template <class T, class Given>
std::unique_ptr<detail::Scratch<Cuda, T>> upload(const std::vector<Given>& values) {
  auto memory = std::make_unique<detail::Scratch<Cuda, T>>(std::ssize(values));
  const std::vector<T> host(values.begin(), values.end());
  if (!host.empty())
    Cuda::upload({std::ssize(host)}, detail::View<T*>{memory->data(), {1}}, detail::View<const T*>{host.data(), {1}});
  return memory;
}

/// The gradients of the query, the key and the value; `y`; and if `trains_bias` its gradient. `shift` misaligns the
/// query.
template <class T>
std::array<Doubles, 5> run(const AttentionCase& each, const Four& given, bool trains_bias = true, Index shift = 0) {
  const Buffer<T> q(given[0], shift), k(given[1]), v(given[2]), dy(given[3]), bias(each.bias_values());
  const Buffer<T> dq(std::ssize(given[0])), dk(std::ssize(given[1])), dv(std::ssize(given[2]));
  const Buffer<T> y(std::ssize(given[3])), dbias(trains_bias ? detail::Dims(each.bias).product() : 0);
  const auto mask = upload<std::uint8_t>(each.mask_values());
  const auto lengths = upload<Index>(each.lengths), documents = upload<Index>(each.documents),
             offsets = upload<Index>(each.offsets);
  const detail::AttentionMasking<T> masking{
      {each.lengths.empty() ? nullptr : lengths->data(), each.documents.empty() ? nullptr : documents->data(),
       each.offsets.empty() ? nullptr : offsets->data()},
      each.per_score(reinterpret_cast<const bool*>(mask->data()), each.mask),
      each.per_score<T>(bias.data(), each.bias)};
  const detail::AttentionOperands<const T> x{q.data(), k.data(), v.data()};
  const detail::AttentionStatistics found = Kernel::forward(each.shape, x, masking, y.data(), true);
  Kernel::backward<T>(each.shape, x, masking, found,
                      {y.data(),
                       dy.data(),
                       {dq.data(), dk.data(), dv.data()},
                       trains_bias && each.bias[0] > 0 ? dbias.data() : nullptr});
  return {dq.values(), dk.values(), dv.values(), y.values(), dbias.values()};
}

template <class T>
void check(const AttentionCase& each, double tolerance, bool trains_bias = true, Index shift = 0) {
  INFO(each.shape.queries, " queries, ", each.shape.keys, " keys, depth ", each.shape.depth);
  const double rounding = std::is_same_v<T, Half> ? 0x1p-10 : (std::is_same_v<T, BFloat16> ? 0x1p-7 : 0);
  const auto got = run<T>(each, each.inputs(), trains_bias, shift), wanted = each.results(each.inputs());
  for (std::size_t i = 0; i < (trains_bias ? 5 : 4); ++i) {
    INFO("result ", i);
    CHECK(mismatches(got[i], wanted[i], rounding + tolerance) == 0);
  }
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
    check<T>({shape}, tolerance);
  check<T>({{1, 1, 64, 64, 8, true, true, 0.5, {}}}, tolerance, true, 1);
  for (const AttentionCase& each : masked_attention_cases()) check<T>(each, tolerance);
  check<T>({.shape = {1, 2, 70, 70, 2, true, true, 1, {}}, .bias = {1, 1, 70, 1}}, tolerance);
}

TEST_CASE("our attention reads neither the tiles that a mask rules out, nor a cache beyond the queries") {
  const Gpu gpu;
  for (const AttentionCase& each :
       {AttentionCase{.shape = {1, 1, 4, 800, 8, false, false, 1, {}}, .mask = {1, 1, 4, 800}},
        {.shape = {1, 1, 4, 800, 8, false, true, 1, {}}, .offsets = {188}}}) {
    Four given = each.inputs();
    const auto wanted = each.results(given);
    for (const std::size_t i : {1, 2}) std::fill(given[i].begin() + 192 * 8, given[i].begin() + 512 * 8, not_a_number);
    const auto got = run<float>(each, given);
    for (std::size_t i = 0; i < 4; ++i) CHECK(mismatches(got[i], wanted[i], 2e-6) == 0);
  }
}

TEST_CASE("our attention weighs huge scores exactly, and keeps NaN and infinity to their own queries") {
  const Gpu gpu;
  const AttentionCase each{{1, 1, 3, 70, 1, false, false, 0.3, {}}};
  Four given = each.inputs();
  given[0] = {0x1p40, -0x1p40, 1};
  given[1].assign(70, 0x1p20);
  const auto result = [&] {
    const auto got = run<float>(each, given), wanted = each.results(given);
    CHECK(mismatches(got[3], wanted[3], 1e-6) == 0);
    CHECK(mismatches(got[2], wanted[2], 1e-6) == 0);
    return got[3];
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
  const auto expect_calls = [&](const AttentionCase& each, [[maybe_unused]] int plans, [[maybe_unused]] int calls,
                                bool trains_bias = false) {
#ifdef TESSERA_TEST_DOUBLES
    doubles::cudnn_log() = {};
#endif
    check<T>(each, tolerance, trains_bias);
#ifdef TESSERA_TEST_DOUBLES
    CHECK(doubles::cudnn_log().graphs == plans);
    CHECK(doubles::cudnn_log().executions == calls);
#endif
  };
  const AttentionShape causal{2, 2, 64, 64, 8, true, true, 0.4, {}};
  expect_calls({causal}, 2, 2);
  expect_calls({causal}, 0, 2);
  gpu.runtime.options().deterministic = true;
  expect_calls({causal}, 1, 2);
#ifdef TESSERA_TEST_DOUBLES
  CHECK(doubles::cudnn_log().last_engine == "attention");
#endif
  expect_calls({{2, 3, 5, 64, 16, false, false, 0.3, {}}}, 2, 2);
  // The doubles are an Ampere, whose backward stops at a depth of 128.
  const AttentionShape deep{1, 1, 2, 64, 136, false, false, 0.1, {}};
  expect_calls({deep}, 2, 1);
  expect_calls({deep}, 0, 1);
  expect_calls({{1, 1, 2, 64, 264, false, false, 0.1, {}}}, 1, 0);
  expect_calls({{1, 1, 2, 64, 8, false, false, 1, {0.5, {7, 1}, 0, 128}}}, 0, 0);
  expect_calls({{1, 1, 9, 9, 8, false, true, 1, {}}}, 0, 0);

  const AttentionShape windowed{2, 4, 64, 64, 8, true, true, 0.4, {}, 2, 10};
  expect_calls({windowed}, 2, 2);
  expect_calls({.shape = windowed, .lengths = {0, 30}}, 2, 2);
  expect_calls({.shape = causal, .bias = {1, 2, 64, 64}}, 2, 2);
  expect_calls({.shape = causal, .bias = {2, 1, 64, 64}}, 1, 1, true);
  expect_calls({.shape = causal, .bias = {2, 1, 1, 64}}, 0, 0);
  expect_calls({.shape = causal, .mask = {1, 1, 64, 64}}, 0, 0);
  expect_calls({.shape = causal, .documents = documents_of({60, 4, 64})}, 0, 0);
}

}  // namespace tessera::test::cuda_attention
