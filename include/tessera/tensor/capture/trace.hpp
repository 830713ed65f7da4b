#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/step_watch.hpp>

namespace tessera::detail {

/// What one run of a step has used and changed outside itself. It tells whether another would do the same, and does a
/// replay's share on the host.
template <class = OnDemand>
class StepTrace final : public StepWatch {
 public:
  /// `with_all_ranks` is set at the first collective of the whole job. `roles` are the `roles_of` the call's arguments.
  StepTrace(std::string_view device, bool& with_all_ranks, List<std::uint64_t> roles)
      : StepWatch(next_sequence()), device_(device), with_all_ranks_(&with_all_ranks), roles_(std::move(roles)) {
    const Draws none{};
    reserve(&none, sizeof(none));
  }

  /// For each argument, the first that is the same tensor. A recording has copies, which do not tell that.
  static List<std::uint64_t> roles_of(std::span<const VariablePtr> arguments) {
    List<std::uint64_t> roles(arguments.size());
    for (std::size_t i = 0; i < arguments.size(); ++i)
      while (arguments[roles[i]]->array->storage != arguments[i]->array->storage) ++roles[i];
    return roles;
  }

  /// The step is recorded, and its kernels find their numbers in `bytes` at `numbers`.
  void record_with(void* numbers, std::size_t bytes) {
    on_device_ = static_cast<std::byte*>(numbers);
    room_ = bytes;
  }

