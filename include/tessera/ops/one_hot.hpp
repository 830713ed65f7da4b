#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/indexing.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class T>
struct MarkClass {
  const std::int64_t* labels;
  std::int64_t classes;
  T* y;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    if (labels[i] >= 0 && labels[i] < classes) y[i * classes + labels[i]] = convert<T>(1);
  }
};

template <class D, class T, int N>
struct OneHot {
  static constexpr std::string_view name = "one_hot";
  std::int64_t classes;

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({N}); }

  [[nodiscard]] Shape<N + 1> shape(Dims labels) const {
    require(classes > 0, "one_hot: the number of classes is ", classes, ". Give 1 or more");
    labels.push_back(classes);
    return labels.as_shape<N + 1>();
  }

  void forward(const OpContext& /*context*/, Shard<D, T, Contiguous<N + 1>>& y,
               const Shard<D, std::int64_t, Contiguous<N>>& labels) const {
    check_indices(name, labels, N, y.global_shape());
    zero(y);
    D::for_each(labels.size(), MarkClass<T>{labels.data(), classes, y.data()});
  }
};

}  // namespace detail

/// Adds a last axis of `classes` to the `int64_t` `labels`, with 1 at each label and 0 elsewhere. Name another dtype
/// than PyTorch's as in `one_hot<float>(labels, 10)`.
template <DtypePolicy T = std::int64_t, AnyTensor X>
OpResult<detail::OneHot<typename X::Device, T, X::axes>, X> one_hot(const X& labels, std::int64_t classes) {
  return apply(detail::OneHot<typename X::Device, T, X::axes>{classes}, labels);
}

}  // namespace tessera
