#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <tessera/autograd/variable.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/parallel/zero3/prefetch.hpp>

namespace tessera::detail {

/// The start of a parameter's name that names its block: the innermost element of a list that has layers of its own,
/// as "blocks.3" in "blocks.3.mlp.0.weight", or else the parameter's layer.
constexpr std::string_view block_name(std::string_view name) {
  const std::size_t layer = name.rfind('.');
  if (layer == std::string_view::npos) return name;
  std::size_t end = layer;
  for (std::size_t begin = 0, dot = name.find('.'); dot < layer; dot = name.find('.', begin = dot + 1))
    if (name.find_first_not_of("0123456789", begin) == dot) end = dot;
  return name.substr(0, end);
}

/// Sorts the split parameters that it is given into blocks, in the order of each block's first.
template <class = OnDemand>
class WeightPlan {
 public:
  void add(const std::string& name, Variable& parameter) {
    const Distribution& where = parameter.array->distribution();
    if (!where.has_self() || axes_splitting(where.sbp, ~AxisSet{0}) == 0 || where.mesh->size() == 1) return;
    OnMesh* on = meshes_.begin();
    while (on != meshes_.end() && on->mesh != where.mesh) ++on;
    if (on == meshes_.end()) on = &meshes_.push_back({where.mesh, std::make_shared<WeightPrefetcher<>>()});
    const std::string key = text(on->names[name]++, " ", block_name(name));  // Two models may have the same names.
    WeightPrefetcher<>::add(on->prefetcher, on->blocks.try_emplace(key, on->blocks.size()).first->second, parameter);
  }

 private:
  struct OnMesh {
    MeshPtr mesh;
    std::shared_ptr<WeightPrefetcher<>> prefetcher;
    std::map<std::string, std::size_t> names{};   ///< How often each has come.
    std::map<std::string, std::size_t> blocks{};  ///< Their indices.
  };

  List<OnMesh> meshes_;
};

}  // namespace tessera::detail
