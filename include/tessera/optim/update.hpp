#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/device/cpu/pack.hpp>
#include <tessera/device/cpu/rows.hpp>
#include <tessera/optim/jobs.hpp>
#include <tessera/tensor/array.hpp>

// The one pass over memory that every optimizer makes. A rule supplies only the arithmetic of one element.

namespace tessera::detail {

/// A number that an earlier kernel has left in device memory, so that the host need not wait for it. Null stands for 1.
template <class D>
struct KernelNumber {
  const double* address;
  explicit KernelNumber(const double* number) : address(number) {}
  [[nodiscard]] TESSERA_HOST_DEVICE double get() const { return address != nullptr ? *address : 1; }
};

/// Read at once, so that loops over elements see a constant.
template <>
struct KernelNumber<Cpu> {
  double value;
  explicit KernelNumber(const double* number) : value(number != nullptr ? *number : 1) {}
  [[nodiscard]] TESSERA_HOST_DEVICE double get() const { return value; }
};

/// As a factor on the gradients: the step is skipped.
inline constexpr double skip_step = -1;

/// What one rank has of the parameters of a group that take a step, entry by entry.
template <class State>
struct ParameterShards {
  List<const Array*> values;
  List<const Array*> gradients;
  List<const Array*> masters;  ///< Null unless the values have 16 bits.
  List<State*> states;
  const double* factor = nullptr;  ///< On all gradients, as a `KernelNumber`.
};

/// The layout of a parameter's state: the parameter's, in at least `float`.
template <class D>
Layout wide_layout(Layout layout) {
  if (layout.elements->size < sizeof(float)) layout.elements = &elements_of<D, float>;
  return layout;
}

/// `step(i, value, gradient)` gives an element's new value. A 16-bit value is the rounding of its `float` master, which
/// collects steps too small for it. A master that does not round to its value is stale, since the parameter is new or
/// was written from outside, and starts again from the value.
template <class D, class T, class Step>
struct UpdateKernel {
  using W = Wide<T>;
  T* values;
  const T* gradients;
  W* masters;
  KernelNumber<D> factor;
  Step step;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto scale = static_cast<W>(factor.get());
    if (!std::same_as<D, Cpu> && scale < 0) return;
    W value = widen(values[i]);
    if constexpr (Narrow<T>) value = widen(convert<T>(masters[i])) == value ? masters[i] : value;
    value = step(i, value, scale * widen(gradients[i]));
    if constexpr (Narrow<T>) masters[i] = value;
    values[i] = convert<T>(value);
  }
};

inline constexpr std::int64_t streamed_block = 1 << 12;

/// A job on `Cpu` as blocks that are compiled for the machine's registers.
template <class Kernel>
struct StreamedBlocks {
  Job<Kernel> job;

  void operator()(std::int64_t block) const {
    const std::int64_t first = block * streamed_block;
    run_streaming<StreamedBlocks>(Range{first, std::min(first + streamed_block, job.count)}, job.kernel);
  }

  /// With `always_inline`, g++ would leave the loop outside, in baseline code.
  template <int Bytes>
  [[gnu::flatten]] static void run(Range range, const Kernel& kernel) {
    for_each_in(range, kernel);
  }
};

template <class Kernel>
Job<StreamedBlocks<Kernel>> in_streamed_blocks(const Job<Kernel>& job) {
  return {ceil_div(job.count, streamed_block), {job}};
}

/// Updates shard `i`, whose arithmetic is in `W`, by the step that `make_step(W{}, i)` gives. `Streamed` is for a step
/// on `Cpu` with so much arithmetic that baseline registers would not keep up with memory.
template <class D, bool Streamed = false, class State, class MakeStep>
void run_updates(const ParameterShards<State>& shards, const MakeStep& make_step) {
  const KernelNumber<D> factor(shards.factor);
  const bool known_to_skip = std::same_as<D, Cpu> && factor.get() < 0;
  const auto job_of = [&]<class T>(T, std::size_t i) {
    using W = Wide<T>;
    return Job<UpdateKernel<D, T, decltype(make_step(W{}, i))>>{
        known_to_skip ? 0 : shards.values[i]->count(),
        {static_cast<T*>(shards.values[i]->data()), static_cast<const T*>(shards.gradients[i]->data()),
         Narrow<T> ? static_cast<W*>(shards.masters[i]->data()) : nullptr, factor, make_step(W{}, i)}};
  };
  if constexpr (Streamed) {
    run_by_dtype<D>(
        shards.values, [&](auto dtype, std::size_t i) { return in_streamed_blocks(job_of(dtype, i)); }, streamed_block);
  } else {
    run_by_dtype<D>(shards.values, job_of);
  }
}

}  // namespace tessera::detail
