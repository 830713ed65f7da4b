#include "runtime.hpp"

#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "memory.hpp"
#include "streams.hpp"

struct CUevent_st {
  int gpu;
  doubles::Clock clock{};
  bool asked = false;
};

namespace doubles {
namespace {

Hardware default_hardware() {
  const char* gpus = std::getenv("TESSERA_DOUBLE_GPUS");
  return gpus != nullptr ? Hardware{.gpus = std::stoi(gpus)} : Hardware{};
}

struct Driver {
  Hardware hardware = default_hardware();
  std::map<int, Stream*> legacy_streams;
  std::set<cudaEvent_t> events;
  std::size_t streams = 0;
  std::optional<std::string> violations;
};

Driver& driver() {
  static auto* const state = new Driver;
  return *state;
}

/// Trivially destructible, since the destructors of other thread-locals call the runtime.
struct HostThread {
  int gpu = 0;
  cudaError_t last_error = cudaSuccess;
  Counts counts;
  const void* polled = nullptr;  ///< What the thread last queried in vain, unless it has queued work since.
  std::size_t failing_call = 0;  ///< The hash of its name.
  cudaError_t failure = cudaSuccess;
};

thread_local HostThread caller;

/// What every function of the runtime does around its `body`.
cudaError_t api(std::string_view name, const std::function<cudaError_t()>& body) {
  const std::scoped_lock lock(big_lock());
  make_progress();
  cudaError_t status = driver().hardware.gpus == 0 ? cudaErrorNoDevice : cudaSuccess;
  if (caller.failure != cudaSuccess && caller.failing_call == std::hash<std::string_view>{}(name))
    status = std::exchange(caller.failure, cudaSuccess);
  if (status == cudaSuccess) status = body();
  if (status != cudaSuccess && status != cudaErrorNotReady) caller.last_error = status;
  return status;
}

template <class T>
cudaError_t answer(std::string_view name, T* out, const T& value) {
  return api(name, [&] {
    *out = value;
    return cudaSuccess;
  });
}

cudaError_t misuse(std::string_view name, const char* what, cudaError_t status = cudaErrorInvalidResourceHandle) {
  violation(std::string(name) + ": " + what);
  return status;
}

bool is_gpu(int gpu) { return gpu >= 0 && gpu < driver().hardware.gpus; }

Stream& stream_of(cudaStream_t handle) {
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return *reinterpret_cast<Stream*>(handle);
  Stream*& legacy = driver().legacy_streams[caller.gpu];
  if (legacy == nullptr) legacy = &new_stream(caller.gpu, Stream::Kind::legacy);
  return *legacy;
}

cudaError_t on_stream(std::string_view name, cudaStream_t handle, const std::function<cudaError_t(Stream&)>& body) {
  return api(name, [&] {
    Stream& stream = stream_of(handle);
    return stream.alive ? body(stream) : misuse(name, "the stream was destroyed");
  });
}

cudaError_t on_event(std::string_view name, cudaEvent_t event, const std::function<cudaError_t()>& body) {
  return api(name, [&] { return driver().events.contains(event) ? body() : misuse(name, "not a live event"); });
}

cudaError_t block_until(const Clock& clock) {
  ++caller.counts.host_waits;
  await(clock);
  return cudaSuccess;
}

/// Work is never done when first asked about, so that callers meet both answers.
cudaError_t query(const void* subject, const Clock& clock, bool asked_before) {
  if (!is_observed(clock) && !(asked_before && is_done(clock))) {
    caller.polled = subject;
    return cudaErrorNotReady;
  }
  if (std::exchange(caller.polled, nullptr) == subject) ++caller.counts.host_waits;
  await(clock);
  return cudaSuccess;
}

cudaError_t allocate_on(int gpu, void** data, std::size_t bytes) {
  ++caller.counts.allocations;
  *data = nullptr;
  if (bytes == 0) return cudaSuccess;
  const std::size_t limit = (gpu == Allocation::pinned ? Hardware{} : driver().hardware).memory;
  if (bytes <= limit && bytes_in_use(gpu) <= limit - bytes) *data = allocate(bytes, gpu);
  return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t free_allocation(std::string_view name, void* data, bool pinned) {
  if (data == nullptr) return cudaSuccess;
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
  caller.polled = nullptr;

  // Pageable memory is read before the call returns, and written before it returns.
  const bool to_pageable = allocation_at(to) == nullptr;
  std::vector<char> staged;
  if (allocation_at(from) == nullptr) staged.assign(source, source + bytes);
  if (staged.size() > (64 << 10)) ++caller.counts.host_waits;
  const Stamp stamp = submit(stream, name, [=, staged = std::move(staged)] {
    if ((!staged.empty() || reads(from, bytes)) && (to_pageable || writes(to, bytes)))
      std::memcpy(to, staged.empty() ? from : staged.data(), bytes);
    return true;
  });
  hold_pinned_memory(from, bytes, false, stamp);
  hold_pinned_memory(to, bytes, true, stamp);
  return to_pageable ? block_until(stream.clock) : cudaSuccess;
}

const std::string& kernel_name(const std::type_info& kernel) {
  static auto* const names = new std::map<const std::type_info*, std::string>;
  std::string& name = (*names)[&kernel];
  if (name.empty()) {
    const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr),
                                                       std::free);
    name = std::string("kernel ") + (plain ? plain.get() : kernel.name());
  }
  return name;
}

}  // namespace

