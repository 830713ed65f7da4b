#pragma once

#include <cstddef>

#include <tessera/device/family.hpp>

namespace tessera::detail {

/// From one place in a device's memory to another.
struct DeviceCopy {
  void* to = nullptr;
  const void* from = nullptr;
  std::size_t bytes = 0;
};

/// The work of one step on an asynchronous device, recorded so that it can be queued again in one launch.
///
/// What is allocated during a recording comes from a pool that all graphs of the rank share. So a graph's inputs are
/// copied in just before its launch, and its results out just after.
///
///     static void add_mode(List<std::uint64_t>& key);   // the device's options, which a graph is bound to
///     static bool can_record();
///     static std::size_t memory_of(FunctionRef<void()> step);   // runs it, and gives the most that it allocated
///     static bool make_room(std::size_t bytes);         // returns idle memory; whether that pool can then have these
///     static void copy(std::span<const DeviceCopy>);
///
///     StepGraph();                // from here the rank's kernels are recorded, and do not run
///     void finish();              // until here
///     bool leaves_memory();       // whether blocks of the recording are in use. If so, no graph stays alive
///     bool is_alive() const;      // false once the rank has needed its memory, or has ended
///
///     // `inputs` and `numbers` arrive first. A graph is not `whole` if an exception ended its recording.
///     void launch(List<DeviceCopy> inputs, void* numbers_to, std::span<const std::byte> numbers, bool whole);
template <class Device>
class StepGraph : MissingKernels<Device> {};

}  // namespace tessera::detail
