#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tessera/array/array.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/kernel_value.hpp>
#include <tessera/device/loops/wide_pack.hpp>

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

/// A call takes `F::width` elements: by `kernel.on_pack(pack)` where they are whole and aligned, or else one by one.
template <class F>
struct InPacks {
  static constexpr std::int64_t width = F::width;
  F kernel;
  std::int64_t count;
  std::int64_t packs;  ///< That are whole and aligned.

  TESSERA_HOST_DEVICE void operator()(std::int64_t pack) const {
    if (pack < packs) return kernel.on_pack(pack);
    TESSERA_ROLLED
    for (std::int64_t i = pack * width; i < (pack + 1) * width && i < count; ++i) kernel(i);
  }
};

/// The job of calling `kernel` for each element of some dense arrays. A GPU takes them 16 bytes at a time.
template <class D, class F>
auto dense_job(std::int64_t count, const F& kernel) {
  if constexpr (D::asynchronous) {
    constexpr std::int64_t width = F::width;
    return Job<InPacks<F>>{ceil_div(count, width), {kernel, count, kernel.is_aligned() ? count / width : 0}};
  } else {
    return Job<F>{count, kernel};
  }
}

template <class D, class T>
struct ScaleElements {
  static constexpr std::size_t width = 16 / sizeof(T);
  T* values;
  KernelValue<D, double> factor;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    if (D::asynchronous && factor.get() == 1) return;
    values[i] = convert<T>(widen(values[i]) * static_cast<Wide<T>>(factor.get()));
  }

  [[nodiscard]] bool is_aligned() const { return start_packs<width>(values); }

  TESSERA_HOST_DEVICE void on_pack(std::int64_t pack) const {
    if (factor.get() == 1) return;
    const auto scale = static_cast<Wide<T>>(factor.get());
    WidePack<T, width> own = load_pack<width>(values, pack);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < width; ++lane) own.lanes[lane] = convert<T>(widen(own.lanes[lane]) * scale);
    own.store(values + pack * std::int64_t{width});
  }
};

/// Multiplies floating-point arrays in place by a `factor` in the device's memory.
template <class D>
void scale_arrays(std::span<const Array* const> arrays, const double* factor) {
  if (!D::asynchronous && *factor == 1) return;
  run_by_dtype<D>(arrays, [&]<class T>(T, std::size_t i) {
    return dense_job<D>(arrays[i]->count(),
                        ScaleElements<D, T>{static_cast<T*>(arrays[i]->data()), KernelValue<D, double>(factor)});
  });
}

}  // namespace tessera::detail
