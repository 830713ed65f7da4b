#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <tessera/comm/call.hpp>
#include <tessera/comm/mpi/algorithms.hpp>
#include <tessera/comm/mpi/groups.hpp>
#include <tessera/comm/mpi/mailbox.hpp>
#include <tessera/comm/mpi/meeting.hpp>
#include <tessera/comm/mpi/native.hpp>
#include <tessera/comm/transport.hpp>

namespace tessera::detail {

/// One rank's part in a call: the meeting, and then the work.
class MpiOperation {
 public:
  /// A collective. `payload` must outlive it.
  MpiOperation(MpiMailbox& mailbox, MpiGroups& groups, Lane lane, const Group& group, const Call& call,
               const Payload& payload)
      : meeting_(mailbox, lane, group, call), groups_(&groups), call_(call), payload_(&payload) {
    if (!meeting_.is_large()) work_ = direct_work();
    // Only a blocking call makes communicators: all its ranks are at that point, and can wait for each other in MPI.
    const bool can_be_native = meeting_.is_large() && MpiNative::fits(*call.elements, group.size(), payload) &&
                               (groups.knows(group.ranks) || (lane == Lane::blocking && groups.has_room()));
    const auto with = [&](std::size_t peer) {
      Transfer transfer = payload.between(*call.elements, group.self, peer);
      if (work_ && payload.pattern == Pattern::all_reduce) transfer.send = work_->flat_input();
      return transfer;
    };
    meeting_.open(with, can_be_native);
  }

  /// A send of `buffer`, whose data leaves at once, or a receive into it.
  MpiOperation(MpiMailbox& mailbox, const Group& pair, const Call& call, Buffer& buffer)
      : meeting_(mailbox, pair.self == 0 ? Lane::send : Lane::recv, pair, call) {
    meeting_.open([](std::size_t) { return Transfer{}; }, false);
    if (pair.self == 0) {
      meeting_.send(1, buffer.storage->data(), call.shape.product());
    } else {
      work_ = std::make_unique<MpiReceive>(meeting_, buffer);
    }
  }

  /// Does what can be done without waiting, and says whether that was anything.
  bool advance() {
    bool moved = false;
    if (!meeting_.met()) {
      moved = meeting_.advance();
      if (!meeting_.met()) return moved;
      if (meeting_.mismatch().empty() && meeting_.is_large()) work_ = large_work();
      more_ = meeting_.mismatch().empty() && work_ && work_->step();
    }
    MpiMessages& messages = meeting_.messages();
    for (moved = messages.test() || moved; more_ && messages.done(); moved = true) {
      more_ = work_->step();
      messages.test();
    }
    return moved;
  }

  [[nodiscard]] bool done() const { return meeting_.met() && !more_ && meeting_.messages().done(); }
  [[nodiscard]] MpiMeeting& meeting() { return meeting_; }

 private:
  std::unique_ptr<MpiWork> direct_work() {
    if (!payload_->reduces()) return std::make_unique<MpiExchange>(meeting_, *payload_);
    if (payload_->pattern == Pattern::all_reduce) return std::make_unique<MpiAllReduce>(meeting_, call_.op, *payload_);
    return std::make_unique<MpiReduceScatter>(meeting_, call_.op, *payload_);
  }

  /// Point-to-point messages are MPI's own way to exchange with neighbours that change from call to call.
  std::unique_ptr<MpiWork> large_work() {
    if (!meeting_.is_native()) return direct_work();
    MPI_Comm comm = groups_->communicator(meeting_.ranks(), meeting_.lane());
    if (payload_->pattern == Pattern::exchange) return direct_work();
    return std::make_unique<MpiNative>(meeting_, *groups_, comm, call_, *payload_);
  }

  MpiMeeting meeting_;
  MpiGroups* groups_ = nullptr;
  Call call_;
  const Payload* payload_ = nullptr;
  std::unique_ptr<MpiWork> work_;
  bool more_ = true;
};

}  // namespace tessera::detail
