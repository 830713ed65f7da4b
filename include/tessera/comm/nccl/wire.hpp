#pragma once

#include <nccl.h>

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/comm/transport.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/memory/elements.hpp>

// NCCL's reductions are not ours: it adds 16-bit floats in 16 bits, lets a NaN lose `min` and `max`, rounds 1/n for a
// mean, and has no `bool`. So values travel in a form on which its plain operators give our results. Its collectives
// also want equal parts, so uneven ones are padded.

namespace tessera::detail {

enum class Recoded : std::uint8_t { half, bfloat16, float32, float64, int32, int64 };

/// Turns elements into their form on the wire, or back. One kernel serves every dtype, as it is compiled into every
/// program and bound by memory anyway.
struct RecodeKernel {
  Recoded dtype;
  ReduceOp op;
  int ranks;
  bool decodes;
  const void* in;
  void* out;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    switch (dtype) {
      case Recoded::half: return recode<Half>(i);
      case Recoded::bfloat16: return recode<BFloat16>(i);
      case Recoded::float32: return recode<float>(i);
      case Recoded::float64: return recode<double>(i);
      case Recoded::int32: return recode<std::int32_t>(i);
      case Recoded::int64: return recode<std::int64_t>(i);
    }
  }

  template <class T>
  TESSERA_HOST_DEVICE void recode(std::int64_t i) const {
    using W = Wide<T>;
    if (op == ReduceOp::min || op == ReduceOp::max) {
      if constexpr (FloatDtype<T>) recode_key<T>(i);
    } else if (decodes) {
      const W total = static_cast<const W*>(in)[i];
      static_cast<T*>(out)[i] = convert<T>(op == ReduceOp::mean ? DivideBy<W>{ranks}(total) : total);
    } else {
      static_cast<W*>(out)[i] = widen(static_cast<const T*>(in)[i]);
    }
  }

  /// A key is an integer in the order of the floats, with a NaN at the end that wins. Both ends read back as NaNs.
  template <class T>
  TESSERA_HOST_DEVICE void recode_key(std::int64_t i) const {
    using Key = std::conditional_t<std::same_as<T, double>, std::int64_t, std::int32_t>;
    constexpr Key highest = std::numeric_limits<Key>::max();
    if (decodes) {
      const Key key = static_cast<const Key*>(in)[i];
      static_cast<T*>(out)[i] = convert<T>(std::bit_cast<Wide<T>>(key < 0 ? key ^ highest : key));
    } else {
      const Wide<T> value = widen(static_cast<const T*>(in)[i]);
      const Key bits = std::bit_cast<Key>(value);
      const Key winner = op == ReduceOp::max ? highest : ~highest;
      static_cast<Key*>(out)[i] =
          __builtin_isnan(static_cast<double>(value)) ? winner : (bits < 0 ? bits ^ highest : bits);
    }
  }
};

/// Host elements that are only moved.
template <std::size_t Size>
inline constexpr Elements opaque_elements = [] {
  Elements elements{};
  elements.device = Cpu::name;
  elements.size = Size;
  elements.allocator = &Cpu::allocator;
  return elements;
}();

inline const Elements& opaque_like(const Elements& elements) {
  switch (elements.size) {
    case 1: return opaque_elements<1>;
    case 2: return opaque_elements<2>;
    case 4: return opaque_elements<4>;
    default: return opaque_elements<8>;
  }
}

/// A type that both NCCL and the host's transports carry.
struct WireType {
  ncclDataType_t nccl;
  const Elements* host;
};

/// A collective as it travels. Making it queues the encoding, and `decode` the way back, among the rank's kernels. With
/// balanced parts, their number does not depend on the ranks.
class Wire {
 public:
  Wire(const Call& call, const Group& group, Payload payload)
      : elements_(call.elements),
        ranks_(group.size()),
        self_(group.self),
        kernel_{{}, call.op, static_cast<int>(group.size()), false, nullptr, nullptr},
        op_(call.op == ReduceOp::mean ? ReduceOp::sum : call.op),
        given_(std::move(payload)),
        travelling_(given_) {
    if (given_.is_pairwise()) given_.copy_own_part(*elements_, self_);
    if (!given_.is_pairwise() && !given_.parts.is_even()) pad();
    if (!given_.reduces()) {
      type_.host = &opaque_like(*elements_);
    } else if (given_.pattern == Pattern::all_reduce) {
      encode_segments(choose_type(elements_->dtype, call.keeps_width));
    } else if (choose_type(elements_->dtype, call.keeps_width) && travelling_.parts.each > 0) {
      encode_parts();
    }
  }

  [[nodiscard]] const WireType& type() const { return type_; }
  /// Never `mean`.
  [[nodiscard]] ReduceOp op() const { return op_; }
  /// No segment is empty, and unless it is pairwise its parts are equal.
  [[nodiscard]] const Payload& payload() const { return travelling_; }

  void decode() {
    kernel_.decodes = true;
    const bool recodes = given_.reduces() && (packed_ || kernel_.op == ReduceOp::mean);
    if (given_.pattern == Pattern::all_gather && padded_) {
      given_.parts.for_each_run(ranks_, ranks_, [&](std::size_t first, std::int64_t parts) {
        const std::int64_t size = given_.parts.size(first);
        elements_->copy({parts, size}, {elements_->advance(given_.out, given_.parts.begin(first)), {size, 1}},
                        {padded_part(first), {travelling_.parts.each, 1}});
      });
    } else if (given_.pattern == Pattern::reduce_scatter && given_.parts.size(self_) > 0) {
      const std::int64_t count = given_.parts.size(self_);
      if (recodes) return recode(travelling_.out, given_.out, count);
      if (padded_) elements_->copy({count}, {given_.out, {1}}, {travelling_.out, {1}});
    }
    std::int64_t done = 0;
    for (const Segment& segment : given_.segments) {
      if (!recodes || segment.count == 0) continue;
      recode(packed_ ? type_.host->advance(packed_->data(), done) : segment.out, segment.out, segment.count);
      done += segment.count;
    }
  }

