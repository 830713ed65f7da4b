#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <tessera/array/array.hpp>
#include <tessera/array/replicas.hpp>
#include <tessera/autograd/backward_order.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/comm/step_handshake.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/process_wide.hpp>

namespace tessera::detail {

/// While one is current and `holds`, the ranks of a step are known to have the same graph and the same gradients so
/// far.
struct TESSERA_VISIBLE RanksAlike {
  bool holds = false;
};

/// Takes the least or the largest of numbers that follow from a rank's graph and gradients. Ranks that are known to be
/// alike have nothing to send.
inline void agree_on_gradients(const Mesh& mesh, const Call& call, const Segment& numbers) {
  if (const RanksAlike* alike = current<RanksAlike>(); alike != nullptr && alike->holds) return;
  communicator_of(mesh, call.origin).all_reduce(mesh.group(), call, {&numbers, 1});
}

/// What the ranks of an optimizer must have in common before a step, or their replicas would drift apart. Checking it
/// takes one all-reduce of a few numbers, which also tells whether the ranks are alike.
template <class = OnDemand>
class StepAgreement {
 public:
  using Trainable = std::span<const Variable* const>;

  explicit StepAgreement(std::string_view optimizer) : op_(optimizer) {}

  RanksAlike alike;

  /// A `Local` one is each rank's own, and then this returns false.
  bool add_parameter(std::string_view name, const Array& array) {
    const MeshPtr& mesh = array.distribution().mesh;
    if (!mesh) return false;
    has_one_mesh_ = has_one_mesh_ && (!ranks_ || ranks_ == mesh);
    key_ = hash_combine(key_, array.shape().product());
    ranks_ = ranks_ ? joined(ranks_, *mesh, op_) : mesh;
    if (has_replicas(array)) replicated_.push_back({name, &array});
    return true;
  }

  /// `group` is negative for an option of the whole optimizer.
  void add_option(std::string_view name, double value, int group = -1) {
    options_.push_back({name, group});
    values_.push_back(std::bit_cast<std::int64_t>(value + 0.0));
  }

  /// This rank's communicator, if the parameters span several processes. Otherwise null.
  [[nodiscard]] const Communicator* between_processes() const {
    if (!has_peers()) return nullptr;
    const Communicator& communicator = communicator_of(*ranks_, op_);
    return communicator.joins_processes() ? &communicator : nullptr;
  }

  /// The in-place writes that replicated parameters have had on this rank.
  [[nodiscard]] std::int64_t writes() const {
    std::uint64_t sum = 0;
    for (const NamedArray& each : replicated_) sum += each.array->storage->version();
    return static_cast<std::int64_t>(sum);
  }

  /// A hash of the options and the new writes. `earlier_writes` is `settled_writes()` after the last step.
  [[nodiscard]] std::uint64_t digest(std::int64_t earlier_writes) const {
    return hash_combine(hash_of_options(), writes() - earlier_writes);
  }

  /// Values are compared only if some rank has written more often.
  void check(std::int64_t earlier_writes) { meet(earlier_writes, nullptr, {}); }

  /// `check` before the backward from `loss`, so that gradients can start on their way without further handshakes. The
  /// stages of a pipeline cannot meet there.
  void check_before_backward(std::int64_t earlier_writes, const Node* loss, Trainable parameters) {
    if (!has_one_mesh_) return;
    meet(earlier_writes, loss, parameters);
    met_early_ = true;
    unchecked_writes_ = -writes();
  }

  /// `check`, or after `check_before_backward` a look at whether backward did what its graph said.
  void check_after_backward(std::int64_t earlier_writes, Trainable parameters) {
    if (!met_early_) return meet(earlier_writes, nullptr, parameters);
    unchecked_writes_ += writes();
    alike.holds = alike.holds && is_foreseen_ && expected_ == hash_of_use(BackwardOrder(), parameters);
  }

