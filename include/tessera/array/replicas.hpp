#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include <tessera/array/array.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/device/cpu/policy.hpp>

// Ranks that hold replicas of a parameter compute the same bits, so a difference means that one rank wrote its own.

namespace tessera::detail {

struct NamedArray {
  std::string_view name;
  const Array* array;
};

inline bool has_replicas(const Array& array) {
  const Distribution& where = array.distribution();
  return where.mesh && where.mesh->size_along(broadcast_axes(where.sbp)) > 1;
}

/// A hash of this rank's shard. It waits for the device.
inline std::int64_t hash_of_shard(const Array& array) {
  constexpr std::int64_t piece = 1 << 16;
  const Elements& elements = array.elements();
  List<char> bytes(elements.bytes(std::min(piece, array.count())));
  std::uint64_t hash = 0;
  for (std::int64_t first = 0; first < array.count(); first += piece) {
    const std::int64_t count = std::min(piece, array.count() - first);
    elements.download({count}, {bytes.data(), {1}}, {elements.advance(array.data(), first), {1}});
    const std::size_t of_piece = std::hash<std::string_view>()({bytes.data(), elements.bytes(count)});
    hash = hash_combine(hash, static_cast<std::int64_t>(of_piece));
  }
  return static_cast<std::int64_t>(hash);
}

/// Equal on ranks that round alike.
inline std::uint64_t rounding_of_rank() {
  return hash_combine(static_cast<std::uint64_t>(instruction_set().load()) << 32U, thread_count());
}

/// Fails on all of `ranks`, which include the holders of `parameters`, unless each parameter's replicas are equal.
/// Ranks with different instruction sets or numbers of threads round differently, so theirs are not compared.
template <class = OnDemand>
void check_replicas(std::string_view op, const Mesh& ranks, std::span<const NamedArray> parameters) {
  List<std::int64_t> mine{static_cast<std::int64_t>(rounding_of_rank())};
  for (const auto& [name, array] : parameters) mine.push_back(has_replicas(*array) ? hash_of_shard(*array) : 0);
  List<std::int64_t> all(mine.size() * ranks.group().size());
  communicator_of(ranks, op).all_gather(ranks.group(),
                                        {Collective::metadata, op, &elements_of<Cpu, std::int64_t>, {std::ssize(mine)}},
                                        mine.data(), all.data(), std::ssize(mine));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!has_replicas(*parameters[i].array)) continue;
    const Distribution& where = parameters[i].array->distribution();
    const Mesh& mesh = *where.mesh;
    const auto row = [&](int at) { return all.data() + ranks.position_of(mesh.rank_at(at)) * std::ssize(mine); };
    const auto shard = [&](int at) { return mesh.index_along(mesh.coordinate_at(at), ~broadcast_axes(where.sbp)); };
    for (int position = 1; position < mesh.size(); ++position) {
      int first = 0;
      while (shard(first) != shard(position) || row(first)[0] != row(position)[0]) ++first;
      require(row(first)[i + 1] == row(position)[i + 1], op, ": the Broadcast parameter \"", parameters[i].name, "\" ",
              where.shape, " differs between rank ", mesh.rank_at(first), " and rank ", mesh.rank_at(position),
              ", so one of them changed it alone. Write the same values on every rank");
    }
  }
}

}  // namespace tessera::detail
