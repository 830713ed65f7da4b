#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/cuda/loops/walk.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

// A reduction goes in stages. First each output's terms are dealt out to some threads in turn, and each makes a
// partial result. Then short trees merge those. The order depends on shapes and strides alone, so results repeat.

namespace tessera::detail {

struct ReductionPlan {
  static constexpr std::int64_t busy_threads = 1 << 17;  // About what a large GPU runs at once.
  static constexpr std::int64_t shortest_chain = 8;
  static constexpr std::int64_t longest_chain = 256;
  static constexpr std::int64_t fan_in = 64;

  /// Some outputs, and some of the terms of each. Both loops count packs along the row if `packed`.
  struct Launch {
    GpuLoops kept;
    GpuLoops reduced;
    Range shares;  ///< One for each of the threads that share those terms.
  };

  std::vector<Launch> launches;  ///< Nearly always one.
  std::int64_t shares = 0;
  GpuLoop row;
  bool packed;

  /// The first operand is the output. The row is the densest axis of the least repeated input.
  [[gnu::noinline]] ReductionPlan(const Dims& shape, std::span<const GpuOperand> operands, std::int64_t width) {
    const auto bytes = [&](const GpuOperand& of) {
      auto total = static_cast<std::int64_t>(of.size);
      for (int axis = 0; axis < shape.size(); ++axis) total *= (*of.strides)[axis] != 0 ? shape[axis] : 1;
      return total;
    };
    const auto largest =
        std::max_element(operands.begin() + 1, operands.end(),
                         [&](const GpuOperand& a, const GpuOperand& b) { return bytes(a) < bytes(b); });
    GpuLoops nest = merged_loops(shape, operands, static_cast<std::size_t>(largest - operands.begin()));
    row = nest.loops[0];
    packed = row.extent % width == 0 && lies_in_packs(nest, operands, 1, width);
    if (packed) nest.loops[0] = row.grouped(width);
    GpuLoops kept;
    GpuLoops reduced;
    for (const GpuLoop& loop : nest.all()) (loop.steps[0] != 0 ? kept : reduced).add(loop);
    for_each_walkable(reduced, Walk::levels, [&](const GpuLoops& terms) {
      const Range own{shares, shares + shares_for(kept.size(), terms.size())};
      for_each_walkable(kept, Walk::levels,
                        [&](const GpuLoops& outputs) { launches.push_back({outputs, terms, own}); });
      shares = own.end;
    });
  }

  [[nodiscard]] bool reduces_row() const { return row.steps[0] == 0; }

 private:
  [[nodiscard]] std::int64_t shares_for(std::int64_t outputs, std::int64_t terms) const {
    if (terms <= 4 * shortest_chain) return 1;
    // Neighbouring threads must read neighbouring memory, so 8 at least share a reduced row.
    const std::int64_t wanted = std::max<std::int64_t>(ceil_div(busy_threads, outputs), reduces_row() ? 8 : 1);
    return std::clamp(wanted, ceil_div(terms, longest_chain), ceil_div(terms, shortest_chain));
  }
};

/// Where a stage leaves its results: in the last, `out`; before that, `partials` [shares, outputs].
template <class Out, class Total>
struct StageResults {
  Out* out;
  Total* partials;
  std::int64_t outputs;

  TESSERA_HOST_DEVICE void store(std::int64_t share, std::int64_t output, Total total) const {
    if (partials != nullptr) {
      partials[share * outputs + output] = total;
    } else {
      out[output] = convert<Out>(total);
    }
  }
};

/// Short chains of a sum run in `float`, as most GPUs are slow in `double`; the trees above them run in `double`.
template <ReduceOp Op, class Out>
using TreeTotal = std::conditional_t<FloatDtype<Out> && Op == ReduceOp::sum, double, Wide<Out>>;

/// A `ReductionPlan::Launch` as its threads see it.
struct FoldWalk {
  Walk kept;
  Walk reduced;
  Divisor fastest;  ///< Of a thread's share and its output, the one that goes along the row changes fastest.
  std::uint32_t shares;
  std::uint32_t terms;
  std::int64_t out_step;  ///< Along the row.
  bool packed;

  [[gnu::noinline]] FoldWalk(const ReductionPlan& plan, const ReductionPlan::Launch& launch)
      : kept(launch.kept),
        reduced(launch.reduced),
        fastest(plan.reduces_row() ? launch.shares.size() : launch.kept.size()),
        shares(static_cast<std::uint32_t>(launch.shares.size())),
        terms(static_cast<std::uint32_t>(launch.reduced.size())),
        out_step(plan.row.steps[0]),
        packed(plan.packed) {}
};

template <ReduceOp Op, class F, class Out, std::size_t Width, class... In>
struct FoldTerms : In... {
  using Term = decltype(std::declval<const F&>()(widen(std::declval<const typename In::Pack&>().lanes[0])...));
  /// A kernel that gives its terms in `double`, as that of `mean` does, has them added so.
  using Chain = std::conditional_t<std::is_same_v<Term, double>, TreeTotal<Op, Out>, Wide<Out>>;
  using Chains = std::array<Chain, Width>;
  static constexpr std::size_t operands = 1 + sizeof...(In);

