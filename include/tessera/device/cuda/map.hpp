#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/launch.hpp>
#include <tessera/device/cuda/walk.hpp>
#include <tessera/device/view.hpp>

namespace tessera::detail {

/// The loops of a map's threads, each of which takes `width` elements of a row of `nest`.
///
/// If an input is dense along another axis than the row, as in a change of format, threads go along that axis after
/// two packs of the row: then a warp uses whole 32-byte sectors of both operands.
[[gnu::noinline]] inline GpuLoops map_threads(GpuLoops nest, std::int64_t width) {
  const GpuLoop row = nest.loops[0];
  std::size_t across = 0;
  for (std::size_t level = 1; level < nest.depth; ++level)
    for (std::size_t i = 2; i < row.steps.size(); ++i)
      if (row.steps[i] > 1 && nest.loops[level].steps[i] == 1) across = level;
  nest.loops[0] = row.grouped(width);
  if (across == 0) return nest;
  GpuLoops tiled;
  tiled.add({row.extent > width ? 2 : 1, nest.loops[0].steps});
  tiled.add(nest.loops[across]);
  tiled.add(row.grouped(2 * width));
  for (std::size_t level = 1; level < nest.depth; ++level)
    if (level != across) tiled.add(nest.loops[level]);
  return tiled;
}

template <class F, class Out, std::size_t Width, class... In>
struct MapPack : In... {
  RowAccess<1, Out*, Width> out;
  Walk<sizeof...(In) + 1> walk;
  std::int64_t row_length;
  F kernel;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const auto at = walk(thread);
    const std::int64_t left = row_length - at[0];
    if (left > 0) apply(at[1], left, In::load(at[In::index], left)...);
  }

  TESSERA_HOST_DEVICE void apply(std::int64_t offset, std::int64_t left, const typename In::Pack&... in) const {
    WidePack<Out, Width> results{};
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      if (static_cast<std::int64_t>(lane) < left) results.lanes[lane] = convert<Out>(kernel(widen(in.lanes[lane])...));
    out.store(offset, left, results);
  }
};

/// See `DevicePolicy`. `I` numbers the inputs.
template <std::size_t... I, class F, class Out, class... In>
void gpu_map(std::index_sequence<I...>, const Dims& shape, const F& kernel, const View<Out*>& out,
             const View<In>&... in) {
  if (shape.product() == 0) return;
  constexpr std::size_t width = pack_width<Out*, In...>;
  const GpuLoops nest = merged_loops(shape, {&out.strides, &in.strides...}, 1);
  const GpuLoop& row = nest.loops[0];
  const GpuLoops threads = map_threads(nest, width);
  using Kernel = MapPack<F, Out, width, RowAccess<I + 2, In, width>...>;
  launch_kernel(threads.size(), Kernel{RowAccess<I + 2, In, width>{in.first, row.steps[I + 2]}...,
                                       {out.first, row.steps[1]},
                                       Walk<sizeof...(In) + 1>(threads),
                                       row.extent,
                                       kernel});
}

}  // namespace tessera::detail
