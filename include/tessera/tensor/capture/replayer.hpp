#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/step_handshake.hpp>
#include <tessera/core/list.hpp>
#include <tessera/tensor/capture/recorded_step.hpp>

namespace tessera::detail {

/// What a captured step has done so far.
struct CaptureRecord {
  std::int64_t replays = 0;
  std::string why_eager;
};

class AnyReplayer {
 public:
  AnyReplayer() = default;
  AnyReplayer(const AnyReplayer&) = delete;
  AnyReplayer& operator=(const AnyReplayer&) = delete;
  virtual ~AnyReplayer() = default;

  /// `numbers` are the arguments that are not tensors.
  virtual Variables call(ErasedStep step, std::span<const VariablePtr> arguments, List<std::uint64_t> numbers) = 0;
};

/// Decides for each call whether to run the step, record it or replay it.
///
/// A case is a set of shapes, options and modes. Its first call that leaves no new state behind is only watched. The
/// next is recorded, and if both did the same, later ones are replayed.
template <class D>
class Replayer final : public AnyReplayer {
 public:
  explicit Replayer(CaptureRecord& record) : record_(&record) {}

  Variables call(ErasedStep step, std::span<const VariablePtr> arguments, List<std::uint64_t> numbers) override {
    Key key = key_of(arguments, std::move(numbers));
    record_->why_eager = objection_to(arguments);
    forget_stale_cases();
    Case* known = record_->why_eager.empty() ? find(key, arguments) : nullptr;
    if (known != nullptr) known->last_call = ++calls_;
    pause_ = std::max<std::int64_t>(pause_ - 1, 0);

    Variables results;
    if (known != nullptr && known->graph) {
      results = known->graph->new_results();
      if (!known->graph->is_alive()) drop_graph(*known);
    }
    const bool replays = known != nullptr && known->graph && known->replays < known->audit_at;
    const bool records =
        known != nullptr && !replays && known->refusal.empty() && (known->graph || (pause_ == 0 && has_room(*known)));
    const bool compared = with_all_ranks_;
    const Agreed agreed = compare(replays || records ? known : nullptr, replays);
    if (!agreed.plan || !(replays || records)) return watch(std::move(key), known, compared, step, arguments);

    if (!agreed.parts) known->trace->check_parts();
    if (records) return record(*known, step, arguments);
    known->graph->replay(*known->trace, arguments, results);
    ++known->replays;
    ++known->unaudited;
    ++record_->replays;
    return results;
  }

 private:
  static constexpr std::size_t most_graphs = 8;
  static constexpr std::size_t most_cases = 64;
  /// A graph with fewer replays has cost more than it gained.
  static constexpr std::int64_t worthwhile_replays = 4;
  /// A graph is recorded again after this many replays, to see whether the step still does the same. The interval then
  /// doubles.
  static constexpr std::int64_t first_audit = 64;
  static constexpr std::int64_t longest_interval = 1024;

  struct Key {
    List<Layout> layouts;
    List<std::uint64_t> numbers;

    friend bool operator==(const Key& a, const Key& b) {
      const auto same = [](const Layout& x, const Layout& y) { return x.elements == y.elements && x.same_as(y); };
      return a.numbers == b.numbers &&
             std::equal(a.layouts.begin(), a.layouts.end(), b.layouts.begin(), b.layouts.end(), same);
    }
  };

  struct Case {
    Key key;
    std::unique_ptr<StepTrace<>> trace;
    std::int64_t serial;  ///< Of the call that gave `trace`, among those that all ranks made together; or 0.
    std::int64_t last_call;
    std::size_t bytes;  ///< That a recording allocates, with the copies of the arguments.
    std::unique_ptr<RecordedStep<D>> graph{};
    std::int64_t replays = 0;
    std::int64_t audit_at = 0;
    std::int64_t unaudited = 0;  ///< Replays since the last recording, even of a graph that has been dropped.
    std::string refusal{};       ///< Why it is not recorded again.
    bool found_room = false;     ///< For a recording that other ranks have not yet joined.
  };

  /// What all ranks have in common.
  struct Agreed {
    bool plan;
    bool parts;  ///< All that the step's parts would check.
  };

  static Key key_of(std::span<const VariablePtr> arguments, List<std::uint64_t> numbers) {
    Key key{{}, std::move(numbers)};
    for (const VariablePtr& argument : arguments) key.layouts.push_back(argument->array->layout);
    for (const std::uint64_t role : StepTrace<>::roles_of(arguments)) key.numbers.push_back(role);
    const RankContext* context = current<RankContext>();
    key.numbers.push_back(context != nullptr ? context->seed : 0);
    key.numbers.push_back(recording_enabled() ? 1 : 0);
    key.numbers.push_back(UndoLog::state());
    StepGraph<D>::add_mode(key.numbers);
    return key;
  }

  static const char* objection_to(std::span<const VariablePtr> arguments) {
    for (const VariablePtr& argument : arguments) {
      if (argument->array->elements().device != D::name) return "the step takes a tensor of another device";
      if (argument->node) return "the step takes a tensor that requires a gradient";
    }
    return StepGraph<D>::can_record() ? "" : "the step runs on a default stream";
  }

  Case* find(const Key& key, std::span<const VariablePtr> arguments) {
    for (Case& each : cases_)
      if (each.key == key && each.trace->fits(arguments)) return &each;
    return nullptr;
  }

