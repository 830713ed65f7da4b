#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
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

/// A loader's next batch, on which the ranks can agree when they meet for a step anyway.
class NextBatch {
 public:
  NextBatch() = default;
  NextBatch(const NextBatch&) = delete;
  NextBatch& operator=(const NextBatch&) = delete;
  virtual ~NextBatch() = default;

  /// A hash of what the ranks must agree on, which is not 0. Nothing unless the batch has been read without a fault.
  [[nodiscard]] virtual std::optional<std::uint64_t> digest() = 0;

  std::optional<std::uint64_t> agreed;  ///< The digest that all ranks have had.
};

/// A rank's door to the others: it owns the rank's meshes, and counts what passes to the transports.
class TESSERA_VISIBLE Communicator {
 public:
  [[gnu::cold]] Communicator(Transport& transport, int rank, int ranks)
      : transport_(&transport), rank_(rank), ranks_(ranks) {
    std::vector<int> all(static_cast<std::size_t>(ranks));
    for (int each = 0; each < ranks; ++each) all[static_cast<std::size_t>(each)] = each;
    mesh({ranks}, std::move(all));
  }

  std::weak_ptr<NextBatch> next_batch;  ///< Of the loader that gave the last one.

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const Traffic& traffic() const { return traffic_; }
  /// How often this rank's host has waited for other ranks.
  [[nodiscard]] std::int64_t handshakes() const { return transport_->handshakes; }
  [[nodiscard]] bool joins_processes() const { return transport_->joins_processes(); }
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

  /// Carries out a collective. On a device, it returns once the rank's later kernels are sure to see the result.
  [[gnu::noinline]] void run(const Group& group, const Call& call, Payload payload) {
    if (group.size() == 1) return run_alone(call, payload);
    const Call checked = admit(group, call, payload);
    const ScopedEvent event("collective", to_string(call.kind));
    DeviceTransport* device = device_for(call);
    if (device == nullptr) return transport_->run(group, checked, payload);
    device->start(group, checked, std::move(payload))->wait();
  }

  /// Starts a collective, which goes on beside the rank's other work. The payload must be `keeping` its memory, which
  /// is to be left alone until the request is awaited. All ranks start their collectives in one order, and may await
  /// them in any. On a device, the rank's kernels wait for it only from where the request is awaited or dropped.
  ///
  ///     auto request = communicator.start(group, {Collective::all_gather, "my bucket", &elements, {count}},
  ///                                       Payload::all_gather(in->data(), out->data(),
  ///                                       {count}).keeping(in).keeping(out));
  [[nodiscard, gnu::noinline]] std::shared_ptr<Request> start(const Group& group, const Call& call, Payload payload) {
    if (group.size() == 1) {
      run_alone(call, payload);
      return std::shared_ptr<Request>(new FinishedRequest);
    }
    const Call checked = admit(group, call, payload);
    const ScopedEvent event("collective", to_string(call.kind));
    if (DeviceTransport* device = device_for(call)) return device->start(group, checked, std::move(payload));
    return transport_->start(group, checked, std::move(payload));
  }

  ///@{
  /// `run` with the `Payload` of that name.
  [[gnu::noinline]] void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) {
    run(group, call, Payload::exchange(transfers));
  }
  [[gnu::noinline]] void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) {
    run(group, call, Payload::all_reduce(segments));
  }
  [[gnu::noinline]] void all_gather(const Group& group, const Call& call, const void* in, void* out,
                                    std::int64_t count) {
    run(group, call, Payload::all_gather(in, out, {count}));
  }
  ///@}

  /// See `Transport::start_message`.
  std::shared_ptr<Request> start_message(const Group& pair, const Call& call, std::shared_ptr<Storage> input) {
    refuse_forked_child(call.origin);
    forbid_recording("sends or receives a message");
    if (pair.ranks.front() != pair.ranks.back())
      traffic_.record(call.kind, call.kind == Collective::recv ? 0 : call.elements->bytes(call.shape.product()));
    const ScopedEvent event("collective", to_string(call.kind));
    if (DeviceTransport* device = device_for(call)) return device->start_message(pair, call, std::move(input));
    return transport_->start_message(pair, call, std::move(input));
  }

  /// See `DeviceTransport::begin_step`.
  void begin_step(const Group& ranks, std::uint64_t key) {
    if (const std::shared_ptr<DeviceTransport> device = device_.lock()) device->begin_step(ranks, key);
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
  /// Counts a collective that may go ahead, and returns the call that the ranks compare.
  [[gnu::noinline]] Call admit(const Group& group, Call call, const Payload& payload) {
    refuse_forked_child(call.origin);
    Confinement::check(group, call);
    if (StepWatch* watch = current<StepWatch>()) watch->communicate(std::ssize(group.ranks) == ranks_);
    std::size_t sent = 0;
    if (payload.pattern == Pattern::all_reduce) {
      sent = 2 * call.elements->bytes(payload.total()) * (group.size() - 1) / group.size();
    } else {
      for (std::size_t peer = 0; peer < group.size(); ++peer)
        if (peer != group.self)
          sent += call.elements->bytes(payload.between(*call.elements, group.self, peer).send_count);
    }
    traffic_.record(call.kind, sent);
    call.layout = payload.hash(hash_combine(call.layout, call.keeps_width ? 1 : 0));
    return call;
  }

  [[gnu::noinline]] static void run_alone(const Call& call, const Payload& payload) {
    const auto copy = [&](const Segment& each) {
      if (each.in != each.out) call.elements->copy({each.count}, {each.out, {1}}, {each.in, {1}});
    };
    if (!payload.reduces()) return payload.copy_own_part(*call.elements, 0);
    if (payload.pattern == Pattern::reduce_scatter) copy({payload.in, payload.out, payload.parts.size(0)});
    for (const Segment& segment : payload.segments) copy(segment);
  }

  static bool travels_by_device(const Call& call) {
    return device_route.open != nullptr && call.elements->device == device_route.device;
  }

  /// Null if the call's elements travel by the host's transport.
  [[gnu::noinline]] DeviceTransport* device_for(const Call& call) {
    if (!travels_by_device(call)) return nullptr;
    if (device_.expired()) device_ = device_route.open(*transport_);
    return device_.lock().get();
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
