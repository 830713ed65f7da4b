#pragma once

#include <memory>
#include <utility>

#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// Something that takes leaves' gradients during a backward and hands them over later, as ZeRO-3's buckets do.
class TESSERA_VISIBLE LateGradients {
 public:
  LateGradients() = default;
  LateGradients(const LateGradients&) = delete;
  LateGradients& operator=(const LateGradients&) = delete;
  virtual ~LateGradients() = default;

  /// Adds all that it has so far to the leaves.
  virtual void deliver() = 0;
  /// The backward is over. It forgets what it has not delivered, and does not communicate.
  virtual void end_backward() = 0;
};

/// A backward that the user has asked for, with those of its recomputations.
class TESSERA_VISIBLE WholeBackward {
 public:
  WholeBackward() = default;
  WholeBackward(const WholeBackward&) = delete;
  WholeBackward& operator=(const WholeBackward&) = delete;
  [[gnu::noinline]] ~WholeBackward() {
    for (const auto& each : late_) each->end_backward();
  }

  void include(std::shared_ptr<LateGradients> source) {
    for (const auto& each : late_)
      if (each == source) return;
    late_.push_back(std::move(source));
  }

  void deliver() const {
    for (const auto& each : late_) each->deliver();
  }

 private:
  List<std::shared_ptr<LateGradients>> late_;
  Current<WholeBackward> current_{*this};
};

}  // namespace tessera::detail
