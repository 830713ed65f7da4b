#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/tensor/tensor.hpp>

// Reading never communicates, so `if (rank == 0) print(item(loss))` can neither hang nor print one part as the whole.

namespace tessera {
namespace detail {

/// This rank's shard in host memory, in row-major order.
template <class D, class T>
std::vector<T> download_shard(const Array& array) {
  const auto count = static_cast<std::size_t>(array.count());
  if (count == 0) return {};
  const auto download = [&](T* to) {
    D::download(array.box.shape, View<T*>{to, row_major_strides(array.box.shape)},
                View<const T*>{static_cast<const T*>(array.data()), array.strides});
  };
  if constexpr (std::same_as<T, bool>) {
    const auto unpacked = std::make_unique<bool[]>(count);  // NOLINT(modernize-avoid-c-arrays): vector<bool> is bits.
    download(unpacked.get());
    return std::vector<bool>(unpacked.get(), unpacked.get() + count);
  } else {
    std::vector<T> values(count);
    download(values.data());
    return values;
  }
}

inline void check_readable(std::string_view op, const Array& array) {
  refuse_in_captured_step(op);
  if (!array.distribution().has_self())
    fail(op, ": the tensor is on ", *array.distribution().mesh,
         ", and this rank holds none of it. Call to_global<Broadcast>(x, world.placement()) on every rank first");
}

}  // namespace detail

/// The elements of a `Broadcast` or `Local` tensor, in row-major order of the logical axes whatever the format.
template <AnyTensor X>
std::vector<typename X::Dtype> to_vector(const X& x) {
  static_assert(detail::is_whole(detail::sbp_of<X>),
                "to_vector() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.");
  detail::check_readable("to_vector", detail::array_of(x));
  return detail::download_shard<typename X::Device, typename X::Dtype>(detail::array_of(x));
}

/// The only element of a `Broadcast` or `Local` tensor.
template <AnyTensor X>
typename X::Dtype item(const X& x) {
  static_assert(detail::is_whole(detail::sbp_of<X>),
                "item() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.");
  detail::check_readable("item", detail::array_of(x));
  require(x.shape().numel() == 1, "item: the tensor is ", x.shape(), ", not one element. Use to_vector(x)");
  return detail::download_shard<typename X::Device, typename X::Dtype>(detail::array_of(x))[0];
}

}  // namespace tessera
