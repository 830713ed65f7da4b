#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include <tessera/array/token_ring.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/ops/detail/mask_operands.hpp>
#include <tessera/tensor/op.hpp>

// Attention over tokens that are split (Liu et al., 2023). A rank keeps its queries, and attends to each rank's keys in
// turn, while the next are on their way. In backward the keys' gradients follow them round, and end at their owner.

namespace tessera::detail {

/// False if no query of a run sees a key of another, as far as the host knows.
inline bool may_meet(const AttentionShape& whole, Range queries, Range keys, const KeyLimits& limits) {
  if (queries.size() == 0 || keys.size() == 0) return false;
  if (limits.offsets != nullptr) return true;
  const std::int64_t ahead = keys.begin - (queries.end - 1), behind = queries.begin - (keys.end - 1);
  return !(whole.causal && ahead > 0) && (whole.window == 0 || std::max(ahead, behind) < whole.window);
}

/// The problem of those two runs, with the heads first. Where it can, it is a plain one, which a vendor's kernel takes.
inline AttentionShape block_of(const AttentionShape& whole, Range queries, Range keys, const KeyLimits& limits) {
  AttentionShape block = whole;
  block.queries = queries.size(), block.keys = keys.size();
  block.tokens_first = block.packed = false;
  block.within = {queries.begin, keys.begin, whole.queries, whole.keys};
  block.dropout.first += queries.begin * whole.keys + keys.begin;
  const bool is_diagonal = queries.begin == keys.begin;
  if (limits.any() || whole.window > 0 || (whole.causal && !is_diagonal && keys.end > queries.begin + 1)) return block;
  block.causal = whole.causal && is_diagonal;
  block.within.first_query = block.within.first_key = 0;
  return block;
}

/// Takes a query's statistics over one more stretch of keys into those so far, and finds the two results' shares.
template <class W>
struct MergeStatistics {
  static constexpr W never = -std::numeric_limits<W>::infinity();

  W* largest;
  W* log_sums;
  const W* more_largest;  ///< Null for zeros.
  const W* more_log_sums;
  W* old_shares;
  W* new_shares;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const W old_top = largest[i], old_sum = log_sums[i], new_sum = more_log_sums[i];
    const W new_top = more_largest != nullptr ? more_largest[i] : W{0};
    old_shares[i] = old_sum == never ? 0 : 1, new_shares[i] = new_sum == never ? 0 : 1;
    if (new_sum == never) return;
    largest[i] = new_top, log_sums[i] = new_sum;
    if (old_sum == never) return;
    const W top = old_top > new_top ? old_top : new_top, a = (old_top - top) + old_sum, b = (new_top - top) + new_sum;
    const W most = a > b ? a : b, total = most + std::log(std::exp(a - most) + std::exp(b - most));
    largest[i] = top, log_sums[i] = total;
    old_shares[i] = std::exp(a - total), new_shares[i] = std::exp(b - total);
  }
};

struct BlendResults {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W old_result, W old_share, W new_result, W new_share) const {
    return old_result * old_share + new_result * new_share;
  }
};

template <class D, class T>
class RingAttention {
  using W = Wide<T>;
  template <class E>
  using Block = Shard<D, E, Contiguous<4>>;
  using Masks = MaskShards<D, T>;

 public:
  /// `whole` has this rank's samples and heads, which are not 0, and all ranks' tokens. `y` and `key` are this rank's.
  RingAttention(std::string_view op, const AttentionShape& whole, const Array& y, const Array& key, int token_axis)
      : whole_(whole),
        own_(whole),
        first_sample_(y.box.offset[0]),
        query_cuts_(y.distribution().boundaries(token_axis)),
        key_cuts_(key.distribution().boundaries(token_axis)),
        ring_(op, y.layout, key.distribution(), token_axis,
              whole.causal && (whole.window == 0 || 2 * whole.window > whole.keys)) {
    own_.queries = y.box.shape[token_axis];
    own_.keys = key.box.shape[token_axis];
  }

  void forward(const AttentionOperands<const T>& x, const Masks& masks, T* y) {
    queries_ = deal_like_queries(x.query, own_.query_strides());
    keys_ = ring_.deal(elements_of<D, T>, {own_.batch, own_.key_heads(), own_.keys, own_.depth}, key_cuts_,
                       shards(own_.key_strides(), x.key, x.value));
    mask_ = hold(masks.mask);
    bias_ = hold(masks.bias);
    const HeldTokens sums = zeros_like(queries_);
    for (const std::size_t run : {0, 1}) {
      largest_[run] = per_query(run), log_sums_[run] = per_query(run);
      zero(largest_[run]);
      map_elements(Constant<W>{MergeStatistics<W>::never}, log_sums_[run]);
    }
    go_round([&](const HeldTokens& keys, std::size_t /*hops*/) {
      for_each_block(keys, masks, [&](const Problem& block) { add_result(block, window<W>(sums, block.query_run)); });
    });
    ring_.collect(narrowed(sums), query_cuts_, shards(own_.result_strides(), y));
  }

