#pragma once

#include <tessera/core/rank_context.hpp>

namespace tessera::test {

/// So that the next model starts with the first one's weights, and gets its dropout masks.
inline void rewind_draws() { detail::current<detail::RankContext>()->global_draws = 0; }

}  // namespace tessera::test
