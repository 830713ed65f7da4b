#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/sbp/sbp.hpp>

namespace tessera {

/// The kinds of communication between ranks.
enum class Collective : std::uint8_t {
  none,
  all_gather,
  all_reduce,
  reduce_scatter,
  all_to_all,
  broadcast,
  reduce,
  gather,
  scatter,
  send,
  recv,
  barrier,
  exchange,  ///< Each rank fetches the boxes it needs: for other placements, other boundaries and some mesh pairs.
  metadata,  ///< A few bytes on which ranks must agree, such as shapes, or which parameters have gradients.
};

namespace detail {

inline constexpr auto collective_names =
    std::to_array<std::string_view>({"none", "all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast",
                                     "reduce", "gather", "scatter", "send", "recv", "barrier", "exchange", "metadata"});

/// What turns `from` into `to` along one mesh axis. Slices and zero fills are local.
constexpr Collective collective_between(AxisSbp from, AxisSbp to) {
  if (from == to || from.is_broadcast() || to.is_partial()) return Collective::none;
  if (from.is_split()) return to.is_split() ? Collective::all_to_all : Collective::all_gather;
  return to.is_split() ? Collective::reduce_scatter : Collective::all_reduce;
}

template <class S>
concept OneAxisSbp = SbpPolicy<S> && S::value.mesh_axes == 1;

}  // namespace detail

/// The enumerator's name, such as "all_reduce".
constexpr std::string_view to_string(Collective kind) {
  return detail::collective_names[static_cast<std::size_t>(kind)];
}

/// The collective that converts `From` to `To` along one mesh axis.
template <detail::OneAxisSbp From, detail::OneAxisSbp To>
inline constexpr Collective collective_for = detail::collective_between(From::value[0], To::value[0]);

}  // namespace tessera
