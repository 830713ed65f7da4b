#pragma once

#include <span>

#include <tessera/autograd/variable.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// While one is a rank's `current`, the rank leaves out the ops on some of its meshes, as if it were not in them. That
/// is how an interleaved pipeline runs one chunk of a model.
class TESSERA_VISIBLE StandIns {
 public:
  StandIns() = default;
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  virtual ~StandIns() = default;

  /// Replaces a tensor on a mesh that is left out with an empty one on its `Mesh::stand_in`.
  virtual void replace(VariablePtr& x) = 0;

  static void replace_all(std::span<VariablePtr> operands) {
    if (StandIns* stand_ins = current<StandIns>()) [[unlikely]]
      for (VariablePtr& operand : operands) stand_ins->replace(operand);
  }
};

}  // namespace tessera::detail
