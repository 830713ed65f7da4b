#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/array/jobs.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/loops/wide_pack.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/parallel/reduce_gradients.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera {
namespace detail {

template <class D>
using DeviceDouble = Shard<D, double, Contiguous<0>>;

/// A number that the device may still be working on. Only converting it to `double` waits.
template <class D>
class PendingNumber {
 public:
  explicit PendingNumber(const DeviceDouble<D>& number) : array_(array_ptr_of(number)) {}
  operator double() const {
    refuse_in_captured_step("clip_grad_norm_'s result");
    return download_shard<D, double>(*array_)[0];
  }

 private:
  ArrayPtr array_;
};

/// A call sums one column of a square tile of packs: a GPU's neighbouring threads read neighbours, 16 bytes each, and a
/// CPU stays in its cache.
template <class D, class T>
struct SumSquares {
  static constexpr std::int64_t side = 32;
  static constexpr std::int64_t lanes = D::asynchronous ? 16 / sizeof(T) : 1;
  const T* values;
  std::int64_t count;
  double* sums;

  static std::int64_t calls(std::int64_t count) { return ceil_div(count, side * side * lanes) * side; }

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t first = (call / side * side * side + call % side) * lanes;
    const std::int64_t end = first + side * side * lanes < count ? first + side * side * lanes : count;
    const std::int64_t packed = lanes == 1 || start_packs<lanes>(values) ? end - (lanes - 1) : 0;
    double sum = 0;
    std::int64_t i = first;
    for (; i < packed; i += side * lanes) {
      const auto pack = WidePack<T, lanes>::load(values + i);
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < lanes; ++lane) sum += square(pack.lanes[lane]);
    }
    TESSERA_ROLLED
    for (; i < end; i += (i + 1) % lanes != 0 ? 1 : (side - 1) * lanes + 1) sum += square(values[i]);
    sums[call] = sum;
  }

  TESSERA_HOST_DEVICE static double square(T value) {
    const double wide = widen(value);
    return wide * wide;
  }
};

struct NormOf {
  TESSERA_HOST_DEVICE double operator()(double squares) const { return std::sqrt(squares); }
};

struct ClippingFactor {
  double max_norm;
  TESSERA_HOST_DEVICE double operator()(double norm) const {
    const double factor = max_norm / (norm + 1e-6);
    return factor >= 1 ? 1 : factor;
  }
};

template <class D>
void sum_squares(const List<const Array*>& arrays, DeviceDouble<D>& total) {
  const auto calls_for = [](const Array& array) {
    std::int64_t calls = 0;
    for_each_float_dtype([&]<class T>(T) {
      if (array.elements().dtype == dtype_id<T>) calls = SumSquares<D, T>::calls(array.count());
    });
    return calls;
  };
  std::int64_t calls = 0;
  for (const Array* array : arrays) calls += calls_for(*array);
  auto sums = Shard<D, double, Contiguous<1>>::empty({calls});
  std::int64_t used = 0;
  const auto job = [&]<class T>(T, std::size_t i) {
    const Array& array = *arrays[i];
    double* own = sums.data() + std::exchange(used, used + calls_for(array));
    return Job<SumSquares<D, T>>{calls_for(array), {static_cast<const T*>(array.data()), array.count(), own}};
  };
  run_by_dtype<D>(arrays, job, SumSquares<D, float>::side);
  reduce_elements<ReduceOp::sum>(Identity{}, total, sums);
}

/// The norm of reduced gradients, in which each element counts once, however many ranks hold it. They may be
/// `scattered` more finely than their parameters.
template <class D>
DeviceDouble<D> norm_of_reduced(const List<const Variable*>& trainable, bool scattered) {
  std::size_t locals = 0;
  for (const Variable* parameter : trainable) locals += parameter->array->distribution().mesh ? 0 : 1;
  require(locals == 0 || locals == trainable.size(),
          "grad_norm: Local parameters have a norm for each rank, and global ones one for all. Pass them apart");

  Communicator* communicator = current<Communicator>();
  bool spread = false;  // Whether some rank lacks some of a global parameter.
  for (const Variable* parameter : trainable) {
    const Distribution& where = parameter->array->distribution();
    spread =
        spread || (where.mesh && (scattered || !is_whole(where.sbp) || where.mesh->size() < communicator->ranks()));
  }
  List<const Array*> counted;
  for (const Variable* parameter : trainable) {
    const Array* gradient = gradient_here(*parameter);
    if (gradient == nullptr) continue;
    const Distribution& where = gradient->distribution();
    if (!spread || where.mesh->is_first_along(broadcast_axes(where.sbp))) counted.push_back(gradient);
  }
  auto norm = DeviceDouble<D>::empty({});
  sum_squares<D>(counted, norm);
  if (spread) {
    const Segment whole{norm.data(), norm.data(), 1};
    communicator->all_reduce(communicator->world()->group(),
                             {Collective::all_reduce, "grad_norm", &elements_of<D, double>}, {&whole, 1});
  }
  map_elements(NormOf{}, norm, norm);
  return norm;
}

template <class D>
DeviceDouble<D> norm_of_gradients(const Parameters<D>& parameters) {
  List<const Variable*> trainable;
  collect_trainable(parameters, trainable);
  reduce_gradients(trainable);
  return norm_of_reduced<D>(trainable, false);
}

}  // namespace detail

namespace optim {

/// The 2-norm of all the gradients together. Every rank calls it. It reduces the gradients, and the step that follows
/// does not reduce them again.
template <DevicePolicy D>
double grad_norm(const Parameters<D>& parameters) {
  detail::refuse_in_captured_step("grad_norm");
  return detail::PendingNumber<D>(detail::norm_of_gradients(parameters));
}

/// Scales the gradients so that their `grad_norm` is at most `max_norm`, and returns the norm from before. On a GPU
/// the result converts to `double`, and only that makes the host wait.
template <DevicePolicy D>
std::conditional_t<D::asynchronous, detail::PendingNumber<D>, double> clip_grad_norm_(const Parameters<D>& parameters,
                                                                                      double max_norm) {
  require(max_norm >= 0, "clip_grad_norm_: max_norm is ", max_norm, ". Give 0 or more");
  const detail::DeviceDouble<D> norm = detail::norm_of_gradients(parameters);
  auto factor = detail::DeviceDouble<D>::empty({});
  map_elements(detail::ClippingFactor{max_norm}, factor, norm);
  detail::List<const detail::Array*> gradients;
  for (const NamedTensor<D>& each : parameters)
    if (const detail::Array* gradient = detail::gradient_here(*variable_of(each))) gradients.push_back(gradient);
  detail::scale_arrays<D>(gradients, factor.data());
  if constexpr (D::asynchronous) {
    return detail::PendingNumber<D>(norm);
  } else {
    return *norm.data();
  }
}

}  // namespace optim
}  // namespace tessera