 private:
  [[nodiscard]] void* padded_part(std::size_t peer) const {
    return elements_->advance(padded_->data(), travelling_.parts.begin(peer));
  }

  /// The collective then works in place, in parts of the largest size.
  void pad() {
    const Parts& parts = given_.parts;
    travelling_.parts = {};
    std::int64_t& width = travelling_.parts.each;
    for (std::size_t peer = 0; peer < ranks_; ++peer) width = std::max(width, parts.size(peer));
    padded_ = std::make_unique<Storage>(elements_->allocator(), elements_->bytes(width) * ranks_);
    const auto fill = [&](std::size_t first, std::int64_t count, const void* from) {
      const std::int64_t size = parts.size(first);
      elements_->copy({count, size}, {padded_part(first), {width, 1}}, {from, {size, 1}});
    };
    if (given_.pattern == Pattern::all_gather) {
      if (parts.size(self_) < width) elements_->zero(padded_part(self_), width);
      if (parts.size(self_) > 0) fill(self_, 1, given_.in);
      travelling_.in = padded_part(self_);
      travelling_.out = padded_->data();
      return;
    }
    elements_->zero(padded_->data(), travelling_.parts.begin(ranks_));
    parts.for_each_run(ranks_, ranks_, [&](std::size_t first, std::int64_t count) {
      fill(first, count, elements_->advance(given_.in, parts.begin(first)));
    });
    travelling_.in = padded_->data();
    travelling_.out = padded_part(self_);
  }

  void encode_parts() {
    const std::int64_t count = travelling_.parts.begin(ranks_);
    packed_ = std::make_unique<Storage>(elements_->allocator(), type_.host->bytes(count));
    recode(travelling_.in, packed_->data(), count);
    travelling_.in = packed_->data();
    travelling_.out = type_.host->advance(packed_->data(), travelling_.parts.begin(self_));
  }

  void encode_segments(bool packs) {
    travelling_.segments = {};
    void* next = nullptr;
    if (const std::int64_t count = given_.total(); packs && count > 0) {
      packed_ = std::make_unique<Storage>(elements_->allocator(), type_.host->bytes(count));
      next = packed_->data();
      travelling_.segments.push_back({next, next, count});
    }
    for (const Segment& segment : given_.segments) {
      if (segment.count == 0) continue;
      if (packs) {
        recode(segment.in, next, segment.count);
        next = type_.host->advance(next, segment.count);
      } else {
        travelling_.segments.push_back(segment);
      }
    }
  }

  /// Says whether the elements must change their form.
  bool choose_type(DtypeId dtype, bool keeps_width) {
    constexpr WireType float32{ncclFloat32, &elements_of<Cpu, float>};
    constexpr WireType float64{ncclFloat64, &elements_of<Cpu, double>};
    constexpr WireType int32{ncclInt32, &elements_of<Cpu, std::int32_t>};
    constexpr WireType int64{ncclInt64, &elements_of<Cpu, std::int64_t>};
    const bool keys = op_ == ReduceOp::min || op_ == ReduceOp::max;
    const auto choose = [&](Recoded from, const WireType& to, bool changes) {
      kernel_.dtype = from;
      type_ = to;
      return changes;
    };
    if (keeps_width && kernel_.op == ReduceOp::sum && dtype == dtype_id<Half>)
      return choose(Recoded::half, {ncclFloat16, &elements_of<Cpu, Half>}, false);
    if (keeps_width && kernel_.op == ReduceOp::sum && dtype == dtype_id<BFloat16>)
      return choose(Recoded::bfloat16, {ncclBfloat16, &elements_of<Cpu, BFloat16>}, false);
    if (dtype == dtype_id<Half>) return choose(Recoded::half, keys ? int32 : float32, true);
    if (dtype == dtype_id<BFloat16>) return choose(Recoded::bfloat16, keys ? int32 : float32, true);
    if (dtype == dtype_id<float>) return choose(Recoded::float32, keys ? int32 : float32, keys);
    if (dtype == dtype_id<double>) return choose(Recoded::float64, keys ? int64 : float64, keys);
    if (dtype == dtype_id<std::int32_t>) return choose(Recoded::int32, int32, false);
    if (dtype == dtype_id<std::int64_t>) return choose(Recoded::int64, int64, false);
    if (dtype == dtype_id<bool> && !keys) op_ = op_ == ReduceOp::sum ? ReduceOp::max : ReduceOp::min;
    return false;
  }

  void recode(const void* in, void* out, std::int64_t count) {
    kernel_.in = in;
    kernel_.out = out;
    launch_kernel(count, kernel_);
  }

  const Elements* elements_;
  std::size_t ranks_;
  std::size_t self_;
  RecodeKernel kernel_;
  ReduceOp op_;
  WireType type_{ncclUint8, &elements_of<Cpu, std::uint8_t>};
  Payload given_;
  Payload travelling_;
  std::unique_ptr<Storage> padded_;
  std::unique_ptr<Storage> packed_;
};

}  // namespace tessera::detail
