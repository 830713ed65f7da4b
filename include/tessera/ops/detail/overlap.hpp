#pragma once

#include <cstdint>
#include <optional>

#include <tessera/array/distribution.hpp>
#include <tessera/op/shard.hpp>

namespace tessera::detail {

/// Copies what two arrays have in common, if the corner of `from` lies at `shift` within `to`.
[[gnu::noinline]] inline void copy_overlap(const Array& to, const Array& from, const Dims& shift) {
  const std::optional<Box> common = intersect(Box::whole(to.box.shape), {shift, from.box.shape});
  if (!common) return;
  const Elements& elements = to.elements();
  const std::int64_t read = dot(common->offset, from.strides) - dot(shift, from.strides);
  elements.copy(common->shape, {elements.advance(to.data(), dot(common->offset, to.strides)), to.strides},
                {elements.advance(from.data(), read), from.strides});
}

/// The same for shards, with zeros in the rest of `to`.
template <class X>
void pad_or_crop(X& to, const X& from, const Dims& shift) {
  const std::optional<Box> common = intersect(Box::whole(to.shape()), {shift, from.shape()});
  if (!common || common->shape.product() < to.size()) array_ptr_of(to)->elements().zero(to.data(), to.size());
  copy_overlap(*array_ptr_of(to), *array_ptr_of(from), shift);
}

inline Dims negated(const Dims& shift) {
  Dims opposite;
  for (const std::int64_t each : shift) opposite.push_back(-each);
  return opposite;
}

}  // namespace tessera::detail
