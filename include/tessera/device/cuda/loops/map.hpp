#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/cuda/loops/transpose.hpp>
#include <tessera/device/cuda/loops/walk.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>

namespace tessera::detail {

/// If an input is dense along another axis than the output, and `copy_by_tiles` does not serve, threads take a short
/// piece of one of the two axes and then go along the other: so a block uses whole sectors of both operands.
inline GpuLoops tile_transposition(const GpuLoops& nest, std::span<const GpuOperand> operands) {
  std::size_t across = 0;
  for (std::size_t level = 1; level < nest.depth; ++level)
    for (std::size_t i = 1; i < operands.size(); ++i)
      if (operands[i].size > 0 && nest.loops[0].steps[i] > 1 && nest.loops[level].steps[i] == 1) across = level;
  if (across == 0) return nest;
  const auto piece_of = [&](std::size_t level) {
    std::int64_t piece = 16;
    while (nest.loops[level].extent % piece != 0) --piece;
    return piece;
  };
  const std::size_t cut = piece_of(0) >= std::min<std::int64_t>(piece_of(across), 8) ? 0 : across;
  GpuLoops tiled;
  tiled.add({piece_of(cut), nest.loops[cut].steps});
  tiled.add(nest.loops[across - cut]);
  tiled.add(nest.loops[cut].grouped(piece_of(cut)));
  for (std::size_t level = 1; level < nest.depth; ++level)
    if (level != across) tiled.add(nest.loops[level]);
  return tiled;
}

/// Calls `launch(threads, wide)` for each launch of a map whose output is the first operand. A thread takes a pack of
/// `width` elements of the operands that have a 1 in `wide`, or else, if all have 0, one element.
[[gnu::noinline]] inline void plan_map(const Dims& shape, std::span<const GpuOperand> operands, std::int64_t width,
                                       FunctionRef<void(const GpuLoops&, const GpuOffsets&)> launch) {
  if (shape.product() == 0) return;
  const auto run = [&](const GpuLoops& threads, const GpuOffsets& wide) {
    for_each_walkable(threads, Walk::levels, [&](const GpuLoops& part) { launch(part, wide); });
  };
  GpuLoops nest = merged_loops(shape, operands, 0);
  const GpuLoop row = nest.loops[0];
  const std::int64_t packed = row.extent / width * width;
  constexpr std::int64_t worth_two_launches = 1 << 18;
  if (row.steps[0] != 1 || !lies_in_packs(nest, operands, 0, width) ||
      (packed < row.extent && packed < worth_two_launches))
    return run(tile_transposition(nest, operands), {});
  if (packed < row.extent) run(nest.part(0, {packed, row.extent}), {});
  nest.loops[0] = row.grouped(width);
  run(nest, row.steps);
}

template <class F, class Out, std::size_t Width, class... In>
struct MapPack : In... {
  Out* out;
  bool packed;
  Walk walk;
  F kernel;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    Walk::Offsets at{};
    walk.advance<1 + sizeof...(In)>(static_cast<std::uint32_t>(thread), at);
    apply(out + at[0], In::load(at)...);
  }

  TESSERA_HOST_DEVICE void apply(Out* to, const typename In::Pack&... in) const {
    WidePack<Out, Width> results;
    results.lanes[0] = convert<Out>(kernel(widen(in.lanes[0])...));
    if (Width > 1 && packed) {
      TESSERA_UNROLL
      for (std::size_t lane = 1; lane < Width; ++lane)
        results.lanes[lane] = convert<Out>(kernel(widen(in.lanes[lane])...));
      results.store(to);
    } else {
      *to = results.lanes[0];
    }
  }
};

/// See `DevicePolicy`. `I` numbers the inputs from 0.
template <std::size_t... I, class F, class Out, class... In>
void gpu_map(std::index_sequence<I...>, const Dims& shape, const F& kernel, const View<Out*>& out,
             const View<In>&... in) {
  static_assert(sizeof...(In) < max_gpu_operands, "A kernel reads at most 5 operands. Split it in two.");
  constexpr std::size_t width = pack_width<Out*, In...>;
  using Kernel = MapPack<F, Out, width, PackReader<I + 1, In, width>...>;
  const std::array<GpuOperand, 1 + sizeof...(In)> operands{out, in...};
  if constexpr (std::is_same_v<F, Identity> && (std::is_convertible_v<In, const Out*> && ...)) {
    if (copy_by_tiles<sizeof(Out)>(shape, operands, out.first, in.first...)) return;
  }
  plan_map(shape, operands, width, [&](const GpuLoops& threads, const GpuOffsets& wide) {
    launch_kernel(threads.size(),
                  Kernel{PackReader<I + 1, In, width>{in.first + threads.start[I + 1], wide[I + 1] == 1}...,
                         out.first + threads.start[0], wide[0] == 1, Walk(threads), kernel});
  });
}

}  // namespace tessera::detail
