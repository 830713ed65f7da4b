// A convolution adds its input's gradient to those that other branches have left, as under a ResNet's shortcuts.

#include <doctest/doctest.h>

#include <cstddef>
#include <vector>

#include <tessera/cuda.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::cuda_shortcut {

using namespace cuda_buffers;

/// Small whole numbers, whose sums are exact in every dtype.
template <class X>
X whole_numbers(const Shape<4>& shape, int seed) {
  std::vector<typename X::Dtype> values(static_cast<std::size_t>(shape.numel()));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int>((i * i + seed) % 7 % 3) - 1;
  return from_values<X>(shape, values);
}

TEST_CASE_TEMPLATE("the gradients of convolutions that share an input add up", T, BFloat16, double) {
  using X = Tensor<Cuda, T, ChannelsLast<4>, Local>;
  for (const bool benchmark : {false, true}) {
    const Gpu gpu;
    Cuda::set_options({.benchmark = benchmark});
    const auto gradient = [](int first, int last, Index batch) {
      X x = whole_numbers<X>({batch, 2, 4, 4}, 0);
      x.set_requires_grad(true);
      const X input = clone(x);
      X y = conv2d(input, whole_numbers<X>({3, 2, 2, 2}, first));
      for (int i = first + 1; i <= last; ++i) y = y + conv2d(input, whole_numbers<X>({3, 2, 2, 2}, i));
      backward(sum(y));
      return converted<double>(to_vector(x.grad()));
    };
    Doubles want = gradient(1, 1, 2);
    for (const int last : {2, 3, 4}) {
      INFO(last, " branches, benchmark ", benchmark);
      const Doubles term = gradient(last, last, 2);
      for (std::size_t i = 0; i < want.size(); ++i) want[i] += term[i];
      CHECK(gradient(1, last, 2) == want);
    }
    CHECK(gradient(1, 2, 0).empty());
  }
}

}  // namespace tessera::test::cuda_shortcut