void violation(const std::string& what) {
  const std::scoped_lock lock(big_lock());
  if (std::optional<std::string>& heard = driver().violations) {
    *heard += what + '\n';
    return;
  }
  std::fprintf(stderr, "CUDA contract violated: %s\n", what.c_str());
  std::abort();
}

bool expect(bool holds, const std::string& what) {
  if (!holds) violation(what);
  return holds;
}

std::string violations_of(const std::function<void()>& body) {
  const auto listen = [](std::optional<std::string> next) {
    const std::scoped_lock lock(big_lock());
    close_memory();
    return std::exchange(driver().violations, std::move(next)).value_or("");
  };
  listen("");
  try {
    body();
  } catch (...) {
    // The call that broke a contract also returns an error, which its caller may throw.
    std::string heard = listen({});
    if (heard.empty()) throw;
    return heard;
  }
  return listen({});
}

cudaError_t enqueue_polled(cudaStream_t stream, const std::string& name, std::function<bool()> poll) {
  return on_stream(name, stream, [&](Stream& queue) {
    if (queue.gpu != caller.gpu) return misuse(name, "the stream is not of the current device");
    ++caller.counts.launches;
    caller.polled = nullptr;
    submit(queue, name, std::move(poll));
    return cudaSuccess;
  });
}

cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work) {
  return enqueue_polled(stream, name, [work = std::move(work)] {
    work();
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const std::type_info& kernel, const void* arguments, std::size_t bytes,
                   std::int64_t threads, void (*thread)(const void*, std::int64_t)) {
  std::vector<std::uintptr_t> words(bytes / sizeof(std::uintptr_t) + 1);
  std::memcpy(words.data(), arguments, bytes);
  const std::scoped_lock lock(big_lock());
  for (std::uintptr_t& word : words) word = seen_from_device(word);
  // A thread that depends on either neighbour goes wrong in this order.
  return enqueue(stream, kernel_name(kernel), [=, words = std::move(words)] {
    for (std::int64_t i = 0; i < threads; i += 2) thread(words.data(), i);
    for (std::int64_t i = threads / 2 * 2 - 1; i > 0; i -= 2) thread(words.data(), i);
  });
}

int gpu_of(cudaStream_t stream) {
  const std::scoped_lock lock(big_lock());
  return stream_of(stream).gpu;
}

void fail_next(const std::string& name, cudaError_t status) {
  caller.failing_call = std::hash<std::string_view>{}(name);
  caller.failure = status;
}

Counts& counts() { return caller.counts; }

Resources resources() {
  const std::scoped_lock lock(big_lock());
  Resources alive{0, bytes_in_use(Allocation::pinned), driver().streams, driver().events.size()};
  for (int gpu = 0; gpu < driver().hardware.gpus; ++gpu) alive.device_bytes += bytes_in_use(gpu);
  return alive;
}

Machine::Machine(const Hardware& hardware) {
  const std::scoped_lock lock(big_lock());
  previous_ = std::exchange(driver().hardware, hardware);
  caller.gpu = 0;
}

Machine::~Machine() {
  const std::scoped_lock lock(big_lock());
  driver().hardware = previous_;
  caller.gpu = 0;
}

// The runtime's own functions. C linkage makes them the ones that <cuda_runtime_api.h> declares.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(caller.last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return caller.last_error; }

const char* cudaGetErrorName(cudaError_t status) {
  switch (status) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorInvalidValue: return "cudaErrorInvalidValue";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorInsufficientDriver: return "cudaErrorInsufficientDriver";
    case cudaErrorNoDevice: return "cudaErrorNoDevice";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorInvalidResourceHandle: return "cudaErrorInvalidResourceHandle";
    case cudaErrorIllegalAddress: return "cudaErrorIllegalAddress";
    case cudaErrorLaunchFailure: return "cudaErrorLaunchFailure";
    default: return "cudaErrorUnknown";
  }
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : cudaGetErrorName(status);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return answer(__func__, count, driver().hardware.gpus);
}

cudaError_t cudaGetDevice(int* gpu) { return answer(__func__, gpu, caller.gpu); }

cudaError_t cudaSetDevice(int gpu) {
  return api(__func__, [&] {
    if (!is_gpu(gpu)) return cudaErrorInvalidDevice;
    caller.gpu = gpu;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return api(__func__, [&] {
    if (!is_gpu(gpu)) return cudaErrorInvalidDevice;
    *properties = {};
    std::snprintf(properties->name, sizeof(properties->name), "Double %d", gpu);
    properties->uuid.bytes[0] = static_cast<char>(gpu + 1);
    properties->pciBusID = gpu;
    properties->major = 8;
    properties->multiProcessorCount = 4;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->totalGlobalMem = driver().hardware.memory;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int gpu) {
  return api(__func__, [&] {
    std::snprintf(id, static_cast<std::size_t>(length), "0000:%02x:00.0", gpu);
    return is_gpu(gpu) ? cudaSuccess : cudaErrorInvalidDevice;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return api(__func__, [] { return block_until(clock_of_gpu(caller.gpu)); });
}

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
    if (bytes > 0 && writes(data, bytes)) std::memset(data, value, bytes);
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  return greatest != nullptr ? answer(__func__, greatest, -5) : cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return api(__func__, [&] {
    const auto kind = flags == cudaStreamNonBlocking ? Stream::Kind::non_blocking : Stream::Kind::blocking;
    *stream = reinterpret_cast<cudaStream_t>(&new_stream(caller.gpu, kind));
    ++driver().streams;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return on_stream(__func__, stream, [](Stream& queue) {
    if (queue.kind == Stream::Kind::legacy) return misuse("cudaStreamDestroy", "the default stream has no owner");
    queue.alive = false;
    --driver().streams;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* gpu) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    *gpu = queue.gpu;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_stream(__func__, stream, [](Stream& queue) { return block_until(clock_of(queue)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return on_stream(__func__, stream, [](Stream& queue) {
    const std::uint64_t queued = queue.done + queue.backlog.size();
    return query(&queue, clock_of(queue), std::exchange(queue.asked, queued) == queued);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    if (!driver().events.contains(event)) return misuse("cudaStreamWaitEvent", "not a live event");
    merge(queue.clock, event->clock);
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return api(__func__, [&] {
    *event = *driver().events.insert(new CUevent_st{caller.gpu}).first;
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return on_event(__func__, event, [&] {
    driver().events.erase(event);
    delete event;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_stream(__func__, stream, [&](Stream& queue) {
    if (!driver().events.contains(event)) return misuse("cudaEventRecord", "not a live event");
    if (event->gpu != queue.gpu) return misuse("cudaEventRecord", "the event and the stream are of different devices");
    *event = {event->gpu, clock_of(queue)};
    return cudaSuccess;
  });
}

/// Each piece of work takes a millisecond.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return on_event(__func__, end, [&] {
    if (!is_observed(end->clock)) return cudaErrorNotReady;
    *ms = 0;
    for (const auto& [stream, tick] : end->clock) *ms += static_cast<float>(tick);
    for (const auto& [stream, tick] : start->clock) *ms -= static_cast<float>(tick);
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return on_event(__func__, event, [&] { return query(event, event->clock, std::exchange(event->asked, true)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return on_event(__func__, event, [&] { return block_until(event->clock); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace doubles
