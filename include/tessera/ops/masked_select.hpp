#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/core/step_watch.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/ops/cast.hpp>
#include <tessera/ops/detail/compaction.hpp>
#include <tessera/ops/masked_fill.hpp>
#include <tessera/ops/where.hpp>
#include <tessera/tensor/local.hpp>
#include <tessera/tensor/op.hpp>

// The size of these results depends on the values, which no shape rule can tell. So each rank selects from its own
// rows, and the ranks' results are joined as `to_global` joins local tensors: only their sizes are sent.

namespace tessera {
namespace detail {

template <class T>
struct CopyMarked {
  const T* x;
  T* y;
  TESSERA_HOST_DEVICE void operator()(std::int64_t found, std::int64_t at, bool /*marked*/) const { y[found] = x[at]; }
};

template <class T>
struct ReturnMarked {
  const T* dy;
  T* dx;
  TESSERA_HOST_DEVICE void operator()(std::int64_t found, std::int64_t at, bool marked) const {
    dx[at] = convert<T>(either(marked, widen(dy[found]), Wide<T>{}));
  }
};

/// Leaves an element's offset in the first of its `N` coordinates.
template <int N>
struct NoteMarked {
  std::int64_t* y;
  TESSERA_HOST_DEVICE void operator()(std::int64_t found, std::int64_t at, bool /*marked*/) const { y[found * N] = at; }
};

template <int N>
struct OffsetToCoordinates {
  std::int64_t* y;
  std::int64_t first_row;
  std::array<Divisor, N> extents{};

  TESSERA_HOST_DEVICE void operator()(std::int64_t found) const {
    std::int64_t rest = y[found * N];
    TESSERA_UNROLL
    for (int axis = N - 1; axis > 0; --axis) {
      const Divisor::Result parts = extents[static_cast<std::size_t>(axis)].divide(rest);
      y[found * N + axis] = parts.remainder;
      rest = parts.quotient;
    }
    y[found * N] = first_row + rest;
  }
};

template <int Axes>
constexpr int checked_selectable() {
  static_assert(Axes > 0, "masked_select and nonzero need a tensor with an axis. Use unsqueeze<0>(x).");
  return Axes > 0 ? Axes : 1;
}

/// As an op, it gives the mask in the shape of the tensor, both split by rows if at all.
template <class D, class T, int N, class MaskFormat, bool Coordinates>
struct Selection {
  using X = Shard<D, T, Contiguous<N>>;
  using Mask = Shard<D, bool, MaskFormat>;
  static constexpr std::string_view name = Coordinates ? "nonzero" : "masked_select";
  static constexpr bool broadcasts = true;

  static constexpr Signatures<2> signatures() {
    return {{{sbp::split(0), Mask::axes == N ? sbp::split(0) : sbp::broadcast}, sbp::split(0)}};
  }

  static Shape<N> shape(const Shape<N>& x, const Shape<Mask::axes>& mask) {
    check_mask(name, x, mask);
    return x;
  }

  static void forward(const OpContext& /*context*/, Shard<D, bool, Contiguous<N>>& y, const X& /*x*/,
                      const Mask& mask) {
    copy_into(y, mask);
  }

  /// `x` as this op takes it beside a mask under the SBP `mask`, so that it is converted only once.
  static VariablePtr by_rows(const VariablePtr& x, const MeshSbp& mask) {
    refuse_in_captured_step(name);
    const Distribution& given = x->array->distribution();
    const Layout rows = layout_of<D, T, Contiguous<N>>(given.with_sbp(sbp_beside(given.sbp, mask)));
    check_conversion_allowed(name, 0, given, rows.distribution, false);
    check_reduction_allowed(name, rows.distribution.sbp, axis_bit(0));
    return convert_variable(x, rows, name);
  }

  static constexpr MeshSbp sbp_beside(const MeshSbp& x, const MeshSbp& mask) {
    return choose(signatures(), std::array{x, mask}).operands[0];
  }

