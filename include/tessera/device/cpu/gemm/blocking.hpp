#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>

namespace tessera::detail::tiled {

/// Processors with 64-byte registers have larger caches too, and their wide tiles take longer to store.
constexpr std::int64_t enlarged(std::int64_t size, std::int64_t bytes) { return bytes == 64 ? size * 3 / 2 : size; }

/// Computes a part of a product in blocks that fit the caches. Each thread packs its own blocks of `b`, just before it
/// uses them, so they never leave its L2 cache. Each block is a stage of the part's `Progress`, in pieces of rows.
template <class T, class Simd>
class Blocking {
 public:
  /// The elements of working memory that `multiply` needs. Twice the block leaves room for gaps between panels.
  static constexpr std::int64_t workspace() { return a_elements + 2 * enlarged(cached_elements<T>, 64); }

  static void multiply(const Product<T>& product, const Part& part, T* workspace, Progress& progress) {
    Turns turns(progress);
    // Narrow groups share cache lines, so all of them take their turn while a few rows are in the cache.
    const std::int64_t rows = is_narrow(product, part) ? 2 * max_rows : part.rows.size();
    for (std::int64_t i = part.rows.begin; i < part.rows.end; i += rows)
      Blocking(product, {part.groups, piece(part.rows, i, rows), part.columns, part.depth}, workspace).run(turns);
  }

  /// Joins the thread that computes `part`, if its stages are long enough to pay for packing and waiting.
  static void help(const Product<T>& product, const Part& part, T* workspace, Progress& progress) {
    if (part.rows.size() > 2 * max_rows && !is_narrow(product, part)) multiply(product, part, workspace, progress);
  }

 private:
  static constexpr std::int64_t max_depth = enlarged(max_block_depth, 64);
  static constexpr std::int64_t max_rows = 16 * tile_rows;
  static constexpr std::int64_t max_columns = 1024;
  static constexpr std::int64_t unpacked_depth = 16;  // Rows of `b` read side by side, when it is not packed.
  static constexpr std::int64_t a_elements = max_rows / quad * Panels<T>::stride_for(max_depth, quad);

  Blocking(const Product<T>& product, const Part& part, T* workspace)
      : product_(product),
        part_(part),
        // `a` is read in place unless each step in depth would touch another cache line, for little of it.
        packs_a_(product.row_sums != nullptr ||
                 (std::abs(product.a.columns.step()) > 2 * cache_line<T> && product.a.rows.dense_in(quad))),
        packs_b_(part.rows.size() > 2 * tile_rows || !is_row_major(product.b)),
        rows_(piece_length(part.rows.size(), max_rows, 2 * tile_rows)) {
    const std::int64_t width = panel_width<T>(Simd::bytes());
    // Blocks are halved where more must share the cache with them: `a` twice over, or soon the next block.
    const bool few_rows = part.rows.size() <= max_rows;
    const std::int64_t deepest =
        packs_b_ ? enlarged(max_block_depth, Simd::bytes()) / (packs_a_ || few_rows ? 2 : 1) : unpacked_depth;
    depth_ = piece_length(part.depth.size(), deepest, cache_line<T>);
    const std::int64_t fitting =
        std::min(enlarged(cached_elements<T>, Simd::bytes()) / (few_rows ? 2 : 1) / depth_, max_columns);
    columns_ = piece_length(part.columns.size(), fitting / width * width, width);
    a_panels_ = {workspace, quad, Panels<T>::stride_for(depth_, quad)};
    b_panels_ = {workspace + a_elements, width, Panels<T>::stride_for(depth_, width)};
    if (!packs_a_) return;
    Axis{{max_rows / quad, a_panels_.stride}, {quad, 1}}.offsets({0, max_rows}, packed_rows_.data());
    Axis(depth_, quad).offsets({0, depth_}, packed_columns_.data());
  }

