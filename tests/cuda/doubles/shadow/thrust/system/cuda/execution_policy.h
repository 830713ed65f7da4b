#pragma once

// Stands in front of Thrust's header of this name, which only nvcc compiles. Its `thrust::cuda::par_nosync` is a policy
// of Thrust's host system whose `for_each` is a kernel on a stream of the runtime double.

#include <thrust/detail/config.h>
#include <thrust/detail/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/system/system_error.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <typeinfo>

#include <cuda/doubles/runtime.hpp>

namespace doubles {

struct StreamPolicy : thrust::execution_policy<StreamPolicy> {
  cudaStream_t stream = nullptr;

  /// `for_each` takes no temporary memory.
  template <class Allocator>
  StreamPolicy operator()(Allocator&&) const {
    return *this;
  }

  StreamPolicy on(cudaStream_t other) const { return {{}, other}; }
};

template <class Iterator, class F>
struct ForEach {
  Iterator first;
  F kernel;

  static void run(const void* self, std::int64_t thread) {
    const auto& arguments = *static_cast<const ForEach*>(self);
    arguments.kernel(arguments.first[thread]);
  }
};

template <class Iterator, class Size, class F>
Iterator for_each_n(StreamPolicy& policy, Iterator first, Size count, const F& kernel) {
  static_assert(std::is_trivially_copyable_v<F> && sizeof(F) <= 4096, "A kernel's arguments are 4 KiB of plain bytes.");
  static_assert(alignof(F) <= alignof(std::max_align_t));
  if (count <= 0) return first;
  ForEach<Iterator, F> arguments{first, kernel};
  clear_padding(arguments);
  const cudaError_t status = launch(policy.stream, typeid(F), &arguments, sizeof(arguments), count, arguments.run);
  if (status != cudaSuccess) throw thrust::system_error(status, thrust::generic_category());
  return first + count;
}

template <class Iterator, class F>
Iterator for_each(StreamPolicy& policy, Iterator first, Iterator last, F kernel) {
  return doubles::for_each_n(policy, first, last - first, kernel);
}

}  // namespace doubles

THRUST_NAMESPACE_BEGIN
namespace cuda {
inline constexpr doubles::StreamPolicy par_nosync{};
}
THRUST_NAMESPACE_END
