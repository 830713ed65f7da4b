#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/array/collectives.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/tensor/tensor.hpp>

// Collectives on `Local` tensors. The ranks of the placement call them, and no others. Lists follow the order of
// `placement.ranks()`, and a root is a rank of the world. Results have memory of their own and no gradient.

namespace tessera {
namespace detail {

inline const ArrayPtr& comm_operand(std::string_view op, const Variable& x) {
  require(!x.is_recorded(), op, ": collectives on local tensors have no gradient. Pass detach(x), or use to_global");
  return x.array;
}

template <class X>
Layout local_layout(const Dims& shape = Dims::filled(X::axes, any_extent)) {
  return layout_of<typename X::Device, typename X::Dtype, typename X::Format>({shape, nullptr, Local::value});
}

template <class X>
std::vector<X> tensors_of(const List<ArrayPtr>& arrays) {
  std::vector<X> tensors;
  for (const ArrayPtr& array : arrays)
    if (array) tensors.emplace_back(make_variable(array));
  return tensors;
}

template <class X>
List<ArrayPtr> comm_operands(std::string_view op, const std::vector<X>& tensors) {
  List<ArrayPtr> arrays;
  arrays.reserve(tensors.size());
  for (const X& tensor : tensors) arrays.push_back(comm_operand(op, *variable_of(tensor)));
  return arrays;
}

template <class X>
const Variable& local_variable(const X& x) {
  static_assert(is_local_tensor<X>,
                "Collectives take Local tensors. Convert a global one with to_global<Sbp>(x), or pass to_local(x).");
  return *variable_of(x);
}

/// The collective `kind` on `x`, as the function `origin`.
inline LocalCollective collective_on(Collective kind, std::string_view origin, const Variable& x, const Mesh& mesh,
                                     ReduceOp op = ReduceOp::sum) {
  return {kind, origin, mesh, comm_operand(origin, x)->layout, op};
}

}  // namespace detail

namespace comm {

/// Returns once every rank of the placement has called it.
template <int N>
void barrier(const Placement<N>& placement) {
  detail::LocalCollective(Collective::barrier, "comm::barrier", *mesh_of(placement),
                          detail::local_layout<Tensor<Cpu, std::int64_t, Contiguous<0>, Local>>())
      .barrier();
}

/// The ranks' tensors combined element by element, in rank order, with the same bits on every rank. 16-bit floats are
/// combined in `float`. For `bool`, the sum is "any" and the product "all"; the mean of integers rounds toward zero.
template <AnyTensor X, int N>
[[nodiscard]] X all_reduce(const X& x, const Placement<N>& placement, ReduceOp op = ReduceOp::sum) {
  const detail::ArrayPtr result = detail::make_array(detail::array_of(x).layout);
  detail::collective_on(Collective::all_reduce, "comm::all_reduce", detail::local_variable(x), *mesh_of(placement), op)
      .all_reduce(detail::array_of(x), *result);
  return X(detail::make_variable(result));
}

/// `all_reduce` into `x`'s own memory.
template <AnyTensor X, int N>
void all_reduce_(X& x, const Placement<N>& placement, ReduceOp op = ReduceOp::sum) {
  detail::array_of(x).storage->check_set();
  detail::array_of(x).mark_written();
  detail::collective_on(Collective::all_reduce, "comm::all_reduce", detail::local_variable(x), *mesh_of(placement), op)
      .all_reduce(detail::array_of(x), detail::array_of(x));
}

/// `all_reduce` with the result on `root` alone.
template <AnyTensor X, int N>
[[nodiscard]] std::optional<X> reduce(const X& x, const Placement<N>& placement, int root,
                                      ReduceOp op = ReduceOp::sum) {
  const detail::ArrayPtr result =
      detail::collective_on(Collective::reduce, "comm::reduce", detail::local_variable(x), *mesh_of(placement), op)
          .with_root(root)
          .reduce(detail::array_of(x));
  return result ? std::optional<X>(detail::make_variable(result)) : std::nullopt;
}

/// This rank's part of `all_reduce`, cut along `Axis` as `Split<Axis>` cuts: 10 over 4 ranks is 3, 3, 2, 2.
template <int Axis = 0, AnyTensor X, int N>
[[nodiscard]] X reduce_scatter(const X& x, const Placement<N>& placement, ReduceOp op = ReduceOp::sum) {
  static_assert(detail::has_axis(Axis, X::axes),
                "reduce_scatter<Axis> names an axis that this tensor lacks. Count from 0, or from -1 for the last.");
  return X(detail::make_variable(detail::collective_on(Collective::reduce_scatter, "comm::reduce_scatter",
                                                       detail::local_variable(x), *mesh_of(placement), op)
                                     .reduce_scatter(detail::array_of(x), detail::wrap_axis(Axis, X::axes))));
}

/// Every rank's tensor. Their shapes may differ.
template <AnyTensor X, int N>
[[nodiscard]] std::vector<X> all_gather(const X& x, const Placement<N>& placement) {
  auto collective =
      detail::collective_on(Collective::all_gather, "comm::all_gather", detail::local_variable(x), *mesh_of(placement));
  return detail::tensors_of<X>(collective.all_gather(variable_of(x)->array));
}

/// The ranks' tensors joined along `Axis`, where their extents may differ.
template <int Axis, AnyTensor X, int N>
[[nodiscard]] X all_gather(const X& x, const Placement<N>& placement) {
  static_assert(detail::has_axis(Axis, X::axes),
                "all_gather<Axis> names an axis that this tensor lacks. Count from 0, or from -1 for the last.");
  return X(detail::make_variable(detail::collective_on(Collective::all_gather, "comm::all_gather<Axis>",
                                                       detail::local_variable(x), *mesh_of(placement))
                                     .all_gather(variable_of(x)->array, detail::wrap_axis(Axis, X::axes))));
}

/// On `root`, every rank's tensor, whose shapes may differ. Elsewhere, an empty list.
template <AnyTensor X, int N>
[[nodiscard]] std::vector<X> gather(const X& x, const Placement<N>& placement, int root) {
  return detail::tensors_of<X>(
      detail::collective_on(Collective::gather, "comm::gather", detail::local_variable(x), *mesh_of(placement))
          .with_root(root)
          .gather(variable_of(x)->array));
}

/// This rank's entry of `root`'s list, which has a tensor of any shape for each rank. Other ranks' lists are ignored.
template <LocalTensor X, int N>
[[nodiscard]] X scatter(const std::vector<X>& parts, const Placement<N>& placement, int root) {
  return X(detail::make_variable(
      detail::LocalCollective(Collective::scatter, "comm::scatter", *mesh_of(placement), detail::local_layout<X>())
          .with_root(root)
          .scatter(detail::comm_operands("comm::scatter", parts))));
}

/// Sends `parts[i]`, of any shape, to the i-th rank, and returns what each rank sent to this one.
template <LocalTensor X, int N>
[[nodiscard]] std::vector<X> all_to_all(const std::vector<X>& parts, const Placement<N>& placement) {
  return detail::tensors_of<X>(detail::LocalCollective(Collective::all_to_all, "comm::all_to_all", *mesh_of(placement),
                                                       detail::local_layout<X>())
                                   .all_to_all(detail::comm_operands("comm::all_to_all", parts)));
}

/// A copy of `root`'s tensor. Every rank passes one of the same shape.
template <AnyTensor X, int N>
[[nodiscard]] X broadcast(const X& x, const Placement<N>& placement, int root) {
  const detail::ArrayPtr result = detail::make_array(detail::array_of(x).layout);
  detail::collective_on(Collective::broadcast, "comm::broadcast", detail::local_variable(x), *mesh_of(placement))
      .with_root(root)
      .broadcast(detail::array_of(x), *result);
  return X(detail::make_variable(result));
}

/// `broadcast` into `x`'s own memory.
template <AnyTensor X, int N>
void broadcast_(X& x, const Placement<N>& placement, int root) {
  detail::array_of(x).storage->check_set();
  detail::array_of(x).mark_written();
  detail::collective_on(Collective::broadcast, "comm::broadcast", detail::local_variable(x), *mesh_of(placement))
      .with_root(root)
      .broadcast(detail::array_of(x), detail::array_of(x));
}

}  // namespace comm
}  // namespace tessera
