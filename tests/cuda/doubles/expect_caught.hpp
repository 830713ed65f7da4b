#pragma once

#include <doctest/doctest.h>

#include <functional>

#include <cuda/doubles/runtime.hpp>

namespace doubles {

/// Checks that `mistake` breaks a contract, and that the report contains `message`.
inline void expect_caught(const char* message, const std::function<void()>& mistake) {
  CHECK(violations_of(mistake).c_str() == doctest::Contains(message));
}

}  // namespace doubles
