#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/sbp/sbp.hpp>

// The part of an op's plan that types cannot know: which operands have extent 1, and where shards begin and end.

namespace tessera::detail {

/// What an op demands of the boundaries along one `axis`, if any.
///
/// For an op such as `slice` or `cat`, the operands and the result are shifted against each other, and either function
/// is set: the result's boundaries follow the first operand's, or the operands' follow a balanced result. For one such
/// as attention, the axis consists of `groups` of equal length, which stay whole.
struct BoundaryRule {
  int axis = -1;
  const FunctionRef<std::int64_t(std::int64_t)>* result_boundary = nullptr;
  const FunctionRef<std::int64_t(std::size_t, std::int64_t)>* operand_boundary = nullptr;
  std::int64_t groups = 0;

  [[nodiscard]] bool shifts() const { return axis >= 0 && groups == 0; }
};

/// An operand of extent 1 where the result is longer is used whole. Its gradient is then a partial sum.
inline void use_unit_axes_whole(std::span<Layout> operands, const Distribution& result) {
  for (int k = 0; k < result.sbp.mesh_axes; ++k) {
    if (!result.sbp[k].is_split() || result.shape[result.sbp[k].axis] == 1) continue;
    for (Layout& operand : operands) {
      MeshSbp sbp = operand.distribution.sbp;
      if (!sbp[k].is_split() || operand.distribution.shape[sbp[k].axis] != 1) continue;
      sbp[k] = sbp::broadcast;
      operand = operand.with_sbp(sbp);
    }
  }
}

inline void align_shifted(const BoundaryRule& shift, std::span<Layout> operands, Distribution& result) {
  if (shift.result_boundary != nullptr) {
    Boundaries cuts = operands[0].distribution.boundaries(shift.axis);
    for (std::int64_t& cut : cuts) cut = (*shift.result_boundary)(cut);
    return result.set_boundaries(shift.axis, std::move(cuts));
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    Boundaries cuts = result.boundaries(shift.axis);
    for (std::int64_t& cut : cuts) cut = (*shift.operand_boundary)(i, cut);
    operands[i].distribution.set_boundaries(shift.axis, std::move(cuts));
  }
}

/// Gives all that mesh axis `k` splits matching boundaries. They are those of the first operand that is split that way
/// already, where they fall on whole units, and otherwise balanced. The units are the `groups`, or if those are 0 the
/// indices of the shortest axis.
inline void align_along(int k, std::string_view op, std::int64_t groups, std::span<const VariablePtr> given,
                        std::span<Layout> operands, Distribution& result) {
  const auto for_each_split = [&](const auto& visit) {
    for (Layout& operand : operands)
      if (operand.distribution.sbp[k].is_split()) visit(operand.distribution, operand.distribution.sbp[k].axis);
    if (result.sbp[k].is_split()) visit(result, result.sbp[k].axis);
  };

  std::int64_t units = groups;
  std::int64_t common_extent = -1;
  bool plain = groups == 0;
  for_each_split([&](const Distribution& each, int axis) {
    const std::int64_t extent = each.shape[axis];
    if (extent > 0 && (units == 0 || extent < units)) units = extent;
    plain = plain && each.balanced(axis) && (common_extent < 0 || extent == common_extent);
    common_extent = extent;
  });
  if (plain || units == 0) return;

  Boundaries cuts;
  for (std::size_t i = 0; i < given.size() && cuts.empty(); ++i) {
    const Distribution& leader = operands[i].distribution;
    const int axis = leader.sbp[k].axis;
    if (!leader.sbp[k].is_split() || leader.shape[axis] == 0) continue;
    if (given[i]->array->distribution().splitting(axis) != leader.splitting(axis)) continue;
    const std::int64_t unit = leader.shape[axis] / units;
    cuts = leader.boundaries(axis);
    bool whole_units = true;
    for (std::int64_t& cut : cuts) {
      whole_units = whole_units && cut % unit == 0;
      cut /= unit;
    }
    if (!whole_units) cuts = leader.balanced_boundaries(leader.splitting(axis), units);
  }

  for_each_split([&](Distribution& each, int axis) {
    if (cuts.empty()) cuts = each.balanced_boundaries(each.splitting(axis), units);
    require(each.shape[axis] % units == 0 &&
                each.mesh->size_along(each.splitting(axis)) + 1 == static_cast<std::int64_t>(cuts.size()),
            op, ": its signature splits axis ", axis, " of ", each.shape, " together with an axis of extent ", units,
            ", which it does not match");
    Boundaries scaled = cuts;
    for (std::int64_t& cut : scaled) cut *= each.shape[axis] / units;
    each.set_boundaries(axis, std::move(scaled));
  });
}

/// For an op that fetches what it needs along the axis that mesh axis `k` splits. Operands keep their boundaries, and
/// the result has those of the first, to scale. But each takes those of an earlier operand of the same extent.
inline void align_loosely(int k, std::span<Layout> operands, Distribution& result) {
  const auto follow = [k](Distribution& each, const Distribution& leader) {
    const int axis = each.sbp[k].axis, led = leader.sbp[k].axis;
    if (leader.balanced(led) && each.balanced(axis)) return;
    Boundaries cuts = leader.boundaries(led);
    const double scale = static_cast<double>(each.shape[axis]) / static_cast<double>(leader.shape[led]);
    for (std::int64_t& cut : cuts) cut = cut > 0 ? std::llround(static_cast<double>(cut) * scale) : 0;
    each.set_boundaries(axis, std::move(cuts));
  };
  for (std::size_t i = 1; i < operands.size(); ++i) {
    Distribution& each = operands[i].distribution;
    for (const Layout& earlier : operands.first(i)) {
      const Distribution& leader = earlier.distribution;
      if (!each.sbp[k].is_split() || !leader.sbp[k].is_split()) continue;
      if (leader.shape[leader.sbp[k].axis] == each.shape[each.sbp[k].axis]) follow(each, leader);
    }
  }
  if (operands[0].distribution.sbp[k].is_split()) follow(result, operands[0].distribution);
}

/// Settles the boundaries of the layouts that the `given` operands will be converted to, and of the result. Those
/// of further results follow the operands' in `operands`.
inline void align(std::string_view op, const BoundaryRule& rule, AxisSet halo_axes, std::span<const VariablePtr> given,
                  std::span<Layout> operands, Distribution& result) {
  for (int k = 0; k < result.sbp.mesh_axes; ++k) {
    const bool ruled = result.sbp[k].splits(rule.axis);
    if (result.sbp[k].is_split() && contains(halo_axes, result.sbp[k].axis)) {
      align_loosely(k, operands, result);
    } else if (ruled && rule.shifts()) {
      align_shifted(rule, operands, result);
    } else {
      align_along(k, op, ruled ? rule.groups : 0, given, operands, result);
    }
  }
}

}  // namespace tessera::detail
