#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/memory/foreign_memory.hpp>
#include <tessera/tensor/tensor.hpp>

// Tensors to and from other libraries. The structs are those of the caller's own <dlpack.h>, so that there is only one.

namespace tessera {

/// `DLManagedTensorVersioned`, or the older `DLManagedTensor`.
template <class M>
concept DlpackTensor = requires(M managed) {
  managed.dl_tensor.byte_offset;
  managed.manager_ctx;
  managed.deleter(&managed);
};

/// For `to_dlpack` and `from_dlpack`.
struct DlpackOptions {
  /// On `Cuda`, the `cudaStream_t` on which the other library uses the memory, by default the legacy default stream.
  /// It is ordered with the rank's kernels when the loan begins and ends, without a wait, and must live that long.
  void* stream = nullptr;
  /// Whether to copy the elements. If left out, they are copied only where they cannot be shared.
  std::optional<bool> copy = std::nullopt;
};

namespace detail {

template <class M>
concept VersionedDlpack = requires(M managed) { managed.version.major; };

inline constexpr std::uint64_t dlpack_read_only = 1;
inline constexpr std::uint64_t dlpack_is_copied = 2;

template <class T>
constexpr std::uint8_t dlpack_code() {
  if (std::same_as<T, bool>) return 6;
  if (std::same_as<T, BFloat16>) return 4;
  if (FloatDtype<T>) return 2;
  return std::same_as<T, std::uint8_t> ? 1 : 0;
}

/// What an exported tensor points into.
template <class M>
struct DlpackExport {
  M managed{};
  std::shared_ptr<Storage> storage;
  Dims shape;
  Dims strides;
  std::function<void()> end_loan;
};

/// A copy, in `layout`, of elements at any strides and any address.
template <class D>
ArrayPtr copy_of_foreign(const Layout& layout, const std::byte* first, const Dims& strides) {
  ArrayPtr array = make_array(layout);
  const Elements& elements = *layout.elements;
  std::optional<Storage> aligned;
  if (reinterpret_cast<std::uintptr_t>(first) % elements.size != 0) {
    Range reach{0, 1};
    for (int axis = 0; axis < strides.size(); ++axis)
      (strides[axis] < 0 ? reach.begin : reach.end) += (array->shape()[axis] - 1) * strides[axis];
    const std::size_t before = elements.bytes(-reach.begin);
    const std::size_t bytes = elements.bytes(reach.size());
    auto* start = static_cast<std::byte*>(aligned.emplace(elements.allocator(), bytes).data());
    elements_of<D, std::uint8_t>.copy({static_cast<std::int64_t>(bytes)}, {start, {1}}, {first - before, {1}});
    first = start + before;
  }
  elements.copy(array->shape(), {array->data(), array->strides}, {first, strides});
  return array;
}

}  // namespace detail

/// `x` for another library, which shares its memory until it calls the deleter. That may be on any thread, and after
/// the launch. Autograd does not see the other library's writes.
///
///     DLManagedTensorVersioned* lent = to_dlpack<DLManagedTensorVersioned>(x);
template <DlpackTensor M, AnyTensor X>
[[nodiscard]] M* to_dlpack(const X& x, const DlpackOptions& options = {}) {
  static_assert(detail::is_local_tensor<X>, "DLPack describes one rank's data. Call to_local(x) first.");
  using Foreign = detail::ForeignMemory<typename X::Device>;
  using Export = detail::DlpackExport<M>;
  require(!variable_of(x)->is_recorded(), "to_dlpack: gradients cannot follow. Pass detach(x)");
  detail::forbid_recording("lends memory to another library");
  const bool copies = options.copy.value_or(false);
  const detail::ArrayPtr array = copies ? detail::copy_of(detail::array_of(x)) : variable_of(x)->array;
  array->unshare();
  array->storage->mark_lent();
  auto owner = std::make_unique<Export>(
      Export{{}, array->storage, array->shape(), array->strides, Foreign::lend(options.stream)});

  M& managed = owner->managed;
  auto& tensor = managed.dl_tensor;
  tensor.data = array->count() > 0 ? array->data() : nullptr;
  tensor.device = {static_cast<decltype(tensor.device.device_type)>(Foreign::dlpack_type), Foreign::dlpack_id()};
  tensor.ndim = X::axes;
  tensor.dtype = {detail::dlpack_code<typename X::Dtype>(), 8 * sizeof(typename X::Dtype), 1};
  tensor.shape = &owner->shape[0];
  tensor.strides = &owner->strides[0];
  if constexpr (detail::VersionedDlpack<M>) {
    managed.version = {1, 0};
    managed.flags = copies ? detail::dlpack_is_copied : 0;
  }
  managed.deleter = [](M* self) { std::unique_ptr<Export>(static_cast<Export*>(self->manager_ctx))->end_loan(); };
  managed.manager_ctx = owner.release();
  return &managed;
}

/// Another library's tensor as an `X`, whose device, dtype and number of axes it must have. It takes `managed` over,
/// even if it throws, and calls the deleter when the memory is no longer used.
///
/// The memory is shared if it is dense in `X`'s format, aligned to its elements and not read-only.
template <AnyTensor X, DlpackTensor M>
[[nodiscard]] X from_dlpack(M* managed, const DlpackOptions& options = {}) {
  static_assert(detail::is_local_tensor<X>,
                "DLPack describes one rank's data. Ask for a Local tensor, then call to_global.");
  using D = X::Device;
  using T = X::Dtype;
  require(managed != nullptr, "from_dlpack: a null pointer");
  const std::shared_ptr<M> owner(managed, [](M* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  bool writable = true;
  if constexpr (detail::VersionedDlpack<M>) {
    require(managed->version.major == 1, "from_dlpack: the tensor is of DLPack ", managed->version.major,
            ". Ask its library for version 1");
    writable = (managed->flags & detail::dlpack_read_only) == 0;
  }
  const auto& tensor = managed->dl_tensor;
  const auto type = static_cast<int>(tensor.device.device_type);
  require(detail::ForeignMemory<D>::reaches(type, tensor.device.device_id), "from_dlpack: the tensor is on device ",
          tensor.device.device_id, " of type ", type, ", and this rank's ", D::name, " is device ",
          detail::ForeignMemory<D>::dlpack_id(), " of type ", detail::ForeignMemory<D>::dlpack_type,
          ". Ask for a tensor on its own device, then call to_device");
  require(
      tensor.dtype.code == detail::dlpack_code<T>() && tensor.dtype.bits == 8 * sizeof(T) && tensor.dtype.lanes == 1,
      "from_dlpack: the tensor has type code ", tensor.dtype.code, ", ", tensor.dtype.bits, " bits and ",
      tensor.dtype.lanes, " lanes, which is not ", detail::dtype_name<T>(), ". Ask for its own dtype, then call cast");
  require(tensor.ndim == X::axes, "from_dlpack: the tensor has ", tensor.ndim, " axes, not ", X::axes,
          ". Ask for a format with as many");
  require(tensor.shape != nullptr || X::axes == 0, "from_dlpack: the tensor's shape is a null pointer");

  detail::Dims shape;
  for (int axis = 0; axis < X::axes; ++axis) shape.push_back(tensor.shape[axis]);
  detail::check_shape("from_dlpack", shape);
  const detail::Layout layout = detail::layout_of<D, T, typename X::Format>({shape, nullptr, Local::value});
  if (shape.product() == 0) return X(detail::make_variable(detail::make_array(layout)));
  require(tensor.data != nullptr, "from_dlpack: a null pointer for shape ", shape);

  detail::Dims strides = detail::row_major_strides(shape);
  const detail::Dims dense = detail::dense_strides(shape, *layout.order);
  for (int axis = 0; axis < X::axes; ++axis) {
    if (tensor.strides != nullptr) strides[axis] = tensor.strides[axis];
    if (shape[axis] == 1) strides[axis] = dense[axis];
  }
  std::byte* first = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const bool aligned = reinterpret_cast<std::uintptr_t>(first) % sizeof(T) == 0;
  const bool shareable = writable && aligned && strides == dense;
  require(shareable || options.copy.value_or(true), "from_dlpack: the tensor cannot be shared, because ",
          !writable ? "it is read-only"
          : aligned ? detail::text("its strides are ", strides, ", not ", dense)
                    : "its elements are not aligned",
          ". Leave .copy out");

  const std::shared_ptr<detail::Storage> borrowed(
      new detail::Storage(first, layout.elements->bytes(shape.product())),
      [owner, end_loan = detail::ForeignMemory<D>::borrow(options.stream)](const detail::Storage* storage) {
        end_loan();
        delete storage;
      });
  return X(detail::make_variable(shareable && !options.copy.value_or(false)
                                     ? detail::make_array(layout, borrowed)
                                     : detail::copy_of_foreign<D>(layout, first, strides)));
}

}  // namespace tessera
