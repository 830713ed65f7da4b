#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// Calls `visit(input, weight)` for the taps of linear interpolation at `position` along `extent` inputs, which share
/// `weight`. Past an end it takes that end.
template <class W, class Visit>
TESSERA_HOST_DEVICE void for_each_tap_between(double position, std::int64_t extent, double weight, const Visit& visit) {
  const auto last = static_cast<double>(extent - 1);
  const double within = position < 0 ? 0 : (position > last ? last : position);
  const auto low = static_cast<std::int64_t>(within);
  const double fraction = within - static_cast<double>(low);
  visit(low, static_cast<W>(weight * (1 - fraction)));
  if (fraction > 0) visit(low + 1, static_cast<W>(weight * fraction));
}

/// A sparse linear map along one axis, in host memory: each output is a weighted sum of a few inputs, its taps. The
/// transpose takes gradients back by gathering, so it needs no atomics and adds in a fixed order.
template <class W>
struct Taps {
  std::vector<std::int64_t> starts{0};  ///< Where each output's taps begin, and where the last one's end.
  std::vector<std::int64_t> inputs;
  std::vector<W> weights;

  [[nodiscard]] std::int64_t outputs() const { return std::ssize(starts) - 1; }

  /// Adds a tap to the output in the making. It merges with either of the last two if it has their input.
  void add(std::int64_t input, W weight) {
    if (weight == 0) return;
    const auto first = static_cast<std::size_t>(starts.back());
    for (std::size_t tap = inputs.size(); tap > first && tap + 2 > inputs.size(); --tap) {
      if (inputs[tap - 1] != input) continue;
      weights[tap - 1] += weight;
      return;
    }
    inputs.push_back(input);
    weights.push_back(weight);
  }

  /// Adds the taps of linear interpolation at `position` along `extent` inputs.
  void add_between(double position, std::int64_t extent) {
    for_each_tap_between<W>(position, extent, 1, [this](std::int64_t input, W weight) { add(input, weight); });
  }

  void end_output() { starts.push_back(std::ssize(inputs)); }

  /// For each of the `extent` inputs, the outputs that read it, in order.
  [[nodiscard]] Taps transposed(std::int64_t extent) const {
    Taps back{std::vector<std::int64_t>(static_cast<std::size_t>(extent) + 1), inputs, weights};
    for (const std::int64_t input : inputs) ++back.starts[static_cast<std::size_t>(input) + 1];
    std::partial_sum(back.starts.begin(), back.starts.end(), back.starts.begin());
    std::vector<std::int64_t> next = back.starts;
    for (std::size_t output = 0, tap = 0; tap < inputs.size(); ++tap) {
      while (starts[output + 1] == static_cast<std::int64_t>(tap)) ++output;
      const auto slot = static_cast<std::size_t>(next[static_cast<std::size_t>(inputs[tap])]++);
      back.inputs[slot] = static_cast<std::int64_t>(output);
      back.weights[slot] = weights[tap];
    }
    return back;
  }
};

/// `Taps` as a kernel reads them.
template <class W>
struct TapsView {
  const std::int64_t* starts;
  const std::int64_t* inputs;
  const W* weights;
};

template <class W>
TapsView<W> view_of(const Taps<W>& taps) {
  return {taps.starts.data(), taps.inputs.data(), taps.weights.data()};
}

}  // namespace tessera::detail
