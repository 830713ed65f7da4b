#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/cuda/loops/reduce_plan.hpp>
#include <tessera/device/cuda/loops/walk.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

// A reduction is one launch. Each thread folds a chain of terms, a tree merges those of a block, and the last block of
// each tile merges the slabs.

namespace tessera::detail {

/// Short chains of a sum run in `float`, as most GPUs are slow in `double`; the trees above them run in `double`.
template <ReduceOp Op, class Out>
using TreeTotal = std::conditional_t<FloatDtype<Out> && Op == ReduceOp::sum, double, Wide<Out>>;

/// A `ReductionPlan::Launch` as its threads see it.
struct FoldWalk {
  /// A thread's place.
  struct Place {
    std::uint32_t tile;  ///< Within the launch.
    std::uint32_t slab;  ///< Likewise.
    std::uint32_t slot;  ///< Within the tile.
    std::uint32_t share;
    std::uint32_t output;
  };

  Walk kept;
  Walk reduced;
  std::uint32_t outputs, terms;
  std::uint32_t first_tile, tiles;
  std::uint32_t first_slab, own_slabs, slabs;
  std::uint32_t tile, shares, lanes;
  std::int64_t out_step;  ///< Along the row.
  bool packed;

  [[gnu::noinline]] FoldWalk(const ReductionPlan& plan, const ReductionPlan::Launch& launch)
      : kept(launch.kept),
        reduced(launch.reduced),
        outputs(static_cast<std::uint32_t>(launch.kept.size())),
        terms(static_cast<std::uint32_t>(launch.reduced.size())),
        first_tile(static_cast<std::uint32_t>(launch.tiles.begin)),
        tiles(static_cast<std::uint32_t>(launch.tiles.size())),
        first_slab(static_cast<std::uint32_t>(launch.slabs.begin)),
        own_slabs(static_cast<std::uint32_t>(launch.slabs.size())),
        slabs(static_cast<std::uint32_t>(plan.slabs)),
        tile(static_cast<std::uint32_t>(plan.tile)),
        shares(static_cast<std::uint32_t>(plan.shares)),
        lanes(static_cast<std::uint32_t>(plan.lanes)),
        out_step(plan.row.steps[0]),
        packed(plan.packed) {}

  [[nodiscard]] TESSERA_HOST_DEVICE bool reduces_row() const { return out_step == 0; }

  /// Of a thread's share and its slot, the one that goes along the row changes fastest.
  [[nodiscard]] TESSERA_DEVICE Place place(ThreadBlock block) const {
    const auto index = static_cast<std::uint32_t>(block.index()), thread = static_cast<std::uint32_t>(block.thread());
    const std::uint32_t fastest = reduces_row() ? shares : tile, along = thread % fastest, across = thread / fastest;
    const std::uint32_t slot = reduces_row() ? across : along;
    return {index % tiles, index / tiles, slot, reduces_row() ? along : across,
            (first_tile + index % tiles) * tile + slot};
  }

  void compare(const auto& note) const { note(kept, reduced, out_step); }
};

/// The way from the threads' totals, [lanes, threads] in shared memory, to the output.
template <ReduceOp Op, class Out>
struct FoldResults {
  using Total = TreeTotal<Op, Out>;

  Out* out;
  Total* partials;  ///< [tiles, slabs, lanes, tile], if there are several slabs.
  unsigned* arrived;

  TESSERA_DEVICE void finish(ThreadBlock block, const FoldWalk& walk, const FoldWalk::Place& place,
                             std::int64_t at) const {
    Total* own = block.shared<Total>() + block.thread();
    const std::int64_t slab_size = walk.lanes * walk.tile;
    if (walk.slabs > 1) {
      merge_shares(block, walk, place.share);
      Total* first = partials + std::int64_t{place.tile} * walk.slabs * slab_size + place.slot;
      TESSERA_ROLLED
      for (std::uint32_t lane = 0; place.share == 0 && lane < walk.lanes; ++lane)
        first[(walk.first_slab + place.slab) * slab_size + lane * walk.tile] = own[lane * block.threads()];
      if (!block.is_last(arrived + place.tile, walk.slabs)) return;
      TESSERA_ROLLED
      for (std::uint32_t lane = 0; lane < walk.lanes; ++lane) {
        Total total = Combine<Op, Total>::identity;
        for (std::uint32_t slab = place.share; slab < walk.slabs; slab += walk.shares)
          total = Combine<Op, Total>{}(total, first[slab * slab_size + lane * walk.tile]);
        own[lane * block.threads()] = total;
      }
    }
    merge_shares(block, walk, place.share);
    TESSERA_ROLLED
    for (std::uint32_t lane = 0; place.share == 0 && place.output < walk.outputs && lane < walk.lanes; ++lane)
      out[at + lane * walk.out_step] = convert<Out>(own[lane * block.threads()]);
  }

