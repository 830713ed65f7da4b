#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/sbp/conversion.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/tensor.hpp>

// What a check runs: a function of tensors, below the types, so that no layout costs an instantiation.

namespace tessera::detail::checks {

using Variables = std::span<const VariablePtr>;

/// A tensor type as a value.
struct OperandType {
  const Elements* elements;
  const Dims* order;
  MeshSbp sbp;
};

/// For a `Tensor` or a `Shard`.
template <class X>
constexpr OperandType operand_type(const MeshSbp& sbp) {
  return {&elements_of<typename X::Device, typename X::Dtype>, &order_of<typename X::Format>, sbp};
}

/// A borrowed function of tensors.
struct Computation {
  std::span<const OperandType> operands;
  FunctionRef<VariablePtr(Variables)> run;
  unsigned updated = 0;  ///< Bit i says that it writes operand i.
};

template <class Function, AnyTensor... Xs>
struct TypedFunction {
  static constexpr std::array<OperandType, sizeof...(Xs)> types{operand_type<Xs>(Xs::Sbp::value)...};
  Function function;

  VariablePtr operator()(Variables operands) const {
    return [&]<std::size_t... I>(std::index_sequence<I...>) -> VariablePtr {
      return variable_of(function(Xs(operands[I])...));
    }(std::index_sequence_for<Xs...>{});
  }
  operator Computation() const { return {types, *this}; }
};

/// `function` on tensors of the types `Xs`, as a `Computation`.
template <AnyTensor... Xs, class Function>
TypedFunction<Function, Xs...> on(Function function) {
  return {function};
}

/// What `conversion_for` is to `apply`. Backward follows it, so it is kept for as long as the calling rank runs.
inline const Conversion* lasting_conversion(const MeshSbp& from, const MeshSbp& to) {
  thread_local std::map<std::pair<int, int>, Conversion> known;
  return &known.try_emplace({encode(from), encode(to)}, conversion_between(from, to)).first->second;
}

/// `apply`, with the signature chosen at run time.
template <Operation Op, std::same_as<VariablePtr>... Operands>
auto apply_below_types(Op op, const Operands&... operands) {
  static constexpr auto signatures = Op::signatures();
  const auto choice =
      choose(signatures, std::array<MeshSbp, sizeof...(Operands)>{operands->array->distribution().sbp...});
  std::size_t i = 0;
  const std::array conversions{lasting_conversion(operands->array->distribution().sbp, choice.operands[i++])...};
  return Typed<Op>::run(op, {operands...}, choice, conversions, false);
}

/// An op to be copied for each run, or a function that makes one.
template <class Source>
concept OpSource =
    (Operation<Source> && std::copy_constructible<Source>) || Operation<std::invoke_result_t<const Source&>>;

template <OpSource Source>
auto fresh_op(const Source& source) {
  if constexpr (Operation<Source>) {
    return source;
  } else {
    return source();
  }
}

template <class Source, unsigned Updated, class... Shards>
struct OpFunction {
  static constexpr std::array<OperandType, sizeof...(Shards)> types{operand_type<Shards>({})...};
  const Source* source;
  std::size_t result;

  VariablePtr operator()(Variables operands) const {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return pick(apply_below_types(fresh_op(*source), operands[I]...));
    }(std::index_sequence_for<Shards...>{});
  }
  operator Computation() const { return {types, *this, Updated}; }

 private:
  static VariablePtr pick(VariablePtr only) { return only; }
  template <class... Results>
  [[nodiscard]] VariablePtr pick(const std::tuple<Results...>& all) const {
    return std::apply([](const Results&... each) { return std::array{each...}; }, all)[result];
  }
};

template <class Source, class Op, class Y, unsigned Updated, class... Xs>
OpFunction<Source, Updated, Xs...> op_function(TypedOp<Op, Y, Updated, Xs...>);

template <OpSource Source>
using OpOf = decltype(fresh_op(std::declval<const Source&>()));

/// One `result` of an op on operands of any SBP, `Local` to begin with, as a `Computation`. It borrows `source`.
template <OpSource Source>
auto below_types(const Source& source, std::size_t result = 0) {
  return decltype(op_function<Source>(Typed<OpOf<Source>>{})){&source, result};
}

/// Whether each result of an op is floating-point.
template <class Y>
inline constexpr std::array<bool, 1> floating_results{FloatDtype<typename Y::Dtype>};
template <class... Ys>
inline constexpr std::array<bool, sizeof...(Ys)> floating_results<std::tuple<Ys...>>{FloatDtype<typename Ys::Dtype>...};

/// For messages.
template <class Op>
std::string result_name(std::size_t result) {
  return Typed<Op>::Results::count == 1 ? text(Op::name) : text("result ", result, " of ", Op::name);
}

}  // namespace tessera::detail::checks
