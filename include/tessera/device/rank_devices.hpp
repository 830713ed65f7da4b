#pragma once

#include <memory>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// What a rank keeps for a device that works beside the host.
class DeviceRuntime {
 public:
  DeviceRuntime() = default;
  DeviceRuntime(const DeviceRuntime&) = delete;
  DeviceRuntime& operator=(const DeviceRuntime&) = delete;
  virtual ~DeviceRuntime() = default;

  /// Waits for all work started so far, and throws the first error that it met.
  virtual void synchronize() = 0;
};

/// The runtimes that the calling rank has come to use. They end before its communicator does.
class TESSERA_VISIBLE RankDevices {
 public:
  explicit RankDevices(FunctionRef<void()> check_alive) : check_alive_(check_alive) {}

  void add(std::unique_ptr<DeviceRuntime> runtime) { runtimes_.push_back(std::move(runtime)); }

  /// Throws if another rank has failed. Whoever waits for a device calls it meanwhile.
  void check_alive() const { check_alive_(); }

  void finish() {
    for (const auto& runtime : runtimes_) runtime->synchronize();
  }

 private:
  FunctionRef<void()> check_alive_;
  Current<RankDevices> current_{*this};
  List<std::unique_ptr<DeviceRuntime>> runtimes_;
};

}  // namespace tessera::detail
