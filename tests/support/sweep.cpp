#include "support/sweep.hpp"

#include <algorithm>
#include <random>

namespace tessera::test {
namespace {

using detail::Dims;

constexpr int samples_per_mesh = 16;

template <int... N>
constexpr std::array<std::array<Dims, 2>, sizeof...(N)> both_formats(std::integer_sequence<int, N...> /*axes*/) {
  return {{{detail::order_of<Contiguous<N + 2>>, detail::order_of<ChannelsLast<N + 2>>}...}};
}

/// From two axes on.
constexpr auto orders = both_formats(std::make_integer_sequence<int, max_axes - 1>{});

std::vector<AxisSbp> sbps_for(const Operand& operand) {
  std::vector<AxisSbp> sbps{sbp::broadcast};
  const std::string_view dtype = operand.type.elements->dtype;
  if (dtype != "bool" && dtype != "uint8_t") sbps.push_back(sbp::partial_sum);
  for (int axis = 0; axis < operand.values->shape.size(); ++axis) sbps.push_back(sbp::split(axis));
  return sbps;
}

class Sweep {
 public:
  Sweep(const Computation& computation, const std::vector<Values>& values, double tolerance)
      : computation_(computation), tolerance_(tolerance), plain_(trial_of(computation, values)) {}

  void run() {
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
    if (sweep_limit && trials.size() > *sweep_limit) {
      std::shuffle(trials.begin(), trials.end(), engine_);
      trials.resize(*sweep_limit);
    }
    const std::vector<Outcome> outcomes = run_trials(computation_, grid, trials);
    for (std::size_t i = 0; i < trials.size(); ++i) judge(trials[i], grid, outcomes[i], one_device_);
  }

  /// Each rank has data of its own, and a `Broadcast` operand's gradient is the sum of the ranks' gradients.
  void check_local_operands(int ranks) const {
    const std::size_t arity = plain_.operands.size();
    for (unsigned shared = 0; shared + 1 < 1U << arity; ++shared) {
      Trial trial = plain_;
      for (std::size_t i = 0; i < arity; ++i)
        if (detail::contains(shared, static_cast<int>(i))) trial.operands[i].type.sbp = Broadcast::value;
      std::vector<Trial> each_rank;
      for (int rank = 0; rank < ranks; ++rank) each_rank.emplace_back(trial).rotation = rank;
      const std::vector<Outcome> alone = run_trials(computation_, Grid::of({1}), each_rank);
      Outcome want = alone[0];
      for (std::size_t rank = 1; rank < alone.size(); ++rank)
        for (std::size_t i = 0; i <= arity; ++i)
          if (want[i]) merge(want[i]->data, alone[rank][i]->data, i == 0 || trial.operands[i - 1].type.sbp.is_local());
      judge(trial, Grid::of({ranks}), run_trials(computation_, Grid::of({ranks}), {trial})[0], want);
    }
  }

  static void merge(std::vector<double>& all, const std::vector<double>& more, bool local) {
    if (local) all.insert(all.end(), more.begin(), more.end());
    for (std::size_t i = 0; !local && i < all.size(); ++i) all[i] += more[i];
  }

  void judge(const Trial& trial, const Grid& grid, const Outcome& got, const Outcome& want) const {
    for (std::size_t i = 0; i < want.size(); ++i) {
      const bool wanted = want[i] && (i == 0 || !trial.operands[i - 1].frozen);
      Verdict verdict{got[i].has_value() == wanted ? "" : (wanted ? "missing" : "not wanted")};
      if (got[i] && wanted) verdict = compare(*got[i], *want[i], tolerance_);
      if (!verdict)
        detail::fail(describe(trial, grid), ": ", i == 0 ? "result" : detail::text("gradient ", i - 1), ": ",
                     verdict.fault);
    }
  }

  Computation computation_;
  double tolerance_;
  Trial plain_;
  Outcome one_device_;
  std::mt19937_64 engine_;
};

}  // namespace

Verdict sweep_computation(const Computation& computation, const std::vector<Values>& operands, double tolerance) {
  try {
    Sweep(computation, operands, tolerance).run();
  } catch (const Error& error) {
    return {error.what()};
  }
  return {};
}

}  // namespace tessera::test
