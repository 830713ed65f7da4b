#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/cpu/loops/loop_nest.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/reduce_row.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/fusion.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/loops/terms.hpp>

namespace tessera::detail {

/// The function sees dense blocks of `float`. What is 16-bit, strided, repeated or summed goes through a buffer, by
/// code that is compiled once for each dtype.
template <>
struct FusedGradients<Cpu> {
  static constexpr bool exists = true;

  template <std::size_t N, class T, class Kernel>
  static void run(const FusedOperands<T>& all, const Kernel& kernel) {
    Pass<T>(all, [&](const Block& block) { run_streaming<Block>(block, kernel, std::make_index_sequence<N>{}); }).run();
  }

 private:
  static constexpr std::int64_t block_size = 256, widest = 8;
  using Buffer = std::array<float, block_size>;

  struct Block {
    const float* dy;
    std::array<const float*, max_fused_operands> x;
    std::array<float*, max_fused_operands> dx;
    std::int64_t count;  ///< A multiple of `widest`.

    template <int Bytes, class Kernel, std::size_t... I>
    [[gnu::always_inline]] static void run(Block block, Kernel kernel, std::index_sequence<I...> /*operands*/) {
      for (std::int64_t i = 0; i < block.count; i += Bytes / 4) {
        Vector<float, Bytes> dy;
        std::array<Vector<float, Bytes>, sizeof...(I)> x, dx;
        load(dy, block.dy + i), prefetch(block.dy, i + prefetch_distance);
        ((load(x[I], block.x[I] + i), prefetch(block.x[I], i + prefetch_distance)), ...);
        kernel.lanes(dx, dy, x[I]...);
        ((block.dx[I] != nullptr ? store(block.dx[I] + i, dx[I]) : void()), ...);
      }
    }
  };

  template <class T>
  class Pass {
   public:
    Pass(const FusedOperands<T>& all, FunctionRef<void(const Block&)> kernel)
        : all_(all),
          kernel_(kernel),
          nest_(all.shape, {&all.dy.strides, strides(0), strides(1), strides(2), strides(3), strides(4)}, 0) {
      for (std::size_t k = 0; k < all.count; ++k) {
        const auto& operand = all.operands[k];
        if (operand.dx != nullptr && operand.size < all.shape.product())
          copies_[k] = nest_.parts_overlap(k + 1) ? nest_.parts() : 1;
        first_total_[k + 1] = first_total_[k] + copies_[k] * operand.size;
      }
    }

    /// As in `Cpu::reduce`, sums are in `double`, and parts that feed the same ones keep totals of their own.
    [[gnu::noinline]] void run() const {
      const Scratch<Cpu, double> scratch(first_total_[all_.count]);
      double* totals = scratch.data();
      std::fill_n(totals, first_total_[all_.count], 0.0);
      parallel_tasks(nest_.parts(), [&](std::int64_t part, int) {
        nest_.run_part(part, nest_.parts(), [&](const Offsets& at, const Offsets& steps, std::int64_t length) {
          for (std::int64_t done = 0, count = 0; done < length; done += count) {
            count = std::min(length - done, block_size);
            if (count > widest) count -= count % widest;
            run_block(totals, part, at, steps, {done, done + count});
          }
        });
      });
      for (std::size_t k = 0; k < all_.count; ++k) {
        const auto& [x, dx, size] = all_.operands[k];
        for (std::int64_t i = 0; copies_[k] > 0 && i < size; ++i) {
          double sum = 0;
          for (std::int64_t copy = 0; copy < copies_[k]; ++copy) sum += totals[first_total_[k] + copy * size + i];
          dx[i] = convert<T>(sum);
        }
      }
    }

   private:
    using Offsets = LoopNest::Offsets;

    [[nodiscard]] const Dims* strides(std::size_t k) const {
      return k < all_.count ? &all_.operands[k].x.strides : &all_.dy.strides;
    }

    static bool is_direct(std::int64_t step, std::int64_t count) {
      return std::same_as<T, float> && step == 1 && count >= widest;
    }

    static const float* dense(const T* first, std::int64_t step, std::int64_t count, Buffer& buffer) {
      if (is_direct(step, count)) return reinterpret_cast<const float*>(first);
      map_row(Element{}, count, RowOperand<float*>{buffer.data(), 1}, RowOperand<const T*>{first, step});
      if (count < widest) std::fill(buffer.data() + count, buffer.data() + widest, buffer[0]);
      return buffer.data();
    }

    void run_block(double* totals, std::int64_t part, Offsets at, const Offsets& steps, Range range) const {
      const std::int64_t count = range.size();
      for (std::size_t k = 0; k <= all_.count; ++k) at[k] += range.begin * steps[k];
      Buffer dy;
      std::array<Buffer, max_fused_operands> x, dx;
      Block block{dense(all_.dy.first + at[0], steps[0], count, dy), {}, {}, std::max(count, widest)};
      for (std::size_t k = 0; k < all_.count; ++k) {
        const auto& operand = all_.operands[k];
        block.x[k] = dense(operand.x.first + at[k + 1], steps[k + 1], count, x[k]);
        if (operand.dx == nullptr) continue;
        const bool direct = copies_[k] == 0 && is_direct(steps[k + 1], count);
        block.dx[k] = direct ? reinterpret_cast<float*>(operand.dx + at[k + 1]) : dx[k].data();
      }
      kernel_(block);
      for (std::size_t k = 0; k < all_.count; ++k) {
        if (block.dx[k] != dx[k].data()) continue;
        const auto& operand = all_.operands[k];
        const RowOperand<const float*> terms{dx[k].data(), 1};
        if (copies_[k] == 0) {
          map_row(Element{}, count, RowOperand<T*>{operand.dx + at[k + 1], steps[k + 1]}, terms);
        } else {
          double* mine = totals + first_total_[k] + part % copies_[k] * operand.size + at[k + 1];
          reduce_row<Combine<ReduceOp::sum, double>>(Element{}, count, RowOperand<double*>{mine, steps[k + 1]}, terms);
        }
      }
    }

    const FusedOperands<T>& all_;
    FunctionRef<void(const Block&)> kernel_;
    LoopNest nest_;
    std::array<std::int64_t, max_fused_operands> copies_{};  // Of the totals of each gradient that is a sum.
    std::array<std::int64_t, max_fused_operands + 1> first_total_{};
  };
};

}  // namespace tessera::detail
