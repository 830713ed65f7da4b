#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/epilogue.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// Rows of sums that are complete. Row i is at `data + offsets[i]`, which may be a thread's working memory, and stands
/// for the one at `home + home_offsets[i]` among `Output::sums()`.
template <class W>
struct Finished {
  std::int64_t rows;
  Range channels;
  const W* data;
  const std::int64_t* offsets;
  const W* home;
  const std::int64_t* home_offsets;
};

/// Where a kernel's result goes. Each block of sums gets its epilogue, and is rounded to 16 bits, while it is still in
/// the cache of the thread that completed it.
template <class T>
class Output {
  using W = Wide<T>;

 public:
  /// `result` has `count` elements.
  Output(T* result, std::int64_t count) : result_(result), wide_(Narrow<T> ? count : 0) {
    if constexpr (Narrow<T>) finish_ = &finish_block;
  }

  /// The addend may be `result` itself, if that is all the epilogue has.
  Output(T* result, std::int64_t count, const Epilogue<T>& epilogue) : Output(result, count) {
    epilogue_ = epilogue;
    if (epilogue.affine.scale != nullptr || (epilogue.addend != nullptr && !adds()) || epilogue.relu)
      finish_ = &finish_block;
  }

  /// Lies like the result, and is the result unless that has 16 bits. Then only incomplete sums need be stored here.
  [[nodiscard]] W* sums() const {
    if constexpr (Narrow<T>) {
      return wide_.data();
    } else {
      return result_;
    }
  }

  /// Whether the result is added to what is there.
  [[nodiscard]] bool adds() const { return epilogue_.addend == result_; }
  /// Whether `sums()` already holds a first term.
  [[nodiscard]] bool accumulates() const { return !Narrow<T> && adds(); }

  /// This, or null if sums are the result as they are.
  [[nodiscard]] const Output* if_unfinished() const { return finish_ != nullptr ? this : nullptr; }

  ///@{
  /// What `finish` will write, and read, for the sum at `home`. The addend may be null.
  [[nodiscard]] const T* result_at(const W* home) const { return result_ + (home - sums()); }
  [[nodiscard]] const T* addend_at(const W* home) const {
    return epilogue_.addend != nullptr ? epilogue_.addend + (home - sums()) : nullptr;
  }
  ///@}

  /// Only `if_unfinished`.
  void finish(const Finished<W>& block) const { finish_(*this, block); }

  /// For one row.
  void finish(const W* data, const W* home, Range channels) const {
    constexpr std::int64_t offset = 0;
    finish({1, channels, data, &offset, home, &offset});
  }

 private:
  static void finish_block(const Output& output, const Finished<W>& block) {
    run_streaming<Finish>(block, block.home - output.sums(), output.epilogue_, output.result_);
  }

  struct Finish {
    static constexpr std::int64_t rows_ahead = 2;

    template <int Bytes>
    [[gnu::always_inline]] static void run(const Finished<W> block, std::int64_t first, const Epilogue<T> epilogue,
                                           T* result) {
      constexpr int lanes = Bytes / sizeof(W);
      for (std::int64_t i = 0; i < block.rows; ++i) {
        const W* sum = block.data + block.offsets[i];
        std::int64_t at = first + block.home_offsets[i], c = block.channels.begin;
        if (Narrow<T> && i + rows_ahead < block.rows)
          for (std::int64_t j = 0; j < block.channels.size(); j += 64 / sizeof(T))
            __builtin_prefetch(result + first + block.home_offsets[i + rows_ahead] + j, 1);
        for (; c + 4 * lanes <= block.channels.end; c += 4 * lanes, sum += 4 * lanes, at += 4 * lanes)
          store_finished<lanes, 0, lanes, 2 * lanes, 3 * lanes>(epilogue, sum, c, at, result);
        for (; c + lanes <= block.channels.end; c += lanes, sum += lanes, at += lanes)
          store_finished<lanes, 0>(epilogue, sum, c, at, result);
        for (; c < block.channels.end; ++c, ++sum, ++at) store_finished<1, 0>(epilogue, sum, c, at, result);
      }
    }

    /// A pack of `N` at each offset `I`. Several share the tests of what the epilogue has.
    template <int N, int... I>
    [[gnu::always_inline]] static void store_finished(const Epilogue<T>& epilogue, const W* sum, std::int64_t channel,
                                                      std::int64_t at, T* result) {
      Pack<W, N> values[sizeof...(I)], term;  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
      (load_wide<N>(values[I / N], sum + I), ...);
      if (epilogue.affine.scale != nullptr) (apply<N>(epilogue.affine, channel + I, values[I / N]), ...);
      if (epilogue.addend != nullptr) ((load_wide<N>(term, epilogue.addend + at + I), values[I / N] += term), ...);
      if (epilogue.relu) (zero_where(values[I / N] < 0, values[I / N]), ...);
      (store_narrow<N>(result + at + I, values[I / N]), ...);
    }

    template <int N>
    [[gnu::always_inline]] static void apply(const ChannelAffine<T>& affine, std::int64_t channel, Pack<W, N>& value) {
      Pack<W, N> center, scale, shift;
      load_wide<N>(center, affine.center + channel), load_wide<N>(scale, affine.scale + channel);
      load_wide<N>(shift, affine.shift + channel);
      value = (value - center) * scale + shift;
    }
  };

  T* result_;
  Epilogue<T> epilogue_;
  Scratch<Cpu, W> wide_;
  void (*finish_)(const Output&, const Finished<W>&) = nullptr;
};

}  // namespace tessera::detail::tiled
