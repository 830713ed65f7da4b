#pragma once

// For tests of Cuda tensors on several ranks.

#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/cuda.hpp>

#include "support/transports.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_ranks {

using Floats = std::vector<float>;
template <class D, class F = Contiguous<1>, class S = Local>
using On = Tensor<D, float, F, S>;
using Vector = On<Cuda>;

/// With the doubles: with a GPU for each rank, with two for all, and with one. Otherwise on the GPUs that there are.
inline void on_gpus(int ranks, Body body) {
#ifdef TESSERA_TEST_DOUBLES
  for (const int gpus : {8, 2, 1}) {
    if (gpus == 2 && ranks <= 2) continue;
    CAPTURE(gpus);
    const doubles::Machine machine({.gpus = gpus});
    const doubles::Resources before = doubles::resources();
    on_ranks(ranks, body);
    CHECK(doubles::nccl_communicators() == 0);
    CHECK(doubles::resources() == before);
  }
#else
  on_ranks(ranks, body);
#endif
}

inline doctest::String message_of(detail::FunctionRef<void()> call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// Small whole numbers, so that the order of a sum does not matter.
inline Floats numbers(int seed, std::int64_t count) {
  Floats values(static_cast<std::size_t>(count));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((7 * seed + 5 * i) % 11) - 5;
  return values;
}

template <class X>
X tensor_of(int seed, const Shape<X::axes>& shape) {
  return from_values<X>(shape, numbers(seed, shape.numel()));
}

}  // namespace tessera::test::cuda_ranks
