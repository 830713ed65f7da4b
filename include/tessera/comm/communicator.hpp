#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/comm/confinement.hpp>
#include <tessera/comm/mesh.hpp>
#include <tessera/comm/traffic.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/process.hpp>

namespace tessera::detail {

/// A rank's door to the others: it owns the rank's meshes, and counts what passes to the transports.
class TESSERA_VISIBLE Communicator {
 public:
  Communicator(Transport& transport, int rank, int ranks) : transport_(&transport), rank_(rank), ranks_(ranks) {
    std::vector<int> all(static_cast<std::size_t>(ranks));
    for (int each = 0; each < ranks; ++each) all[static_cast<std::size_t>(each)] = each;
    mesh({ranks}, std::move(all));
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const Traffic& traffic() const { return traffic_; }
  [[nodiscard]] const MeshPtr& world() const { return meshes_[0]; }
  [[nodiscard]] bool owns(const Mesh& mesh) const { return mesh.owner() == id_; }

  [[nodiscard]] bool in_forked_child() const { return process_.was_forked(); }

  /// A forked child may run ops on its copy of the rank's tensors, but it is no rank.
  void refuse_forked_child(std::string_view origin) const {
    require(!process_.was_forked(), origin,
            ": this process was forked inside launch, so it has no other ranks or loader threads to wait for. "
            "Communicate in the parent, and keep to this rank's shards in the child");
  }

  /// For the start of an op.
  [[gnu::noinline]] void poll() const {
    if (!process_.was_forked()) check_alive();
  }

  /// For a wait: throws if it may never end.
  [[gnu::noinline]] void check_alive() const {
    refuse_forked_child("fork");
    if (const std::shared_ptr<DeviceTransport> device = device_.lock()) return device->check_alive();
    transport_->check_alive();
  }

  [[gnu::noinline]] MeshPtr mesh(const Dims& shape, std::vector<int> ranks, int round = 0) {
    for (const auto& known : meshes_)
      if (known->shape() == shape && known->ranks() == ranks && known->round() == round) return known;
    check_ranks(shape, ranks);
    return meshes_.push_back(MeshPtr::make(shape, std::move(ranks), rank_, id_, round));
  }

  /// See `Transport::exchange`.
  [[gnu::noinline]] void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) {
    if (group.size() == 1) return;
    refuse_forked_child(call.origin);
    Confinement::check(group, call);
    note_in_step(group);
    std::int64_t sent = 0;
    for (std::size_t peer = 0; peer < group.size(); ++peer) sent += peer == group.self ? 0 : transfers[peer].send_count;
    traffic_.record(call.kind, call.elements->bytes(sent));
    const ScopedEvent event("collective", to_string(call.kind));
    if (DeviceTransport* device = device_for(call)) return device->exchange(group, call, transfers);
    transport_->exchange(group, call, transfers);
  }

  /// See `Transport::all_reduce`.
  [[gnu::noinline]] void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) {
    if (const std::shared_ptr<Request> request = start_all_reduce(group, call, segments)) request->wait();
  }

  /// See `DeviceTransport::start_all_reduce`. Null if the work is done already, as it always is on the host.
  [[nodiscard]] std::shared_ptr<Request> start_all_reduce(const Group& group, const Call& call,
                                                          std::span<const Segment> segments) {
    std::int64_t count = 0;
    for (const Segment& segment : segments) {
      count += segment.count;
      if (group.size() == 1 && segment.in != segment.out) copy(*call.elements, segment.out, segment.in, segment.count);
    }
    if (group.size() == 1) return nullptr;
    refuse_forked_child(call.origin);
    Confinement::check(group, call);
    note_in_step(group);
    traffic_.record(call.kind, 2 * call.elements->bytes(count) * (group.size() - 1) / group.size());
    const ScopedEvent event("collective", to_string(call.kind));
    if (DeviceTransport* device = device_for(call)) return device->start_all_reduce(group, call, segments);
    transport_->all_reduce(group, call, segments);
    return nullptr;
  }

  /// Lays the `count` elements at each rank's `in` end to end at `out`, in the group's order.
  [[gnu::noinline]] void all_gather(const Group& group, const Call& call, const void* in, void* out,
                                    std::int64_t count) {
    List<Transfer> transfers(group.size());
    for (std::size_t peer = 0; peer < group.size(); ++peer)
      transfers[peer] = {in, count, call.elements->advance(out, static_cast<std::int64_t>(peer) * count), count};
    copy(*call.elements, transfers[group.self].receive, in, count);
    exchange(group, call, transfers);
  }

