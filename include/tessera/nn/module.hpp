#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/nn/module_extent.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera::detail {

/// Sees a module's own handle to a tensor, while `describe` names it.
using HandleVisitor = FunctionRef<void(const std::string& name, const VariablePtr& handle)>;

/// For `decltype`.
template <class D>
D device_of_module(const nn::Module<D>&);

/// Sees a module, and what the names of its members start with, such as "layer1.0.".
template <class D>
using ModuleVisitor = FunctionRef<void(const std::string& prefix, const nn::Module<D>& module)>;

}  // namespace tessera::detail

namespace tessera::nn {

/// Collects what a module names in `Module::describe`. An empty `std::optional` is skipped.
template <DevicePolicy D>
class Members {
 public:
  /// A tensor that is learned.
  template <class T, class F, class S>
  void parameter(std::string_view name, const Tensor<D, T, F, S>& tensor) {
    static_assert(FloatDtype<T>, "A parameter is floating-point. Name this tensor as a buffer.");
    add(name, tensor, variable_of(tensor), true);
  }
  /// The same, if there is one.
  template <AnyTensor X>
  void parameter(std::string_view name, const std::optional<X>& tensor) {
    if (tensor) parameter(name, *tensor);
  }
  /// \cond
  template <std::derived_from<Module<D>> Layer>
  void parameter(std::string_view /*name*/, const Layer& /*mistaken*/) {
    static_assert(sizeof(Layer) == 0, "A parameter is a tensor, not a module. Name this with members.child.");
  }
  /// \endcond

  /// A tensor that is part of the module's state but is not learned.
  template <class T, class F, class S>
  void buffer(std::string_view name, const Tensor<D, T, F, S>& tensor) {
    add(name, tensor, variable_of(tensor), false);
  }

  /// A module, whose members are then named "name.weight" and so on.
  [[gnu::noinline]] void child(std::string_view name, const Module<D>& module) {
    const std::string outer = std::exchange(prefix_, detail::text(path(name), "."));
    visit(module);
    prefix_ = outer;
  }
  /// An optional module, or a pointer to one.
  template <class Maybe>
    requires requires(const Maybe& module) { *module; }
  void child(std::string_view name, const Maybe& module) {
    if (module) child(name, *module);
  }
  /// Named "name.0", "name.1" and so on.
  template <class Range>
    requires(!std::derived_from<Range, Module<D>> && requires(const Range& modules) { modules.begin(); })
  void child(std::string_view name, const Range& modules) {
    std::size_t index = 0;
    for (const auto& module : modules) child(detail::text(name, ".", index++), module);
  }
  /// \cond
  template <AnyTensor X>
  void child(std::string_view /*name*/, const X& /*mistaken*/) {
    static_assert(sizeof(X) == 0,
                  "A child is a module, not a tensor. Name this with members.parameter or members.buffer.");
  }
  /// \endcond

 private:
  friend class Module<D>;
  using Extents = detail::extent::Access;

  struct Member {
    NamedTensor<D> tensor;
    std::uintptr_t address;
    bool learned;
  };

  struct Visited {
    const Module<D>* module;
    std::string prefix;
  };

  explicit Members(const Module<D>& root, const detail::HandleVisitor* visit_handle = nullptr)
      : visit_handle_(visit_handle) {
    visit(root);
  }

  [[gnu::noinline]] void add(std::string_view name, NamedTensor<D> tensor, const detail::VariablePtr& handle,
                             bool learned) {
    tensor.name_ = path(name);
    if (visit_handle_ != nullptr) (*visit_handle_)(tensor.name_, handle);
    tensor.splits_state_ = learned && splits_state_;
    tensors_.push_back({std::move(tensor), reinterpret_cast<std::uintptr_t>(&handle), learned});
  }

  void visit(const Module<D>& visited) {
    modules_.push_back({&visited, prefix_});
    const bool outer = std::exchange(splits_state_, splits_state_ || visited.splits_state());
    visited.describe(*this);
    splits_state_ = outer;
  }

  [[gnu::noinline]] std::string path(std::string_view name) {
    std::string full = detail::text(prefix_, name);
    require(paths_.insert(full).second, "describe: two members are named \"", full, "\". Give each its own name");
    return full;
  }

  /// The modules that `holder` has as members, and that no `describe` has named.
  [[nodiscard]] detail::List<const Module<D>*> left_out_by(const Visited& holder, bool follow_pointers) const {
    detail::List<const Module<D>*> left_out;
    if (Extents::living_beside(*holder.module) == modules_.size()) return left_out;
    for (const detail::extent::ModuleExtent* held : Extents::held_by(*holder.module, follow_pointers)) {
      bool named = false;
      for (const Visited& each : modules_) named = named || each.module == held;
      if (!named) left_out.push_back(static_cast<const Module<D>*>(held));
    }
    return left_out;
  }

  /// Makes it an error if a parameter that was left out gets a gradient, unless an optimizer has it all the same.
  [[gnu::noinline]] void mark_left_out() const {
    for (const Visited& holder : modules_) {
      const auto mark = [&](const detail::NodePtr& leaf, const std::string& what, std::string_view call) {
        if (!leaf) return;
        for (const Member& each : tensors_)
          if (variable_of(each.tensor)->node == leaf) return;
        leaf->left_out = detail::Shared<const std::string>::make(detail::text(
            "describe: ", title(holder), " leaves out ", what, ", which gets gradients but is never trained or saved. ",
            "Name it with members.", call, ", or freeze it"));
      };
      for (const auto& [offset, leaf] : Extents::leaves_of(*holder.module)) {
        bool named = false;
        for (const Member& each : tensors_)
          named = named || each.address == reinterpret_cast<std::uintptr_t>(holder.module) + offset;
        if (!named) mark(leaf, "a parameter", "parameter");
      }
      for (const Module<D>* layer : left_out_by(holder, true))
        for (const Member& each : Members(*layer).tensors_)
          mark(variable_of(each.tensor)->node,
               detail::text("a layer with \"", each.tensor.name(), "\" ", each.tensor.array().shape()), "child");
    }
  }

