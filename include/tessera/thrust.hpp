#pragma once

// Copies between `Cuda` tensors and `thrust::device_vector`, on the GPU. Like Thrust's own calls, they return when they
// are done. To share memory instead, pass `thrust::raw_pointer_cast(values.data())` to `from_blob`.

#include <thrust/device_vector.h>

#include <concepts>
#include <cstddef>

#include <tessera/cuda.hpp>

namespace tessera {

/// A `Local` tensor with a copy of `values`, which are in row-major order of the logical axes whatever the format.
template <LocalTensor X>
[[nodiscard]] X from_device_vector(const Shape<X::axes>& shape,
                                   const thrust::device_vector<typename X::Dtype>& values) {
  static_assert(std::same_as<typename X::Device, Cuda>, "from_device_vector gives a Cuda tensor. Then call to_device.");
  detail::refuse_in_captured_step("from_device_vector");
  detail::check_shape("from_device_vector", shape);
  require(values.size() == static_cast<std::size_t>(shape.numel()), "from_device_vector: ", values.size(),
          " values for shape ", shape);
  const detail::ArrayPtr array = detail::make_array(
      detail::layout_of<Cuda, typename X::Dtype, typename X::Format>({shape, nullptr, Local::value}));
  if (array->count() > 0) {
    const void* first = thrust::raw_pointer_cast(values.data());
    detail::ForeignMemory<Cuda>::check("from_device_vector", first);
    detail::CudaEvent(cudaStreamLegacy).block(Cuda::stream());
    array->elements().copy(shape, {array->data(), array->strides}, {first, detail::row_major_strides(shape)});
    Cuda::synchronize();
  }
  return X(detail::make_variable(array));
}

/// `to_vector`, with the result on the rank's GPU.
template <AnyTensor X>
[[nodiscard]] thrust::device_vector<typename X::Dtype> to_device_vector(const X& x) {
  static_assert(std::same_as<typename X::Device, Cuda>,
                "to_device_vector reads a Cuda tensor. Call to_device<Cuda>(x) first.");
  static_assert(detail::is_whole(detail::sbp_of<X>),
                "to_device_vector() reads one rank's data. Call to_global<Broadcast>(x) on every rank first.");
  const detail::Array& array = detail::array_of(x);
  detail::check_readable("to_device_vector", array);
  cudaStream_t stream = Cuda::stream();
  thrust::device_vector<typename X::Dtype> values(static_cast<std::size_t>(array.count()));
  if (array.count() == 0) return values;
  detail::CudaEvent(cudaStreamLegacy).block(stream);
  array.elements().copy(array.shape(),
                        {thrust::raw_pointer_cast(values.data()), detail::row_major_strides(array.shape())},
                        {array.data(), array.strides});
  Cuda::synchronize();
  return values;
}

}  // namespace tessera
