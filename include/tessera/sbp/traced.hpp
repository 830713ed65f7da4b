#pragma once

#include <type_traits>

#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// The SBP `S` of a tensor that exists only inside `decltype`, with the step that made it. `plan_of` reads the steps
/// back, so every function with an explicit return type has a plan, and none has to declare one.
template <class S, class Step>
struct Traced {
  static constexpr MeshSbp value = S::value;
};

template <class S>
inline constexpr bool is_traced = false;
template <class S, class Step>
inline constexpr bool is_traced<Traced<S, Step>> = true;

/// `S`, traced if any of the `Sources` is.
template <class S, class Step, class... Sources>
using TracedLike = std::conditional_t<(is_traced<Sources> || ...), Traced<S, Step>, S>;

/// The step of an explicit conversion from SBP `From`.
template <class From>
struct ConvertedFrom;

/// Stands for steps that the plan has from another use of the tensor.
struct ListedElsewhere;

/// The step of a conversion to a placement that may be another.
template <class From>
struct MovedFrom;

}  // namespace tessera::detail
