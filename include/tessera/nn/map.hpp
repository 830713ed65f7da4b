#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/array/jobs.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/ops/cast.hpp>
#include <tessera/tensor/to_global.hpp>

// Work on a module's tensors that needs no knowledge of their types.

namespace tessera {
namespace detail {

template <class Kernel, class T, std::size_t... Other>
struct MapValues {
  Kernel kernel;
  T* values;
  std::array<const T*, sizeof...(Other)> others;
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    values[i] = convert<T>(kernel(widen(values[i]), widen(others[Other][i])...));
  }
};

template <class D, class Kernel, std::size_t... Other>
void map_values(const Kernel& kernel, const Parameters<D>& tensors,
                const std::array<const Parameters<D>*, sizeof...(Other)>& others, std::index_sequence<Other...>) {
  List<const Array*> targets;
  List<std::array<ArrayPtr, sizeof...(Other)>> sources;
  for (const Parameters<D>* list : others)
    require(list->size() == tensors.size(), "map_: the lists have ", tensors.size(), " and ", list->size(),
            " tensors. Take them from modules of one architecture");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Variable& target = *variable_of(tensors.begin()[i]);
    const Array& array = *target.array;
    if (!is_floating(array.elements().dtype)) continue;
    target.note_read("map_");
    [[maybe_unused]] const auto aligned = [&](const NamedTensor<D>& other) {
      const ArrayPtr& given = variable_of(other)->array;
      variable_of(other)->note_read("map_");
      require(given->shape() == array.shape() && given->elements().dtype == array.elements().dtype &&
                  !given->distribution().mesh == !array.distribution().mesh,
              "map_: \"", tensors.begin()[i].name(), "\" is ", array.elements().dtype, " ", array.shape(), " ",
              array.distribution().sbp, " but \"", other.name(), "\" is ", given->elements().dtype, " ", given->shape(),
              " ", given->distribution().sbp, ". Take the lists from modules of one architecture and dtype");
      return convert_array(given, array.layout, "map_");
    };
    sources.push_back({aligned(others[Other]->begin()[i])...});
    targets.push_back(&array);
  }
  for (const Array* array : targets) array->mark_written();
  run_by_dtype<D>(targets, [&]<class T>(T, std::size_t i) {
    return Job<MapValues<Kernel, T, Other...>>{
        targets[i]->count(),
        {kernel, static_cast<T*>(targets[i]->data()), {static_cast<const T*>(sources[i][Other]->data())...}}};
  });
}

/// The whole of a tensor as one axis, in logical order, on each rank of its placement.
template <class = OnDemand>
VariablePtr flat_replica(const VariablePtr& variable) {
  static constexpr auto row_major = []<int... N>(std::integer_sequence<int, N...>) {
    return std::array{&order_of<Contiguous<N>>...};
  }(std::make_integer_sequence<int, max_axes + 1>());
  const Layout& from = variable->array->layout;
  const Distribution& where = from.distribution;
  const MeshSbp whole{{}, where.sbp.mesh_axes};
  const Layout dense{from.elements, row_major[static_cast<std::size_t>(where.shape.size())], where.with_sbp(whole)};
  const VariablePtr gathered = convert_variable(variable, dense, "flat_copy");
  const Layout flat{from.elements, row_major[1], {{where.shape.product()}, where.mesh, whole}};
  return record_unary("flat_copy", lazy_copy(*gathered->array, flat), *gathered,
                      [back = dense.gradient()](const ArrayPtr& gradient) { return lazy_copy(*gradient, back); });
}

}  // namespace detail

namespace nn {

/// `value = kernel(value, other...)` for each element of each floating-point tensor, in place and outside autograd.
/// `others` are lists of tensors with the same shapes and dtypes, in the same order, such as another model's. The
/// kernel is a functor that takes `float` and `double`, and every rank calls this with the same one.
///
///     nn::map_([](auto mean, auto now) { return 0.99 * mean + 0.01 * now; }, average.parameters(),
///     model.parameters());
template <class Kernel, DevicePolicy D, std::same_as<Parameters<D>>... Others>
  requires std::invocable<const Kernel&, float, std::conditional_t<true, float, Others>...>
void map_(const Kernel& kernel, const Parameters<D>& tensors, const Others&... others) {
  detail::map_values<D>(kernel, tensors, {&others...}, std::index_sequence_for<Others...>());
}

/// The elements of a floating-point tensor of any type, in logical order, as a vector of type `X` on the tensor's
/// placement. Gradients flow through it, so any op can compute a statistic or a penalty from it. Every rank calls it.
template <AnyTensor X>
  requires(X::axes == 1 && FloatDtype<typename X::Dtype>)
[[nodiscard]] X flat_copy(const NamedTensor<typename X::Device>& tensor) {
  const detail::Array& array = *variable_of(tensor)->array;
  constexpr MeshSbp whole{{}, detail::sbp_of<X>.mesh_axes};
  require(is_floating(array.elements().dtype) && array.distribution().sbp.mesh_axes == whole.mesh_axes, "flat_copy: \"",
          tensor.name(), "\" is ", array.elements().dtype, " ", array.distribution().sbp,
          ", which does not convert to ", detail::sbp_of<X>,
          ". Give a floating-point tensor, and an SBP with as many mesh axes");
  const detail::VariablePtr flat = detail::flat_replica(variable_of(tensor));
  detail::VariablePtr converted;
  detail::for_each_float_dtype([&]<class T>(T) {
    using Flat = Tensor<typename X::Device, T, Contiguous<1>, detail::PolicyOf<detail::encode(whole)>>;
    if (array.elements().dtype == detail::dtype_id<T>) converted = variable_of(cast<typename X::Dtype>(Flat(flat)));
  });
  return X(detail::convert_variable(converted, converted->array->layout.with_sbp(detail::sbp_of<X>), "flat_copy"));
}

}  // namespace nn
}  // namespace tessera
