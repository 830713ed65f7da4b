#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/payload.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// The most ranks that send straight to each other. Larger groups use the algorithms of the transport's library.
inline constexpr std::size_t small_group = 8;

/// The ranks that take part in a collective, as one of them sees it.
struct Group {
  std::vector<int> ranks;
  std::size_t self = 0;             ///< This rank's position in `ranks`.
  mutable void* channel = nullptr;  ///< Whatever the transport keeps, and owns, for this group.

  [[nodiscard]] std::size_t size() const { return ranks.size(); }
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

  /// Returns once every rank of the group has started its part, and this rank's buffers are its own again. The result
  /// is what a `recv` has brought. Call it once.
  virtual Buffer wait() = 0;
};

/// For an operation that had nothing to wait for.
struct FinishedRequest final : Request {
  Buffer wait() override { return {}; }
};

/// How one rank reaches the others. No call waits for ever: ranks that disagree on the call, have ended or do not
/// arrive in time give an `Error` that names them.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Whether the ranks are processes, between which data may be on its way while they compute.
  [[nodiscard]] virtual bool joins_processes() const { return false; }

  /// Carries out a collective. Groups of up to `small_group` ranks combine their terms in rank order.
  virtual void run(const Group& group, const Call& call, const Payload& payload) = 0;

  /// Starts a collective, and returns at once. Those of one group meet in the order of their starts.
  virtual std::shared_ptr<Request> start(const Group& group, const Call& call, Payload payload) = 0;

  /// Starts a `send` of `input` or a `recv`, in the group {sender, receiver}, and returns at once. The caller gives
  /// `input` up: it may become the receiver's.
  virtual std::shared_ptr<Request> start_message(const Group& pair, const Call& call,
                                                 std::shared_ptr<Storage> input) = 0;

  /// This rank has made a call on its device without a handshake with the `group`, because they agreed on it in an
  /// earlier step. If one of them comes to `run` with another call in its place, or leaves without making it, the job
  /// ends.
  virtual void pass(const Group& group, const Call& call) = 0;

  /// Throws if another rank has failed, and moves started operations along. Every op calls it, so that a rank which
  /// only computes ends promptly too.
  virtual void check_alive() const = 0;

  /// Ends the job for all ranks, unless an earlier failure has.
  virtual void fail(const std::string& message) = 0;

  /// Owns `resource` until every rank has left the launch.
  virtual void keep_to_the_end(std::shared_ptr<void> resource) = 0;

  std::int64_t handshakes = 0;  ///< The calls of `run` so far, in each of which the host has waited for other ranks.
};

/// How one rank's tensors travel if the host cannot address them. It is a `Transport` whose work is queued on the
/// device: a call, and `Request::wait`, return once the rank's later kernels are sure to see the result.
class DeviceTransport {
 public:
  DeviceTransport() = default;
  DeviceTransport(const DeviceTransport&) = delete;
  DeviceTransport& operator=(const DeviceTransport&) = delete;
  virtual ~DeviceTransport() = default;

  /// The collective goes on beside the rank's kernels, which wait for it only from where the request is awaited or
  /// dropped. The host waits for the other ranks' hosts, unless the call repeats that of an earlier step.
  virtual std::shared_ptr<Request> start(const Group& group, const Call& call, Payload payload) = 0;

  virtual std::shared_ptr<Request> start_message(const Group& pair, const Call& call,
                                                 std::shared_ptr<Storage> input) = 0;

  /// The `ranks` have just met, and begin a step. Steps with one `key` are expected to make the same calls.
  virtual void begin_step(const Group& ranks, std::uint64_t key) = 0;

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