  /// `writes()`, less those that the next check has yet to count.
  [[nodiscard]] std::int64_t settled_writes() const { return writes() - unchecked_writes_; }

 private:
  struct Option {
    std::string_view name;
    int group;
  };

  [[nodiscard]] bool has_peers() const { return ranks_ && ranks_->size() > 1 && ranks_->has_self(); }

  static bool is_global(const Variable& parameter) { return parameter.array->distribution().mesh != nullptr; }

  /// Of which parameters have gradients after this backward.
  static std::uint64_t hash_of_use(const BackwardOrder& order, Trainable parameters) {
    std::uint64_t hash = 0;
    for (const Variable* each : parameters) {
      const bool is_used = each->node->gradient || order.left_after(*each->node) != BackwardOrder::unreached;
      if (is_global(*each)) hash = mix_bits(hash_combine(hash, is_used ? 1 : 0));
    }
    return hash;
  }

  /// Of all that the planning and the reduction of gradients would compare.
  static std::uint64_t hash_of_gradients(const BackwardOrder& order, Trainable parameters) {
    std::uint64_t hash = current<RankContext>()->global_draws;
    const auto add = [&](std::int64_t value) { hash = mix_bits(hash_combine(hash, value)); };
    add(order.tails().back());
    for (const Variable* each : parameters) {
      if (!is_global(*each)) continue;
      add(each->array->shape().product());
      add(each->node->gradient ? encode(each->node->gradient.sbp()) : 0);
      add(order.left_after(*each->node));
    }
    return hash;
  }

  [[nodiscard]] std::uint64_t hash_of_options() const {
    std::uint64_t hash = 0;
    for (const std::int64_t value : values_) hash = mix_bits(hash_combine(hash, value));
    return hash;
  }

  void meet(std::int64_t earlier_writes, const Node* loss, Trainable parameters) {
    if (!has_peers()) return;
    const BackwardOrder order(loss);
    const auto written = static_cast<std::uint64_t>(writes() - earlier_writes);
    const auto [same_options, same_writes, same_gradients] =
        step_handshake<3>(*ranks_, op_, key_, {hash_of_options(), written, hash_of_gradients(order, parameters)});
    if (!same_options) report_options();
    if (!same_writes) check_replicas(op_, *ranks_, replicated_);
    alike.holds = same_gradients;
    expected_ = hash_of_use(order, parameters);
    is_foreseen_ = !order.contains("recompute");  // It builds a graph of its own, which may differ by rank.
  }

  [[nodiscard]] Call call(std::int64_t count) const {
    return {Collective::metadata, op_, &elements_of<Cpu, std::int64_t>, {count}, ReduceOp::max};
  }

  [[gnu::cold]] void report_options() const {
    const std::size_t count = values_.size();
    List<std::int64_t> all(count * ranks_->group().size());
    communicator_of(*ranks_, op_)
        .all_gather(ranks_->group(), call(std::ssize(values_)), values_.data(), all.data(), std::ssize(values_));
    for (std::size_t i = count; i < all.size(); ++i) {
      const Option& option = options_[i % count];
      require(all[i] == all[i % count], op_, ": ", option.name,
              option.group < 0 ? "" : text(" of group ", option.group), " is ", std::bit_cast<double>(all[i % count]),
              " on rank ", ranks_->rank_at(0), " but ", std::bit_cast<double>(all[i]), " on rank ",
              ranks_->rank_at(static_cast<int>(i / count)),
              ", so the ranks would train different models. Set options and schedules alike on every rank");
    }
  }

  std::string_view op_;
  MeshPtr ranks_;
  List<NamedArray> replicated_;
  List<Option> options_;
  List<std::int64_t> values_;
  std::uint64_t key_ = 0;  // Tells one optimizer's steps from another's.
  std::uint64_t expected_ = 0;
  std::int64_t unchecked_writes_ = 0;
  bool has_one_mesh_ = true;
  bool met_early_ = false;
  bool is_foreseen_ = false;
};

}  // namespace tessera::detail
