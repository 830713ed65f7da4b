#include <tessera/core/format.hpp>

using namespace tessera;

[[maybe_unused]] constexpr Contiguous<8> most_axes;
[[maybe_unused]] constexpr ChannelsLast<2> fewest_axes;

#if CASE == 1  // expect: A tensor has at most 8 axes. Flatten some of them.
constexpr Contiguous<9> too_many_axes;
#endif

#if CASE == 2  // expect: ChannelsLast needs 2 to 8 axes. Use Contiguous for fewer.
constexpr ChannelsLast<1> no_channel_axis;
#endif
