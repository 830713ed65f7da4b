#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/attention/tokens.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/loops/vector.hpp>

// What a boolean mask and a bias do to a block of scores.

namespace tessera::detail::attention {

/// The most keys of a block.
inline constexpr std::int64_t block_keys = 256;

/// The part of a mask or bias that lies over a block. `step` is from key to key, and 0 or 1.
template <class T>
struct Overlay {
  TokenRows<T> rows;
  std::int64_t step;
};

/// Which columns of a block a mask leaves to any row, from the first to the last, and whether it hides none of them.
struct MaskSurvey {
  Range live;
  bool is_clear;
};

struct SurveyMask {
  template <int Bytes>
  [[gnu::always_inline]] static void run(MaskSurvey* found, const Overlay<const bool>& mask, std::int64_t rows,
                                         std::int64_t count) {
    std::array<std::uint8_t, block_keys> any{}, all{};
    const std::int64_t columns = mask.step == 0 ? 1 : count;
    if (mask.rows.stride == 0) rows = 1;
    if (columns >= Bytes) {
      for (std::int64_t j = 0; j < columns; j += Bytes)
        fold<Vector<std::uint8_t, Bytes>>(mask, rows, std::min(j, columns - Bytes), any.data(), all.data());
    } else {
      for (std::int64_t j = 0; j < columns; ++j) fold<std::uint8_t>(mask, rows, j, any.data(), all.data());
    }
    Range live{0, columns};
    while (live.end > 0 && any.data()[live.end - 1] == 0) --live.end;
    while (live.begin < live.end && any.data()[live.begin] == 0) ++live.begin;
    const bool is_clear = std::find(all.data(), all.data() + live.end, 0) == all.data() + live.end;
    *found = {mask.step == 0 ? Range{0, live.end * count} : live, is_clear};
  }

 private:
  template <class V>
  [[gnu::always_inline]] static void fold(const Overlay<const bool>& mask, std::int64_t rows, std::int64_t j,
                                          std::uint8_t* any, std::uint8_t* all) {
    V some, each, next;
    std::memcpy(&some, mask.rows[0] + j, sizeof(V));
    each = some;
    for (std::int64_t row = 1; row < rows; ++row)
      std::memcpy(&next, mask.rows[row] + j, sizeof(V)), some |= next, each &= next;
    std::memcpy(any + j, &some, sizeof(V));
    std::memcpy(all + j, &each, sizeof(V));
  }
};

/// Puts minus infinity where the mask is false.
struct ApplyMask {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(TokenRows<T> scores, Overlay<const bool> mask, std::int64_t rows,
                                         std::int64_t count) {
    using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    constexpr int lanes = Bytes / sizeof(T);
    constexpr T never = -std::numeric_limits<T>::infinity();
    Vector<T, Bytes> x, hidden;
    Vector<Bits, Bytes> own_bit{}, bits;
    for (int lane = 0; lane < lanes; ++lane) own_bit[lane] = Bits{1} << lane;
    fill_lanes(hidden, never);
    for (std::int64_t row = 0; row < rows; ++row) {
      std::int64_t j = 0;
      for (; mask.step != 0 && j + lanes <= count; j += lanes) {
        std::uint64_t bytes = 0;
        std::memcpy(&bytes, mask.rows[row] + j, lanes);
        fill_lanes(bits, static_cast<Bits>(bytes * 0x0102040810204080U >> 56U));  // Bit i is byte i.
        load(x, scores[row] + j);
        store(scores[row] + j, (bits & own_bit) == 0 ? hidden : x);
      }
      for (; j < count; ++j)
        if (!mask.rows[row][j * mask.step]) scores[row][j] = never;
    }
  }
};

/// Adds a bias to scores, or the gradients of scores to that of a bias.
struct AddOverlay {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(Overlay<Wide<T>> to, Overlay<const T> from, std::int64_t rows,
                                         std::int64_t count) {
    constexpr int lanes = Bytes / sizeof(Wide<T>);
    for (std::int64_t row = 0; row < rows; ++row) {
      Vector<Wide<T>, Bytes> sum, term;
      std::int64_t j = 0;
      for (; to.step != 0 && from.step != 0 && j + lanes <= count; j += lanes)
        load(sum, to.rows[row] + j), load_wide<lanes>(term, from.rows[row] + j), store(to.rows[row] + j, sum + term);
      for (; j < count; ++j) to.rows[row][j * to.step] += widen(from.rows[row][j * from.step]);
    }
  }
};

}  // namespace tessera::detail::attention
