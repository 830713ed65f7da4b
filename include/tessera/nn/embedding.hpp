#pragma once

#include <cstdint>

#include <tessera/nn/init.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/ops/embedding.hpp>

namespace tessera::nn {

/// `embedding` with a learned `weight`, laid out as `S`: `Split<0>` splits the vocabulary.
/// To tie an output layer to it, assign `linear.weight = embedding.weight`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class Embedding : public Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<2>, S>;  ///< [num_embeddings, embedding_dim].

  Weight weight;  ///< Starts standard normal, as in PyTorch.

  /// For indices from 0 up to `num_embeddings`. The row `padding_idx` starts as zeros.
  Embedding(const PlacementFor<S>& placement, std::int64_t num_embeddings, std::int64_t embedding_dim,
            const EmbeddingOptions& options = {})
      : weight(zeros<Weight>(placement, {num_embeddings, embedding_dim})), options_(options) {
    weight.set_requires_grad(true);
    init::normal_(weight);
    const std::int64_t padding = detail::padding_row(options, num_embeddings);
    if (!detail::array_of(weight).storage->is_unset()) detail::zero_row(detail::array_of(weight), padding);
  }

  void describe(Members<D>& members) const override { members.parameter("weight", weight); }

  /// `int64_t` [...] gives [..., embedding_dim].
  template <AnyTensor I>
  OpResult<detail::EmbeddingFor<I, Weight>, I, Weight> operator()(const I& indices) const {
    return embedding(indices, weight, options_);
  }

 private:
  EmbeddingOptions options_;
};

}  // namespace tessera::nn
