#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <tessera/comm/call.hpp>
#include <tessera/comm/mpi/algorithms.hpp>
#include <tessera/comm/mpi/groups.hpp>
#include <tessera/comm/mpi/handshake.hpp>
#include <tessera/comm/mpi/mailbox.hpp>
#include <tessera/comm/mpi/native.hpp>
#include <tessera/comm/transport.hpp>

namespace tessera::detail {

/// One rank's part in a call: the handshake, and then the work.
class MpiOperation {
 public:
  /// A collective. `payload` must outlive it.
  MpiOperation(MpiMailbox& mailbox, MpiGroups& groups, Lane lane, const Group& group, const Call& call,
               const Payload& payload)
      : handshake_(mailbox, lane, group, call), groups_(&groups), call_(call), payload_(&payload) {
    if (!handshake_.is_large()) work_ = direct_work();
    // Only a blocking call makes communicators: all its ranks are at that point, and can wait for each other in MPI.
    const bool can_be_native = handshake_.is_large() && MpiNative::fits(*call.elements, group.size(), payload) &&
                               (groups.knows(group.ranks) || (lane == Lane::blocking && groups.has_room()));
    const auto with = [&](std::size_t peer) {
      Transfer transfer = payload.between(*call.elements, group.self, peer);
      if (work_ && payload.pattern == Pattern::all_reduce) transfer.send = work_->flat_input();
      return transfer;
    };
    handshake_.open(with, can_be_native);
  }

  /// A send of `buffer`, whose data leaves at once, or a receive into it.
  MpiOperation(MpiMailbox& mailbox, const Group& pair, const Call& call, Buffer& buffer)
      : handshake_(mailbox, pair.self == 0 ? Lane::send : Lane::recv, pair, call) {
    handshake_.open([](std::size_t) { return Transfer{}; }, false);
    if (pair.self == 0) {
      handshake_.send(1, buffer.storage->data(), call.shape.product());
    } else {
      work_ = std::make_unique<MpiReceive>(handshake_, buffer);
    }
  }

  /// Does what can be done without waiting, and says whether that was anything.
  bool advance() {
    bool moved = false;
    if (!handshake_.met()) {
      moved = handshake_.advance();
      if (!handshake_.met()) return moved;
      if (handshake_.mismatch().empty() && handshake_.is_large()) work_ = large_work();
      more_ = handshake_.mismatch().empty() && work_ && work_->step();
    }
    MpiMessages& messages = handshake_.messages();
    for (moved = messages.test() || moved; more_ && messages.done(); moved = true) {
      more_ = work_->step();
      messages.test();
    }
    return moved;
  }

  [[nodiscard]] bool done() const { return handshake_.met() && !more_ && handshake_.messages().done(); }
  [[nodiscard]] MpiHandshake& handshake() { return handshake_; }

 private:
  std::unique_ptr<MpiWork> direct_work() {
    if (!payload_->reduces()) return std::make_unique<MpiExchange>(handshake_, *payload_);
    if (payload_->pattern == Pattern::all_reduce)
      return std::make_unique<MpiAllReduce>(handshake_, call_.op, *payload_);
    return std::make_unique<MpiReduceScatter>(handshake_, call_.op, *payload_);
  }

  /// Point-to-point messages are MPI's own way to exchange with neighbours that change from call to call.
  std::unique_ptr<MpiWork> large_work() {
    if (!handshake_.is_native()) return direct_work();
    MPI_Comm comm = groups_->communicator(handshake_.ranks(), handshake_.lane());
    if (payload_->pattern == Pattern::exchange) return direct_work();
    return std::make_unique<MpiNative>(handshake_, *groups_, comm, call_, *payload_);
  }

  MpiHandshake handshake_;
  MpiGroups* groups_ = nullptr;
  Call call_;
  const Payload* payload_ = nullptr;
  std::unique_ptr<MpiWork> work_;
  bool more_ = true;
};

}  // namespace tessera::detail
