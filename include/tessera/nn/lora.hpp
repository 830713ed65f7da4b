#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/nn/lora_linear.hpp>
#include <tessera/nn/module.hpp>

// LoRA on all the `LoraLinear` layers of a model. Every rank makes these calls.

namespace tessera {
namespace detail {

struct AdaptableLayer {
  std::string name;
  Adaptable* layer;

  /// As PEFT matches its `target_modules`: the whole name, or its last parts.
  [[nodiscard]] bool is_named(std::string_view target) const {
    return name.ends_with(target) && (name.size() == target.size() || name[name.size() - target.size() - 1] == '.');
  }
};

/// They are not `const`, since `describe` gives no other kind: pass a model that is not, to change them.
template <class D>
List<AdaptableLayer> adaptable_layers(const nn::Module<D>& model) {
  List<AdaptableLayer> layers;
  for_each_module(model, [&](const std::string& prefix, const nn::Module<D>& module) {
    if (const auto* layer = dynamic_cast<const Adaptable*>(&module))
      layers.push_back({prefix.substr(0, prefix.size() - 1), const_cast<Adaptable*>(layer)});
  });
  return layers;
}

template <class D>
bool is_lora_factor(const NamedTensor<D>& tensor) {
  return tensor.name().ends_with("lora_A.weight") || tensor.name().ends_with("lora_B.weight");
}

template <class D>
void freeze_all_but_adapters(const nn::Module<D>& model) {
  model.parameters().filter([](const NamedTensor<D>& each) { return !is_lora_factor(each); }).set_requires_grad(false);
}

}  // namespace detail

namespace nn {

/// The factors of a model's adapters: what an optimizer trains, and all that a checkpoint needs of the model.
template <DevicePolicy D>
Parameters<D> lora_parameters(const Module<D>& model) {
  return model.parameters().filter(detail::is_lora_factor<D>);
}

/// Gives an adapter to each `LoraLinear` whose name ends in one of `targets`, such as "q_proj", or to all if there are
/// no targets. It freezes all other parameters, and returns `lora_parameters(model)`.
template <DevicePolicy D>
Parameters<D> add_lora(Module<D>& model, const LoraOptions& options = {},
                       const std::vector<std::string>& targets = {}) {
  constexpr const char* remedy = ". Declare the layers that are to learn as nn::LoraLinear";
  const detail::List<detail::AdaptableLayer> layers = detail::adaptable_layers(model);
  require(!layers.empty(), "add_lora: no layer of this model takes an adapter", remedy);
  for (const std::string& target : targets) {
    bool found = false;
    for (const detail::AdaptableLayer& each : layers) found = found || each.is_named(target);
    require(found, "add_lora: no layer that takes an adapter is named \"", target, "\". The first that does is \"",
            layers[0].name, "\"", remedy);
  }
  detail::List<detail::Adaptable*> chosen;
  for (const detail::AdaptableLayer& each : layers) {
    bool wanted = targets.empty();
    for (const std::string& target : targets) wanted = wanted || each.is_named(target);
    if (!wanted) continue;
    require(!each.layer->adapter(), "add_lora: \"", each.name,
            "\" has an adapter already. Call merge_lora first, or name other targets");
    chosen.push_back(each.layer);
  }
  for (detail::Adaptable* layer : chosen)
    if (!layer->adapter()) layer->add_adapter(options);  // A layer may have two names.
  detail::freeze_all_but_adapters(model);
  return lora_parameters(model);
}

/// Adds each adapter's update to its weight, and removes the adapter. The weights stay frozen.
template <DevicePolicy D>
void merge_lora(Module<D>& model) {
  for (const detail::AdaptableLayer& each : detail::adaptable_layers(model)) each.layer->merge_adapter();
}

}  // namespace nn
}  // namespace tessera
