#pragma once

#include <memory>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/format.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/op/shard.hpp>

namespace tessera::detail {

/// Normalises `x` again. The next layer saves this in place of the result, so the two keep one tensor between them.
template <class X>
class NormalizeAgain final : public Recipe {
  using T = typename X::Dtype;
  using Map = Shard<typename X::Device, Wide<T>, Contiguous<2>>;

 public:
  /// `residual` may be null.
  NormalizeAgain(const ChannelShape& shape, X x, Map map, std::shared_ptr<const Recipe> residual, bool relu)
      : shape_(shape), x_(std::move(x)), map_(std::move(map)), residual_(std::move(residual)), relu_(relu) {}

  void make(void* block) const override {
    T* const y = static_cast<T*>(block);
    if (residual_) residual_->make(y);
    BatchNorm<typename X::Device>::template normalize<T>(
        shape_, x_.data(), ChannelAffine<T>::in_rows(map_.data(), shape_.channels), residual_ ? y : nullptr, relu_, y);
  }

  [[nodiscard]] bool is_one_pass() const override { return !residual_; }

 private:
  ChannelShape shape_;
  X x_;
  Map map_;
  std::shared_ptr<const Recipe> residual_;
  bool relu_;
};

}  // namespace tessera::detail
