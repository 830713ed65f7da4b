#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/io/reader.hpp>
#include <tessera/io/rename.hpp>
#include <tessera/io/tensors.hpp>
#include <tessera/io/transfer/all_ranks.hpp>
#include <tessera/io/transfer/background_save.hpp>
#include <tessera/io/transfer/replica_parts.hpp>

namespace tessera {
namespace io {

/// In these patterns `*` stands for any run of characters, dots too.
struct LoadOptions {
  /// Applied in order, each to the result of the last: `{{"module.*", "*"}, {"head.*", "fc.*"}}`.
  std::vector<Rename> rename{};
  /// Names to leave out, of the model and of the file after renaming: `{"fc.*"}`.
  std::vector<std::string> skip{};
};

}  // namespace io

namespace detail {

/// A tensor's names: several if it is tied.
struct TiedNames {
  Variable* variable;
  std::vector<std::string> names;
};

inline std::vector<TiedNames> tied_names(const std::vector<NamedVariable>& list) {
  std::vector<TiedNames> tied;
  std::map<const Variable*, std::size_t> positions;
  for (const auto& [name, variable] : list) {
    const std::size_t position = positions.emplace(variable.get(), tied.size()).first->second;
    if (position == tied.size()) tied.push_back({variable.get(), {}});
    tied[position].names.push_back(name);
  }
  return tied;
}

/// Matches what a file has with what is wanted. It finds all that is wrong before it changes anything.
class LoadPlan {
 public:
  LoadPlan(io::Reader file, io::LoadOptions options) : file_(std::move(file)), options_(std::move(options)) {
    for (const auto& [name, tensor] : file_) admit(unclaimed_, renamed(name), &view_of(tensor));
  }
  LoadPlan(const LoadPlan&) = delete;
  LoadPlan& operator=(const LoadPlan&) = delete;
  ~LoadPlan() = default;

  [[nodiscard]] const io::Reader& file() const { return file_; }

  [[nodiscard]] bool skips(const std::string& name) const {
    return std::any_of(options_.skip.begin(), options_.skip.end(),
                       [&](const std::string& pattern) { return io::matches(pattern, name); });
  }

  [[nodiscard]] std::string renamed(std::string name) const {
    for (const io::Rename& rule : options_.rename) name = io::renamed(name, rule);
    return name;
  }

  /// Adds something from the file to `offered` under its new `name`, unless that is skipped.
  template <class Value>
  void admit(std::map<std::string, Value>& offered, const std::string& name, const Value& value) {
    if (!skips(name) && !offered.emplace(name, value).second) unfit(name, "is the new name of two in the file");
  }

  /// The file's tensor that now has `name`, if it is neither skipped nor wanted yet.
  [[nodiscard]] const StoredView* offered(const std::string& name) const {
    const auto found = unclaimed_.find(name);
    return found != unclaimed_.end() ? found->second : nullptr;
  }

  void missing(const std::string& name) { missing_ += text(missing_.empty() ? "\n  missing: " : ", ", name); }
  void extra(const std::string& name) { extra_ += text(extra_.empty() ? "\n  extra: " : ", ", name); }
  void unfit(const std::string& name, const std::string& why) { unfit_ += text("\n  ", name, " ", why); }

  /// Plans to fill `array`, or a new one of `layout` if it is null, from any of `names`. False if the file has none.
  bool want(const std::vector<std::string>& names, const Layout& layout, ArrayPtr& array) {
    const StoredView* source = nullptr;
    bool found = false;
    for (const std::string& name : names) {
      const auto claimed = unclaimed_.extract(name);
      if (!claimed) continue;
      found = true;
      if (const std::string why = stored_mismatch(*claimed.mapped(), layout); !why.empty()) {
        unfit(name, why);
      } else if (source == nullptr) {
        source = claimed.mapped();
        steps_.push_back({source, layout, &array});
      } else {
        ties_.emplace_back(claimed.mapped(), steps_.size() - 1);
      }
    }
    return found;
  }

  void want(const std::vector<TiedNames>& tensors) {
    for (const auto& [variable, names] : tensors) {
      if (want(names, variable->array->layout, variable->array)) continue;
      for (const std::string& name : names)
        if (!skips(name)) missing(name);
    }
  }

  /// Call it after the last `want`.
  void check() {
    for (const auto& [name, view] : unclaimed_) extra(name);
    require(missing_.empty() && extra_.empty() && unfit_.empty(), file_.path().native(),
            " does not match, so nothing was loaded:", missing_, extra_, unfit_,
            "\nLeave names out with .skip, or change the file's with .rename");
  }

  /// The checks that need the other ranks, or the values. Call it after `check`.
  void check_contents(const AllRanks& all) {
    check_same_file(all);
    std::uint64_t hash = 0;
    for (const Step& step : steps_) {
      const Distribution& where = step.layout.distribution;
      hash = hash_text(where.hash(hash), text(step.view->name, step.view->start, list_text(step.view->strides),
                                              where.sbp, step.layout.elements->device, step.layout.elements->dtype,
                                              *step.layout.order, where.shape));
    }
    for (const auto& [view, step] : ties_) hash = hash_text(hash, view->name);
    divides_ = all.agree_on(hash);
    all.run([&] {
      for (const Step& step : steps_) check_values(step);
      for (const auto& [view, step] : ties_) compare(steps_[step], *view);
    });
  }

