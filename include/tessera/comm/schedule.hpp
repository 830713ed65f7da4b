#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace tessera::detail {

/// The calls that the ranks of one group have agreed on, by their place in a step.
///
/// It learns only from calls on which the whole group has met, so all its ranks hold the same. They therefore all go on
/// without a handshake or all come to one, unless they make different calls.
class StepSchedule {
 public:
  /// Steps with different keys, such as those of two optimizers, each have their own calls.
  void begin_step(std::uint64_t key) {
    if (steps_.size() >= most_keys && !steps_.contains(key)) steps_.clear();
    calls_ = &steps_[key];
    place_ = 0;
  }

  /// Moves on, if the call with this fingerprint is the one that was agreed for this place.
  [[nodiscard]] bool follows(std::uint64_t call) {
    if (calls_ == nullptr || place_ >= calls_->size() || (*calls_)[place_] != call) return false;
    ++place_;
    return true;
  }

  /// The group has met, and all its ranks make this call.
  void agree_on(std::uint64_t call) {
    if (calls_ == nullptr || place_ >= most_calls) return;
    if (place_ == calls_->size()) calls_->emplace_back();
    (*calls_)[place_++] = call;
  }

 private:
  static constexpr std::size_t most_keys = 64;
  static constexpr std::size_t most_calls = std::size_t{1} << 18U;

  std::map<std::uint64_t, std::vector<std::uint64_t>> steps_;
  std::vector<std::uint64_t>* calls_ = nullptr;
  std::size_t place_ = 0;
};

}  // namespace tessera::detail
