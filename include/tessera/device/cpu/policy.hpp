#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/copy.hpp>
#include <tessera/device/cpu/loops/loop_nest.hpp>
#include <tessera/device/cpu/loops/reduce_row.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/selection.hpp>
#include <tessera/device/cpu/softmax.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera {

/// The host. Kernels run on the rank's thread pool, in memory from the rank's pool. See `DevicePolicy`.
struct Cpu {
  ///@{
  /// As `DevicePolicy` describes it. Ops of your own launch kernels through `map_elements` and `reduce_elements`.
  static constexpr std::string_view name = "Cpu";
  static constexpr bool asynchronous = false;
  static constexpr std::int64_t longest_loop = std::numeric_limits<std::int64_t>::max();

  [[gnu::noinline]] static std::shared_ptr<detail::Allocator> allocator() { return detail::host_memory(); }

  template <class T>
  static void upload(const detail::Dims& shape, const detail::View<T*>& to, const detail::View<const T*>& from) {
    map(shape, detail::Identity{}, to, from);
  }

  template <class T>
  static void download(const detail::Dims& shape, const detail::View<T*>& to, const detail::View<const T*>& from) {
    upload(shape, to, from);
  }

  template <class Judge>
  static void read_later(const void* data, std::size_t /*bytes*/, const Judge& judge) {
    judge(data);
  }

  template <class F>
  static void for_each(std::int64_t count, const F& kernel, std::int64_t cost = 1) {
    detail::parallel_for(count, detail::ceil_div(1 << 14, std::max<std::int64_t>(cost, 1)),
                         [&](detail::Range range) { detail::for_each_in(range, kernel); });
  }

  template <class F>
  static void for_each_of(const detail::List<detail::Job<F>>& jobs, std::int64_t cost = 1) {
    for (const detail::Job<F>& job : jobs) for_each(job.count, job.kernel, cost);
  }

  template <class F, class Out, class... In>
  [[gnu::noinline]] static void map(const detail::Dims& shape, const F& kernel, const detail::View<Out*>& out,
                                    const detail::View<In>&... in) {
    static_assert(sizeof...(In) < Nest::max_operands, "A kernel reads at most 5 operands. Split it in two.");
    Nest(shape, {&out.strides, &in.strides...}, 0)
        .run([&](const Offsets& at, const Offsets& steps, std::int64_t count) {
          [&]<std::size_t... I>(std::index_sequence<I...>) {
            detail::map_row(kernel, count, row(out, at, steps, 0), row(in, at, steps, I + 1)...);
          }(std::index_sequence_for<In...>{});
        });
  }

  template <class T>
  static void map(const detail::Dims& shape, const kit::Identity& /*copies*/, const detail::View<T*>& out,
                  const detail::View<const T*>& in) {
    detail::StridedCopy<sizeof(T)>::run(shape, out.first, out.strides, in.first, in.strides);
  }

  template <class V, class T>
  static void map(const detail::Dims& shape, const kit::Constant<V>& fill, const detail::View<T*>& out) {
    const T value = kit::convert<T>(fill.value);
    detail::StridedCopy<sizeof(T)>::run(shape, out.first, out.strides, &value, detail::Dims::filled(shape.size(), 0));
  }

  template <ReduceOp Op, class F, class Out, class... In>
  static void reduce(const detail::Dims& shape, const F& kernel, const detail::View<Out*>& out, std::int64_t outputs,
                     const detail::View<In>&... in) {
    static_assert(sizeof...(In) < Nest::max_operands, "A kernel reads at most 5 operands. Split it in two.");
    // Sums run in double: a float one stops growing at 2^24 terms.
    using Total = std::conditional_t<FloatDtype<Out> && Op == ReduceOp::sum, double, Wide<Out>>;
    using Combine = detail::Combine<Op, Total>;
    const Nest nest(shape, {&out.strides, &in.strides...}, 1);
    const auto fold = [&](Total* totals, const Offsets& at, const Offsets& steps, std::int64_t count) {
      [&]<std::size_t... I>(std::index_sequence<I...>) {
        detail::reduce_row<Combine>(kernel, count, detail::RowOperand<Total*>{totals + at[0], steps[0]},
                                    row(in, at, steps, I + 1)...);
      }(std::index_sequence_for<In...>{});
    };
    run_reduction<Combine, Total>(nest, out.first, outputs, fold);
  }
  ///@}

  /// Kernels have finished when their launch returns, so there is nothing to wait for.
  static void synchronize() {}

 private:
  using Nest = detail::LoopNest;
  using Offsets = Nest::Offsets;

  template <class Cursor>
  static detail::RowOperand<Cursor> row(const detail::View<Cursor>& view, const Offsets& at, const Offsets& steps,
                                        std::size_t operand) {
    return {view.first + at[operand], steps[operand]};
  }

  /// Parts that feed the same outputs keep totals of their own, which are merged in order.
  template <class Combine, class Total, class Out>
  [[gnu::noinline]] static void run_reduction(
      const Nest& nest, Out* out, std::int64_t outputs,
      detail::FunctionRef<void(Total*, const Offsets&, const Offsets&, std::int64_t)> fold) {
    const std::int64_t parts = nest.parts();
    const std::int64_t copies = nest.parts_overlap(0) ? parts : 1;
    const detail::Scratch<Cpu, Total> scratch(copies * outputs);
    Total* totals = scratch.data();
    std::fill_n(totals, copies * outputs, Combine::identity);
    detail::parallel_tasks(parts, [&](std::int64_t part, int) {
      Total* mine = totals + (part % copies) * outputs;
      nest.run_part(part, parts,
                    [&](const Offsets& at, const Offsets& steps, std::int64_t count) { fold(mine, at, steps, count); });
    });
    for (std::int64_t i = 0; i < outputs; ++i) {
      for (std::int64_t copy = 1; copy < copies; ++copy) totals[i] = Combine{}(totals[i], totals[copy * outputs + i]);
      out[i] = detail::convert<Out>(totals[i]);
    }
  }
};

static_assert(DevicePolicy<Cpu>);

}  // namespace tessera
