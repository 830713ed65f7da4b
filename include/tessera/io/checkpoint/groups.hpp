#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/io/checkpoint/run_parts.hpp>
#include <tessera/io/load.hpp>
#include <tessera/io/safetensors/json.hpp>

// An optimizer's state and options follow their parameters through a checkpoint, in whatever order the groups come.

namespace tessera::detail {

inline constexpr std::string_view checkpoint_group_prefix = "tessera.parameters.";

/// What a checkpoint calls each of its tensors.
using NamesOfTensors = std::map<const Variable*, const std::vector<std::string>*>;

/// State is named after its parameter.
inline std::vector<std::string> state_names(const NamesOfTensors& names, const std::string& optimizer,
                                            const StateTensor& tensor) {
  std::vector<std::string> all;
  if (const auto found = names.find(tensor.parameter); found != names.end())
    for (const std::string& name : *found->second) all.push_back(text(optimizer, ".state.", name, ".", tensor.name));
  return all;
}

inline std::set<std::string> parameter_names(const NamesOfTensors& names, const RunGroup& group) {
  std::set<std::string> all;
  for (const StateTensor& tensor : group.tensors)
    if (const auto found = names.find(tensor.parameter); found != names.end())
      all.insert(found->second->begin(), found->second->end());
  return all;
}

inline void record_groups(const std::vector<RunGroup>& groups, const NamesOfTensors& names, io::Metadata& metadata) {
  for (const RunGroup& group : groups) {
    std::string list;
    for (const std::string& name : parameter_names(names, group))
      list += text(list.empty() ? "" : ",", json_string(name));
    metadata[text(checkpoint_group_prefix, group.prefix.substr(0, group.prefix.size() - 1))] = text("[", list, "]");
  }
}

/// Pairs the groups of a file with those here, or fails. Groups go by the prefixes of their options.
class GroupMatch {
 public:
  GroupMatch(const RunState& state, const NamesOfTensors& names, LoadPlan& plan)
      : state_(&state), names_(&names), plan_(&plan) {
    for (const auto& [key, list] : plan.file().metadata()) {
      if (!key.starts_with(checkpoint_group_prefix)) continue;
      Saved& saved = saved_[plan.renamed(key.substr(checkpoint_group_prefix.size()) + '.')];
      walk_json(text(plan.file().path().native(), ": malformed: ", key), list,
                [&](JsonPath path, const JsonValue& value) {
                  if (path.size() == 1) saved.parameters.insert(plan.renamed(std::string(value.string)));
                });
    }
    if (saved_.empty()) {
      check_order();
      return;
    }
    for (const RunGroup& group : state.groups) match(group);
  }

  /// As `LoadPlan::admit`, but an option goes to the group that has its parameters here.
  void admit(io::Metadata& values, const std::string& name, const std::string& value) {
    const std::string prefix = name.substr(0, name.rfind('.') + 1);
    const auto saved = saved_.find(prefix);
    if (saved == saved_.end()) return plan_->admit(values, name, value);
    if (saved->second.here != nullptr)
      return plan_->admit(values, saved->second.here->prefix + name.substr(prefix.size()), value);
    if (!saved->second.declined && !plan_->skips(name)) plan_->extra(name);
  }

 private:
  struct Saved {
    std::set<std::string> parameters;
    const RunGroup* here = nullptr;
    bool declined = false;  ///< By a group that has some of its parameters, and skips all options.
  };

  [[nodiscard]] bool loads_options(const RunGroup& group) const {
    const io::Metadata& values = state_->values;
    for (auto each = values.lower_bound(group.prefix); each != values.end() && each->first.starts_with(group.prefix);
         ++each)
      if (!plan_->skips(each->first)) return true;
    return false;
  }

  [[noreturn]] void refuse(const RunGroup& group, const std::string& why) const {
    fail(plan_->file().path().native(), " has other parameter groups, so nothing was loaded: ", why,
         ". Add the groups as the saved run did, or keep this run's options with .skip = {\"", group.optimizer,
         ".groups.*\"}");
  }

  void match(const RunGroup& group) {
    const std::set<std::string> own = parameter_names(*names_, group);
    const bool loads = loads_options(group);
    std::string matched;  // A parameter of the saved group that it has taken.
    for (auto& [prefix, saved] : saved_) {
      if (!prefix.starts_with(group.optimizer + ".groups.")) continue;
      const auto found = std::find_if(own.begin(), own.end(),
                                      [&listed = saved.parameters](auto& name) { return listed.contains(name); });
      // Parameters that a checkpoint does not hold have no names, and only the group's place is left to go by.
      const bool by_place = (own.empty() || saved.parameters.empty()) && prefix == group.prefix;
      if (found == own.end() && !by_place) continue;
      if (!loads) {
        saved.declined = true;
        continue;
      }
      const std::string shared = by_place ? "a parameter without a name" : text("\"", *found, "\"");
      if (!matched.empty()) refuse(group, text(matched, " and ", shared, " share a group here, but not in the file"));
      if (saved.here != nullptr)
        refuse(group,
               text(shared, " shares a group with parameters of ", saved.here->prefix, "* in the file, but not here"));
      saved.here = &group;
      matched = shared;
    }
  }

  /// A file without lists of parameters still shows the order of its groups: state of one width lies in that order.
  void check_order() const {
    using Place = std::pair<std::string, std::int64_t>;
    std::map<std::pair<std::string, int>, Place> reached;  // By optimizer and width.
    for (const RunGroup& group : state_->groups) {
      if (!loads_options(group)) continue;
      auto before = reached;
      for (const StateTensor& tensor : group.tensors) {
        for (const std::string& name : state_names(*names_, group.optimizer, tensor)) {
          const StoredView* view = plan_->offered(name);
          if (view == nullptr) continue;
          const std::pair kind(group.optimizer, view->dtype->bits);
          const Place place(view->file->name(), view->start);
          if (place < before[kind]) refuse(group, text("\"", name, "\" belongs to an earlier group in the file"));
          reached[kind] = std::max(reached[kind], place);
        }
      }
    }
  }

  const RunState* state_;
  const NamesOfTensors* names_;
  LoadPlan* plan_;
  std::map<std::string, Saved> saved_;
};

}  // namespace tessera::detail
