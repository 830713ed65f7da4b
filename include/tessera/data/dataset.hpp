#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/data/random.hpp>

namespace tessera::data {

/// A sample that is at fault itself, such as a broken image. It is the only error that a loader's `.skip_bad` passes
/// over, so do not throw it for a fault of the machine, such as a lack of memory.
class BadSample : public Error {
 public:
  using Error::Error;
};

/// Anything with `size()` and either `read(index, random)` or `[index]`, which several threads call at once.
template <class D>
concept Dataset = requires(const D& dataset) {
  { dataset.size() } -> std::integral;
} && (requires(const D& dataset, std::int64_t index, Random& random) { dataset.read(index, random); } ||
                   requires(const D& dataset, std::int64_t index) { dataset[index]; });

}  // namespace tessera::data

namespace tessera::detail {

template <class... Parts>
void require_good(bool holds, const Parts&... parts) {
  if (!holds) throw data::BadSample(text(parts...));
}

template <data::Dataset D>
decltype(auto) read_sample(const D& dataset, std::int64_t index, data::Random& random) {
  if constexpr (requires { dataset.read(index, random); }) {
    return dataset.read(index, random);
  } else {
    return dataset[static_cast<decltype(dataset.size())>(index)];
  }
}

/// The file that a sample comes from, if the data set has `path(index)`.
template <data::Dataset D>
std::string sample_file(const D& dataset, std::int64_t index) {
  if constexpr (requires { dataset.path(index).string(); }) {
    return dataset.path(index).string();
  } else {
    return {};
  }
}

inline void check_sample_index(const char* op, std::int64_t index, std::int64_t size) {
  require(index >= 0 && index < size, op, ": no sample ", index, " among ", size);
}

}  // namespace tessera::detail

namespace tessera::data {

/// What reading `D` gives.
template <Dataset D>
using SampleOf =
    std::remove_cvref_t<decltype(detail::read_sample(std::declval<const D&>(), 0, std::declval<Random&>()))>;

}  // namespace tessera::data
