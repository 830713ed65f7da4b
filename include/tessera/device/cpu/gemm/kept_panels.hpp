#pragma once

#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// Weights as the micro-kernel reads them, which stay with their `Storage` until that is written. They are packed on
/// their second use, so weights that change between uses, as an average of a model does, cost nothing.
template <class T>
class KeptPanels {
  using W = Wide<T>;

 public:
  /// Whether it pays where each weight meets that many `rows`. With more, packing is too small a share of the time to
  /// be worth the memory. Packed 16-bit weights would be twice as long to read.
  static bool pays(std::int64_t rows) { return !Narrow<T> && rows <= 1024; }

  /// The `key` tells one packing from another. `pack` fills `count` elements. `weights` may be null.
  KeptPanels(Storage* weights, const Dims& key, std::int64_t count, FunctionRef<void(W*)> pack) {
    if (weights == nullptr || !weights->counts_all_writes()) return;
    const Shared<const Packing> last = weights->packing();
    const bool is_repeated = last && last->key == key;
    if (is_repeated && last->memory) {
      kept_ = last;
      return;
    }
    Shared<Storage> memory;
    if (is_repeated) {
      memory = Shared<Storage>::make(&Cpu::allocator, static_cast<std::size_t>(count) * sizeof(W));
      pack(static_cast<W*>(memory->data()));
    }
    kept_ = Shared<const Packing>::make(Packing{key, std::move(memory)});
    weights->set_packing(kept_);
  }

  /// Null if the kernel is to pack the weights as it goes.
  [[nodiscard]] W* data() const { return kept_ && kept_->memory ? static_cast<W*>(kept_->memory->data()) : nullptr; }

 private:
  Shared<const Packing> kept_;
};

}  // namespace tessera::detail::tiled
