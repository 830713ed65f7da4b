#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include <tessera/comm/communicator.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// The one handshake that a steady step needs. It says for each of `values` whether all of `ranks` have the same. The
/// loader's next batch is agreed on in passing, and the devices' collectives count their places from here. `key` tells
/// steps of different kinds apart.
template <std::size_t N>
std::array<bool, N> step_handshake(const Mesh& ranks, std::string_view origin, std::uint64_t key,
                                   const std::array<std::uint64_t, N>& values) {
  Communicator& communicator = communicator_of(ranks, origin);
  const std::shared_ptr<NextBatch> batch =
      ranks.size() == communicator.ranks() ? communicator.next_batch.lock() : nullptr;
  const std::optional<std::uint64_t> ready = batch ? batch->digest() : std::nullopt;

  // Each number with its complement: the largest of both tell whether all ranks agree.
  std::array<std::int64_t, 2 * N + 3> largest{};
  for (std::size_t i = 0; i <= N; ++i) {
    largest[2 * i] = static_cast<std::int64_t>(i < N ? values[i] : ready.value_or(0));
    largest[2 * i + 1] = ~largest[2 * i];
  }
  largest.back() = static_cast<std::int64_t>(key);
  const Segment whole{largest.data(), largest.data(), std::ssize(largest)};
  communicator.all_reduce(ranks.group(),
                          {Collective::metadata, origin, &elements_of<Cpu, std::int64_t>, {whole.count}, ReduceOp::max},
                          {&whole, 1});

  communicator.begin_step(ranks.group(), static_cast<std::uint64_t>(largest.back()));
  const auto is_shared = [&](std::size_t i) { return largest[2 * i] == ~largest[2 * i + 1]; };
  if (ready && is_shared(N)) batch->agreed = ready;
  std::array<bool, N> shared{};
  for (std::size_t i = 0; i < N; ++i) shared[i] = is_shared(i);
  return shared;
}

}  // namespace tessera::detail
