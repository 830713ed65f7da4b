#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/io/checkpoint/groups.hpp>
#include <tessera/io/checkpoint/run_parts.hpp>
#include <tessera/io/safetensors.hpp>

// docs/checkpoints.md defines the format. Files of every released version must keep loading: see tests/io/files/.

namespace tessera {
namespace detail {

inline constexpr std::string_view checkpoint_version = "1";
inline constexpr const char* checkpoint_version_key = "tessera.checkpoint";
inline constexpr std::string_view checkpoint_value_prefix = "tessera.value.";

/// One save or load of a run's parts.
class RunTransfer {
 public:
  RunTransfer(const AllRanks& all, std::vector<RunPart> parts) : all_(&all), parts_(std::move(parts)) {
    LastSave::wait();
    parts_.push_back(random_run_part(all));
    all.run([&] {
      for (const RunPart& part : parts_) part.report(state_);
      check_listed(state_.tensors);
    });
    tied_ = tied_names(state_.tensors);
    for (const TiedNames& each : tied_) names_[each.variable] = &each.names;
  }

  SavePlan plan_save(const std::filesystem::path& path, io::SaveOptions options) {
    // Rank 0 may hold none of a parameter, and then does not know whether it has state yet.
    std::vector<std::int64_t> present{0};
    for (const auto& [optimizer, tensor] : state_.optimizer_tensors) present.push_back(*tensor.array ? 1 : 0);
    all_->maximise(present);
    std::set<const Variable*> optimizer_state;
    all_->run([&] {
      auto is_present = present.begin();
      for (const auto& [optimizer, tensor] : state_.optimizer_tensors) {
        if (*++is_present == 0) continue;
        const std::vector<std::string> names = state_names(names_, optimizer, tensor);
        require(!names.empty(), "\"", optimizer, "\" trains a ", tensor.layout.distribution.shape,
                " parameter that the checkpoint lacks. Add its module, or the tensor itself");
        state_.tensors.push_back({names[0], make_variable(*tensor.array ? *tensor.array : zero_array(tensor.layout))});
        optimizer_state.insert(state_.tensors.back().variable.get());
      }
    });
    for (const auto& [name, value] : state_.values) options.metadata[text(checkpoint_value_prefix, name)] = value;
    record_groups(state_.groups, names_, options.metadata);
    options.metadata[checkpoint_version_key] = checkpoint_version;
    return SavePlan(*all_, path, state_.tensors, std::move(options), std::move(optimizer_state));
  }

  void load(const std::filesystem::path& path, const io::LoadOptions& options) {
    std::optional<LoadPlan> plan;
    io::Metadata values;
    std::vector<ArrayPtr*> unborn;  // State that the saved optimizer did not have yet.
    all_->run([&] {
      plan.emplace(io::Reader(path), options);
      check_version(plan->file());
      values = planned_values(*plan);
      plan->want(tied_);
      for (const auto& [optimizer, tensor] : state_.optimizer_tensors) {
        const std::vector<std::string> names = state_names(names_, optimizer, tensor);
        if (!plan->want(names, tensor.layout, *tensor.array) && !names.empty() && !plan->skips(names[0]))
          unborn.push_back(tensor.array);
      }
      plan->check();
    });
    plan->check_contents(*all_);
    try {
      all_->run([&] { assign(values); });
    } catch (const Error&) {
      assign(state_.values);
      throw;
    }
    plan->read(*all_);
    for (ArrayPtr* array : unborn) *array = nullptr;
    for (const TiedNames& each : tied_)
      if (each.variable->node) each.variable->node->gradient = nullptr;
  }

 private:
  static void check_version(const io::Reader& file) {
    const auto version = file.metadata().find(checkpoint_version_key);
    require(version != file.metadata().end(), file.path().native(),
            " has weights only, not a whole run. Read it with io::load(path, model)");
    require(version->second == checkpoint_version, file.path().native(), " has format version ", version->second,
            ", and this Tessera reads version ", checkpoint_version, ". Use a newer one");
  }

