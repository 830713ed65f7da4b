#pragma once

#include <cmath>
#include <cstddef>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/optim/gradients.hpp>
#include <tessera/tensor/kernels.hpp>

namespace tessera {
namespace detail {

struct SquareInDouble {
  TESSERA_HOST_DEVICE double operator()(double x) const { return x * x; }
};

template <class D, class T>
Strided<D, T*> elements_in(const Array& array) {
  return {{array.count()}, {static_cast<T*>(array.data()), {1}}};
}

/// The sum of squares of reduced gradients, in which each element counts once, however many ranks hold it.
template <class D>
double squared_norm(const std::vector<const Variable*>& parameters) {
  Communicator* communicator = current<Communicator>();
  bool spread = false;  // Whether some rank lacks some of a global parameter.
  for (const Variable* parameter : parameters) {
    const Distribution& where = parameter->array->distribution();
    spread = spread || (where.mesh && (!is_whole(where.sbp) || where.mesh->size() < communicator->ranks()));
  }
  double total = 0;
  for (const Variable* parameter : parameters) {
    const Array* gradient = gradient_here(*parameter);
    const Distribution& where = parameter->array->distribution();
    if (gradient == nullptr || (spread && where.mesh && !where.mesh->is_first_along(broadcast_axes(where.sbp))))
      continue;
    with_float_dtype(*gradient, [&]<class T>(T) {
      total += reduce_to_host<ReduceOp::sum, double>(SquareInDouble{}, elements_in<D, T>(*gradient));
    });
  }
  if (!spread) return total;
  const Segment whole{&total, &total, 1};
  communicator->all_reduce(communicator->world()->group(),
                           {Collective::all_reduce, "grad_norm", &elements_of<Cpu, double>}, {&whole, 1});
  return total;
}

}  // namespace detail

namespace optim {

/// The 2-norm of all the gradients together. Every rank calls it. It reduces the gradients, and the step that follows
/// does not reduce them again.
template <DevicePolicy D>
double grad_norm(const Parameters<D>& parameters) {
  std::vector<const detail::Variable*> trainable;
  detail::collect_trainable(parameters, trainable);
  std::size_t locals = 0;
  for (const detail::Variable* parameter : trainable) locals += parameter->array->distribution().mesh ? 0 : 1;
  require(locals == 0 || locals == trainable.size(),
          "grad_norm: Local parameters have a norm for each rank, and global ones one for all. Pass them apart");
  detail::reduce_gradients(trainable);
  return std::sqrt(detail::squared_norm<D>(trainable));
}

/// Scales the gradients so that their `grad_norm` is at most `max_norm`, and returns the norm from before.
template <DevicePolicy D>
double clip_grad_norm_(const Parameters<D>& parameters, double max_norm) {
  require(max_norm >= 0, "clip_grad_norm_: max_norm is ", max_norm, ". Give 0 or more");
  const double norm = grad_norm(parameters);
  const detail::Scale scale{max_norm / (norm + 1e-6)};
  if (scale.factor >= 1) return norm;
  for (const NamedTensor<D>& each : parameters) {
    const detail::Array* gradient = detail::gradient_here(*variable_of(each));
    if (gradient == nullptr) continue;
    detail::with_float_dtype(*gradient, [&]<class T>(T) {
      const auto values = detail::elements_in<D, T>(*gradient);
      map_elements(scale, values, values);
    });
  }
  return norm;
}

}  // namespace optim
}  // namespace tessera