  /// Gradients that are null are not wanted, or empty. All ranks must agree on whether the bias has one.
  void backward(const Masks& masks, const AttentionGradients<T>& given, bool with_bias) const {
    Sums sums{deal_like_queries(given.y, own_.result_strides()),
              deal_like_queries(given.dy, own_.result_strides()),
              zeros_like(queries_),
              {}};
    if (with_bias) sums.dbias = zeros_like(bias_.rows);
    TokenRing::Arriving earlier;
    go_round([&](const HeldTokens& keys, std::size_t hops) {
      const HeldTokens dkeys = zeros_like(keys);
      for_each_block(keys, masks, [&](const Problem& block) { add_gradients(block, sums, dkeys); });
      if (hops > 0) add_to(all_of<W>(dkeys), all_of<W>(earlier.wait()));
      earlier = ring_.pass(dkeys, key_cuts_, hops);
    });
    ring_.collect(narrowed(earlier.wait()), key_cuts_, shards(own_.key_strides(), given.dx.key, given.dx.value));
    ring_.collect(narrowed(sums.dqueries), query_cuts_, shards(own_.query_strides(), given.dx.query));
    if (!with_bias) return;
    if (bias_.per_query)
      return ring_.collect(narrowed(sums.dbias), query_cuts_, shards(masks.bias.strides(), given.dbias));
    copy_into(Strided<D, T*>({sums.dbias.count()}, {given.dbias, {1}}), all_of<W>(sums.dbias));
  }

 private:
  /// A mask or a bias, if there is one.
  struct Term {
    HeldTokens rows;
    bool per_query = false;
    std::int64_t first_sample = 0;
  };

  /// One run of queries with one of keys, as a kernel takes them.
  struct Problem {
    std::size_t query_run, key_run;
    Range keys;
    AttentionShape shape;
    AttentionOperands<const T> x;
    AttentionMasking<T> masking;
  };

  /// What backward reads and adds to, by this rank's queries.
  struct Sums {
    HeldTokens y, dy, dqueries, dbias;
  };

  /// For the ring to deal or to collect.
  template <class... Es>
  static auto shards(const Dims& strides, Es*... first) {
    using Part = View<std::conditional_t<(std::is_const_v<Es> && ...), const void*, void*>>;
    return std::array{Part{first, strides}...};
  }

  template <class E>
  static Strided<D, E*> window(const HeldTokens& held, std::size_t run) {
    const View<void*> view = held.view(run);
    return {held.shape_of(run), {static_cast<E*>(view.first), view.strides}};
  }
  template <class E>
  static Strided<D, E*> all_of(const HeldTokens& held) {
    return {{held.count()}, {static_cast<E*>(held.memory->data()), {1}}};
  }
  static T* data(const HeldTokens& held, std::size_t run, std::int64_t sample = 0) {
    return static_cast<T*>(held.view(run, sample).first);
  }
  static void add_to(const Strided<D, W*>& sum, const auto& term) {
    map_elements(Combine<ReduceOp::sum, W>{}, sum, sum, term);
  }

  static HeldTokens zeros_like(const HeldTokens& held) {
    HeldTokens zeros = HeldTokens::make(elements_of<D, W>, held.shape, held.runs);
    zeros.elements->zero(zeros.memory->data(), zeros.count());
    return zeros;
  }

  static HeldTokens narrowed(const HeldTokens& sums) {
    if constexpr (Narrow<T>) {
      HeldTokens narrow = HeldTokens::make(elements_of<D, T>, sums.shape, sums.runs);
      copy_into(all_of<T>(narrow), all_of<W>(sums));
      return narrow;
    } else {
      return sums;
    }
  }

  [[nodiscard]] HeldTokens deal_like_queries(const T* shard, const Dims& strides) const {
    return ring_.deal(elements_of<D, T>, {own_.batch, own_.heads, own_.queries, own_.depth}, query_cuts_,
                      shards(strides, shard));
  }

  [[nodiscard]] Block<W> per_query(std::size_t run) const {
    return Block<W>::empty({own_.batch, own_.heads, queries_.runs[run].size(), 1});
  }

  template <class E>
  [[nodiscard]] Term hold(const Block<E>& term) const {
    if (!term) return {};
    const std::int64_t first = first_sample_ - term.offset()[0];
    if (term.global_shape()[2] == 1)
      return {{&elements_of<D, E>, term.shape(), {Range{0, 1}, Range{}}, array_ptr_of(term)->storage}, false, first};
    return {ring_.deal(elements_of<D, E>, term.shape(), query_cuts_, shards(term.strides(), term.data())), true, first};
  }

