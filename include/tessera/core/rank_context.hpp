#pragma once

#include <cstdint>
#include <utility>

#include <tessera/core/process_wide.hpp>

namespace tessera::detail {

/// Who the calling thread is within a `launch`.
struct TESSERA_VISIBLE RankContext {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;  ///< Its position among the ranks of this machine.
  std::uint64_t seed = 0;
  double timeout = 1800;            ///< Seconds that it waits for the others.
  std::uint64_t global_draws = 0;   ///< Random global tensors made so far: the same on every rank.
  std::uint64_t local_draws = 0;    ///< Random `Local` tensors made so far.
  std::int64_t captured_calls = 0;  ///< Those of captured steps that all ranks have made together.
  bool recomputing = false;         ///< Whether `recompute` is repeating a call, whose side effects are there already.
};

/// The calling thread's `T`, or null outside `launch`. Each layer keeps its share of a rank's state here.
/// Shared libraries see the same one if `T` is `TESSERA_VISIBLE`.
template <class T>
TESSERA_PROCESS_WIDE T*& current() {
  static thread_local T* state = nullptr;
  return state;
}

inline bool is_recomputing() { return current<RankContext>() != nullptr && current<RankContext>()->recomputing; }

/// Makes `state` the calling thread's `current<T>()` for a scope.
template <class T>
class Current {
 public:
  explicit Current(T& state) : previous_(std::exchange(current<T>(), &state)) {}
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() { current<T>() = previous_; }

 private:
  T* previous_;
};

}  // namespace tessera::detail
