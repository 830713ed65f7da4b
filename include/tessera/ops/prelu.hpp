#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/per_channel.hpp>
#include <tessera/ops/fuse.hpp>

namespace tessera {
namespace detail {

struct Prelu : Branchless {
  static constexpr std::string_view name = "prelu";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& slope) const {
    return where(x > 0, x, slope * x);
  }
};

}  // namespace detail

/// `leaky_relu` with learned slopes: `weight` is [1], or [C] for `x` [N, C, ...].
template <AnyTensor X, AnyTensor W>
auto prelu(const X& x, const W& weight) {
  static_assert(X::axes > 0, "prelu needs a tensor with axes. Use unsqueeze<0>(x) for a scalar.");
  const auto slopes = detail::per_channel<X::axes>(weight);
  const std::int64_t channels = X::axes > 1 ? x.shape()[1] : 1;
  require(weight.shape()[0] == 1 || weight.shape()[0] == channels, "prelu: the weight is ", weight.shape(), " but ",
          x.shape(), " has ", channels, " channels. Give a slope for each, or one for all");
  return fuse(detail::Prelu{}, x, slopes);
}

}  // namespace tessera