  void read(const AllRanks& all) const {
    all.run([&] {
      for (const Step& step : steps_) {
        if (*step.array == nullptr) *step.array = make_array(step.layout);
        read_stored_box(*step.view, **step.array, box_to_read(step));
      }
    });
    for (const Step& step : steps_)
      if (divides_ && step.layout.distribution.has_self()) parts_of(step).all_gather(all.op(), **step.array);
  }

 private:
  struct Step {
    const StoredView* view;
    Layout layout;
    ArrayPtr* array;
  };

  static ReplicaParts parts_of(const Step& step) { return {step.layout.distribution, *step.layout.order}; }

  [[nodiscard]] Box box_to_read(const Step& step) const {
    const Distribution& where = step.layout.distribution;
    return divides_ && where.has_self() ? parts_of(step).own() : where.own_box();
  }

  /// Fails unless every rank has opened the same file, or an equal copy. Only copies are read to find out.
  void check_same_file(const AllRanks& all) const {
    std::uint64_t hash = 0;
    std::uint64_t stamps = 0;
    std::set<const OpenFile*> seen;
    std::vector<const OpenFile*> files;
    for (const auto& [key, value] : file_.metadata()) hash = hash_text(hash_text(hash, key), value);
    for (const auto& [name, tensor] : file_) {
      const StoredView& view = view_of(tensor);
      hash = hash_combine(hash_text(hash, text(name, view.dtype->name, list_text(view.shape))), view.start);
      if (seen.insert(view.file.get()).second) files.push_back(view.file.get());
    }
    for (const OpenFile* file : files) stamps = hash_text(stamps, file->stamp());
    if (all.agree_on(hash ^ stamps)) return;
    all.run([&] {
      for (const OpenFile* file : files) hash = file->hash_content(hash);
    });
    require(all.agree_on(hash), all.op(), ": the ranks opened different files at ", file_.path().native(),
            ". Put it on a shared disk, or the same copy on every machine");
  }

  /// Fails unless this rank's part of a step's view fits its dtype here.
  void check_values(const Step& step) const {
    const StoredDtype& wanted = stored_dtype_of(*step.layout.elements);
    if (!step.layout.distribution.has_self() || step.view->dtype->always_fits(wanted)) return;
    StoredPieces pieces(*step.view, wanted);
    const Dims order = step.view->order();
    for_each_piece(box_to_read(step), order, [&](const Box& piece) { pieces.check(piece, order); });
  }

  /// Reads this rank's part of a step's view and of `other`, which must be equal.
  void compare(const Step& step, const StoredView& other) const {
    if (!step.layout.distribution.has_self()) return;
    StoredPieces first(*step.view, stored_dtype_of(*step.layout.elements));
    StoredPieces second(other, stored_dtype_of(*step.layout.elements));
    const Dims order = step.view->order();
    for_each_piece(box_to_read(step), order, [&](const Box& piece) {
      const auto a = first.read(piece, order);
      const auto b = second.read(piece, order);
      require(std::equal(a.begin(), a.end(), b.begin()), "\"", step.view->name, "\" and \"", other.name,
              "\" differ in the file, but are one tensor here. Untie them, or leave one out with .skip");
    });
  }

  io::Reader file_;
  io::LoadOptions options_;
  std::map<std::string, const StoredView*> unclaimed_;
  std::vector<Step> steps_;
  // Another name's view, and the step that it must equal.
  std::vector<std::pair<const StoredView*, std::size_t>> ties_;
  bool divides_ = false;  // Whether replicas divide the reading, as they can if all ranks load the same.
  std::string missing_;
  std::string extra_;
  std::string unfit_;
};

inline void load_listed(FunctionRef<io::Reader()> open, const std::vector<NamedVariable>& list,
                        const io::LoadOptions& options) {
  const AllRanks all("io::load");
  LastSave::wait();
  std::optional<LoadPlan> plan;
  all.run([&] {
    check_listed(list);
    plan.emplace(open(), options);
    plan->want(tied_names(list));
    plan->check();
  });
  plan->check_contents(all);
  plan->read(all);
}

}  // namespace detail

namespace io {

/// Fills a module's parameters and buffers, or other `Tensors`, from a file, converting dtype, format and layout. Every
/// rank calls it, and reads only its own part, which replicas divide among them. See `Reader` for what `path` may be.
///
/// If tensors are missing, extra or misshapen, one error on every rank lists them all, and nothing has changed. Nor has
/// it after the error for a value that does not fit its dtype here.
inline void load(const std::filesystem::path& path, const Tensors& tensors, const LoadOptions& options = {}) {
  detail::load_listed([&] { return Reader(path); }, list_of(tensors), options);
}

/// The same from a reader, whose tensors may have been rearranged.
inline void load(const Reader& file, const Tensors& tensors, const LoadOptions& options = {}) {
  const bool may_be_old = detail::LastSave::replaces(file.path());
  const auto open = [&] {
    require(!may_be_old, file.path().native(), " was opened while save_async may have been replacing it. Call that ",
            "save's wait() before you make the Reader, or pass the path");
    return file;
  };
  detail::load_listed(open, list_of(tensors), options);
}

/// The same from the reader that `open()` gives. If that throws on one rank, all ranks get the error.
template <std::invocable Open>
  requires std::same_as<std::invoke_result_t<const Open&>, Reader>
void load(const Open& open, const Tensors& tensors, const LoadOptions& options = {}) {
  detail::load_listed(open, list_of(tensors), options);
}

}  // namespace io
}  // namespace tessera
