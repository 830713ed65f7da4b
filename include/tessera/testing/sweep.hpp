#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/testing/computation.hpp>
#include <tessera/testing/difference.hpp>
#include <tessera/testing/run_trials.hpp>
#include <tessera/testing/values.hpp>

namespace tessera::testing {

/// How closely and how long `sweep` looks.
struct SweepOptions {
  /// The error allowed, relative to the larger of 1 and the one-device value. The default suits `double`, and 1e-5
  /// suits `float`.
  double tolerance = 1e-11;
  /// If set, only a seeded sample of this many layouts is tried on each mesh.
  std::optional<std::size_t> max_layouts = std::nullopt;
};

}  // namespace tessera::testing

namespace tessera::detail::checks {

inline constexpr int samples_per_mesh = 16;

template <int... N>
constexpr std::array<std::array<Dims, 2>, sizeof...(N)> both_formats(std::integer_sequence<int, N...> /*axes*/) {
  return {{{order_of<Contiguous<N + 2>>, order_of<ChannelsLast<N + 2>>}...}};
}

/// From two axes on.
inline constexpr auto orders = both_formats(std::make_integer_sequence<int, max_axes - 1>{});

inline std::vector<AxisSbp> sbps_for(const Operand& operand) {
  std::vector<AxisSbp> sbps{sbp::broadcast};
  if (is_summable(operand.type.elements->dtype)) sbps.push_back(sbp::partial_sum);
  for (int axis = 0; axis < operand.values->shape.size(); ++axis) sbps.push_back(sbp::split(axis));
  return sbps;
}

class Sweep {
 public:
  Sweep(const Computation& computation, const std::vector<Values>& values, const testing::SweepOptions& options)
      : computation_(computation), options_(options), plain_(trial_of(computation, values)) {}

  void run() {
    require(options_.max_layouts != std::size_t{0}, ".max_layouts is 0. Ask for 1 or more, or leave it out");
    one_device_ = run_trials(computation_, Grid::of({1}), {plain_})[0];
    for (const int ranks : {1, 2, 3, 4}) check(Grid::of({ranks}), every_sbp());
    for (const Dims& mesh : {Dims{2, 2}, Dims{2, 3}, Dims{2, 2, 2}}) check(Grid::of(mesh), sampled_sbps(mesh.size()));
    check({.world = 4, .shape = {2}, .ranks = {3, 1}}, sampled_sbps(1));
    check_local_operands(3);
  }

 private:
  /// With random boundaries and formats, and now and then a frozen operand.
  Trial varied(Trial trial) {
    for (Operand& operand : trial.operands) {
      operand.ragged = engine_() % 4 != 0;
      operand.frozen = trial.operands.size() > 1 && engine_() % 4 == 0;
      if (const int axes = operand.values->shape.size(); axes >= 2)
        operand.type.order = &orders[static_cast<std::size_t>(axes - 2)][engine_() % 2];
    }
    return trial;
  }

  std::vector<Trial> every_sbp() {
    std::vector<Trial> trials{plain_};
    for (std::size_t i = 0; i < plain_.operands.size(); ++i) {
      for (Trial trial : std::exchange(trials, {})) {
        for (const AxisSbp each : sbps_for(trial.operands[i])) {
          trial.operands[i].type.sbp = {{each}, 1};
          trials.push_back(trial);
        }
      }
    }
    for (std::size_t i = trials.size(); i-- > 0;) trials.push_back(varied(trials[i]));
    return trials;
  }

  std::vector<Trial> sampled_sbps(int mesh_axes) {
    std::vector<Trial> trials;
    for (int i = 0; i < samples_per_mesh; ++i) {
      trials.push_back(i % 2 == 0 ? plain_ : varied(plain_));
      for (Operand& operand : trials.back().operands) {
        const std::vector<AxisSbp> sbps = sbps_for(operand);
        operand.type.sbp.mesh_axes = mesh_axes;
        for (int k = 0; k < mesh_axes; ++k) operand.type.sbp[k] = sbps[engine_() % sbps.size()];
      }
    }
    return trials;
  }