  static std::string title(const Visited& holder) {
    if (holder.prefix.empty()) return "the module";
    return detail::text("the module \"", holder.prefix.substr(0, holder.prefix.size() - 1), "\"");
  }

  [[nodiscard]] Parameters<D> select(bool learned) const {
    if (learned) mark_left_out();
    Parameters<D> selected;
    for (const Member& each : tensors_)
      if (each.learned == learned) selected.add(each.tensor);
    return selected;
  }

  const detail::HandleVisitor* visit_handle_;
  std::string prefix_;
  bool splits_state_ = false;
  std::set<std::string> paths_;
  detail::List<Member> tensors_;
  detail::List<Visited> modules_;
};

/// The base of a network or layer on device `D`. A module keeps its tensors and children as plain members, names them
/// in `describe`, and computes in `operator()`:
///
///     struct Mlp : nn::Module<Cpu> {
///       nn::Linear<Cpu, float> hidden, output;
///       explicit Mlp(const Placement<1>& all) : hidden(all, 784, 128), output(all, 128, 10) {}
///       void describe(nn::Members<Cpu>& members) const override {
///         members.child("hidden", hidden);
///         members.child("output", output);
///       }
///       auto operator()(const AnyTensor auto& x) const { return output(relu(hidden(x))); }
///     };
///
/// Nothing is registered ahead, so a member may be replaced or tied at any time. Copies share their tensors, and
/// `deep_copy` makes one that does not.
template <DevicePolicy D>
class Module : public detail::extent::ModuleExtent {
 public:
  virtual ~Module() = default;

  /// Names the parameters, buffers and children.
  virtual void describe(Members<D>& members) const = 0;

  /// Of this module and all below it, frozen ones too.
  [[nodiscard]] Parameters<D> parameters() const { return Members<D>(*this).select(true); }
  /// The state of this module and all below it that is not learned, such as running statistics.
  [[nodiscard]] Parameters<D> buffers() const { return Members<D>(*this).select(false); }

  /// The parameters and the buffers, with a tied one under each of its names.
  [[nodiscard]] std::vector<NamedTensor<D>> tensors() const {
    const Members<D> members(*this);
    std::vector<NamedTensor<D>> all;
    all.reserve(members.tensors_.size());
    for (const auto& each : members.tensors_) all.push_back(each.tensor);
    return all;
  }

  /// True until `eval()`.
  [[nodiscard]] bool is_training() const {
    require(!training_ || !missed_eval_,
            "eval: a layer is still training, since the describe of the module that holds it leaves it out. Name it "
            "with members.child, or call its own eval() or train() afterwards");
    if (detail::StepWatch* watch = detail::current<detail::StepWatch>()) watch->depend_on(training_, lifetime_);
    return training_;
  }

  /// Sets the mode of this module and all below it. Call it on every rank.
  void train(bool training = true) {
    detail::stay_eager("calls train() or eval(). Call them between steps");
    const Members<D> members(*this);
    for (const auto& visited : members.modules_) {
      const Module& each = *visited.module;
      each.missed_eval_ = false;
      for (const Module* layer : members.left_out_by(visited, false)) layer->missed_eval_ = !training;
      if (std::exchange(each.training_, training) && !training) each.end_training();
    }
  }
  /// `train(false)`.
  void eval() { train(false); }

  ///@{
  /// Stops, or starts again, the learning of all parameters. Running statistics follow the mode, not this.
  void freeze() { parameters().set_requires_grad(false); }
  void unfreeze() { parameters().set_requires_grad(true); }
  ///@}

  /// \cond
  friend void for_each_handle(const Module& module, detail::HandleVisitor visit) { module.walk(visit); }
  friend void for_each_module(const Module& module, detail::ModuleVisitor<D> visit) { module.walk_modules(visit); }
  /// \endcond

 protected:
  Module() : ModuleExtent(D::name) {}
  Module(const Module&) = default;             ///< Protected, so that no module is sliced.
  Module& operator=(const Module&) = default;  ///< Likewise.

  /// Runs when the mode goes from training to evaluation.
  virtual void end_training() const {}

 private:
  friend class Members<D>;

  void walk(detail::HandleVisitor visit) const { const Members<D> members(*this, &visit); }

  void walk_modules(detail::ModuleVisitor<D> visit) const {
    const Members<D> members(*this);
    for (const auto& each : members.modules_) visit(each.prefix, *each.module);
  }

  [[nodiscard]] virtual bool splits_state() const { return false; }

  mutable bool training_ = true;  // `train` reaches children through `describe`, which is const.
  mutable bool missed_eval_ = false;
  detail::Lifetime lifetime_;
};

/// A copy of `initial`, set to collect gradients: `weight(nn::parameter(randn<W>(all, {4, 4})))`.
template <AnyTensor X>
X parameter(const X& initial) {
  X leaf = clone(detach(initial));
  leaf.set_requires_grad(true);
  detail::extent::Access::note_leaf(&leaf, variable_of(leaf)->node);  // `leaf` is what the call initialises.
  return leaf;
}

}  // namespace tessera::nn