  /// Runs `step`, with `arguments` as its own.
  void watch(std::span<const VariablePtr> arguments, FunctionRef<void()> step) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      Memory& argument = see(arguments[i]->array->storage);
      argument.kind = Kind::argument;
      argument.name = roles_[i];
    }
    next_name_ = arguments.size();
    const Communicator* communicator = current<Communicator>();
    if (communicator != nullptr) traffic_ = communicator->traffic();
    const Current<StepWatch> watching(*this);
    step();
    if (communicator != nullptr) traffic_ = communicator->traffic() - traffic_;
    const Draws now = draws_so_far();
    draws_ = {now.global - first_draws_.global, now.local - first_draws_.local};
    note(draws_.global);
    note(draws_.local);
    if (communicates_ && !reaches_all_) stay_eager("communicates among only some of the job's ranks");
  }

  /// After `watch`. The caller holds the only handles to `results`.
  void close(std::span<const VariablePtr> results) {
    for (const VariablePtr& result : results) {
      const std::shared_ptr<Storage>& memory = result->array->storage;
      if (result->array->elements().device != device_) stay_eager("returns a tensor of another device");
      if (memory->made_in() != id() || result->array.use_count() > 1 || memory.use_count() > 1)
        stay_eager("returns a tensor that it also keeps, or that it has not computed");
      Memory& known = see(memory);
      known.kind = Kind::result;
      note(known.name);
    }
    List<Memory> outer;
    for (Memory& each : memories_) {
      const std::shared_ptr<Storage> alive = each.storage.lock();
      if (each.kind == Kind::own && alive)
        stay_eager("leaves a new tensor behind, such as a gradient, or one that it assigns to an outer variable");
      if (each.kind == Kind::argument && alive && alive->version() != each.version)
        stay_eager("changes an argument in place");
      if (each.kind != Kind::outer) continue;
      if (!alive || alive->data() != each.data) {
        stay_eager("frees or moves a tensor from outside it");
        continue;
      }
      each.writes = alive->version() - each.version;
      each.changes = alive->outer_changes();
      note(each.writes);
      outer.push_back(std::move(each));
    }
    memories_ = std::move(outer);
    places_.clear();
    blocks_.clear();
  }

  /// Why the step cannot be replayed, or empty.
  [[nodiscard]] const std::string& objection() const { return objection_; }
  [[nodiscard]] bool communicates() const { return communicates_; }
  [[nodiscard]] std::span<const std::byte> numbers() const { return numbers_; }

  /// Whether it will never fit again.
  [[nodiscard]] bool is_stale() const {
    for (const Memory& each : memories_) {
      const std::shared_ptr<Storage> alive = each.storage.lock();
      if (!alive || alive->data() != each.data || alive->outer_changes() != each.changes) return true;
      if (alive->is_unset() || (each.writes > 0 && alive->is_shared())) return true;
    }
    for (const Flag& flag : flags_)
      if (!*flag.alive) return true;
    return false;
  }

  /// For one that is not stale: whether the step would now do the same with `arguments`.
  [[nodiscard]] bool fits(std::span<const VariablePtr> arguments) const {
    for (const Flag& flag : flags_)
      if (*flag.address != flag.value) return false;
    for (const auto& [address, leaf] : leaves_)
      if (leaf->gradient) return false;
    for (const Memory& each : memories_)
      for (const VariablePtr& argument : arguments)
        if (each.writes > 0 && argument->array->storage->data() == each.data) return false;
    for (const Part& part : parts_)
      if (!part.state->is_unchanged()) return false;
    return true;
  }

  void check_parts() {
    for (const Part& part : parts_) part.state->check();
  }

  [[nodiscard]] std::uint64_t digest_of_parts() const {
    std::uint64_t hash = 0;
    for (const Part& part : parts_) hash = mix_bits(hash + part.state->digest());
    return hash;
  }

  /// Brings `numbers()` up to date for a replay.
  void fill_numbers() {
    const Draws now = draws_so_far();
    const Draws later{now.global - first_draws_.global, now.local - first_draws_.local};
    std::memcpy(numbers_.data(), &later, sizeof(later));
    for (const Part& part : parts_) part.state->fill(numbers_.data());
  }

  /// Leaves the host as the step would have.
  void advance() {
    for (const Memory& each : memories_) {
      if (each.writes == 0) continue;
      const std::shared_ptr<Storage> alive = each.storage.lock();
      for (std::uint64_t i = 0; alive && i < each.writes; ++i) alive->count_write();
    }
    if (RankContext* context = current<RankContext>()) {
      context->global_draws += draws_.global;
      context->local_draws += draws_.local;
      current<Communicator>()->count_again(traffic_);
    }
    for (const Part& part : parts_) part.state->advance();
  }

  void stay_eager(std::string_view what) override {
    if (objection_.empty()) objection_ = text("the step ", what);
  }

  void forbid_recording(std::string_view what) override {
    stay_eager(what);
    require(on_device_ == nullptr, "capture: the step ", what,
            ", which cannot be recorded, and did not the last time. Pass what decides that as an argument");
  }

  void add_block(const std::shared_ptr<Storage>& memory) override {
    const auto start = reinterpret_cast<std::uintptr_t>(memory->data());
    blocks_.erase(blocks_.lower_bound(start), blocks_.lower_bound(start + memory->bytes()));
    blocks_[start] = memory;
  }

  void note_address(std::uintptr_t address) override {
    auto block = blocks_.upper_bound(address);
    if (block == blocks_.begin()) return note(0);
    const std::shared_ptr<Storage> alive = (--block)->second.lock();
    note(alive && address - block->first < alive->bytes() ? address - block->first : 0);
  }

  void use(const std::shared_ptr<Storage>& memory, std::string_view device) override {
    if (device != device_) return forbid_recording(text("uses a ", device, " tensor"));
    see(memory);
  }

  void read(const Variable& operand) override {
    use(operand.array->storage, operand.array->elements().device);
    for (const std::int64_t extent : operand.array->shape()) note(static_cast<std::uint64_t>(extent));
    if (!operand.is_recorded() || operand.node->sequence > id()) return;
    if (!operand.node->is_leaf()) return stay_eager("uses a tensor whose history lies outside it");
    if (leaves_.try_emplace(operand.node.get(), operand.node).second && operand.node->gradient)
      stay_eager("adds to gradients from before it");
  }

  void depend_on(const bool& flag, const Lifetime& lifetime) override {
    flags_.push_back({&flag, flag, lifetime.witness()});
  }

  void communicate(bool with_all_ranks) override {
    communicates_ = true;
    if (with_all_ranks) *with_all_ranks_ = reaches_all_ = true;
  }

  const std::uint64_t* later_draws(bool local) override {
    return on_device_ != nullptr ? reinterpret_cast<const std::uint64_t*>(on_device_) + (local ? 1 : 0) : nullptr;
  }

  Numbers reserve(const void* values, std::size_t bytes) override {
    const std::size_t offset = numbers_.size();
    if (on_device_ != nullptr && offset + bytes > room_) {
      stay_eager("does not do the same each time");
      return {0, nullptr};
    }
    for (std::size_t i = 0; i < round_bytes_up(bytes, alignof(std::max_align_t)); ++i) numbers_.push_back({});
    std::memcpy(numbers_.data() + offset, values, bytes);
    return {offset, on_device_ != nullptr ? on_device_ + offset : nullptr};
  }

  std::unique_ptr<StepPart>& part_of(const void* owner) override {
    for (Part& part : parts_)
      if (part.owner == owner) return part.state;
    return parts_.push_back({owner, nullptr}).state;
  }

 private:
  enum class Kind : std::uint8_t { outer, own, argument, result };

  struct Memory {
    std::weak_ptr<Storage> storage;
    Kind kind;
    const void* data;
    std::uint64_t version;
    std::uint64_t name;  ///< The same in every run that does the same: an address, or for the step's own a number.
    std::uint64_t writes = 0;
    std::uint32_t changes = 0;
  };

  struct Flag {
    const bool* address;
    bool value;
    Lifetime::Witness alive;
  };

  struct Part {
    const void* owner;
    std::unique_ptr<StepPart> state;
  };

  struct Draws {
    std::uint64_t global;
    std::uint64_t local;
  };

  static Draws draws_so_far() {
    const RankContext* context = current<RankContext>();
    return context != nullptr ? Draws{context->global_draws, context->local_draws} : Draws{};
  }

  /// Each use notes which tensor it is of.
  Memory& see(const std::shared_ptr<Storage>& memory) {
    const auto [place, is_new] = places_.try_emplace(memory.get(), memories_.size());
    if (is_new || memories_[place->second].storage.expired()) {
      place->second = memories_.size();
      const Kind kind = memory->made_in() == id() ? Kind::own : Kind::outer;
      const std::uint64_t name = kind == Kind::own ? next_name_++ : reinterpret_cast<std::uintptr_t>(memory->data());
      memories_.push_back({memory, kind, memory->data(), memory->version(), name});
    }
    Memory& known = memories_[place->second];
    add_block(memory);
    if (current<StepWatch>() != this) return known;
    if (known.kind == Kind::own && memory->borrowed()) stay_eager("wraps memory that is not Tessera's");
    note(known.name);
    return known;
  }

  std::string_view device_;
  bool* with_all_ranks_;
  List<std::uint64_t> roles_;
  std::uint64_t next_name_ = 0;
  std::string objection_;

  List<Memory> memories_;
  std::map<const Storage*, std::size_t> places_;
  std::map<std::uintptr_t, std::weak_ptr<Storage>> blocks_;  // By address.
  std::map<const Node*, NodePtr> leaves_;
  List<Flag> flags_;
  List<Part> parts_;

  Draws first_draws_ = draws_so_far();
  Draws draws_{};
  Traffic traffic_;
  bool communicates_ = false;
  bool reaches_all_ = false;

  List<std::byte> numbers_;
  std::byte* on_device_ = nullptr;
  std::size_t room_ = 0;
};

}  // namespace tessera::detail
