#pragma once

#include <tessera/comm/mesh.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// While one with a `stage` is current, the rank's collectives stay within that mesh. The other stages of a pipeline
/// are at other micro-batches, so waiting for them could deadlock.
struct TESSERA_VISIBLE Confinement {
  const Mesh* stage = nullptr;

  [[gnu::noinline]] static void check(const Group& group, const Call& call) {
    const Confinement* confinement = current<Confinement>();
    if (confinement == nullptr || confinement->stage == nullptr) return;
    for (const int rank : group.ranks)
      require(confinement->stage->position_of(rank) >= 0, call.origin, ": among micro-batches, the stage of ",
              *confinement->stage, " cannot wait for rank ", rank,
              ". Move activations with to_stage(x, stage), and do all else before or after");
  }
};

}  // namespace tessera::detail
