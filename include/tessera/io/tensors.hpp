#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/core/error.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

struct NamedVariable {
  std::string name;
  VariablePtr variable;
};

template <class D>
void list_tensors(std::vector<NamedVariable>& list, const std::string& prefix, const NamedTensor<D>& tensor) {
  const char* dot = prefix.empty() || tensor.name().empty() ? "" : ".";
  list.push_back({prefix + dot + tensor.name(), variable_of(tensor)});
}

template <AnyTensor X>
void list_tensors(std::vector<NamedVariable>& list, const std::string& prefix, const X& tensor) {
  list_tensors(list, prefix, NamedTensor<typename X::Device>(tensor));
}

template <class D>
void list_tensors(std::vector<NamedVariable>& list, const std::string& prefix, const Parameters<D>& tensors) {
  for (const NamedTensor<D>& each : tensors) list_tensors(list, prefix, each);
}

template <class D>
void list_tensors(std::vector<NamedVariable>& list, const std::string& prefix, const nn::Module<D>& module) {
  for (const NamedTensor<D>& each : module.tensors()) list_tensors(list, prefix, each);
}

/// A tensor, a module, or `Parameters`.
template <class Holder>
concept HoldsTensors =
    requires(std::vector<NamedVariable>& list, const Holder& holder) { list_tensors(list, "", holder); };

/// Each must have a name of its own, and belong to the calling rank.
inline void check_listed(const std::vector<NamedVariable>& list) {
  std::set<std::string_view> names{metadata_key};
  for (const auto& [name, variable] : list) {
    require(!name.empty(), "a tensor has no name. Give it one, as in {{\"weight\", weight}}");
    require(names.insert(name).second, "the name \"", name, "\" is taken. Give each tensor its own");
    if (const auto& mesh = variable->array->distribution().mesh) communicator_of(*mesh, name);
  }
}

}  // namespace detail

namespace io {

/// What `save` and `load` take: a module, `Parameters`, or tensors and modules with names, as in
/// `{{"encoder", encoder}, {"scale", scale}}`. They may differ in device, dtype, format, SBP and placement.
class Tensors {
 public:
  /// One `{"name", holder}`.
  class Item {
   public:
    /// `holder` is a tensor, a module or `Parameters`.
    template <detail::HoldsTensors Holder>
    Item(const std::string& name, const Holder& holder) {
      detail::list_tensors(list_, name, holder);
    }

   private:
    friend Tensors;
    std::vector<detail::NamedVariable> list_;
  };

  Tensors() = default;
  /// As `add` for each.
  Tensors(std::initializer_list<Item> items) {
    for (const Item& item : items) list_.insert(list_.end(), item.list_.begin(), item.list_.end());
  }
  /// A module or `Parameters`, under their own names.
  template <detail::HoldsTensors Holder>
  Tensors(const Holder& holder) {
    add("", holder);
  }

  /// A tensor as `name`, or a module's tensors as "name.weight" and so on.
  template <detail::HoldsTensors Holder>
  void add(const std::string& name, const Holder& holder) {
    detail::list_tensors(list_, name, holder);
  }

  /// \cond
  friend const std::vector<detail::NamedVariable>& list_of(const Tensors& tensors) { return tensors.list_; }
  /// \endcond

 private:
  std::vector<detail::NamedVariable> list_;
};

}  // namespace io
}  // namespace tessera
