#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <tessera/comm/call.hpp>

// Hashes that tell one data set from another without reading a sample. Checkpoints hold them, so they must not change.

namespace tessera::detail {

/// Of the names in `classes()`, if the data set has that. Each machine may have listed its own copy of a folder.
template <class D>
std::uint64_t hash_of_classes(const D& dataset) {
  std::uint64_t hash = 0;
  if constexpr (requires { std::string_view(*dataset.classes().begin()); })
    for (const auto& name : dataset.classes()) hash = hash_text(hash, name);
  return hash;
}

/// Of the `label(i)` and the last part of `path(i)`, where the data set has those, for up to 4096 evenly spread
/// samples. So a folder may move, and its photos may be mended or resized. A `fingerprint()` takes their place.
template <class D>
std::uint64_t hash_of_samples(const D& dataset) {
  if constexpr (requires { std::uint64_t{dataset.fingerprint()}; }) return dataset.fingerprint();
  const auto size = static_cast<std::int64_t>(dataset.size());
  std::uint64_t hash = 0;
  for (std::int64_t i = 0; i < size; i += size / 4096 + 1) {
    if constexpr (requires { dataset.path(i).filename().string(); })
      hash = hash_text(hash, dataset.path(i).filename().string());
    if constexpr (requires {
                    { dataset.label(i) } -> std::integral;
                  })
      hash = hash_combine(hash, static_cast<std::int64_t>(dataset.label(i)));
  }
  return hash;
}

}  // namespace tessera::detail
