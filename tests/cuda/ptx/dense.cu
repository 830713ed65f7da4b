// The kernels whose accesses check.py reads. They are only compiled.

#include <cstdint>

#include <tessera/device/cuda/attention.hpp>
#include <tessera/device/cuda/batch_norm.hpp>
#include <tessera/device/cuda/pooling.hpp>
#include <tessera/device/cuda/row_norm.hpp>
#include <tessera/device/cuda/selection.hpp>
#include <tessera/device/cuda/softmax.hpp>
#include <tessera/ops/detail/cross_entropy_kernels.hpp>
#include <tessera/ops/softmax.hpp>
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
  Cuda::reduce<ReduceOp::sum>(shape, Identity{}, out, 1, in);

  RowNorm<Cuda>::forward<T>({}, x, 0, x);
  RowNorm<Cuda>::backward<T>({}, x, x, x, x);
  SoftmaxRows<Cuda>::forward<SoftmaxKernels<false>>(1, 1, x, x);
  SoftmaxRows<Cuda>::backward<SoftmaxKernels<false>>(1, 1, x, x, x);
  SoftmaxRows<Cuda>::measure(1, 1, x, table, table, Nothing{});
  SoftmaxRows<Cuda>::loss_gradient(1, 1, SampleSlopes<T, float>{}, x, x);
  SelectedRows<Cuda>::pick(x, {}, 1, nullptr, 1, x);
  SelectedRows<Cuda>::sum(x, nullptr, nullptr, 1, 1, x);

  launch_blocks({}, AttendForward<T>{});
  launch_blocks({}, AttendQueryGradient<T>{});
  launch_blocks({}, AttendKeyGradient<T>{});
  launch_blocks({}, AttendBiasGradient<T>{});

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
