// The kernels whose accesses check.py reads. They are only compiled.

#include <cstdint>

#include <tessera/device/cuda/batch_norm.hpp>
#include <tessera/device/cuda/pooling.hpp>
#include <tessera/optim/adam.hpp>

namespace tessera::detail {

struct Nothing {
  TESSERA_HOST_DEVICE void operator()(std::int64_t /*channel*/) const {}
};

/// Its packs have the most lanes, and its tables and masters are twice as wide.
using T = BFloat16;

void launch_dense_kernels(T* x, float* table, double* sums, const ChannelShape& channels, const PoolingShape& windows,
                          const Dims& shape) {
  const View<T*> out{x, shape};
  const View<const T*> in{x, shape};
  Cuda::map(shape, Combine<ReduceOp::sum, float>{}, out, in, in);
  Cuda::map(shape, Identity{}, out, in);

  BatchNorm<Cuda>::moments<T>(channels, x, sums, sums, Nothing{});
  BatchNorm<Cuda>::normalize<T>(channels, x, {}, x, true, x, nullptr, nullptr);
  BatchNorm<Cuda>::gradient_sums<T>(channels, {}, x, table, sums, sums, Nothing{});
  BatchNorm<Cuda>::input_gradient<T>(channels, {}, x, table, {}, x, x);
  Pooling<Cuda>::max_forward<T>(windows, x, x, nullptr);
  Pooling<Cuda>::max_backward<T>(windows, x, nullptr, x);

  Cuda::for_each_of(List<Job<InPacks<UpdateKernel<Cuda, T, AdamRule<Cuda, true>, 0, 1>>>>{});
  Cuda::for_each_of(List<Job<InPacks<ScaleElements<Cuda, T>>>>{});
  Cuda::for_each_of(List<Job<SumSquares<Cuda, T>>>{});
}

}  // namespace tessera::detail
