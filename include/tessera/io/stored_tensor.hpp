#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/comm/placement.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/io/safetensors/stored_view.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace io {

/// A tensor in a file, or a slice or transpose of one. It reads nothing until it is loaded, and then never from a newer
/// file.
class StoredTensor {
 public:
  /// \cond
  explicit StoredTensor(detail::StoredView view) : view_(std::move(view)) {}
  /// \endcond

  /// After any slices and transposes.
  [[nodiscard]] const std::vector<std::int64_t>& shape() const { return view_.shape; }
  /// As safetensors spells it: "F32", "BF16", "I64".
  [[nodiscard]] std::string_view dtype() const { return view_.dtype->name; }

  /// With two axes swapped. Negative ones count from the end.
  [[nodiscard]] StoredTensor transpose(int a = 0, int b = 1) const {
    const std::size_t first = checked("transpose", a);
    const std::size_t second = checked("transpose", b);
    detail::StoredView swapped = view_;
    std::swap(swapped.shape[first], swapped.shape[second]);
    std::swap(swapped.strides[first], swapped.strides[second]);
    return StoredTensor(std::move(swapped));
  }

  /// `start:stop` along `axis`, as in Python: negative bounds count from the end, and bounds past an end stop there.
  [[nodiscard]] StoredTensor slice(int axis, std::int64_t start,
                                   std::int64_t stop = std::numeric_limits<std::int64_t>::max()) const {
    const std::size_t k = checked("slice", axis);
    const auto inside = [extent = view_.shape[k]](std::int64_t bound) {
      return std::clamp<std::int64_t>(bound < 0 ? bound + extent : bound, 0, extent);
    };
    detail::StoredView part = view_;
    part.shape[k] = std::max<std::int64_t>(inside(stop) - inside(start), 0);
    if (part.shape[k] > 0) part.start += inside(start) * part.strides[k];
    return StoredTensor(std::move(part));
  }

  /// \cond
  friend const detail::StoredView& view_of(const StoredTensor& tensor) { return tensor.view_; }
  /// \endcond

 private:
  [[nodiscard]] std::size_t checked(std::string_view op, int axis) const {
    const auto axes = static_cast<int>(view_.shape.size());
    if (!detail::has_axis(axis, axes))
      detail::fail(op, ": \"", view_.name, "\" is ", detail::list_text(view_.shape), ", which has no axis ", axis);
    return static_cast<std::size_t>(detail::wrap_axis(axis, axes));
  }

  detail::StoredView view_;
};

}  // namespace io

namespace detail {

inline Dims stored_shape(const StoredView& view, int axes) {
  require(std::ssize(view.shape) == axes, "io::read: \"", view.name, "\" is ", list_text(view.shape),
          ", but the type asked for has ", axes, " axes");
  Dims shape;
  for (const std::int64_t extent : view.shape) shape.push_back(extent);
  return shape;
}

template <class X>
X read_stored(const StoredView& view, const Distribution& where) {
  X x = uninitialised<X>("io::read", where);
  const std::string mismatch = stored_mismatch(view, array_of(x).layout);
  require(mismatch.empty(), "io::read: \"", view.name, "\" ", mismatch);
  if (takes_values(array_of(x))) read_stored_box(view, array_of(x), array_of(x).box);
  return x;
}

}  // namespace detail

namespace io {

/// A new tensor with the values of `stored`. Each rank reads its own part, and none communicates.
template <AnyTensor X, int N>
X read(const Placement<N>& placement, const StoredTensor& stored) {
  const detail::StoredView& view = view_of(stored);
  return detail::read_stored<X>(view, detail::spread<X>(placement, detail::stored_shape(view, X::axes)));
}
/// The same for a `Local` tensor, which is all of `stored`.
template <AnyTensor X>
X read(const StoredTensor& stored) {
  const detail::StoredView& view = view_of(stored);
  return detail::read_stored<X>(view, detail::unspread<X>(detail::stored_shape(view, X::axes)));
}

}  // namespace io
}  // namespace tessera
