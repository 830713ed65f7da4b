#pragma once

#include <initializer_list>

#include <tessera/comm/launch.hpp>
#include <tessera/comm/launcher.hpp>
#include <tessera/core/function_ref.hpp>

// One test serves both transports. Run by itself, a test program starts its ranks as threads; under mpirun, it runs the
// bodies that ask for as many ranks as there are processes, and skips the others.

namespace tessera::test {

using Body = detail::FunctionRef<void(World&)>;

inline bool under_mpirun() { return detail::find_launcher().started_several(); }

/// Under mpirun, an exception that leaves `body` ends the program: expect errors inside the body.
inline void on_ranks(int ranks, Body body, LaunchOptions options = {.threads = 1, .timeout = 120}) {
  if (!under_mpirun()) {
    options.ranks = ranks;
  } else if (detail::find_launcher().processes != ranks) {
    return;
  }
  launch(options, body);
}

inline void on_ranks(std::initializer_list<int> sizes, Body body) {
  for (const int ranks : sizes) on_ranks(ranks, body);
}

}  // namespace tessera::test