  /// The result of `masked_select` or `nonzero`, from those of `by_rows` and of this op.
  static VariablePtr select(const VariablePtr& x, const ArrayPtr& marks) {
    VariablePtr own;
    if constexpr (Coordinates) {
      own = coordinates(marks);
    } else {
      own = values(x->array->distribution().mesh ? localize(*x) : x, marks);
    }
    const Distribution& where = marks->distribution();
    if (!where.mesh) return own;
    const bool all_know = is_whole(where.sbp) && where.mesh->size() == communicator_of(*where.mesh, name).ranks();
    return globalize(*own, {own->array->shape(), where.mesh, where.sbp}, {.sync_data = false, .check_meta = !all_know});
  }

 private:
  static VariablePtr values(const VariablePtr& x, const ArrayPtr& marks) {
    const Compaction<D> found(marks);
    auto y = Shard<D, T, Contiguous<1>>::empty({found.count()});
    found.for_each(CopyMarked<T>{static_cast<const T*>(x->array->data()), y.data()});
    return record_unary(name, array_ptr_of(y), *x, [found, back = x->array->layout](const ArrayPtr& dy) {
      ArrayPtr dx = zero_array(back);
      if constexpr (FloatDtype<T>)
        found.for_each(ReturnMarked<T>{static_cast<const T*>(dy->data()), static_cast<T*>(dx->data())});
      return dx;
    });
  }

  static VariablePtr coordinates(const ArrayPtr& marks) {
    const Compaction<D> found(marks);
    auto y = Shard<D, std::int64_t, Contiguous<2>>::empty({found.count(), N});
    found.for_each(NoteMarked<N>{y.data()});
    OffsetToCoordinates<N> kernel{y.data(), marks->box.offset[0]};
    for (int axis = 1; axis < N; ++axis) kernel.extents[static_cast<std::size_t>(axis)] = Divisor(marks->shape()[axis]);
    if (found.count() > 0) D::for_each(found.count(), kernel, N);
    return make_variable(array_ptr_of(y));
  }
};

template <class X, class M, bool Coordinates = false>
using SelectionFor =
    Selection<typename X::Device, typename X::Dtype, checked_selectable<X::axes>(), MaskFormatFor<X, M>, Coordinates>;

template <class X, class M>
using Selected =
    Tensor<typename X::Device, typename X::Dtype, Contiguous<1>, typename OpResult<SelectionFor<X, M>, X, M>::Sbp>;

template <class X>
using Truths = WithFormat<UnaryResult<Cast<typename X::Dtype, bool>, X>, Contiguous<X::axes>>;
template <class M>
using NonzeroOf = SelectionFor<M, M, true>;
template <class M>
using Nonzero = Tensor<typename M::Device, std::int64_t, Contiguous<2>, typename OpResult<NonzeroOf<M>, M, M>::Sbp>;

}  // namespace detail

/// The elements of `x` where the `bool` tensor `mask` holds, as a vector in row-major order. The mask broadcasts to the
/// shape of `x`. If either is split the result is `Split<0>`, with as many elements on each rank as it found. The host
/// waits for that number, and every rank of the world calls it.
template <AnyTensor X, AnyTensor M>
detail::Selected<X, M> masked_select(const X& x, const M& mask) {
  if constexpr (detail::InferenceFor<detail::SelectionFor<X, M>, X, M>::accepts()) {
    using Op = detail::SelectionFor<X, M>;
    using Rows = detail::PolicyOf<detail::encode(Op::sbp_beside(X::Sbp::value, M::Sbp::value))>;
    const WithSbp<WithFormat<X, Contiguous<X::axes>>, Rows> rows(Op::by_rows(variable_of(x), M::Sbp::value));
    return detail::Selected<X, M>(Op::select(variable_of(rows), variable_of(apply(Op{}, rows, mask))->array));
  } else {
    __builtin_unreachable();
  }
}

/// The global coordinates of the elements that are not zero, as `int64_t` [count, axes] in row-major order. It is split
/// and called as `masked_select` is.
template <AnyTensor X>
detail::Nonzero<detail::Truths<X>> nonzero(const X& x) {
  using Op = detail::NonzeroOf<detail::Truths<X>>;
  const detail::VariablePtr mask = Op::by_rows(variable_of(cast<bool>(x)), detail::Truths<X>::Sbp::value);
  return detail::Nonzero<detail::Truths<X>>(Op::select(mask, mask->array));
}

}  // namespace tessera
