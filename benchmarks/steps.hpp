#pragma once

#include <sys/resource.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <optional>
#include <string>

#include <tessera/tessera.hpp>

namespace benchmark {

/// Rank 0 reads; the others learn whether there was a line.
inline bool asked_for_step(const tessera::World& world) {
  using namespace tessera;
  std::string line;
  const bool asked = world.rank() == 0 && std::getline(std::cin, line);
  return item(to_global<Broadcast>(full<Tensor<Cpu, float, Contiguous<0>, Local>>({}, asked), world.placement())) != 0;
}

/// For each line on standard input, calls `step()`, which returns a loss, and prints its milliseconds, the loss and the
/// peak resident memory in MB. A timeline goes to `trace`, unless that is empty.
template <tessera::DevicePolicy D>
void serve_steps(const tessera::World& world, const std::string& trace, const auto& step) {
  std::optional<tessera::Timeline> timeline;
  if (!trace.empty()) timeline.emplace(world);
  while (asked_for_step(world)) {
    const auto start = std::chrono::steady_clock::now();
    const float loss = item(tessera::to_global<tessera::Broadcast>(step()));
    D::synchronize();
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    if (world.rank() == 0) std::printf("%.3f %.6f %ld\n", took.count(), loss, usage.ru_maxrss / 1024);
    std::fflush(stdout);
  }
  if (timeline) timeline->save(trace);
}

/// The same for `step(x, y)`, which is captured if `captures`. A time that is said to be a graph's must be one.
template <tessera::DevicePolicy D>
void serve_steps(const tessera::World& world, const std::string& trace, bool captures, const auto& step, const auto& x,
                 const auto& y) {
  const auto captured = tessera::capture(step);
  int calls = 0;
  serve_steps<D>(world, trace, [&] {
    if (!captures) return step(x, y);
    const auto loss = captured(x, y);
    tessera::require(++calls < 5 || captured.why_eager().empty(), "the step is not replayed: ", captured.why_eager());
    return loss;
  });
}

}  // namespace benchmark
