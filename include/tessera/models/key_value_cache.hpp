#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <tessera/ops/attention.hpp>
#include <tessera/ops/gather.hpp>
#include <tessera/ops/linear.hpp>
#include <tessera/ops/update_cache.hpp>
#include <tessera/parallel/strategy.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera::models {

/// The tokens of several sequences, whose lengths may differ.
using Sequences = std::vector<std::vector<std::int64_t>>;

/// The keys and values of the tokens that a model with strategy `S` has read, so that it need not read them again. A
/// model's `make_cache` makes one, and its `next_logits` fills it. Each rank holds those of its own samples and heads.
template <DevicePolicy D, FloatDtype T, nn::Strategy S>
class KeyValueCache {
  using Batch = nn::SamplesOf<S>;
  using Offsets = Tensor<D, std::int64_t, Contiguous<1>, Batch>;

 public:
  using Activations = Tensor<D, T, Contiguous<3>, Batch>;        ///< Of a pass, which never splits its tokens.
  using Tokens = Tensor<D, std::int64_t, Contiguous<2>, Batch>;  ///< Likewise.
  /// Keys or values, [batch, tokens, heads * depth], as a `Column` layer gives them.
  using Entries =
      decltype(linear(std::declval<Activations>(), std::declval<Tensor<D, T, Contiguous<2>, typename S::Column>>()));

  /// For `batch` sequences of up to `capacity` tokens. It has no layers yet.
  KeyValueCache(std::int64_t batch, std::int64_t capacity) : capacity_(capacity) {
    require(batch > 0 && capacity > 0, "KeyValueCache: ", batch, " sequences of ", capacity,
            " tokens. Give 1 or more for each");
    lengths_.resize(static_cast<std::size_t>(batch));
  }
  ///@{
  /// A copy would share the tensors but not the lengths, so there are only moves.
  KeyValueCache(KeyValueCache&&) = default;
  KeyValueCache& operator=(KeyValueCache&&) = default;
  ///@}
  ~KeyValueCache() = default;

  /// Allocates the next layer's keys and values. Every rank calls it.
  void add_layer(const PlacementFor<Batch>& placement, std::int64_t heads, std::int64_t depth) {
    const auto make = [&] {
      return keep_multiple<2>(zeros<Entries>(placement, {std::ssize(lengths_), capacity_, heads * depth}), depth);
    };
    layers_.push_back({make(), make()});
  }

  /// How many tokens of each sequence it holds.
  [[nodiscard]] const std::vector<std::int64_t>& lengths() const { return lengths_; }

  /// One pass of a model over some more tokens of each sequence. Shorter runs are padded at their end: no real token
  /// sees the padding, and later tokens overwrite it.
  class Pass {
   public:
    /// It is an error if a sequence would outgrow the model's `context`, or the cache.
    Pass(KeyValueCache& cache, const Sequences& more, std::int64_t context) : cache_(&cache), more_(&more) {
      require(more.size() == cache.lengths_.size(), "next_logits: there are ", more.size(),
              " sequences, but the cache has ", cache.lengths_.size(), ". Give an empty list for one that has ended");
      for (const auto& run : more) width_ = std::max<std::int64_t>(width_, std::ssize(run));
      require(width_ > 0, "next_logits: there are no new tokens. Give at least one");
      for (std::size_t i = 0; i < more.size(); ++i) {
        const std::int64_t held = cache.lengths_[i];
        require(held + std::ssize(more[i]) <= context, "next_logits: sequence ", i, " would have ",
                held + std::ssize(more[i]), " tokens, but the model's context is ", context, ". Shorten it");
        require(held + width_ <= cache.capacity_, "next_logits: sequence ", i, " has ", held,
                " tokens, and the longest new run ", width_, ", but the cache holds ", cache.capacity_,
                ". Make a longer cache");
        tokens_.insert(tokens_.end(), more[i].begin(), more[i].end());
        tokens_.resize((i + 1) * static_cast<std::size_t>(width_));
        for (std::int64_t j = 0; j < width_; ++j) positions_.push_back(std::min(held + j, context - 1));
      }
    }

    ///@{
    /// [batch, the longest run]: the new tokens, and where they are in their sequences.
    [[nodiscard]] Tokens tokens(const PlacementFor<Batch>& placement) const {
      return from_values<Tokens>(placement, {std::ssize(*more_), width_}, tokens_);
    }
    [[nodiscard]] Tokens positions(const PlacementFor<Batch>& placement) const {
      return from_values<Tokens>(placement, {std::ssize(*more_), width_}, positions_);
    }
    ///@}

    /// Stores the new keys and values of the next layer, and gives causal `multi_head_attention` over all that it has.
    Entries attend(const Entries& query, const Entries& key, const Entries& value, std::int64_t heads,
                   AttentionOptions options = {}) {
      require(next_layer_ < cache_->layers_.size(), "next_logits: the cache has only ", cache_->layers_.size(),
              " layers. Take it from this model's make_cache");
      auto& [keys, values] = cache_->layers_[next_layer_++];
      if (!offsets_ || offsets_->placement() != query.placement())
        offsets_ = from_values<Offsets>(query.placement(), {std::ssize(*more_)}, cache_->lengths_);
      update_cache_(keys, key, *offsets_);
      update_cache_(values, value, *offsets_);
      options.is_causal = true;
      return multi_head_attention(query, keys, values, heads, options, {.query_offsets = offsets_});
    }

    /// Counts the new tokens as read. Of `x` [batch, the longest run, width] it gives each run's last, [batch, 1,
    /// width].
    Activations finish(const Activations& x) {
      std::vector<std::int64_t> last;
      for (std::size_t i = 0; i < more_->size(); ++i) {
        const std::int64_t count = std::ssize((*more_)[i]);
        cache_->lengths_[i] += count;
        if (width_ > 1) last.insert(last.end(), static_cast<std::size_t>(x.shape()[2]), count > 0 ? count - 1 : 0);
      }
      if (width_ == 1) return x;
      using Indices = WithDtype<Activations, std::int64_t>;
      return gather<1>(x, from_values<Indices>(x.placement(), {x.shape()[0], 1, x.shape()[2]}, last));
    }

   private:
    KeyValueCache* cache_;
    const Sequences* more_;
    std::int64_t width_ = 0;
    std::vector<std::int64_t> tokens_;
    std::vector<std::int64_t> positions_;
    std::optional<Offsets> offsets_;
    std::size_t next_layer_ = 0;
  };

 private:
  struct Layer {
    Entries keys, values;
  };

  std::int64_t capacity_;
  std::vector<std::int64_t> lengths_;
  std::vector<Layer> layers_;
};

/// What a model's `next_logits` hands to its blocks.
template <DevicePolicy D, FloatDtype T, nn::Strategy S>
using CachePass = typename KeyValueCache<D, T, S>::Pass;

}  // namespace tessera::models
