#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <optional>

#include <tessera/core/lifetime.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/nn/transformer.hpp>
#include <tessera/ops/detail/low_rank_linear.hpp>

// Low-rank adaptation (Hu et al., 2021): a frozen weight gets the learned update `alpha / rank * B A`.

namespace tessera {
namespace nn {

/// Of one adapter, with PEFT's defaults.
struct LoraOptions {
  std::int64_t rank = 8;  ///< PEFT's `r`.
  double alpha = 8;       ///< The update is scaled by `alpha / rank`.
  double dropout = 0;     ///< Of the adapter's input, while training.
};

}  // namespace nn

namespace detail {

/// A `LoraLinear` of any dtype and layout.
class Adaptable {
 public:
  virtual void add_adapter(const nn::LoraOptions& options) = 0;
  virtual void merge_adapter() = 0;
  virtual void remove_adapter() = 0;
  [[nodiscard]] virtual std::optional<nn::LoraOptions> adapter() const = 0;

 protected:
  ~Adaptable() = default;
};

}  // namespace detail

namespace nn {

/// A `Linear` that can take an adapter, and until then is that layer. `add_lora` gives a whole model's their adapters.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class LoraLinear final : public Linear<D, T, S>, public detail::Adaptable {
  using Base = Linear<D, T, S>;

 public:
  using A = Tensor<D, T, Contiguous<2>, detail::SplitAlong<S, 1>>;  ///< [rank, in_features].
  using B = Tensor<D, T, Contiguous<2>, detail::SplitAlong<S, 0>>;  ///< [out_features, rank].

  std::optional<A> lora_a;  ///< Starts as a linear layer's weight does.
  std::optional<B> lora_b;  ///< Starts as zeros, so a new adapter changes nothing.

  using Base::Base;
  /// Shares the weight and the bias of `layer`.
  LoraLinear(const Base& layer) : Base(layer) {}

  void describe(Members<D>& members) const override {
    Base::describe(members);
    members.parameter("lora_A.weight", lora_a);
    members.parameter("lora_B.weight", lora_b);
  }

  /// The options of the adapter, if there is one.
  [[nodiscard]] std::optional<LoraOptions> adapter() const override {
    if (auto* watch = detail::current<detail::StepWatch>()) watch->depend_on(adapted_, since_change_);
    return adapted_ ? std::optional(options_) : std::nullopt;
  }

  /// Makes the two factors. It freezes nothing, and sends nothing.
  void add_adapter(const LoraOptions& options) override {
    detail::stay_eager("adds an adapter. Do that between steps");
    require(!adapted_, "add_adapter: this layer has an adapter already. Merge or remove that first");
    require(options.rank > 0, "add_adapter: the rank is ", options.rank, ". Give 1 or more");
    require(std::isfinite(options.alpha), "add_adapter: alpha is ", options.alpha, ". Give a finite number");
    require(options.dropout >= 0 && options.dropout <= 1, "add_adapter: dropout is ", options.dropout,
            ". Give a chance from 0 to 1");
    lora_a.emplace(factor<A>(1, options.rank)).set_requires_grad(true);
    lora_b.emplace(factor<B>(0, options.rank)).set_requires_grad(true);
    const double bound = 1 / std::sqrt(detail::fan(this->weight, init::Fan::in));
    init::uniform_(*lora_a, {-bound, bound});
    options_ = options;
    adapted_ = true;
  }

  /// Adds the adapter's update to the weight, in place, and removes the adapter. It sends nothing.
  void merge_adapter() override {
    if (!adapted_) return;
    using Matrix = Shard<D, T, Contiguous<2>>;
    const detail::ArrayPtr& merged = variable_of(this->weight)->array;
    merged->storage->check_set("merge_adapter");
    require(matches<A>(*lora_a, 1) && matches<B>(*lora_b, 0),
            "merge_adapter: a factor or the weight was replaced with one that lies otherwise. Write values with copy_");
    merged->mark_written();
    if (merged->distribution().has_self()) {
      const Matrix a(variable_of(*lora_a)->array), b(variable_of(*lora_b)->array);
      Matrix sum(merged), scaled = Matrix::empty(a.shape());
      map_elements(detail::ScaleBy{scale()}, scaled, a);
      detail::add_product<D, T>({sum.shape()[0], sum.shape()[1], a.shape()[0]}, b.data(), scaled.data(), sum.data());
    }
    remove_adapter();
  }

