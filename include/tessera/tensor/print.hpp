#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

/// Nested rows in NumPy's style. Of a large shard, only the first and last three along each axis appear.
inline void append_rows(std::string& out, const Dims& shape, int axis, std::int64_t first,
                        FunctionRef<std::string(std::size_t)> element) {
  if (axis == shape.size()) {
    out += element(static_cast<std::size_t>(first));
    return;
  }
  constexpr std::int64_t edge = 3;
  const bool elide = shape.product() > 200 && shape[axis] > 2 * edge;
  const std::string separator =
      axis + 1 == shape.size() ? ", " : text(",\n", std::string(static_cast<std::size_t>(axis) + 1, ' '));
  out += '[';
  for (std::int64_t i = 0; i < shape[axis]; ++i) {
    if (i > 0) out += separator;
    if (elide && i == edge) {
      out += text("...", separator);
      i = shape[axis] - edge;
    }
    append_rows(out, shape, axis + 1, first + i * row_major_strides(shape)[axis], element);
  }
  out += ']';
}

inline std::string describe(const Array& array, std::string_view format,
                            FunctionRef<std::string(std::size_t)> element) {
  const Distribution& where = array.distribution();
  std::string out = text("Tensor<", array.elements().device, ", ", array.elements().dtype, ", ", format, "<",
                         where.shape.size(), ">, ", where.sbp, "> of shape ", where.shape);
  if (where.mesh) out += text(" on ", *where.mesh);
  if (!where.has_self()) return out + "; this rank holds nothing";
  if (!is_whole(where.sbp)) {
    std::string ranges;
    for (int axis = 0; axis < where.shape.size(); ++axis)
      ranges += text(axis > 0 ? ", " : "", array.box.offset[axis], ":", array.box.offset[axis] + array.box.shape[axis]);
    const Group& alone = where.mesh->group(0);
    out += text("; rank ", alone.ranks[0], " holds ", partial_axes(where.sbp) != 0 ? "a summand of " : "",
                ranges.empty() ? "it" : text("[", ranges, "]"));
  }
  out += '\n';
  if (array.count() == 0) return out + "[]";
  append_rows(out, array.box.shape, 0, 0, element);
  return out;
}

}  // namespace detail

/// The type, shape and placement of `x`, then the values that this rank holds. It does not communicate.
template <AnyTensor X>
std::string to_string(const X& x) {
  using T = typename X::Dtype;
  detail::refuse_in_captured_step("to_string");
  const auto values = detail::download_shard<typename X::Device, T>(detail::array_of(x));
  return detail::describe(detail::array_of(x), X::Format::name, [&](std::size_t i) -> std::string {
    if constexpr (std::same_as<T, bool>) {
      return values[i] ? "true" : "false";
    } else {
      return detail::text(detail::widen(values[i]));
    }
  });
}

///@{
/// Writes what `to_string` gives.
template <class Traits, AnyTensor X>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, const X& x) {
  return out << to_string(x);
}

template <class Traits, int N>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, const Placement<N>& placement) {
  return out << to_string(placement);
}

template <class Traits, int N>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out, const Shape<N>& shape) {
  return out << to_string(shape);
}
///@}

}  // namespace tessera
