#pragma once

#include <cstdint>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/op/implicit_communication.hpp>

namespace tessera::detail {

/// The axis of a result with `axes` axes that `reshape` splits where its operand's `axis` is split.
constexpr int reshaped_axis(int axis, int axes) { return axis < axes ? axis : axes - 1; }

/// `reshape` below the types. A split axis and the axes up to the next one form a run of elements. If the result has
/// the same runs, and each boundary falls between two of its indices, every rank keeps its shard.
template <class = OnDemand>
class Reshaping {
 public:
  /// `to` is balanced, and `row_major` is the order for as many axes as `x` has.
  static VariablePtr run(VariablePtr x, const Dims& row_major, const Layout& to) {
    const ScopedEvent event("op", "reshape");
    const Distribution from = x->array->distribution();
    if (from.mesh) communicator_of(*from.mesh, "reshape");
    const Layout given{to.elements, &row_major, from};
    if (to.distribution.shape.size() == 0) return relabel(convert(x, given.with_sbp(to.distribution.sbp)), to);
    if (from.shape.product() == 0) return relabel(convert(x, given), to);
    if (has_same_runs(from, to.distribution)) return recut(convert(x, given), to);
    x = recut(convert(x, given.with_sbp(by_rows(from.sbp))), to.with_sbp(by_rows(from.sbp)));
    return convert(x, to);
  }

 private:
  static MeshSbp by_rows(MeshSbp sbp) {
    for (int k = 0; k < sbp.mesh_axes; ++k) sbp[k].axis = 0;
    return sbp;
  }

  static std::int64_t product(const Dims& shape, Range axes) {
    std::int64_t count = 1;
    for (std::int64_t axis = axes.begin; axis < axes.end; ++axis) count *= shape[axis];
    return count;
  }

  static bool has_same_runs(const Distribution& from, const Distribution& to) {
    for (int k = 0; k < from.sbp.mesh_axes; ++k) {
      const int old_axis = from.sbp[k].axis, new_axis = to.sbp[k].axis;
      if (from.sbp[k].is_split() && (from.splitting(old_axis) != to.splitting(new_axis) ||
                                     product(from.shape, {0, old_axis}) != product(to.shape, {0, new_axis})))
        return false;
    }
    return true;
  }

  /// For the same runs. Boundaries that do not fit the result are moved while each run is one axis.
  static VariablePtr recut(VariablePtr x, Layout to) {
    const Layout given = x->array->layout;
    const Distribution& from = given.distribution;
    Dims runs = from.shape;
    for (int axis = runs.size() - 1, end = runs.size(); axis >= 0; --axis) {
      if (from.splitting(axis) == 0) continue;
      runs[axis] = product(from.shape, {axis, end});
      while (--end > axis) runs[end] = 1;
    }
    Distribution held(runs, from.mesh, from.sbp), wanted = held;
    for (int axis = 0; axis < runs.size(); ++axis) {
      if (from.splitting(axis) == 0) continue;
      const int new_axis = reshaped_axis(axis, to.distribution.shape.size());
      const std::int64_t unit = runs[axis] / to.distribution.shape[new_axis];
      Boundaries cuts = from.boundaries(axis);
      bool fits = true;
      for (std::int64_t& cut : cuts) {
        cut *= runs[axis] / from.shape[axis];
        fits = fits && cut % unit == 0;
      }
      held.set_boundaries(axis, cuts);
      if (fits) {
        wanted.set_boundaries(axis, cuts);
        for (std::int64_t& cut : cuts) cut /= unit;
        to.distribution.set_boundaries(new_axis, std::move(cuts));
      } else {
        wanted.keep_multiple("reshape", axis, unit);
      }
    }
    if (held != wanted) x = convert(relabel(x, given.with(held)), given.with(wanted));
    return relabel(x, std::move(to));
  }

  static VariablePtr convert(const VariablePtr& x, const Layout& to) {
    check_conversion_allowed("reshape", 0, x->array->distribution(), to.distribution, true);
    return convert_variable(x, to, "reshape");
  }

  static VariablePtr relabel(const VariablePtr& x, Layout as) {
    x->array->storage->check_set("reshape");
    as.distribution.descend_from(x->array->distribution());
    return record_unary(
        "reshape", lazy_copy(*x->array, std::move(as)), *x,
        [back = x->array->layout.gradient()](const ArrayPtr& gradient) { return lazy_copy(*gradient, back); });
  }
};

}  // namespace tessera::detail
