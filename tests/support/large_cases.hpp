#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/comm/launch.hpp>

#include "support/reference.hpp"

// Cases from PyTorch that are larger than a vector register and a thread's share, and too large to store. Both sides
// make the operands from one formula, and compare digests of the results. `large` in reference/writer.py is the twin.

namespace tessera::test {

/// Values in (-1, 1) that are exact in `float`, and do not repeat within 65,521.
inline Values pattern(const detail::Dims& shape, std::size_t seed) {
  Values values{shape, std::vector<double>(static_cast<std::size_t>(shape.product()))};
  for (std::size_t i = 0; i < values.data.size(); ++i)
    values.data[i] = (static_cast<double>((i + 1000 * seed) * 40507 % 65521) - 32760) / 32768;
  return values;
}

/// Seven sums in which every element has a weight of its own, scaled to the size of one element.
inline Values digest(const Values& values) {
  Values sums{{7}, std::vector<double>(7)};
  const double scale = 1 / std::sqrt(static_cast<double>(values.data.size()));
  for (std::size_t i = 0; i < values.data.size(); ++i)
    sums.data[i % 7] += values.data[i] * std::cos(static_cast<double>(i * i % 1009)) * scale;
  return sums;
}

/// Compares the result and the gradients, on 2 ranks of 3 threads.
inline Verdict check_large(const Reference& torch, const std::string& name, const Computation& computation,
                           double tolerance = 1e-9) {
  using detail::text;
  const auto run = [&](World& world) {
    const auto check = [&](const std::string& what, const detail::ArrayPtr& array) {
      const Verdict verdict = compare(digest(whole_values(array)), torch[name + what], tolerance);
      require(verdict.fault.empty(), name, what, ": ", verdict.fault);
    };
    std::vector<detail::VariablePtr> operands;
    for (const OperandType& type : computation.operands) {
      const std::size_t i = operands.size();
      const bool stored = torch.contains(text(name, ".x", i));
      detail::Dims shape;
      if (!stored)
        for (const double extent : torch[text(name, ".shape", i)].data) shape.push_back(std::llround(extent));
      const Values values = stored ? torch[text(name, ".x", i)] : pattern(shape, i);
      operands.push_back(detail::make_variable(
          scatter(values, {type.elements, type.order, {values.shape, mesh_of(world.placement()), type.sbp}})));
      detail::set_requires_grad(*operands.back(), !stored);
    }
    const detail::VariablePtr y = computation.run(operands);
    check(".y", y->array);
    detail::run_backward(y->node, scatter(pattern(y->array->shape(), 9), y->array->layout.gradient()), false);
    for (std::size_t i = 0; i < operands.size(); ++i)
      if (operands[i]->node) check(text(".dx", i), operands[i]->node->gradient.value());
  };
  return verdict_of([&] { launch({.ranks = 2, .threads = 3, .timeout = 60}, run); });
}

}  // namespace tessera::test
