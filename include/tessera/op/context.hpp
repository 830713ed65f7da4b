#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <tessera/comm/communicator.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/op/implicit_communication.hpp>
#include <tessera/op/shard.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera {
namespace detail {
class OpPullback;
}  // namespace detail

/// The set of the given axes, for `OpContext` and `Strided::unsqueeze`.
template <std::integral... Axes>
constexpr unsigned axis_set(Axes... axes) {
  return (0U | ... | detail::axis_bit(static_cast<int>(axes)));
}

/// What an op's forward and backward may ask about the call that they are part of.
///
/// Conversions happen before forward, so most ops never communicate. The collectives here are for those that reduce
/// across a split inside. They span the ranks among which `axes` of the first operand are split, which may be this rank
/// alone, and all of those ranks must make the call, even with an empty shard.
class OpContext {
 public:
  /// Made by `apply`, not by an op.
  OpContext(std::string_view op, const detail::Distribution& first_operand, unsigned later_summands, unsigned needed)
      : op_(op),
        mesh_(first_operand.mesh.get()),
        operand_(first_operand.sbp),
        later_summands_(later_summands),
        needed_(needed) {}

  /// Whether backward will ask for an operand's gradient, so that forward need save only what that takes.
  [[nodiscard]] bool needs_gradient(int operand) const { return detail::contains(needed_, operand); }
  /// Whether it will ask for any operand's.
  [[nodiscard]] bool needs_gradient() const { return needed_ != 0; }

  /// For the library: in the backward of an op with `added_gradients`, the sum to which it must add an operand's
  /// gradient. That operand's shard is then not set. Otherwise null.
  [[nodiscard]] const detail::Array* gradient_sum(std::size_t operand) const {
    return operand < sums_.size() ? sums_[operand] : nullptr;
  }

  /// False if the result is a partial sum and another rank holds its first summand: a constant is added only there.
  [[nodiscard]] bool is_first_summand(int result = 0) const { return !kit::contains(later_summands_, result); }

  /// The number of ranks that a collective over `axes` spans.
  [[nodiscard]] std::int64_t ranks_splitting(unsigned axes) const {
    return mesh_ != nullptr ? mesh_->size_along(detail::axes_splitting(operand_, axes)) : 1;
  }

  /// Combines the ranks' `values` in place.
  template <class D, class T, class F>
  void all_reduce(ReduceOp op, Shard<D, T, F>& values, unsigned axes) const {
    detail::check_reduction_allowed(op_, operand_, axes);
    if (ranks_splitting(axes) == 1) return;
    const detail::Segment whole{values.data(), values.data(), values.size()};
    detail::communicator_of(*mesh_, op_)
        .all_reduce(group(axes), {Collective::all_reduce, op_, &detail::elements_of<D, T>, values.shape(), op},
                    {&whole, 1});
  }

  /// The ranks' `values`, stacked along a new first axis in rank order.
  template <class D, class T, int N>
  [[nodiscard]] Shard<D, T, Contiguous<N + 1>> all_gather(const Shard<D, T, Contiguous<N>>& values,
                                                          unsigned axes) const {
    detail::check_reduction_allowed(op_, operand_, axes);
    detail::Dims shape{ranks_splitting(axes)};
    for (const std::int64_t extent : values.shape()) shape.push_back(extent);
    using Stack = Shard<D, T, Contiguous<N + 1>>;
    if (shape[0] == 1)
      return Stack(detail::make_array(detail::layout_of<D, T, Contiguous<N + 1>>({shape, nullptr, Local::value}),
                                      array_ptr_of(values)->storage));
    Stack all = Stack::empty(shape.as_shape<N + 1>());
    detail::communicator_of(*mesh_, op_)
        .all_gather(group(axes), {Collective::all_gather, op_, &detail::elements_of<D, T>, values.shape()},
                    values.data(), all.data(), values.size());
    return all;
  }

 private:
  friend class detail::OpPullback;

  [[nodiscard]] const detail::Group& group(unsigned axes) const {
    return mesh_->group(detail::axes_splitting(operand_, axes));
  }

  std::string_view op_;
  const detail::Mesh* mesh_;  // Outlives us: the operand's layout, or its gradient's, owns it.
  MeshSbp operand_;
  unsigned later_summands_;  // The results of which another rank holds the first summand.
  unsigned needed_;
  std::span<const detail::Array* const> sums_;
};

}  // namespace tessera
