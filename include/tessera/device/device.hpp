#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string_view>

#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera {
namespace kit {

/// The kernel that passes its input on, as for a plain sum.
struct Identity {
  /// `value`.
  template <class T>
  TESSERA_HOST_DEVICE constexpr T operator()(T value) const {
    return value;
  }
};

/// The kernel without inputs that fills its output.
template <class T>
struct Constant {
  T value;  ///< Of every element.
  /// `value`.
  TESSERA_HOST_DEVICE constexpr T operator()() const { return value; }
};

}  // namespace kit

namespace detail {

/// The arguments of a `for_each`.
template <class F>
struct Job {
  std::int64_t count;
  F kernel;
};

}  // namespace detail

/// Where a tensor's elements live and its kernels run. A kernel is a namespace-scope functor, written once for all
/// devices; it gets 16-bit elements as `float`, and its result is converted to the output's type.
///
/// - `asynchronous`: whether kernels run beside the host, which then cannot read their results without waiting.
/// - `allocator()`: the calling rank's memory pool.
/// - `upload(shape, to, from)`, `download(shape, to, from)`: strided copies from and to host memory.
/// - `read_later(data, bytes, judge)`: calls `judge(copy)` on the host, without waiting for the device. An exception
///   from it comes out at once or from the next `synchronize()`, which `download` and the end of `launch` imply.
/// - `for_each(count, kernel, cost)`: `kernel(i)` for each i, in any order. A call touches about `cost` elements.
///   If there is another way, it does not loop over more than `longest_loop` of them.
/// - `for_each_of(jobs, cost)`: several independent `for_each`, together.
/// - `map(shape, kernel, out, in...)`: `out = kernel(in...)` for each element. `out` may be one of the inputs.
/// - `reduce<Op>(shape, kernel, out, outputs, in...)`: combines `kernel(in...)` along the axes where `out`, which is
///   dense with `outputs` elements, has stride 0. The order of the terms is the same in every run.
///
/// Kernels that are tuned for each device are specialisations, declared beside this header: `detail::Gemm<D>`,
/// `detail::Convolution<D>` and so on.
template <class D>
concept DevicePolicy =
    requires(const detail::Dims& shape, detail::View<float*> out, detail::View<const float*> in, std::int64_t count,
             kit::Identity kernel, const detail::List<detail::Job<kit::Identity>>& jobs, void (*judge)(const void*)) {
      { D::name } -> std::convertible_to<std::string_view>;
      { D::asynchronous } -> std::convertible_to<bool>;
      { D::allocator() } -> std::same_as<std::shared_ptr<detail::Allocator>>;
      D::upload(shape, out, in);
      D::download(shape, out, in);
      D::read_later(in.first, sizeof(float), judge);
      D::synchronize();
      { D::longest_loop } -> std::convertible_to<std::int64_t>;
      D::for_each(count, kernel, count);
      D::for_each_of(jobs, count);
      D::map(shape, kernel, out, in);
      D::template reduce<ReduceOp::sum>(shape, kernel, out, count, in);
    };

}  // namespace tessera
