#pragma once

#include <cstddef>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include <tessera/tessera.hpp>

/// Runs one of the manual's examples on 1 to 4 ranks and prints what each rank wrote, which a test compares with the
/// .expected file. Neighbouring ranks that wrote the same are listed together.
inline void run_example(const std::string& name, void (*example)(tessera::World&, std::ostream&)) {
  for (int ranks = 1; ranks <= 4; ++ranks) {
    std::vector<std::ostringstream> outputs(static_cast<std::size_t>(ranks));
    tessera::launch({.ranks = ranks},
                    [&](tessera::World& world) { example(world, outputs[static_cast<std::size_t>(world.rank())]); });
    for (std::size_t first = 0, last = 0; first < outputs.size(); first = ++last) {
      while (last + 1 < outputs.size() && outputs[last + 1].str() == outputs[first].str()) ++last;
      std::cout << "== " << name << ", rank " << first;
      if (last > first) std::cout << "-" << last;
      std::cout << " of " << ranks << '\n' << outputs[first].str();
    }
  }
}
