#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tessera/array/array.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/kernel_value.hpp>

namespace tessera::detail {

/// Runs the `Job` that `make_job(T{}, i)` gives for each of `arrays`, whose floating-point dtype is `T`. On a GPU the
/// arrays of one dtype are a bucket, which takes one launch. `cost` is as for the device's `for_each_of`.
template <class D, class MakeJob, class... Cost>
void run_by_dtype(std::span<const Array* const> arrays, const MakeJob& make_job, Cost... cost) {
  for_each_float_dtype([&]<class T>(T dtype) {
    List<decltype(make_job(dtype, 0))> jobs;
    for (std::size_t i = 0; i < arrays.size(); ++i)
      if (arrays[i]->elements().dtype == dtype_id<T>) jobs.push_back(make_job(dtype, i));
    D::for_each_of(jobs, cost...);
  });
}

template <class D, class T>
struct ScaleElements {
  T* values;
  KernelValue<D, double> factor;
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    if (D::asynchronous && factor.get() == 1) return;
    values[i] = convert<T>(widen(values[i]) * static_cast<Wide<T>>(factor.get()));
  }
};

/// Multiplies floating-point arrays in place by a `factor` in the device's memory.
template <class D>
void scale_arrays(std::span<const Array* const> arrays, const double* factor) {
  if (!D::asynchronous && *factor == 1) return;
  run_by_dtype<D>(arrays, [&]<class T>(T, std::size_t i) {
    return Job<ScaleElements<D, T>>{arrays[i]->count(),
                                    {static_cast<T*>(arrays[i]->data()), KernelValue<D, double>(factor)}};
  });
}

}  // namespace tessera::detail