  static bool is_narrow(const Product<T>& product, const Part& part) {
    return part.groups.size() > 1 && product.columns() < cache_line<T>;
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
    const auto& [a, b, c, bias, groups, accumulate, row_sums] = product_;
    const std::int64_t depth = block.depth.size();
    const std::int64_t columns = block.columns.size();
    const Source<T> source{b.data + group * b.group_stride, b_rows_.data(), b_columns_.data(), depth, columns};
    Panels<const T> panels = b_panels_.read_only();
    if (packs_b_) {
      pack(b, source, b_panels_);
    } else if (depth > 0) {
      panels = {source.data + b_rows_[0] + b_columns_[0], b.rows.step(), b_panels_.width};
    }
    for (turns.await_earlier_stages(); turns.has_piece(); turns.finish_piece()) {
      const Range rows = piece(part_.rows, part_.rows.begin + turns.piece() * rows_, rows_);
      a.rows.offsets(rows, a_rows_.data());
      c.rows.offsets(rows, c_rows_.data());
      Block<T> work{.rows = rows.size(),
                    .columns = columns,
                    .depth = depth,
                    .a = a.data + group * a.group_stride,
                    .a_rows = a_rows_.data(),
                    .a_columns = a_columns_.data(),
                    .a_spacing = a.columns.spacing(block.depth),
                    .b = panels,
                    .c = c.data + group * c.group_stride + block.columns.begin,
                    .c_rows = c_rows_.data(),
                    .bias = bias ? bias + group * product_.columns() + block.columns.begin : nullptr,
                    .accumulate = accumulate || block.depth.begin != part_.depth.begin,
                    .upcoming = look_ahead(group, rows, block, next)};
      if (packs_a_) pack_a(work);
      if (row_sums != nullptr && block.columns.begin == 0) sum_packed_rows(rows, block.depth);
      Simd::template run<MultiplyBlock>(work);
    }
  }

  /// What to fetch while `rows` are computed: the rows of `a` that follow, and a share of the next block of `b`.
  CacheLines look_ahead(std::int64_t group, Range rows, const Part& block, const Part& next) {
    // Narrow blocks are done too soon to pay for the list.
    if (block.columns.size() < 2 * cache_line<T> || product_.groups > 1 || !packs_b_) return lookahead_.take();
    const bool last = rows.end == part_.rows.end;
    lookahead_.add(product_.a, group, piece(part_.rows, last ? part_.rows.begin : rows.end, rows_),
                   last ? next.depth : block.depth);
    lookahead_.add(product_.b, group, next.depth, next.columns, ceil_div(part_.rows.size(), rows_),
                   (rows.begin - part_.rows.begin) / rows_);
    return lookahead_.take();
  }

  void pack_a(Block<T>& work) {
    pack(product_.a.transposed(), {work.a, work.a_columns, work.a_rows, work.depth, work.rows}, a_panels_);
    work.a = a_panels_.data;
    work.a_rows = packed_rows_.data();
    work.a_columns = packed_columns_.data();
    work.a_spacing = {quad, work.depth};
  }

  void sum_packed_rows(Range rows, Range depth) const {
    std::array<T, max_rows> sums{};
    for (std::int64_t k = 0; k < depth.size(); ++k) {
      const T* in = a_panels_.data + k * quad;
      for (T* sum = sums.data(); sum < sums.data() + rows.size(); sum += quad, in += a_panels_.stride) {
        Quad<T> total, term;
        load(total, sum), load(term, in), store(sum, total + term);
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
  std::int64_t rows_;  // The sizes of a block.
  std::int64_t depth_;
  std::int64_t columns_;
  Panels<T> a_panels_;
  Panels<T> b_panels_;
  Lookahead lookahead_{Simd::bytes()};
  std::array<std::int64_t, max_rows> a_rows_, packed_rows_, c_rows_;
  std::array<std::int64_t, max_depth> a_columns_, packed_columns_, b_rows_;
  std::array<std::int64_t, max_columns> b_columns_;
};

}  // namespace tessera::detail::tiled
