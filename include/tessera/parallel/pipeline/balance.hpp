#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>

#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>

namespace tessera::detail {

/// For each of `costs`, its run, when they are cut into `runs` runs of at least one. The dearest run costs the least
/// that it can, and the others are kept even.
template <class = OnDemand>
List<std::size_t> balanced_runs(std::span<const double> costs, std::size_t runs) {
  for (const double cost : costs)
    require(cost >= 0 && std::isfinite(cost), "balance: a block costs ", cost, ". Give finite costs of 0 or more");
  struct Best {
    double dearest = std::numeric_limits<double>::infinity();
    double squares = 0;
    std::size_t end = 0;  ///< Of the first run.
  };
  const std::size_t count = costs.size();
  List<List<Best>> best(runs + 1, List<Best>(count + 1));  // By the runs that are left, and the block that is next.
  best[0][count].dearest = 0;
  for (std::size_t left = 1; left <= runs; ++left) {
    for (std::size_t begin = 0; begin + left <= count; ++begin) {
      double sum = 0;
      for (std::size_t end = begin + 1; end + left - 1 <= count; ++end) {
        sum += costs[end - 1];
        const Best& rest = best[left - 1][end];
        const Best cut{std::max(sum, rest.dearest), sum * sum + rest.squares, end};
        Best& known = best[left][begin];
        if (cut.dearest < known.dearest || (cut.dearest == known.dearest && cut.squares <= known.squares)) known = cut;
      }
    }
  }
  List<std::size_t> run_of;
  for (std::size_t run = 0; run < runs; ++run)
    for (const std::size_t end = best[runs - run][run_of.size()].end; run_of.size() < end;) run_of.push_back(run);
  return run_of;
}

}  // namespace tessera::detail