  /// Leaves each output's total with its first share.
  TESSERA_DEVICE static void merge_shares(ThreadBlock block, const FoldWalk& walk, std::uint32_t share) {
    TESSERA_ROLLED
    for (std::uint32_t half = walk.shares / 2; half > 0; half /= 2) {
      block.sync();
      const std::uint32_t other = walk.reduces_row() ? half : half * walk.tile;
      Total* own = block.shared<Total>() + block.thread();
      TESSERA_ROLLED
      for (std::uint32_t lane = 0; share < half && lane < walk.lanes; ++lane, own += block.threads())
        *own = Combine<Op, Total>{}(*own, own[other]);
    }
  }
};

template <ReduceOp Op, class F, class Out, std::size_t Width, class... In>
struct FoldTerms : In... {
  using Term = decltype(std::declval<const F&>()(widen(std::declval<const typename In::Pack&>().lanes[0])...));
  /// A kernel that gives its terms in `double`, as that of `mean` does, has them added so.
  using Chain = std::conditional_t<std::is_same_v<Term, double>, TreeTotal<Op, Out>, Wide<Out>>;
  using Chains = std::array<Chain, Width>;
  static constexpr std::size_t operands = 1 + sizeof...(In);
  static constexpr int threads = ReductionPlan::most_threads;

  FoldResults<Op, Out> results;
  FoldWalk walk;
  F kernel;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const FoldWalk::Place place = walk.place(block);
    const bool has_output = place.output < walk.outputs;
    Walk::Offsets start{};
    walk.kept.advance<operands>(has_output ? place.output : 0, start);
    Chains chains;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) chains[lane] = Combine<Op, Chain>::identity;
    TESSERA_ROLLED
    for (std::uint32_t term = has_output ? place.slab * walk.shares + place.share : walk.terms; term < walk.terms;
         term += walk.own_slabs * walk.shares) {
      Walk::Offsets at = start;
      walk.reduced.advance<operands>(term, at);
      fold(chains, In::load(at)...);
    }
    TESSERA_UNROLL
    for (std::size_t lane = 1; lane < Width; ++lane)
      if (walk.reduces_row()) chains[0] = Combine<Op, Chain>{}(chains[0], chains[lane]);
    auto* own = block.shared<TreeTotal<Op, Out>>() + block.thread();
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      if (lane < walk.lanes) own[lane * static_cast<std::size_t>(block.threads())] = chains[lane];
    results.finish(block, walk, place, start[0]);
  }

  TESSERA_DEVICE void fold(Chains& chains, const typename In::Pack&... in) const {
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      chains[lane] = Combine<Op, Chain>{}(chains[lane], static_cast<Chain>(kernel(widen(in.lanes[lane])...)));
      if (!walk.packed) return;
    }
  }
};

template <ReduceOp Op, class Out>
struct StoreIdentity {
  Out* out;
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = convert<Out>(Combine<Op, Wide<Out>>::identity); }
};

template <ReduceOp Op, class Out>
using StartFold = FunctionRef<void(const ReductionPlan&, const ReductionPlan::Launch&, const BlockGrid&,
                                   const FoldResults<Op, Out>&)>;

template <ReduceOp Op, class Out>
void run_reduction(const Dims& shape, std::span<const GpuOperand> operands, std::int64_t width, Out* out,
                   std::int64_t outputs, std::type_identity_t<StartFold<Op, Out>> start) {
  using Total = TreeTotal<Op, Out>;
  if (shape.product() == 0) return launch_kernel(outputs, StoreIdentity<Op, Out>{out});
  const ReductionPlan plan(shape, operands, width, gpu_properties());
  const std::size_t slab_bytes = static_cast<std::size_t>(plan.lanes * plan.tile) * sizeof(Total);
  std::optional<Storage> partials;
  if (plan.slabs > 1)
    partials.emplace(cuda_runtime().memory(), static_cast<std::size_t>(plan.most_tiles * plan.slabs) * slab_bytes);
  for (const auto& launch : plan.launches) {
    const BlockGrid grid{launch.tiles.size() * launch.slabs.size(), plan.tile * plan.shares,
                         slab_bytes * static_cast<std::size_t>(plan.shares)};
    start(plan, launch, grid,
          {out + launch.kept.start[0], partials ? static_cast<Total*>(partials->data()) : nullptr,
           partials ? arrival_counters() : nullptr});
  }
}

/// See `DevicePolicy`. `I` numbers the inputs from 0.
template <ReduceOp Op, std::size_t... I, class F, class Out, class... In>
void gpu_reduce(std::index_sequence<I...>, const Dims& shape, const F& kernel, const View<Out*>& out,
                std::int64_t outputs, const View<In>&... in) {
  static_assert(sizeof...(In) < max_gpu_operands, "A kernel reads at most 5 operands. Split it in two.");
  constexpr std::size_t width = pack_width<In...>;
  using Kernel = FoldTerms<Op, F, Out, width, PackReader<I + 1, In, width>...>;
  const std::array<GpuOperand, 1 + sizeof...(In)> operands{out, in...};
  run_reduction<Op>(shape, operands, width, out.first, outputs,
                    [&](const ReductionPlan& plan, const ReductionPlan::Launch& launch, const BlockGrid& grid,
                        const FoldResults<Op, Out>& results) {
                      launch_blocks(grid,
                                    Kernel{PackReader<I + 1, In, width>{
                                               in.first + (launch.kept.start[I + 1] + launch.reduced.start[I + 1]),
                                               plan.packed && plan.row.steps[I + 1] == 1}...,
                                           results, FoldWalk(plan, launch), kernel});
                    });
}

}  // namespace tessera::detail
