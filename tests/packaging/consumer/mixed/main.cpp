#include <cstdio>

#include "step.hpp"

// The ranks start here, and run code from both files. Prints a line for each gradient, or its error.
int main() {
  for (const auto step : {gradient<tessera::Cpu>, cpu_gradient_by_nvcc, cuda_gradient}) {
    try {
      tessera::launch({.ranks = step == cuda_gradient ? 1 : 2, .threads = 1}, [&](tessera::World& world) {
        for (const float value : step(world))
          if (world.rank() == 0) std::printf("%a ", value);
      });
      std::puts("");
    } catch (const tessera::Error& error) {
      std::puts(error.what());
    }
  }
}
