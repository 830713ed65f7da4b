#pragma once

#include <cstdint>
#include <memory>

#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/device/memory/foreign_memory.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {

/// A `Local` tensor over the caller's memory, which is aligned, dense in `X`'s format and on `X`'s device. Nothing
/// is copied: in-place ops write there, and the memory must outlive the tensor and every tensor that shares it. On a
/// GPU it must outlive their kernels too, and the caller orders its own use with `Cuda::stream()`.
template <LocalTensor X>
X from_blob(typename X::Dtype* data, const Shape<X::axes>& shape) {
  detail::check_shape("from_blob", shape);
  require(data != nullptr || shape.numel() == 0, "from_blob: a null pointer for shape ", shape);
  require(reinterpret_cast<std::uintptr_t>(data) % sizeof(*data) == 0, "from_blob: the pointer is not aligned to the ",
          sizeof(*data), " bytes of ", detail::dtype_name<typename X::Dtype>(),
          ". Copy the elements to aligned memory first");
  if (shape.numel() > 0) detail::ForeignMemory<typename X::Device>::check("from_blob", data);
  return X(detail::make_variable(detail::make_array(
      detail::layout_of<typename X::Device, typename X::Dtype, typename X::Format>({shape, nullptr, Local::value}),
      std::make_shared<detail::Storage>(data, static_cast<std::size_t>(shape.numel()) * sizeof(*data)))));
}

}  // namespace tessera