  void check(const Grid& grid, std::vector<Trial> trials) {
    if (options_.max_layouts && trials.size() > *options_.max_layouts) {
      std::shuffle(trials.begin(), trials.end(), engine_);
      trials.resize(*options_.max_layouts);
    }
    const std::vector<std::vector<Parts>> parts = run_on_ranks(computation_, grid, trials);
    for (std::size_t i = 0; i < trials.size(); ++i)
      describing(trials[i], grid, [&] { judge(trials[i], parts[i], one_device_); });
  }

  /// Each rank has data of its own, and a `Broadcast` operand's gradient is the sum of the ranks' gradients.
  void check_local_operands(int ranks) const {
    const std::size_t arity = plain_.operands.size();
    for (unsigned shared = 0; shared + 1 < 1U << arity; ++shared) {
      if ((shared & computation_.updated) != 0) continue;  // That does not compile.
      Trial trial = plain_;
      for (std::size_t i = 0; i < arity; ++i)
        if (contains(shared, static_cast<int>(i))) trial.operands[i].type.sbp = Broadcast::value;
      std::vector<Trial> each_rank;
      for (int rank = 0; rank < ranks; ++rank) each_rank.emplace_back(trial).rotation = rank;
      const std::vector<Outcome> alone = run_trials(computation_, Grid::of({1}), each_rank);
      Outcome want = alone[0];
      for (std::size_t rank = 1; rank < alone.size(); ++rank)
        for (std::size_t i = 0; i <= arity; ++i)
          if (want[i]) merge(want[i]->data, alone[rank][i]->data, i == 0 || trial.operands[i - 1].type.sbp.is_local());
      const Grid grid = Grid::of({ranks});
      const std::vector<Parts> parts = run_on_ranks(computation_, grid, {trial})[0];
      describing(trial, grid, [&] { judge(trial, parts, want); });
    }
  }

  static void merge(std::vector<double>& all, const std::vector<double>& more, bool local) {
    if (local) all.insert(all.end(), more.begin(), more.end());
    for (std::size_t i = 0; !local && i < all.size(); ++i) all[i] += more[i];
  }

  /// The result comes first: a wrong one says more than the wrong gradients that follow from it.
  void judge(const Trial& trial, const std::vector<Parts>& by_rank, const Outcome& want) const {
    for (std::size_t i = 0; i < want.size(); ++i) {
      const std::optional<Values> got = assemble(by_rank, i);
      const bool updated = i > 0 && trial.operands[i - 1].updated;
      const bool wanted = want[i] && (i == 0 || updated || !trial.operands[i - 1].frozen);
      require(got.has_value() == wanted, entry_name(i, updated), wanted ? ": missing" : ": not wanted");
      const std::string fault = wanted ? difference(*got, *want[i], options_.tolerance) : "";
      require(fault.empty(), entry_name(i, updated), ": ", fault, " as on one device (tolerance ", options_.tolerance,
              "). Check ", i > 0 && !updated ? "backward, then " : "",
              "the signature that this layout leads to. In float, allow for rounding with .tolerance");
    }
  }

  Computation computation_;
  testing::SweepOptions options_;
  Trial plain_;
  Outcome one_device_;
  std::mt19937_64 engine_;
};

}  // namespace tessera::detail::checks

namespace tessera::testing {

/// Checks an op's signatures: runs it forward and backward under every layout, and compares its result and gradients
/// with one device's. Throws an `Error` that names the layout, the ranks and the first element that differs.
///
/// On 1 to 4 ranks it tries every SBP for every operand, with balanced and with ragged boundaries, and `Local` beside
/// `Broadcast`. On 2x2, 2x3 and 2x2x2 meshes and on part of a world it tries a seeded sample. Operands come in several
/// formats, some are frozen, and partial sums are random summands. Extents of 2, 3 and 4 give even, uneven and empty
/// shards. Each of several results is checked in turn, and so are the new values of operands that the op updates.
///
/// `op` is copied for each run. For one that cannot be copied or that holds tensors, pass a function that makes it,
/// which each rank calls. The sweep starts ranks of its own, so call it outside `launch`.
template <detail::checks::OpSource Op>
void sweep(const Op& op, const std::vector<Values>& operands, const SweepOptions& options = {}) {
  using namespace detail::checks;
  for (std::size_t i = 0; i < detail::Typed<OpOf<Op>>::Results::count; ++i)
    run_check("sweep", result_name<OpOf<Op>>(i), [&] { Sweep(below_types(op, i), operands, options).run(); });
}

}  // namespace tessera::testing
