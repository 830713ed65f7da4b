#pragma once

#include <cstddef>
#include <vector>

#include "support/trials.hpp"

// `testing::check_gradients`, with a `Verdict` for doctest.
//
//     using X = Tensor<Device, double, Contiguous<2>, Split<0>>;
//     using W = Tensor<Device, double, Contiguous<2>, Broadcast>;
//     CHECK(check_gradients(on<X, W>([](auto x, auto w) { return matmul(x, w); }), {sample({4, 3}), sample({3, 2})}));

namespace tessera::test {

/// Checks every `double` operand but the last `constants`. Values must lie 1e-6 or more from any kink.
Verdict check_gradients(const Computation& computation, const std::vector<Values>& operands, std::size_t constants = 0);

}  // namespace tessera::test