  /// See `Transport::start`.
  std::shared_ptr<Request> start(const Group& group, const Call& call, std::shared_ptr<Storage> input) {
    refuse_forked_child(call.origin);
    const std::size_t bytes = call.kind == Collective::recv ? 0 : call.elements->bytes(call.shape.product());
    if (call.is_message()) forbid_recording("sends or receives a message");
    if (group.size() > 1 && !call.is_message()) note_in_step(group);
    if (group.ranks.front() != group.ranks.back())
      traffic_.record(call.kind, 2 * bytes * (group.size() - 1) / group.size());
    const ScopedEvent event("collective", to_string(call.kind));
    if (DeviceTransport* device = device_for(call)) return device->start(group, call, std::move(input));
    return transport_->start(group, call, std::move(input));
  }

  /// Counts the collectives of a replayed step, but for the hosts' agreements, which it does not repeat.
  void count_again(const Traffic& step) {
    for (std::size_t i = 0; i < traffic_.calls_.size(); ++i) {
      if (i == Traffic::index(Collective::metadata)) continue;
      traffic_.calls_[i] += step.calls_[i];
      traffic_.bytes_[i] += step.bytes_[i];
    }
  }

 private:
  void note_in_step(const Group& group) const {
    if (StepWatch* watch = current<StepWatch>()) watch->communicate(std::ssize(group.ranks) == ranks_);
  }

  /// Null if the call's elements travel by the host's transport.
  [[gnu::noinline]] DeviceTransport* device_for(const Call& call) {
    if (device_route.open == nullptr || call.elements->device != device_route.device) return nullptr;
    if (device_.expired()) device_ = device_route.open(*transport_);
    return device_.lock().get();
  }

  [[gnu::noinline]] static void copy(const Elements& elements, void* to, const void* from, std::int64_t count) {
    elements.copy({count}, {to, {1}}, {from, {1}});
  }

  TESSERA_PROCESS_WIDE static std::uint64_t next_id() {
    static std::atomic<std::uint64_t> count = 0;
    return ++count;
  }

  [[gnu::cold]] void check_ranks(const Dims& shape, const std::vector<int>& ranks) const {
    check_shape("placement", shape);
    require(!ranks.empty(), "placement: no ranks. Name at least one");
    require(shape.product() == static_cast<std::int64_t>(ranks.size()), "placement: a ", shape, " mesh needs ",
            shape.product(), " ranks, but there are ", ranks.size());
    List<int> seen(static_cast<std::size_t>(ranks_));
    for (const int rank : ranks) {
      require(rank >= 0 && rank < ranks_, "placement: no rank ", rank, " in a world of ", ranks_);
      require(std::exchange(seen[static_cast<std::size_t>(rank)], 1) == 0, "placement: rank ", rank, " is named twice");
    }
  }

  Transport* transport_;
  OwningProcess process_;
  std::weak_ptr<DeviceTransport> device_;
  int rank_;
  int ranks_;
  std::uint64_t id_ = next_id();
  Traffic traffic_;
  List<MeshPtr> meshes_;
};

/// The calling rank's communicator, which must be the one that made `mesh`.
[[gnu::noinline]] inline Communicator& communicator_of(const Mesh& mesh, std::string_view op) {
  Communicator* communicator = current<Communicator>();
  require(communicator != nullptr && communicator->owns(mesh), op,
          ": this placement belongs to another rank or to a launch that has ended. Let each rank make its own tensors "
          "and modules inside launch()");
  return *communicator;
}

/// A mesh with the ranks of both: `first` itself if it has them all.
[[gnu::noinline]] inline MeshPtr joined(const MeshPtr& first, const Mesh& second, std::string_view op) {
  if (first.get() == &second) return first;
  require(!first->is_stand_in() && !second.is_stand_in(), op,
          ": this tensor is from a call for a micro-batch in which interleaved stages left its chunk out. Move it with "
          "to_stage, and keep no tensor but the loss");
  std::vector<int> ranks = first->ranks();
  for (const int rank : second.ranks())
    if (first->position_of(rank) < 0) ranks.push_back(rank);
  const auto size = static_cast<std::int64_t>(ranks.size());
  return size == first->size() ? first : communicator_of(second, op).mesh({size}, std::move(ranks));
}

}  // namespace tessera::detail
