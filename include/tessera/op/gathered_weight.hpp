#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/variable.hpp>

// ZeRO-3 is no more than this file: an op keeps its batch split and so gathers a split weight, and between forward and
// backward the gathered copy has no memory.

namespace tessera::detail {

/// An op's whole copy of a split parameter.
class GatheredWeight {
 public:
  /// Whether converting `operand` to `to` gathers a parameter for the sake of a split `batch`. Vectors are left out:
  /// they are far smaller than the op's activations, and not worth a second collective.
  static bool applies(const Variable& operand, const Distribution& to, const Distribution& batch) {
    if ((!operand.holds_leaf() && !operand.frozen) || to.shape.size() < 2) return false;
    const AxisSet split = axes_splitting(operand.array->distribution().sbp, ~AxisSet{0});
    return (split & broadcast_axes(to.sbp) & axes_splitting(batch.sbp, axis_bit(0))) != 0;
  }

  GatheredWeight(ArrayPtr shard, ArrayPtr whole)
      : shard_(std::move(shard)), version_(shard_->storage->version()), whole_(std::move(whole)) {}

  void release() const {
    Storage none(nullptr);
    whole_->storage->swap_memory(none);
  }

  /// Whatever the op saved of it is valid again.
  [[gnu::noinline]] void gather(std::string_view op) const {
    if (shard_->storage->version() != version_) throw SpoiledValue();
    whole_->storage->swap_memory(*convert_array(shard_, whole_->layout, op)->storage);
  }

 private:
  ArrayPtr shard_;
  std::uint64_t version_;
  ArrayPtr whole_;
};

}  // namespace tessera::detail
