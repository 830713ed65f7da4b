#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/core/lifetime.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

// A replay of a captured step runs none of its host code. So whatever on the host decides a step's kernels, or is
// changed by a step, reports here. tensor/capture.hpp listens.

namespace tessera::detail {

class Storage;
struct Variable;

/// State on the host that takes part in replays, such as an optimizer's.
class StepPart {
 public:
  StepPart() = default;
  StepPart(const StepPart&) = delete;
  StepPart& operator=(const StepPart&) = delete;
  virtual ~StepPart() = default;

  /// Whether the step would queue the same kernels again. Only then are the others called.
  [[nodiscard]] virtual bool is_unchanged() const = 0;
  /// A hash of what `check` compares. Where all ranks have the same, it is not called.
  [[nodiscard]] virtual std::uint64_t digest() const = 0;
  /// The step's checks among ranks.
  virtual void check() = 0;
  /// Writes the next replay's values into what it has reserved.
  virtual void fill(std::byte* numbers) const = 0;
  /// Does after a replay what the step does to the host's state.
  virtual void advance() = 0;
};

/// The rank's `current` one while a captured step runs on an asynchronous device, be it recorded or not.
class TESSERA_VISIBLE StepWatch {
 public:
  /// A place among the numbers that are sent to the device before each replay.
  struct Numbers {
    std::size_t offset;
    const void* on_device;  ///< Null unless the step is being recorded: kernels then take the values themselves.
  };

  /// `id` is above 0, and no other watch has it.
  explicit StepWatch(std::uint64_t id) : id_(id) {}
  StepWatch(const StepWatch&) = delete;
  StepWatch& operator=(const StepWatch&) = delete;
  virtual ~StepWatch() = default;

  [[nodiscard]] std::uint64_t id() const { return id_; }

  /// Something that kernels depend on. Runs of a step that differ in these are not the same step.
  void note(std::uint64_t value) { hash_ = ((hash_ << 23U | hash_ >> 41U) ^ value) * 0x100000001b3U + 1; }
  /// The same for where an address lies in a block that the step has made or used.
  virtual void add_block(const std::shared_ptr<Storage>& memory) = 0;
  virtual void note_address(std::uintptr_t address) = 0;
  [[nodiscard]] std::uint64_t hash() const { return hash_; }

  /// The step does something that a replay would leave out. `what` follows the words "the step".
  virtual void stay_eager(std::string_view what) = 0;
  /// The same for what cannot even be recorded. It throws during a recording.
  virtual void forbid_recording(std::string_view what) = 0;

  virtual void use(const std::shared_ptr<Storage>& memory, std::string_view device) = 0;
  virtual void read(const Variable& operand) = 0;
  /// Replays are right only while `flag`, a member of the holder of `lifetime`, has its present value.
  virtual void depend_on(const bool& flag, const Lifetime& lifetime) = 0;
  virtual void communicate(bool with_all_ranks) = 0;

  /// See `RandomDraw::later_draws`.
  virtual const std::uint64_t* later_draws(bool local) = 0;
  virtual Numbers reserve(const void* values, std::size_t bytes) = 0;
  /// Null until the caller sets it.
  virtual std::unique_ptr<StepPart>& part_of(const void* owner) = 0;

 private:
  std::uint64_t id_;
  std::uint64_t hash_ = 0;
};

inline void stay_eager(std::string_view what) {
  if (StepWatch* watch = current<StepWatch>()) [[unlikely]]
    watch->stay_eager(what);
}

inline void forbid_recording(std::string_view what) {
  if (StepWatch* watch = current<StepWatch>()) [[unlikely]]
    watch->forbid_recording(what);
}

/// The rank's `current` one while a captured step runs, on any device.
struct TESSERA_VISIBLE InCapturedStep{};

/// For the public calls that bring values to the host, or wait for the device.
[[gnu::noinline]] inline void refuse_in_captured_step(std::string_view call) {
  require(current<InCapturedStep>() == nullptr, call,
          ": a captured step cannot wait for values on the host. Return the tensor, and make this call after the step");
}

}  // namespace tessera::detail
