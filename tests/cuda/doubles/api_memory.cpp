// The runtime's functions that allocate, copy and fill.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "driver.hpp"
#include "ledger.hpp"
#include "memory.hpp"

namespace doubles {
namespace {

cudaError_t allocate_on(int gpu, void** data, std::size_t bytes) {
  ++caller.counts.allocations;
  *data = nullptr;
  if (const cudaError_t status = check_outside_capture("cudaMalloc", true); status != cudaSuccess) return status;
  if (bytes == 0) return cudaSuccess;
  const std::size_t limit = (gpu == Allocation::pinned ? Hardware{} : driver().hardware).memory;
  if (bytes <= limit && bytes_in_use(gpu) <= limit - bytes) *data = allocate(bytes, gpu);
  return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t free_allocation(std::string_view name, void* data, bool pinned) {
  if (data == nullptr) return cudaSuccess;
  if (const cudaError_t status = check_outside_capture(name, false); status != cudaSuccess) return status;
  const Allocation* allocation = allocation_at(data);
  if (allocation == nullptr || allocation->begin != reinterpret_cast<std::uintptr_t>(data) ||
      (allocation->gpu == Allocation::pinned) != pinned)
    return misuse(name, "not a live allocation of this kind", cudaErrorInvalidValue);
  block_until(clock_of_gpu(pinned ? caller.gpu : allocation->gpu));
  deallocate(*allocation);
  return cudaSuccess;
}

cudaError_t copy_on(Stream& stream, const std::string& name, void* to, const void* from, std::size_t bytes,
                    cudaMemcpyKind kind) {
  if (bytes == 0) return cudaSuccess;
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (kind != cudaMemcpyDefault && (is_device_memory(to) != to_device || is_device_memory(from) != from_device))
    return misuse(name, "the pointers are not of the stated kind", cudaErrorInvalidValue);
  const auto* source = static_cast<const char*>(from);
  if (std::less{}(source, static_cast<char*>(to) + bytes) && std::less<const void*>{}(to, source + bytes))
    return misuse(name, "the ranges overlap", cudaErrorInvalidValue);
  ++caller.counts.copies;
  if (Ledger* ledger = Ledger::active()) ledger->add_copy(to, from, bytes);
  caller.polled = nullptr;

  // Pageable memory is read before the call returns, and written before it returns.
  const bool to_pageable = allocation_at(to) == nullptr;
  std::vector<char> staged;
  if (allocation_at(from) == nullptr) staged.assign(source, source + bytes);
  if (staged.size() > (64 << 10)) ++caller.counts.host_waits;
  const CapturePoint* point = capture_point(stream);
  if (point != nullptr && (to_pageable || !staged.empty()))
    return break_capture(*point->capture, name, "a captured copy uses pageable memory");
  const auto work = [=, staged = std::move(staged)] {
    if (touches({{from, staged.empty() ? bytes : 0}, {to, to_pageable ? 0 : bytes, true}})) {
      std::memcpy(to, staged.empty() ? from : staged.data(), bytes);
    } else if (Ledger::active() != nullptr && !is_device_memory(to) && (to_pageable || writes(to, bytes))) {
      std::memset(to, 0, bytes);
    }
    return true;
  };
  const auto queue = [=](Stream& on) {
    const Stamp stamp = submit(on, name, work);
    hold_pinned_memory(from, bytes, false, stamp);
    hold_pinned_memory(to, bytes, true, stamp);
  };
  if (point != nullptr) return add_node(stream, queue);
  queue(stream);
  return to_pageable ? block_until(stream.clock) : cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return api(__func__, [&] { return allocate_on(caller.gpu, data, bytes); });
}

cudaError_t cudaMallocHost(void** data, std::size_t bytes) {
  return api(__func__, [&] { return allocate_on(Allocation::pinned, data, bytes); });
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) {
  return api(__func__, [&] { return allocate_on(Allocation::pinned, data, bytes); });
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) { return answer(__func__, device, host); }

cudaError_t cudaFree(void* data) {
  return api(__func__, [&] { return free_allocation("cudaFree", data, false); });
}

cudaError_t cudaFreeHost(void* data) {
  return api(__func__, [&] { return free_allocation("cudaFreeHost", data, true); });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return api(__func__, [&] {
    *total = driver().hardware.memory;
    *free = *total - std::min(*total, bytes_in_use(caller.gpu));
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  return api(__func__, [&] {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    if (const Allocation* allocation = allocation_at(data)) {
      const bool pinned = allocation->gpu == Allocation::pinned;
      attributes->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = pinned ? caller.gpu : allocation->gpu;
      attributes->devicePointer = const_cast<void*>(data);
      if (pinned) attributes->hostPointer = attributes->devicePointer;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return on_stream(__func__, stream,
                   [&](Stream& queue) { return copy_on(queue, "cudaMemcpyAsync", to, from, bytes, kind); });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return on_stream(__func__, nullptr, [&](Stream& queue) {
    // From pageable or device memory to the device, the call may return before the copy ends.
    const bool returns_early = is_device_memory(to) && (allocation_at(from) == nullptr || is_device_memory(from));
    if (!is_device_memory(from)) block_until(clock_of(queue));
    const cudaError_t status = copy_on(queue, "cudaMemcpy", to, from, bytes, kind);
    return status != cudaSuccess || returns_early ? status : block_until(queue.clock);
  });
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  return enqueue(stream, __func__, [=] {
    if (bytes > 0 && touches({{data, bytes, true}})) std::memset(data, value, bytes);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace doubles
