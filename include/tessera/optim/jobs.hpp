#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tessera/core/dtype.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/device.hpp>
#include <tessera/tensor/array.hpp>

namespace tessera::detail {

/// Runs the `Job` that `make_job(T{}, i)` gives for each of `arrays`, whose floating-point dtype is `T`. On a GPU the
/// arrays of one dtype are a bucket, which takes one launch.
template <class D, class MakeJob>
void run_by_dtype(std::span<const Array* const> arrays, const MakeJob& make_job, std::int64_t cost = 1) {
  const auto run = [&]<class T>(T dtype) {
    List<decltype(make_job(dtype, 0))> jobs;
    for (std::size_t i = 0; i < arrays.size(); ++i)
      if (arrays[i]->elements().dtype == dtype_name<T>()) jobs.push_back(make_job(dtype, i));
    D::for_each_of(jobs, cost);
  };
  run(float{});
  run(double{});
  run(Half{});
  run(BFloat16{});
}

}  // namespace tessera::detail
