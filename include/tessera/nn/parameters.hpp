#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace nn {

template <DevicePolicy D>
class Members;
template <DevicePolicy D>
class Module;

}  // namespace nn

/// A handle to a tensor on device `D`, of any dtype, format and SBP, with its name in a module.
template <DevicePolicy D>
class NamedTensor : public detail::tag::OnDevice<D> {
 public:
  /// Any tensor converts to one, so a braced list of tensors makes `Parameters`.
  template <class T, class F, class S>
  [[gnu::noinline]] NamedTensor(const Tensor<D, T, F, S>& tensor, std::string name = {})
      : name_(std::move(name)), variable_(variable_of(tensor)) {
    static_assert(detail::partial_axes(S::value) == 0,
                  "A parameter or buffer cannot be a partial sum. Convert it with to_global<Broadcast>(x).");
  }

  ///@{
  /// Copies the handle.
  NamedTensor(const NamedTensor&) = default;
  NamedTensor(NamedTensor&&) noexcept = default;
  NamedTensor& operator=(const NamedTensor&) & = default;
  ///@}
  /// `parameters()["weight"] = x` would change nothing.
  void operator=(const NamedTensor&) && = delete;  // This is a copy of a handle. Write its values with copy_.
  ~NamedTensor() = default;

  /// The path from the root module, as in "layer1.0.conv1.weight".
  [[nodiscard]] const std::string& name() const { return name_; }
  ///@{
  /// As for the tensor itself: the shape is the global one.
  [[nodiscard]] std::vector<std::int64_t> shape() const { return {array().shape().begin(), array().shape().end()}; }
  [[nodiscard]] std::int64_t numel() const { return array().shape().product(); }
  [[nodiscard]] bool requires_grad() const { return variable_->node != nullptr; }
  [[nodiscard]] bool has_grad() const { return requires_grad() && static_cast<bool>(variable_->node->gradient); }
  ///@}

  /// Whether it comes from a module whose strategy is ZeRO-1, so that an optimizer splits its state.
  [[nodiscard]] bool splits_state() const { return splits_state_; }

  /// Whether the tensor's type is `X`, up to formats with the same order of axes.
  template <AnyTensor X>
  [[nodiscard]] bool is() const {
    return array().elements().device == X::Device::name &&
           array().elements().dtype == detail::dtype_id<typename X::Dtype> &&
           *array().layout.order == detail::order_of<typename X::Format> &&
           array().distribution().sbp == detail::sbp_of<X>;
  }

  /// The tensor itself.
  template <AnyTensor X>
  [[nodiscard]] X as() const {
    require(is<X>(), "as: \"", name_, "\" is ", array().elements().dtype, " ", array().shape(),
            " with its axes in order ", *array().layout.order, ", ", array().distribution().sbp, ". Ask for that type");
    return X(variable_);
  }

  /// \cond
  friend const detail::VariablePtr& variable_of(const NamedTensor& tensor) { return tensor.variable_; }
  /// \endcond

 private:
  friend class nn::Members<D>;

  [[nodiscard]] const detail::Array& array() const { return *variable_->array; }

  std::string name_;
  detail::VariablePtr variable_;
  bool splits_state_ = false;
};

/// A list of tensors on device `D`, whatever their dtypes and layouts, so that one optimizer spans them. A tensor that
/// is added twice, such as a tied weight, is listed once, under its first name.
template <DevicePolicy D>
class Parameters {
 public:
  Parameters() = default;
  /// `Parameters{weight, bias}`.
  Parameters(std::initializer_list<NamedTensor<D>> tensors) {
    for (const NamedTensor<D>& tensor : tensors) add(tensor);
  }

  /// \cond
  template <std::derived_from<nn::Module<D>> Model>
  Parameters(const Model& /*mistaken*/) {
    static_assert(sizeof(Model) == 0, "This takes parameters, not a module. Pass model.parameters().");
  }
  /// \endcond

  /// Does nothing if the tensor is listed already.
  void add(NamedTensor<D> tensor) {
    if (!contains(tensor)) tensors_.push_back(std::move(tensor));
  }

  /// Whether the same tensor is listed, under whatever name.
  [[nodiscard]] bool contains(const NamedTensor<D>& tensor) const {
    for (const NamedTensor<D>& each : tensors_)
      if (variable_of(each) == variable_of(tensor)) return true;
    return false;
  }

  ///@{
  /// The tensors, in the order in which they were added.
  [[nodiscard]] auto begin() const { return tensors_.begin(); }
  [[nodiscard]] auto end() const { return tensors_.end(); }
  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  ///@}

  /// The elements of all the tensors together.
  [[nodiscard]] std::int64_t numel() const {
    std::int64_t total = 0;
    for (const NamedTensor<D>& each : tensors_) total += each.numel();
    return total;
  }

  /// An unknown name is an error.
  [[nodiscard]] NamedTensor<D> operator[](std::string_view name) const {
    for (const NamedTensor<D>& each : tensors_)
      if (each.name() == name) return each;
    detail::fail("parameters: none of the ", size(), " is named \"", name, "\". Iterate over them to see the names");
  }

  /// Those for which `keep(tensor)` holds, for a parameter group or for freezing.
  template <std::predicate<const NamedTensor<D>&> Keep>
  [[nodiscard]] Parameters filter(const Keep& keep) const {
    Parameters kept;
    for (const NamedTensor<D>& each : tensors_)
      if (keep(each)) kept.tensors_.push_back(each);
    return kept;
  }

  /// Freezes or thaws them all. Optimizers leave frozen tensors alone.
  void set_requires_grad(bool wanted) const {
    for (const NamedTensor<D>& each : tensors_) detail::set_requires_grad(*variable_of(each), wanted);
  }

 private:
  detail::List<NamedTensor<D>> tensors_;
};

/// The device is that of the first tensor.
template <class D, class T, class F, class S, class... Others>
Parameters(Tensor<D, T, F, S>, Others...) -> Parameters<D>;

}  // namespace tessera
