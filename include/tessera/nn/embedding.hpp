#pragma once

#include <cstdint>

#include <tessera/nn/init.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/ops/embedding.hpp>

namespace tessera::nn {

/// `embedding` with a learned `weight` [count, width], laid out as `S`: `Split<0>` splits the vocabulary. As in
/// PyTorch, it starts standard normal. To tie an output layer to it, assign `linear.weight = embedding.weight`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class Embedding : public Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<2>, S>;

  Weight weight;

  Embedding(const PlacementFor<S>& placement, std::int64_t count, std::int64_t width)
      : weight(zeros<Weight>(placement, {count, width})) {
    weight.set_requires_grad(true);
    init::normal_(weight);
  }

  void describe(Members<D>& members) const override { members.parameter("weight", weight); }

  template <AnyTensor I>
  OpResult<detail::EmbeddingFor<I, Weight>, I, Weight> operator()(const I& indices) const {
    return embedding(indices, weight);
  }
};

}  // namespace tessera::nn