  StageResults<Out, TreeTotal<Op, Out>> results;
  FoldWalk walk;
  F kernel;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const Divisor::Result split = walk.fastest.divide(thread);
    const bool reduces_row = walk.out_step == 0;
    const auto share = static_cast<std::uint32_t>(reduces_row ? split.remainder : split.quotient);
    Walk::Offsets start{};
    walk.kept.advance<operands>(static_cast<std::uint32_t>(reduces_row ? split.quotient : split.remainder), start);
    Chains chains;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) chains[lane] = Combine<Op, Chain>::identity;
    TESSERA_ROLLED
    for (std::uint32_t term = share; term < walk.terms; term += walk.shares) {
      Walk::Offsets at = start;
      walk.reduced.advance<operands>(term, at);
      fold(chains, In::load(at)...);
    }
    TESSERA_UNROLL
    for (std::size_t lane = 1; lane < Width; ++lane)
      if (reduces_row) chains[0] = Combine<Op, Chain>{}(chains[0], chains[lane]);
    TESSERA_ROLLED
    for (std::int64_t left = walk.packed && !reduces_row ? Width : 1, at = start[0]; left > 0;
         --left, at += walk.out_step) {
      results.store(share, at, chains[0]);
      TESSERA_UNROLL
      for (std::size_t lane = 1; lane < Width; ++lane) chains[lane - 1] = chains[lane];
    }
  }

  TESSERA_HOST_DEVICE void fold(Chains& chains, const typename In::Pack&... in) const {
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      chains[lane] = Combine<Op, Chain>{}(chains[lane], static_cast<Chain>(kernel(widen(in.lanes[lane])...)));
      if (!walk.packed) return;
    }
  }
};

/// Merges `count` partials, [shares, outputs], with `threads` threads, a multiple of the outputs.
template <ReduceOp Op, class Out>
struct MergePartials {
  using Total = TreeTotal<Op, Out>;

  StageResults<Out, Total> results;
  const Total* partials;
  std::int64_t count;
  std::int64_t threads;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    Total total = Combine<Op, Total>::identity;
    for (std::int64_t i = thread; i < count; i += threads) total = Combine<Op, Total>{}(total, partials[i]);
    results.store(0, thread, total);
  }
};

/// Merges `partials` [shares, outputs] into `out`, and overwrites them: a thread writes only where it alone has read.
template <ReduceOp Op, class Out>
void merge_partials(TreeTotal<Op, Out>* partials, std::int64_t shares, Out* out, std::int64_t outputs) {
  do {
    const std::int64_t next = std::max<std::int64_t>(ceil_div(shares, ReductionPlan::fan_in), 1);
    const MergePartials<Op, Out> stage{
        {out, next > 1 ? partials : nullptr, outputs}, partials, shares * outputs, next * outputs};
    launch_kernel(stage.threads, stage);
    shares = next;
  } while (shares > 1);
}

template <ReduceOp Op, class Out>
using FirstStage =
    FunctionRef<void(const ReductionPlan&, const ReductionPlan::Launch&, const StageResults<Out, TreeTotal<Op, Out>>&)>;

template <ReduceOp Op, class Out>
void run_reduction(const Dims& shape, std::span<const GpuOperand> operands, std::int64_t width, Out* out,
                   std::int64_t outputs, std::type_identity_t<FirstStage<Op, Out>> first_stage) {
  using Total = TreeTotal<Op, Out>;
  if (shape.product() == 0) return merge_partials<Op>(nullptr, 0, out, outputs);
  const ReductionPlan plan(shape, operands, width);
  if (plan.shares == 1) {
    for (const auto& launch : plan.launches) first_stage(plan, launch, {out + launch.kept.start[0], nullptr, outputs});
    return;
  }
  const Storage scratch(cuda_runtime().memory(), static_cast<std::size_t>(plan.shares * outputs) * sizeof(Total));
  auto* partials = static_cast<Total*>(scratch.data());
  for (const auto& launch : plan.launches)
    first_stage(plan, launch, {nullptr, partials + launch.shares.begin * outputs + launch.kept.start[0], outputs});
  merge_partials<Op>(partials, plan.shares, out, outputs);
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
                    [&](const ReductionPlan& plan, const ReductionPlan::Launch& launch,
                        const StageResults<Out, TreeTotal<Op, Out>>& results) {
                      launch_kernel(launch.kept.size() * launch.shares.size(),
                                    Kernel{PackReader<I + 1, In, width>{
                                               in.first + (launch.kept.start[I + 1] + launch.reduced.start[I + 1]),
                                               plan.packed && plan.row.steps[I + 1] == 1}...,
                                           results, FoldWalk(plan, launch), kernel});
                    });
}

}  // namespace tessera::detail
