#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>
#include <tessera/device/cpu/gemm/sparsity.hpp>

namespace tessera::detail::tiled {

/// Processors with 64-byte registers have larger caches too, and their wide tiles take longer to store.
constexpr std::int64_t enlarged(std::int64_t size, std::int64_t bytes) { return bytes == 64 ? size * 3 / 2 : size; }

/// Computes a part of a product in blocks that fit the caches. Each thread packs its own blocks of `b`, just before it
/// uses them, so they never leave its L2 cache. Each block is a stage of the part's `Progress`, in pieces of rows.
/// 16-bit factors are widened block by block.
template <class T, class Simd>
class Blocking {
  using W = Wide<T>;
  static constexpr std::int64_t max_depth = enlarged(max_block_depth, 64);
  static constexpr std::int64_t max_rows = 16 * tile_rows;
  static constexpr std::int64_t max_columns = Narrow<T> ? 512 : 1024;
  static constexpr std::int64_t unpacked_depth = 16;  // Rows of `b` read side by side, when it is not packed.
  static constexpr std::int64_t a_elements = max_rows * (max_depth + cache_line<W>);
  static constexpr std::int64_t b_elements = 2 * enlarged(cached_elements<W>, 64);  // With room for gaps.

 public:
  /// The elements of working memory that `multiply` needs.
  static constexpr std::int64_t workspace =
      a_elements + b_elements + (Narrow<T> ? max_rows * (max_columns + cache_line<W>) : 0);

  static void multiply(const Product<T>& product, const Part& part, W* memory, Progress& progress) {
    Turns turns(progress);
    // Narrow groups share cache lines, so all of them take their turn while a few rows are in the cache.
    const std::int64_t rows = is_narrow(product, part) ? 2 * max_rows : part.rows.size();
    for (std::int64_t i = part.rows.begin; i < part.rows.end; i += rows)
      Blocking(product, {part.groups, piece(part.rows, i, rows), part.columns, part.depth}, memory).run(turns);
  }

  /// Joins the thread that computes `part`, if its stages are long enough to pay for packing and waiting.
  static void help(const Product<T>& product, const Part& part, W* memory, Progress& progress) {
    if (part.rows.size() > 2 * max_rows && !is_narrow(product, part)) multiply(product, part, memory, progress);
  }

 private:
  Blocking(const Product<T>& product, const Part& part, W* memory)
      : product_(product),
        part_(part),
        // `a` is read in place unless each step in depth would touch another cache line, for little of it.
        packs_a_(product.row_sums != nullptr ||
                 (std::abs(product.a.columns.step()) > 2 * cache_line<W> && product.a.rows.dense_in(quad))),
        packs_b_(Narrow<T> || part.rows.size() > 2 * tile_rows || !is_row_major(product.b)),
        sparsity_(product, part, packs_a_),
        rows_(sparsity_.skips_b() ? sparse::strip : piece_length(part.rows.size(), max_rows, 2 * tile_rows)) {
    const std::int64_t width = panel_width<W>(Simd::bytes());
    // Blocks are halved where more must share the cache with them: `a` twice over, or soon the next block.
    const bool few_rows = part.rows.size() <= max_rows;
    const std::int64_t deepest =
        packs_b_ ? enlarged(max_block_depth, Simd::bytes()) / (packs_a_ || few_rows ? 2 : 1) : unpacked_depth;
    depth_ = piece_length(part.depth.size(), deepest, sparsity_.may_skip_a() ? sparse::segment : cache_line<W>);
    const std::int64_t fitting =
        std::min(enlarged(cached_elements<W>, Simd::bytes()) / (few_rows ? 2 : 1) / depth_, max_columns);
    columns_ = piece_length(part.columns.size(), fitting / width * width, width);
    const std::int64_t height = sparsity_.skips_b() ? width : quad;
    a_panels_ = {memory, height, Panels<W>::stride_for(depth_, height)};
    b_panels_ = {memory + a_elements, width, Panels<W>::stride_for(depth_, width)};
    if (packs_a_ || Narrow<T>) {
      const Axis rows = packs_a_ ? Axis{{max_rows / height, a_panels_.stride}, {height, 1}}
                                 : Axis(max_rows, widens_by_rows() ? depth_ + cache_line<W> : 1);
      rows.offsets({0, max_rows}, packed_rows_.data());
      Axis(depth_, packed_step()).offsets({0, depth_}, packed_columns_.data());
    }
    if (Narrow<T> && product.output != nullptr && !product.accumulate && depth_ >= part.depth.size()) {
      own_sums_ = memory + a_elements + b_elements;
      Axis(max_rows, columns_ + cache_line<W>).offsets({0, max_rows}, own_rows_.data());
    }
  }