  /// The file's values, and the present ones for those that are skipped.
  [[nodiscard]] io::Metadata planned_values(LoadPlan& plan) const {
    io::Metadata values;
    GroupMatch groups(state_, names_, plan);
    for (const auto& [key, value] : plan.file().metadata())
      if (key.starts_with(checkpoint_value_prefix))
        groups.admit(values, plan.renamed(key.substr(checkpoint_value_prefix.size())), value);
    for (const auto& [name, value] : values)
      if (!state_.values.contains(name)) plan.extra(name);
    for (const std::string& name : state_.optional_values)
      if (const auto present = state_.values.find(name); present != state_.values.end()) values.insert(*present);
    for (const auto& [name, value] : state_.values)
      if (values.emplace(name, value).second && !plan.skips(name)) plan.missing(name);
    return values;
  }

  void assign(const io::Metadata& values) const {
    for (const RunPart& part : parts_) part.assign(values);
  }

  const AllRanks* all_;
  std::vector<RunPart> parts_;
  RunState state_;
  std::vector<TiedNames> tied_;
  NamesOfTensors names_;
};

}  // namespace detail

namespace io {

/// A whole run, as references to its parts: modules, tensors, optimizers, numbers, strings and `Stateful` objects. The
/// state of the random numbers is always included. Every rank makes the same calls.
///
///     const io::Checkpoint run{{"model", model}, {"optimizer", optimizer}, {"loader", loader}, {"best", best}};
///     run.resume(path);
///     ...
///     run.save(path);
class Checkpoint {
 public:
  /// One `{"name", part}`.
  class Item {
   public:
    /// It refers to `part`, which must outlive the checkpoint.
    template <class Part>
    Item(const std::string& name, Part&& part) {
      constexpr bool known = requires { detail::run_part(name, part); };
      static_assert(known && std::is_lvalue_reference_v<Part>,
                    "A checkpoint refers to variables that it can restore. Name a module, tensor, optimizer, number, "
                    "std::string, or an object with state_dict() and load_state_dict().");
      require(!name.empty(), "Checkpoint: a part has no name. Give it one, as in {\"model\", model}");
      if constexpr (known) part_ = detail::run_part(name, part);
    }

   private:
    friend Checkpoint;
    detail::RunPart part_;
  };

  /// Nothing is read or written yet.
  Checkpoint(std::initializer_list<Item> items) {
    for (const Item& item : items) add(item);
  }

  /// One more part: `run.add({"best", best})`.
  void add(const Item& item) { parts_.push_back(item.part_); }

  /// As `io::save`. Call it between steps: gradients are not saved. Numbers and strings are rank 0's.
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const {
    const detail::AllRanks all("Checkpoint::save");
    detail::RunTransfer(all, parts_).plan_save(path, options).save();
  }

  /// As `io::save_async`: it returns once this rank has copied its part, and training goes on while that is written.
  PendingSave save_async(const std::filesystem::path& path, const SaveOptions& options = {}) const {
    const detail::AllRanks all("Checkpoint::save_async");
    return PendingSave(detail::RunTransfer(all, parts_).plan_save(path, options).save_in_background());
  }

  /// As `io::load`: on any number of ranks and in any layout, and all of it or nothing. It clears the gradients.
  void load(const std::filesystem::path& path, const LoadOptions& options = {}) const {
    const detail::AllRanks all("Checkpoint::load");
    detail::RunTransfer(all, parts_).load(path, options);
  }

  /// Loads `path` if it exists, and returns whether it does. A file that does not load is an error, not a fresh start.
  bool resume(const std::filesystem::path& path, const LoadOptions& options = {}) const {
    const detail::AllRanks all("Checkpoint::resume");
    bool found = false;
    detail::LastSave::wait();
    all.run([&] {
      detail::refresh_folders_above(path);
      found = exists(symlink_status(path));
    });
    require(all.agree_on(found ? 1 : 0), all.op(), ": some ranks see ", path.native(),
            " and others do not. Put it on a shared disk, or the same copy on every machine");
    if (found) detail::RunTransfer(all, parts_).load(path, options);
    return found;
  }

 private:
  std::vector<detail::RunPart> parts_;
};

}  // namespace io
}  // namespace tessera
