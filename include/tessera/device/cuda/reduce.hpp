#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/launch.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/walk.hpp>
#include <tessera/device/divisor.hpp>
#include <tessera/device/storage.hpp>
#include <tessera/device/view.hpp>

// A reduction goes in stages. First each output's terms are dealt out to some threads in turn, and each makes a
// partial result. Then short trees merge those. The order depends on shapes and strides alone, so results repeat.

namespace tessera::detail {

struct ReductionPlan {
  static constexpr std::int64_t busy_threads = 1 << 17;  // About what a large GPU runs at once.
  static constexpr std::int64_t shortest_chain = 8;
  static constexpr std::int64_t longest_chain = 256;
  static constexpr std::int64_t fan_in = 64;

  GpuLoop row;
  GpuLoops kept;            ///< Over the outputs, or packs of them if the row is kept.
  GpuLoops reduced;         ///< Over an output's terms, or packs of them if the row is reduced.
  std::int64_t shares = 1;  ///< The threads that share those terms.

  /// `strides` are the output's and then the inputs'. The row is the densest axis of the least repeated input.
  [[gnu::noinline]] ReductionPlan(const Dims& shape, std::initializer_list<const Dims*> strides, std::int64_t width) {
    const auto distinct = [&](const Dims* of) {
      std::int64_t count = 1;
      for (int axis = 0; axis < shape.size(); ++axis) count *= (*of)[axis] != 0 ? shape[axis] : 1;
      return count;
    };
    const auto* largest = std::max_element(strides.begin() + 1, strides.end(),
                                           [&](const Dims* a, const Dims* b) { return distinct(a) < distinct(b); });
    const GpuLoops nest = merged_loops(shape, strides, static_cast<std::size_t>(largest - strides.begin()) + 1);
    row = nest.loops[0];
    for (std::size_t level = 0; level < nest.depth; ++level)
      (nest.loops[level].steps[1] != 0 ? kept : reduced).add(level == 0 ? row.grouped(width) : nest.loops[level]);

    const std::int64_t terms = reduced.size();
    if (terms <= 4 * shortest_chain) return;
    // Neighbouring threads must read neighbouring memory, so 8 at least share a reduced row.
    const std::int64_t wanted = std::max<std::int64_t>(ceil_div(busy_threads, kept.size()), reduces_row() ? 8 : 1);
    shares = std::clamp(wanted, ceil_div(terms, longest_chain), ceil_div(terms, shortest_chain));
  }

  [[nodiscard]] bool reduces_row() const { return row.steps[1] == 0; }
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

template <ReduceOp Op, class F, class Out, std::size_t Width, class... In>
struct FoldTerms : In... {
  using Chain = Wide<Out>;
  using Chains = std::array<Chain, Width>;

  StageResults<Out, TreeTotal<Op, Out>> results;
  Walk<sizeof...(In) + 1> kept;
  Walk<sizeof...(In) + 1> reduced;
  Divisor fastest;  ///< Of a thread's share and its output, the one that goes along the row changes fastest.
  std::int64_t shares;
  std::int64_t terms;
  std::int64_t row_length;
  std::int64_t out_step;
  F kernel;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const Divisor::Result split = fastest.divide(thread);
    const std::int64_t share = out_step == 0 ? split.remainder : split.quotient;
    const auto start = kept(out_step == 0 ? split.quotient : split.remainder);
    Chains chains;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) chains[lane] = Combine<Op, Chain>::identity;
    for (std::int64_t term = share; term < terms; term += shares) {
      const auto at = reduced(term, start);
      const std::int64_t left = row_length - at[0];
      fold(chains, left, In::load(at[In::index], left)...);
    }
    if (out_step == 0) {
      TESSERA_UNROLL
      for (std::size_t lane = 1; lane < Width; ++lane) chains[0] = Combine<Op, Chain>{}(chains[0], chains[lane]);
    }
    const std::int64_t count = out_step == 0 ? 1 : row_length - start[0];
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      if (const auto i = static_cast<std::int64_t>(lane); i < count)
        results.store(share, start[1] + i * out_step, chains[lane]);
  }

  TESSERA_HOST_DEVICE void fold(Chains& chains, std::int64_t left, const typename In::Pack&... in) const {
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      if (static_cast<std::int64_t>(lane) < left)
        chains[lane] = Combine<Op, Chain>{}(chains[lane], static_cast<Chain>(kernel(widen(in.lanes[lane])...)));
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

/// See `DevicePolicy`. `I` numbers the inputs.
template <ReduceOp Op, std::size_t... I, class F, class Out, class... In>
void gpu_reduce(std::index_sequence<I...>, const Dims& shape, const F& kernel, const View<Out*>& out,
                std::int64_t outputs, const View<In>&... in) {
  using Total = TreeTotal<Op, Out>;
  if (shape.product() == 0) return merge_partials<Op>(nullptr, 0, out.first, outputs);
  constexpr std::size_t width = pack_width<In...>;
  const ReductionPlan plan(shape, {&out.strides, &in.strides...}, width);
  const bool staged = plan.shares > 1;
  const Storage scratch(cuda_runtime().memory(),
                        staged ? static_cast<std::size_t>(plan.shares * outputs) * sizeof(Total) : 0);
  Total* partials = staged ? static_cast<Total*>(scratch.data()) : nullptr;
  using Kernel = FoldTerms<Op, F, Out, width, RowAccess<I + 2, In, width>...>;
  launch_kernel(plan.kept.size() * plan.shares, Kernel{RowAccess<I + 2, In, width>{in.first, plan.row.steps[I + 2]}...,
                                                       {out.first, partials, outputs},
                                                       Walk<sizeof...(In) + 1>(plan.kept),
                                                       Walk<sizeof...(In) + 1>(plan.reduced),
                                                       Divisor(plan.reduces_row() ? plan.shares : plan.kept.size()),
                                                       plan.shares,
                                                       plan.reduced.size(),
                                                       plan.row.extent,
                                                       plan.row.steps[1],
                                                       kernel});
  if (staged) merge_partials<Op>(partials, plan.shares, out.first, outputs);
}

}  // namespace tessera::detail
