#pragma once

#include <chrono>
#include <thread>

namespace tessera::test {

/// Waits until another thread makes `done()` true. A minute without that gives false, so a failing test does not hang.
template <class Done>
bool eventually(const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  return done();
}

}  // namespace tessera::test
