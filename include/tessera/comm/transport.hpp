#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// The ranks that take part in a collective, as one of them sees it.
struct Group {
  std::vector<int> ranks;
  std::size_t self = 0;             ///< This rank's position in `ranks`.
  mutable void* channel = nullptr;  ///< Whatever the transport keeps, and owns, for this group.

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
};

/// What goes to one peer and what comes from it, in elements.
struct Transfer {
  const void* send = nullptr;
  std::int64_t send_count = 0;
  void* receive = nullptr;
  std::int64_t receive_count = 0;
};

/// One dense array of an all-reduce. `out` may be `in`.
struct Segment {
  const void* in = nullptr;
  void* out = nullptr;
  std::int64_t count = 0;
};

/// A dense array with its memory.
struct Buffer {
  Dims shape{};
  std::shared_ptr<Storage> storage{};
};

/// This rank's part in an operation that goes on beside its other work, whether or not the request is kept.
class Request {
 public:
  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  /// Returns the result, which means nothing for a send, once every rank of the group has started its part.
  virtual Buffer wait() = 0;
};

/// How one rank reaches the others. No call waits for ever: ranks that disagree on the call, have ended or do not
/// arrive in time give an `Error` that names them.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Carries out `transfers[i]` with `group.ranks[i]`. The entry for this rank itself is ignored.
  virtual void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) = 0;

  /// Combines each segment over the group by `call.op`. Every rank gets the same bits.
  virtual void all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) = 0;

  /// Starts an `all_reduce` of `input`, or a `send` of it or a `recv` in the group {sender, receiver}, and returns at
  /// once. Operations of one kind and group meet in the order of their starts. The caller gives `input` up: it may
  /// become the receiver's.
  virtual std::shared_ptr<Request> start(const Group& group, const Call& call, std::shared_ptr<Storage> input) = 0;

  /// Throws if another rank has failed, and moves started operations along. Every op calls it, so that a rank which
  /// only computes ends promptly too.
  virtual void check_alive() const = 0;

  /// Ends the job for all ranks, unless an earlier failure has.
  virtual void fail(const std::string& message) = 0;

  /// Owns `resource` until every rank has left the launch.
  virtual void keep_to_the_end(std::shared_ptr<void> resource) = 0;
};

/// How one rank's tensors travel if the host cannot address them. It is a `Transport` whose work is queued on the
/// device: a call, and `Request::wait`, return once the rank's later kernels are sure to see the result.
class DeviceTransport {
 public:
  DeviceTransport() = default;
  DeviceTransport(const DeviceTransport&) = delete;
  DeviceTransport& operator=(const DeviceTransport&) = delete;
  virtual ~DeviceTransport() = default;

  /// In an all-gather, this rank's own entry may say where its part lies among the others. It may be written again.
  virtual void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) = 0;

  /// Returns when every rank has called it, and goes on beside the rank's kernels. The segments' memory must be kept
  /// and left alone until the request is awaited or dropped.
  virtual std::shared_ptr<Request> start_all_reduce(const Group& group, const Call& call,
                                                    std::span<const Segment> segments) = 0;

  virtual std::shared_ptr<Request> start(const Group& group, const Call& call, std::shared_ptr<Storage> input) = 0;

  /// Also throws if queued work has failed or timed out.
  virtual void check_alive() = 0;
};

/// The device that has a transport of its own. `<tessera/cuda.hpp>` sets it before `main`.
struct DeviceRoute {
  std::string_view device;
  /// Makes the calling rank's, which ends with the rank's use of the device.
  std::weak_ptr<DeviceTransport> (*open)(Transport& host) = nullptr;
};
TESSERA_PROCESS_WIDE inline DeviceRoute device_route;

}  // namespace tessera::detail
