#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <tessera/array/redistribute.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/op/implicit_communication.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera::detail {

/// A class, because nvcc cannot substitute this type into that of an op's result.
template <AnyTensor X>
struct WholeIndexOf {
  using Type = Tensor<typename X::Device, std::int64_t, Contiguous<1>, Replicated<sbp_of<X>.mesh_axes>>;
};

/// Indices that the host has worked out from a tensor `X`, and that all of its ranks hold.
template <AnyTensor X>
using WholeIndex = typename WholeIndexOf<X>::Type;

/// The values that decide the shape of a result of `op`. Ranks outside the placement must know that too, so every rank
/// of the world calls it.
template <class X>
std::vector<typename X::Dtype> values_for_shape(std::string_view op, const X& x) {
  refuse_in_captured_step(op);
  ArrayPtr array = variable_of(x)->array;
  if (const Distribution from = array->distribution(); from.mesh) {
    const MeshPtr& world = communicator_of(*from.mesh, op).world();
    const Distribution whole = from.with_sbp({{}, from.sbp.mesh_axes});
    check_conversion_allowed(op, 1, from, whole, false);
    const bool has_outsiders = from.mesh->size() < world->size();
    array = convert_array(
        array, array->layout.with(has_outsiders ? Distribution(from.shape, world, Broadcast::value) : whole), op);
  }
  return download_shard<typename X::Device, typename X::Dtype>(*array);
}

}  // namespace tessera::detail
