#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/sbp/conversion.hpp>

// An op's share in ZeRO-3: it keeps its batch split and so gathers a split weight, and between forward and backward the
// gathered copy has no memory. parallel/zero3/ lets the weights of a block travel together.

namespace tessera::detail {

/// The mesh axes along which converting `operand` to `to` gathers a parameter for the sake of a split `batch`.
inline AxisSet gathered_for_batch(const Variable& operand, const Distribution& to, const Distribution& batch) {
  if (!operand.holds_leaf() && !operand.frozen) return 0;
  return gathered_for_batch(operand.array->distribution().sbp, to.sbp, batch.sbp);
}

/// A parameter's place in the bucket of its block.
class TESSERA_VISIBLE BucketedWeight {
 public:
  BucketedWeight() = default;
  BucketedWeight(const BucketedWeight&) = delete;
  BucketedWeight& operator=(const BucketedWeight&) = delete;
  virtual ~BucketedWeight() = default;

  /// The parameter, whole `along` those mesh axes, differentiably. Null if the op must convert it by itself.
  virtual VariablePtr gather(const Variable& parameter, AxisSet along, std::string_view op) = 0;
  /// Frees the memory of an op's copy once the rank goes on to another block. Returns a ticket for `restore`.
  virtual std::uint64_t release_later(const ArrayPtr& copy) = 0;
  /// For the op's backward: what `gather` gave, or null if the copy still has its memory.
  virtual ArrayPtr restore(const Array& copy, AxisSet along, std::uint64_t ticket) = 0;
};

/// An op's whole copy of a split matrix. Vectors have none: they are far smaller than the op's activations, and stay.
class GatheredWeight {
 public:
  /// `bucket` is null unless `whole` came from there.
  GatheredWeight(ArrayPtr shard, ArrayPtr whole, std::shared_ptr<BucketedWeight> bucket, AxisSet along)
      : shard_(std::move(shard)),
        version_(shard_->storage->version()),
        whole_(std::move(whole)),
        bucket_(std::move(bucket)),
        along_(along) {}

  void release() {
    if (bucket_) {
      ticket_ = bucket_->release_later(whole_);
    } else {
      free_memory(*whole_->storage);
    }
  }

  /// Whatever the op saved of it is valid again.
  [[gnu::noinline]] void gather(std::string_view op) const {
    if (shard_->storage->version() != version_) throw SpoiledValue();
    if (ArrayPtr again = bucket_ ? bucket_->restore(*whole_, along_, ticket_) : shard_)
      whole_->storage->swap_memory(*convert_array(std::move(again), whole_->layout, op)->storage);
  }

  static void free_memory(Storage& storage) {
    Storage none(nullptr);
    storage.swap_memory(none);
  }

 private:
  ArrayPtr shard_;
  std::uint64_t version_;
  ArrayPtr whole_;
  std::shared_ptr<BucketedWeight> bucket_;
  AxisSet along_;
  std::uint64_t ticket_ = 0;
};

}  // namespace tessera::detail
