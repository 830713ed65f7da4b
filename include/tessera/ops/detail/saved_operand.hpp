#pragma once

#include <memory>

#include <tessera/array/array.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/op/shard.hpp>

namespace tessera::detail {

/// An operand that backward reads. If it has a `Recipe`, that is kept in its place.
template <class X>
class SavedOperand {
 public:
  /// With `is_recorded`, backward will reach the op that made `x`, so the recipe's own operands are needed anyway.
  void keep(const X& x, bool is_recorded) {
    const Array& array = *array_ptr_of(x);
    if (is_recorded) recipe_ = array.storage->recipe();
    if (recipe_) {
      layout_ = array.layout;
    } else {
      kept_ = x;
    }
  }

  [[nodiscard]] X get() const {
    if (!recipe_) return kept_;
    X again(make_array(layout_));
    recipe_->make(again.data());
    return again;
  }

 private:
  X kept_;
  std::shared_ptr<const Recipe> recipe_;
  Layout layout_;
};

}  // namespace tessera::detail
