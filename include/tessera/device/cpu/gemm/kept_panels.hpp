#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// Weights as the micro-kernel reads them, which stay with their `Storage` until that is written. They are packed on
/// their second use, so weights that change between uses, as an average of a model does, cost nothing.
template <class T>
class KeptPanels {
  using W = Wide<T>;

 public:
  /// For a product of `rows` rows with `b`, in panels of `width`. `home` holds `b`, or is null.
  KeptPanels(Storage* home, const Matrix<const T>& b, std::int64_t rows, std::int64_t width) {
    // 16-bit weights would double in size, and narrow ones would be mostly padding.
    if (Narrow<T> || home == nullptr || !home->counts_all_writes() || rows > most_rows || b.columns.size() < width)
      return;
    const Dims key{b.rows.size(), b.columns.size(), width};
    kept_ = home->packing();
    const bool is_repeated = kept_ && kept_->key == key;
    if (is_repeated && kept_->memory) return;
    kept_ = Shared<const Packing>::make(Packing{key, is_repeated ? pack_whole(b, width) : nullptr});
    home->set_packing(kept_);
  }

  /// Null if the kernel is to pack the weights as it goes.
  [[nodiscard]] const W* data() const {
    return kept_ && kept_->memory ? static_cast<W*>(kept_->memory->data()) : nullptr;
  }

 private:
  /// With more, packing is too small a share of the time to be worth the memory.
  static constexpr std::int64_t most_rows = 256;

  static Shared<Storage> pack_whole(const Matrix<const T>& b, std::int64_t width) {
    const std::int64_t panels = ceil_div(b.columns.size(), width),
                       stride = Panels<W>::whole_stride(b.rows.size(), width);
    auto memory = Shared<Storage>::make(&Cpu::allocator, static_cast<std::size_t>(panels * stride) * sizeof(W));
    parallel_tasks(panels, [&](std::int64_t panel, int) {
      std::array<std::int64_t, max_block_depth> row_offsets;
      std::array<std::int64_t, panel_width<W>(64)> column_offsets;
      const Range columns = piece({0, b.columns.size()}, panel * width, width);
      b.columns.offsets(columns, column_offsets.data());
      for (std::int64_t k = 0; k < b.rows.size(); k += max_block_depth) {
        const Range rows = piece({0, b.rows.size()}, k, max_block_depth);
        b.rows.offsets(rows, row_offsets.data());
        pack(b, {b.data, row_offsets.data(), column_offsets.data(), rows.size(), columns.size()},
             {static_cast<W*>(memory->data()) + panel * stride + k * width, width, stride});
      }
    });
    return memory;
  }

  Shared<const Packing> kept_;
};

}  // namespace tessera::detail::tiled