  /// The part of `rows`, which lie as those of `term` do, that a block uses.
  template <class E>
  static Strided<D, E*> part_for(const Problem& block, const Term& term, const HeldTokens& rows) {
    const Strided<D, E*> all = window<E>(rows, term.per_query ? block.query_run : 0);
    return rows.shape[3] == 1 ? all : all.narrow(3, block.keys.begin, block.keys.size());
  }

  /// A dense copy of that part, in `memory`.
  template <class E>
  static PerScore<E> term_for(const Problem& block, const Term& term, Block<E>& memory) {
    if (!term.rows.memory) return {};
    const Strided<D, E*> part = part_for<E>(block, term, term.rows);
    memory = Block<E>::empty(part.dims().template as_shape<4>());
    elements_of<D, E>.copy(part.dims(), {memory.data(), memory.strides()}, {part.raw().first, part.raw().strides});
    return PerScore<E>::of(memory.data(), memory.shape(), term.first_sample);
  }

  void go_round(FunctionRef<void(const HeldTokens& keys, std::size_t hops)> visit) const {
    HeldTokens keys = keys_;
    for (std::size_t hops = 0; hops + 1 < ring_.size(); ++hops) {
      TokenRing::Arriving next = ring_.pass(keys, key_cuts_, hops);
      visit(keys, hops);
      keys = next.wait();
    }
    visit(keys, ring_.size() - 1);
  }

  void for_each_block(const HeldTokens& keys, const Masks& masks, FunctionRef<void(const Problem&)> visit) const {
    const KeyLimits limits = masks.limits();
    for (const std::size_t q : {0, 1}) {
      for (const std::size_t k : {0, 1}) {
        if (!may_meet(whole_, queries_.runs[q], keys.runs[k], limits)) continue;
        Problem block{q,
                      k,
                      keys.runs[k],
                      block_of(whole_, queries_.runs[q], keys.runs[k], limits),
                      {data(queries_, q), data(keys, k), data(keys, k, own_.batch)},
                      {limits}};
        Block<bool> mask;
        Block<T> bias;
        block.masking.mask = term_for(block, mask_, mask);
        block.masking.bias = term_for(block, bias_, bias);
        visit(block);
      }
    }
  }

  void add_result(const Problem& block, const Strided<D, W*>& sums) {
    using Found = AttentionStatistics;
    const std::size_t run = block.query_run;
    Block<T> part = Block<T>::empty(sums.dims().template as_shape<4>());
    const Found found = Attention<D>::template forward<T>(block.shape, block.x, block.masking, part.data(), true);
    has_largest_ = has_largest_ || found.largest != nullptr;
    Block<W> old_shares = per_query(run), new_shares = per_query(run);
    D::for_each(old_shares.size(),
                MergeStatistics<W>{largest_[run].data(), log_sums_[run].data(), Found::data<W>(found.largest),
                                   Found::data<W>(found.log_sums), old_shares.data(), new_shares.data()});
    map_elements(BlendResults{}, sums, sums, old_shares, part, new_shares);
  }

  void add_gradients(const Problem& block, const Sums& sums, const HeldTokens& dkeys) const {
    const std::size_t run = block.query_run;
    const auto like = [](const Strided<D, W*>& sum) { return Block<T>::empty(sum.dims().template as_shape<4>()); };
    const Strided<D, W*> query_sum = window<W>(sums.dqueries, run), key_sum = window<W>(dkeys, block.key_run);
    Block<T> dquery = like(query_sum), dkey = like(key_sum), dbias;
    if (sums.dbias.memory) dbias = like(part_for<W>(block, bias_, sums.dbias));
    const AttentionStatistics found{array_ptr_of(log_sums_[run])->storage,
                                    has_largest_ ? array_ptr_of(largest_[run])->storage : nullptr};
    const AttentionOperands<T> dx{dquery.data(), dkey.data(), dkey.data() + dkey.size() / 2};
    Attention<D>::template backward<T>(block.shape, block.x, block.masking, found,
                                       {data(sums.y, run), data(sums.dy, run), dx, data_or_null<T>(dbias)});
    add_to(query_sum, dquery);
    add_to(key_sum, dkey);
    if (dbias) add_to(part_for<W>(block, bias_, sums.dbias), dbias);
  }

  AttentionShape whole_;
  AttentionShape own_;
  std::int64_t first_sample_;
  Boundaries query_cuts_;
  Boundaries key_cuts_;
  TokenRing ring_;
  HeldTokens queries_;
  HeldTokens keys_;  // The values follow them as further samples.
  Term mask_;
  Term bias_;
  std::array<Block<W>, 2> largest_;
  std::array<Block<W>, 2> log_sums_;
  bool has_largest_ = false;
};

}  // namespace tessera::detail
