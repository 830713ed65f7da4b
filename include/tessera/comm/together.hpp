#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include <tessera/comm/communicator.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// Runs `work`, and returns the message of what it throws, less the rank at its end.
inline std::optional<std::string> failure_of(FunctionRef<void()> work) {
  try {
    work();
    return std::nullopt;
  } catch (const std::exception& error) {
    std::string message = error.what();
    const RankContext* context = current<RankContext>();
    if (const std::string suffix = context != nullptr ? rank_suffix(*context) : ""; message.ends_with(suffix))
      message.resize(message.size() - suffix.size());
    return message;
  }
}

/// If any rank of `group` has a failure, throws the first such rank's on all of them, as "op on rank 1: failure", or as
/// "op: failure" if all have one.
inline void share_failure(std::string_view op, const Group& group, const std::optional<std::string>& failure) {
  Communicator& communicator = *current<Communicator>();
  constexpr std::int64_t none = std::numeric_limits<std::int64_t>::max();
  constexpr std::int64_t longest = std::int64_t{1} << 31;
  // The least over the ranks: the first failure's position and length, and whether all have failed.
  std::array<std::int64_t, 2> least{none, 0};
  if (failure) least = {static_cast<std::int64_t>(group.self) * longest + std::ssize(*failure) % longest, 1};
  const Segment summary{least.data(), least.data(), 2};
  communicator.all_reduce(group, {Collective::metadata, op, &elements_of<Cpu, std::int64_t>, {2}, ReduceOp::min},
                          {&summary, 1});
  if (least[0] == none) return;

  const auto first = static_cast<std::size_t>(least[0] / longest);
  const std::int64_t length = least[0] % longest;
  std::string message(static_cast<std::size_t>(length), '\0');
  if (first == group.self) std::copy_n(failure->begin(), length, message.begin());
  const Segment letters{message.data(), message.data(), length};
  communicator.all_reduce(group, {Collective::metadata, op, &elements_of<Cpu, std::uint8_t>, {length}, ReduceOp::max},
                          {&letters, 1});
  fail(op, least[1] != 0 ? "" : text(" on rank ", group.ranks[first]), ": ", message);
}

/// Runs `work`, which does not communicate, on every rank of `group`. If it throws on one, all throw.
inline void together(std::string_view op, const Group& group, FunctionRef<void()> work) {
  share_failure(op, group, failure_of(work));
}

}  // namespace tessera::detail
