#pragma once

#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/memory/storage.hpp>

// Causality, windows, lengths, documents and offsets all leave a query one run of keys. Kernels know only those runs.

namespace tessera::detail {

/// The keys that a query may see: none unless `begin < end`. Neither falls from one query to the next, so the first and
/// the last query of a block bound all of its keys.
struct KeySpan {
  std::int32_t begin;
  std::int32_t end;
};

/// A call takes `run` queries, which share the search for the ends of their documents.
struct FindKeySpans {
  static constexpr std::int64_t run = 32;

  KeyLimits limits;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t window;
  bool causal;
  std::int64_t first_query;
  Range held;  ///< The keys at hand, among all `keys`.
  KeySpan* spans;

  TESSERA_HOST_DEVICE static std::int64_t within(std::int64_t value, std::int64_t low, std::int64_t high) {
    return value < low ? low : (value > high ? high : value);
  }

  TESSERA_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t runs = (queries + run - 1) / run, sample = index / runs, first = index % runs * run;
    const std::int64_t length = limits.lengths != nullptr ? within(limits.lengths[sample], 0, keys) : keys;
    const std::int64_t offset = limits.offsets != nullptr ? within(limits.offsets[sample], -far, far) : 0;
    std::int64_t low = 0, high = limits.documents != nullptr ? 0 : keys;
    for (std::int64_t query = first; query < within(first + run, 0, queries); ++query) {
      const std::int64_t position = offset + first_query + query, own = within(position, 0, keys - 1);
      if (own >= high) {
        const std::int64_t* documents = limits.documents + sample * keys;
        for (low = own; low > 0 && documents[low - 1] == documents[own];) --low;
        for (high = own + 1; high < keys && documents[high] == documents[own];) ++high;
      }
      const std::int64_t reach = window > 0 && window < far ? window : 4 * far;
      const std::int64_t end = within(position + (causal ? 1 : reach), 0, high);
      spans[sample * queries + query] = {at_hand(within(position - reach + 1, low, keys)),
                                         at_hand(end < length ? end : length)};
    }
  }

 private:
  static constexpr std::int64_t far = std::int64_t{1} << 40;

  [[nodiscard]] TESSERA_HOST_DEVICE std::int32_t at_hand(std::int64_t key) const {
    return static_cast<std::int32_t>(within(key, held.begin, held.end) - held.begin);
  }
};

/// The span of each query, in the memory of device `D`. Samples share them unless a tensor of `limits` is set.
template <class D>
class KeySpans {
 public:
  KeySpans(const AttentionShape& shape, const KeyLimits& limits)
      : stride_(limits.any() ? shape.queries : 0), spans_((shape.batch - 1) * stride_ + shape.queries) {
    const Range held{shape.within.first_key, shape.within.first_key + shape.keys};
    D::for_each((limits.any() ? shape.batch : 1) * ceil_div(shape.queries, FindKeySpans::run),
                FindKeySpans{limits, shape.queries, shape.all_keys(), shape.window, shape.causal,
                             shape.within.first_query, held, spans_.data()});
  }

  [[nodiscard]] const KeySpan* of(std::int64_t sample) const { return spans_.data() + sample * stride_; }
  [[nodiscard]] std::int64_t stride() const { return stride_; }

 private:
  std::int64_t stride_;
  Scratch<D, KeySpan> spans_;
};

}  // namespace tessera::detail