  [[nodiscard]] bool widens_by_rows() const { return product_.a.columns.step() == 1 || product_.a.rows.step() != 1; }

  /// From one step in depth to the next, in a copy of `a`.
  [[nodiscard]] std::int64_t packed_step() const {
    return packs_a_ ? a_panels_.width : widens_by_rows() ? 1 : max_rows;
  }

  static bool is_narrow(const Product<T>& product, const Part& part) {
    return part.groups.size() > 1 && product.columns() < cache_line<W>;
  }

  /// Whether the micro-kernel can read `b` in place, which pays when few rows use it.
  static bool is_row_major(const Matrix<const T>& b) {
    return b.rows.is_evenly_spaced() && b.columns.is_evenly_spaced() && b.columns.step() == 1 &&
           b.columns.size() % (Simd::bytes() / std::int64_t{sizeof(T)}) == 0;
  }

  /// Blocks of `b` go down, then across. There is one even with no depth: `c` is still to be written.
  void run(Turns& turns) {
    for (Part block = block_at(part_.depth.begin, part_.columns.begin); block.columns.size() > 0;) {
      const Part next = block.depth.end < part_.depth.end ? block_at(block.depth.end, block.columns.begin)
                                                          : block_at(part_.depth.begin, block.columns.end);
      if (block.depth.begin == part_.depth.begin) product_.b.columns.offsets(block.columns, b_columns_.data());
      bool located = false;
      for (std::int64_t group = part_.groups.begin; group < part_.groups.end; ++group) {
        if (!turns.enter_stage(ceil_div(part_.rows.size(), rows_))) continue;
        if (!std::exchange(located, true)) {
          product_.a.columns.offsets(block.depth, a_columns_.data());
          product_.b.rows.offsets(block.depth, b_rows_.data());
        }
        multiply_block(group, block, next, turns);
      }
      block = next;
    }
  }

  [[nodiscard]] Part block_at(std::int64_t k, std::int64_t j) const {
    return {part_.groups, part_.rows, piece(part_.columns, j, columns_), piece(part_.depth, k, depth_)};
  }

  void multiply_block(std::int64_t group, const Part& block, const Part& next, Turns& turns) {
    const auto& [a, b, c, bias, groups, accumulate, row_sums, output, packed_b] = product_;
    const std::int64_t depth = block.depth.size();
    const std::int64_t columns = block.columns.size();
    const Source<T> source{b.data + group * b.group_stride, b_rows_.data(), b_columns_.data(), depth, columns};
    Panels<const W> panels = b_panels_.read_only();
    if (packed_b != nullptr) {
      panels = kept_panels(block);
    } else if (packs_b_) {
      pack(b, source, b_panels_);
    } else if constexpr (!Narrow<T>) {
      if (depth > 0) panels = {source.data + b_rows_[0] + b_columns_[0], b.rows.step(), b_panels_.width};
    }
    sparsity_.set_b(panels, depth, columns);
    const std::int64_t channel = group * product_.columns() + block.columns.begin;
    W* const home = c.data + group * c.group_stride + block.columns.begin;
    const bool finishes = output != nullptr && block.depth.end == part_.depth.end;
    for (turns.await_earlier_stages(); turns.has_piece(); turns.finish_piece()) {
      const Range rows = piece(part_.rows, part_.rows.begin + turns.piece() * rows_, rows_);
      a.rows.offsets(rows, a_rows_.data());
      c.rows.offsets(rows, c_rows_.data());
      Block<W> work{.rows = rows.size(),
                    .columns = columns,
                    .depth = depth,
                    .a = a_panels_.data,
                    .a_rows = packed_rows_.data(),
                    .a_columns = packed_columns_.data(),
                    .a_spacing = {packed_step(), depth},
                    .b = panels,
                    .c = own_sums_ != nullptr ? own_sums_ : home,
                    .c_rows = own_sums_ != nullptr ? own_rows_.data() : c_rows_.data(),
                    .bias = bias ? bias + channel : nullptr,
                    .accumulate = accumulate || block.depth.begin != part_.depth.begin,
                    .upcoming = look_ahead(group, rows, block, next)};
      supply_a(work, {a.data + group * a.group_stride, a_rows_.data(), a_columns_.data(), rows.size(), depth}, rows,
               block.depth);
      if (row_sums != nullptr && block.columns.begin == 0) sum_packed_rows(rows, block.depth);
      sparsity_.multiply(work);
      if (finishes)
        output->finish({rows.size(), {channel, channel + columns}, work.c, work.c_rows, home, c_rows_.data()});
    }
  }

