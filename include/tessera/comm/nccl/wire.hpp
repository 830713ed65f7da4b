#pragma once

#include <nccl.h>

#include <bit>
#include <concepts>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <tessera/comm/transport.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/memory/elements.hpp>

// NCCL's reductions are not ours: it adds 16-bit floats in 16 bits, lets a NaN lose `min` and `max`, rounds 1/n for a
// mean, and has no `bool`. So values travel in a form on which its plain operators give our results.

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

/// A type that both NCCL and the host's transports reduce.
struct WireType {
  ncclDataType_t nccl;
  const Elements* host;
};

/// An all-reduce as it travels. Making it queues the encoding, and `decode` the way back, among the rank's kernels.
class Wire {
 public:
  Wire(const Call& call, int ranks, std::span<const Segment> segments)
      : kernel_{{}, call.op, ranks, false, nullptr, nullptr}, op_(call.op == ReduceOp::mean ? ReduceOp::sum : call.op) {
    const bool packs = choose_type(call.elements->dtype);
    std::int64_t count = 0;
    for (const Segment& segment : segments) {
      if (segment.count > 0) given_.push_back(segment);
      count += segment.count;
    }
    if (!packs || count == 0) {
      travelling_ = given_;
      return;
    }
    packed_ = std::make_unique<Storage>(call.elements->allocator(), type_.host->bytes(count));
    void* next = packed_->data();
    travelling_ = {{next, next, count}};
    for (const Segment& segment : given_) {
      recode(segment.in, next, segment.count);
      next = type_.host->advance(next, segment.count);
    }
  }

  [[nodiscard]] const WireType& type() const { return type_; }
  /// Never `mean`.
  [[nodiscard]] ReduceOp op() const { return op_; }
  /// None is empty.
  [[nodiscard]] const std::vector<Segment>& segments() const { return travelling_; }

  void decode() {
    if (!packed_ && kernel_.op != ReduceOp::mean) return;
    kernel_.decodes = true;
    std::int64_t done = 0;
    for (const Segment& segment : given_) {
      recode(packed_ ? type_.host->advance(packed_->data(), done) : segment.out, segment.out, segment.count);
      done += segment.count;
    }
  }

 private:
  /// Says whether the elements must change their form.
  bool choose_type(DtypeId dtype) {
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

  RecodeKernel kernel_;
  ReduceOp op_;
  WireType type_{ncclUint8, &elements_of<Cpu, std::uint8_t>};
  std::vector<Segment> given_;
  std::vector<Segment> travelling_;
  std::unique_ptr<Storage> packed_;
};

}  // namespace tessera::detail