  /// A step that fills the GPU is long enough to do without a graph. Looking empties the pool's cache, so a rank that
  /// waits for others to record looks only once.
  static bool has_room(Case& known) {
    known.found_room = known.found_room || StepGraph<D>::make_room(known.bytes);
    if (!known.found_room) known.refusal = "the GPU has too little free memory to record the step";
    return known.found_room;
  }

  /// Recording takes time, so it pauses for ever longer while graphs are lost before they have paid for it.
  void drop_graph(Case& known) {
    if (!std::exchange(known.graph, nullptr)) return;
    next_pause_ = known.replays < worthwhile_replays ? std::min(2 * next_pause_ + 1, longest_interval) : 0;
    pause_ = next_pause_;
    known.replays = 0;
  }

  void forget(Case& known) {
    drop_graph(known);
    cases_.erase(static_cast<std::size_t>(&known - cases_.begin()));
  }

  void forget_stale_cases() {
    for (std::size_t i = cases_.size(); i-- > 0;)
      if (cases_[i].trace->is_stale()) forget(cases_[i]);
  }

  /// The one that was called longest ago, if at least `limit` have a graph, or lack one.
  Case* oldest_of(std::size_t limit, bool with_graph) {
    Case* oldest = nullptr;
    std::size_t count = 0;
    for (Case& each : cases_) {
      if ((each.graph != nullptr) != with_graph) continue;
      ++count;
      if (oldest == nullptr || each.last_call < oldest->last_call) oldest = &each;
    }
    return count >= limit ? oldest : nullptr;
  }

  /// Ranks that communicate must record together, and replay graphs of the same recording. Where their counts of
  /// random draws differ, the step runs and reports it.
  [[nodiscard]] Agreed compare(const Case* chosen, bool replays) const {
    if (!with_all_ranks_) return {true, false};
    RankContext& context = *current<RankContext>();
    ++context.captured_calls;
    const std::int64_t plan = chosen != nullptr ? 2 * chosen->serial + (replays ? 1 : 0) : -1;
    const auto [same_plan, same_draws, same_parts] =
        step_handshake<3>(*current<Communicator>()->world(), "a captured step", static_cast<std::uint64_t>(plan),
                          {static_cast<std::uint64_t>(plan), context.global_draws,
                           chosen != nullptr ? chosen->trace->digest_of_parts() : 0});
    return {same_plan && same_draws, same_parts};
  }

  [[nodiscard]] std::int64_t serial() const { return with_all_ranks_ ? current<RankContext>()->captured_calls : 0; }

  Variables watch(Key key, Case* known, bool compared, ErasedStep step, std::span<const VariablePtr> arguments) {
    std::string& why = record_->why_eager;
    auto trace = std::make_unique<StepTrace<>>(D::name, with_all_ranks_, StepTrace<>::roles_of(arguments));
    Variables results;
    std::size_t bytes = StepGraph<D>::memory_of([&] { results = run_traced(*trace, step, arguments); });
    for (const VariablePtr& argument : arguments) bytes += argument->array->storage->bytes();
    if (known != nullptr && !known->refusal.empty()) why = known->refusal;
    if (why.empty()) why = trace->objection();
    if (!why.empty()) return results;

    why = "its shapes, modes, options or outer tensors are new, on this rank or another";
    const bool found_room = known != nullptr && known->found_room;
    if (known != nullptr) forget(*known);
    if (trace->communicates() && !compared) return results;
    if (Case* oldest = oldest_of(most_cases, false)) forget(*oldest);
    cases_.push_back({std::move(key), std::move(trace), serial(), ++calls_, bytes}).found_room = found_room;
    return results;
  }

  Variables record(Case& known, ErasedStep step, std::span<const VariablePtr> arguments) {
    known.graph = nullptr;
    const std::int64_t unaudited = std::exchange(known.unaudited, 0);
    if (Case* oldest = oldest_of(most_graphs, true)) drop_graph(*oldest);
    if (std::exchange(known.found_room, false)) StepGraph<D>::make_room(known.bytes);
    auto trace = std::make_unique<StepTrace<>>(D::name, with_all_ranks_, StepTrace<>::roles_of(arguments));
    auto graph = std::make_unique<RecordedStep<D>>();
    Variables results;
    try {
      results = graph->record(*trace, known.trace->numbers().size(), step, arguments);
    } catch (...) {
      known.refusal = trace->objection();
      throw;
    }
    if (trace->hash() != known.trace->hash())
      trace->stay_eager("depends on a variable of the host that changes. Pass it as an argument");
    record_->why_eager = known.refusal = trace->objection();
    require(unaudited == 0 || known.refusal.empty(),
            "capture: the step now does something else than when it was recorded, so some of its last ", unaudited,
            " replays were wrong: ", known.refusal);
    if (!known.refusal.empty()) return results;

    known.trace = std::move(trace);
    known.graph = std::move(graph);
    known.serial = serial();
    known.audit_at = known.replays + std::clamp(known.replays, first_audit, longest_interval);
    return results;
  }

  CaptureRecord* record_;
  List<Case> cases_;
  std::int64_t calls_ = 0;
  std::int64_t pause_ = 0;  // The calls before the next recording.
  std::int64_t next_pause_ = 0;
  bool with_all_ranks_ = false;  // Whether the step has ever had a collective of the whole job.
};

}  // namespace tessera::detail