  [[nodiscard]] Panels<const W> kept_panels(const Part& block) const {
    Panels<const W> all{product_.packed_b, b_panels_.width, Panels<W>::whole_stride(product_.depth(), b_panels_.width)};
    all.data += all.offset(block.columns.begin) + block.depth.begin * all.width;
    return all;
  }

  /// What to fetch while `rows` are computed: what finishing them will touch, the rows of `a` that follow, and a share
  /// of the next block of `b`.
  CacheLines look_ahead(std::int64_t group, Range rows, const Part& block, const Part& next) {
    // Narrow blocks are done too soon to pay for the list.
    if (block.columns.size() < 2 * cache_line<W> || product_.groups > 1 || !packs_b_) return lookahead_.take();
    if (const Output<T>* output = product_.output; output != nullptr && block.depth.end == part_.depth.end) {
      const Matrix<W>& c = product_.c;
      const T* addend = output->addend_at(c.data);
      if (addend != nullptr) lookahead_.add<T>({addend, c.rows, c.columns}, 0, rows, block.columns);
      if (Narrow<T> && !output->adds())
        lookahead_.add<T>({output->result_at(c.data), c.rows, c.columns}, 0, rows, block.columns);
    }
    const bool last = rows.end == part_.rows.end;
    lookahead_.add(product_.a, group, piece(part_.rows, last ? part_.rows.begin : rows.end, rows_),
                   last ? next.depth : block.depth);
    const std::int64_t shares = ceil_div(part_.rows.size(), rows_), share = (rows.begin - part_.rows.begin) / rows_;
    if (product_.packed_b == nullptr) {
      lookahead_.add(product_.b, group, next.depth, next.columns, shares, share);
    } else if (next.columns.size() > 0) {
      lookahead_.add(kept_panels(next), next.depth.size(), next.columns.size(), shares, share);
    }
    return lookahead_.take();
  }

  /// Packs or widens `a` where `work` expects it, or else points `work` at it.
  void supply_a(Block<W>& work, const Source<T>& a, Range rows, Range depth) {
    if (packs_a_) {
      pack(product_.a.transposed(), a.transposed(), a_panels_);
    } else if constexpr (!Narrow<T>) {
      work.a = a.data, work.a_rows = a.row_offsets, work.a_columns = a.column_offsets;
      work.a_spacing = product_.a.columns.spacing(depth);
    } else if (widens_by_rows()) {
      run_streaming<WidenRows>(a, product_.a.columns.runs(depth), a_panels_.data, depth_ + cache_line<W>);
    } else {
      run_streaming<WidenRows>(a.transposed(), product_.a.rows.runs(rows), a_panels_.data, max_rows);
    }
  }

  void sum_packed_rows(Range rows, Range depth) const {
    std::array<W, max_rows> sums{};
    for (std::int64_t k = 0; k < depth.size(); ++k) {
      const W* in = a_panels_.data + k * a_panels_.width;
      for (std::int64_t i = 0; i < rows.size(); i += quad) {
        Quad<W> total, term;
        load(total, sums.data() + i), load(term, in + packed_rows_.data()[i]), store(sums.data() + i, total + term);
      }
    }
    double* const out = product_.row_sums + rows.begin;
    for (std::int64_t i = 0; i < rows.size(); ++i)
      out[i] = sums.data()[i] + (depth.begin == part_.depth.begin ? 0 : out[i]);
  }

  const Product<T>& product_;
  Part part_;
  bool packs_a_;
  bool packs_b_;
  Sparsity<T, Simd, max_columns> sparsity_;
  std::int64_t rows_;  // The sizes of a block.
  std::int64_t depth_;
  std::int64_t columns_;
  Panels<W> a_panels_;
  Panels<W> b_panels_;
  W* own_sums_ = nullptr;  // Sums that one block completes, and that are then rounded, need not leave the cache.
  Lookahead lookahead_{Simd::bytes()};
  std::array<std::int64_t, max_rows> a_rows_, packed_rows_, c_rows_, own_rows_;
  std::array<std::int64_t, max_depth> a_columns_, packed_columns_, b_rows_;
  std::array<std::int64_t, max_columns> b_columns_;
};

}  // namespace tessera::detail::tiled
