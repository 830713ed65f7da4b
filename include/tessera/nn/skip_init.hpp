#pragma once

#include <concepts>
#include <type_traits>

#include <tessera/array/array.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera {
namespace detail {

struct TESSERA_VISIBLE SkippingInit{};

/// Begins a random initialiser. False if it is to be skipped, and then `array` has no values until it is written.
inline bool begin_init(const Array& array) {
  array.mark_written();
  if (current<SkippingInit>() == nullptr) return true;
  array.storage->mark_unset();
  return false;
}

}  // namespace detail

namespace nn {

/// `make()`, without the work of the random initialisers of `nn::init`, for a model that is about to be loaded:
///
///     auto model = nn::skip_init([&] { return models::resnet50<Cpu, float>(all); });
///
/// Using a weight that was neither loaded nor written since is an error. Later random numbers are as without it.
template <std::invocable Make>
[[nodiscard]] std::invoke_result_t<const Make&> skip_init(const Make& make) {
  detail::SkippingInit skipping;
  const detail::Current<detail::SkippingInit> scope(skipping);
  return make();
}

}  // namespace nn
}  // namespace tessera
