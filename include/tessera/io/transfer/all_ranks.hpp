#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/together.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// A call that every rank of the launch makes, and that fails on all of them or on none.
class AllRanks {
 public:
  explicit AllRanks(std::string_view op) : op_(op), communicator_(current<Communicator>()) {
    require(communicator_ != nullptr, op, ": called outside launch(). Call it inside, on every rank");
  }

  [[nodiscard]] std::string_view op() const { return op_; }
  [[nodiscard]] Communicator& communicator() const { return *communicator_; }
  [[nodiscard]] const Group& group() const { return communicator_->world()->group(); }

  /// See `together`.
  void run(FunctionRef<void()> work) const { together(op_, group(), work); }

  /// Replaces each value with its largest over the ranks.
  void maximise(std::span<std::int64_t> values) const {
    const Segment whole{values.data(), values.data(), std::ssize(values)};
    communicator_->all_reduce(
        group(), {Collective::metadata, op_, &elements_of<Cpu, std::int64_t>, {whole.count}, ReduceOp::max},
        {&whole, 1});
  }

  [[nodiscard]] bool agree_on(std::uint64_t value) const {
    std::vector<std::int64_t> both{static_cast<std::int64_t>(value), static_cast<std::int64_t>(~value)};
    maximise(both);
    return both[0] == ~both[1];
  }

 private:
  std::string_view op_;
  Communicator* communicator_;
  ScopedEvent event_{"io", op_};
};

}  // namespace tessera::detail