  /// Forgets the adapter, if there is one.
  void remove_adapter() override {
    detail::stay_eager("removes an adapter. Do that between steps");
    lora_a.reset();
    lora_b.reset();
    adapted_ = false;
    since_change_ = {};
  }

  /// [..., in_features] gives [..., out_features], in the layout that `Linear` gives.
  template <AnyTensor X>
  detail::LayerResult<Base, X> operator()(const X& x) const {
    if constexpr (detail::IsInputOf<X, D, T>) {
      if (adapter()) return this->bias ? adapted(x, *this->bias) : adapted(x);
    }
    return Base::operator()(x);
  }

 private:
  [[nodiscard]] double scale() const { return options_.alpha / static_cast<double>(options_.rank); }

  /// Lies as the weight does along `axis`.
  template <class X>
  [[nodiscard]] detail::Distribution where_factor(int axis, std::int64_t rank) const {
    Shape<2> shape{rank, rank};
    shape[axis] = this->weight.shape()[axis];
    detail::Distribution where = detail::spread<X>(this->weight.placement(), shape);
    where.set_boundaries(axis, detail::array_of(this->weight).distribution().boundaries(axis));
    return where;
  }

  template <class X>
  [[nodiscard]] X factor(int axis, std::int64_t rank) const {
    return detail::filled<X>(where_factor<X>(axis, rank), 0);
  }

  template <class X>
  [[nodiscard]] bool matches(const X& given, int axis) const {
    return detail::array_of(given).distribution() == where_factor<X>(axis, options_.rank);
  }

  template <class X, class... Bias>
  [[nodiscard]] detail::LayerResult<Base, X> adapted(const X& x, const Bias&... bias) const {
    const double p = options_.dropout > 0 && this->is_training() ? options_.dropout : 0;
    using Op = detail::LowRankLinear<D, T, X::axes, detail::BiasFor<X, Bias>...>;
    const Op op(scale(), p, p > 0 ? kit::next_draw(x) : kit::RandomDraw{});
    return detail::with_sbp_of<detail::LayerResult<Base, X>>(apply(op, x, this->weight, *lora_a, *lora_b, bias...));
  }

  LoraOptions options_;
  bool adapted_ = false;
  detail::Lifetime since_change_;  // So that a captured step does not take the next adapter for this one.
};

}  // namespace nn

namespace detail {

template <class... Layers>
concept AnyAdaptable = (std::derived_from<Layers, Adaptable> || ...);

template <class Layer>
bool has_adapter(const Layer& layer) {
  if constexpr (AnyAdaptable<Layer>) return layer.adapter().has_value();
  return false;
}

template <class D, class T, class S>
const nn::Linear<D, T, S>& without_adapter(const nn::Linear<D, T, S>& layer) {
  return layer;  // NOLINT(bugprone-return-const-ref-from-parameter): it is only passed on.
}

}  // namespace detail

namespace nn {

/// For layers that may have adapters, which share no product.
template <AnyTensor X, class Query, class Key, class Value>
  requires detail::AnyAdaptable<Query, Key, Value>
detail::SelfAttentionResult<Query, X> self_attention(const X& x, const Query& query, const Key& key, const Value& value,
                                                     std::int64_t heads, const AttentionOptions& options = {}) {
  using detail::has_adapter, detail::without_adapter;
  if (!has_adapter(query) && !has_adapter(key) && !has_adapter(value))
    return self_attention(x, without_adapter(query), without_adapter(key), without_adapter(value), heads, options);
  const auto q = query(x), k = key(x), v = value(x);
  return multi_head_attention(q, k, v, heads, options);
}

/// For layers that may have adapters, whose products do not apply GELU.
template <GeluForm Form = GeluForm::exact, AnyTensor X, class First, class Second>
  requires detail::AnyAdaptable<First, Second>
detail::GeluMlpResult<Form, First, Second, X> gelu_mlp(const X& x, const First& first, const Second& second) {
  if (detail::has_adapter(first) || detail::has_adapter(second)) return second(gelu<Form>(first(x)));
  return gelu_mlp<Form>(x, detail::without_adapter(first), detail::without_adapter(second));
}

}  // namespace nn
}  // namespace tessera
