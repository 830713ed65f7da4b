#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <type_traits>

#include <tessera/nn/module.hpp>

namespace tessera {
namespace detail {

/// Gives `copy`, a copy of `original`, tensors of its own.
template <class D>
void unshare_tensors(const nn::Module<D>& original, const nn::Module<D>& copy) {
  std::set<const VariablePtr*> handles;
  std::set<const Variable*> variables;
  for_each_handle(original, [&](const std::string& /*name*/, const VariablePtr& handle) {
    handles.insert(&handle);
    variables.insert(handle.get());
  });
  std::map<const Variable*, VariablePtr> clones;
  std::map<const Storage*, std::shared_ptr<Storage>> memories;
  for_each_handle(copy, [&](const std::string& /*name*/, const VariablePtr& handle) {
    if (handles.contains(&handle) || !variables.contains(handle.get())) return;
    VariablePtr& clone = clones[handle.get()];
    if (!clone) {
      const Array& array = *handle->array;
      array.storage->check_set("deep_copy");
      std::shared_ptr<Storage>& memory = memories[array.storage.get()];
      if (!memory) memory = lazy_copy(array, array.layout)->storage;
      clone = make_variable(make_array(array.layout, memory));
      if (handle->node || handle->frozen) set_requires_grad(*clone, !handle->frozen);
      clone->differs_by_rank = handle->differs_by_rank;
    }
    const_cast<VariablePtr&>(handle) = clone;  // `describe` is const, but the copy is not.
  });
  for_each_handle(copy, [&](const std::string& name, const VariablePtr& handle) {
    require(!variables.contains(handle.get()), "deep_copy: a copy of this module still shares \"", name,
            "\" with it. Hold layers and tensors by value, or copy them in the module's copy constructor");
  });
}

}  // namespace detail

namespace nn {

/// A copy of a module with parameters and buffers of its own, where a plain copy shares them. Tied tensors stay tied
/// and frozen ones frozen; gradients are not copied.
template <class Model>
  requires requires(const Model& model) { model.parameters(); }
[[nodiscard]] Model deep_copy(const Model& model) {
  static_assert(
      std::is_copy_constructible_v<Model>,
      "deep_copy needs a module that can be copied. Hold its layers by value, or give it a copy constructor.");
  Model copy(model);
  detail::unshare_tensors(model, copy);
  return copy;
}

}  // namespace nn
}  // namespace tessera
