#pragma once

// What the runtime double's functions share. They are in the api_*.cpp files, where C linkage makes them the ones that
// <cuda_runtime_api.h> declares.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "graphs.hpp"
#include "runtime.hpp"
#include "streams.hpp"

namespace doubles {

inline Hardware default_hardware() {
  const char* gpus = std::getenv("TESSERA_DOUBLE_GPUS");
  return gpus != nullptr ? Hardware{.gpus = std::stoi(gpus)} : Hardware{};
}

struct Driver {
  Hardware hardware = default_hardware();
  std::map<int, Stream*> legacy_streams;
  std::set<cudaEvent_t> events;
  std::set<int> contexts;
  std::size_t streams = 0;
};

inline Driver& driver() {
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

inline thread_local HostThread caller;

/// What every function of the runtime does around its `body`.
inline cudaError_t api(std::string_view name, const std::function<cudaError_t()>& body) {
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

inline cudaError_t misuse(std::string_view name, const char* what,
                          cudaError_t status = cudaErrorInvalidResourceHandle) {
  violation(std::string(name) + ": " + what);
  return status;
}

inline Stream& stream_of(cudaStream_t handle) {
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return *reinterpret_cast<Stream*>(handle);
  Stream*& legacy = driver().legacy_streams[caller.gpu];
  if (legacy == nullptr) legacy = &new_stream(caller.gpu, Stream::Kind::legacy);
  return *legacy;
}

inline cudaError_t on_stream(std::string_view name, cudaStream_t handle,
                             const std::function<cudaError_t(Stream&)>& body) {
  return api(name, [&] {
    Stream& stream = stream_of(handle);
    return stream.alive ? body(stream) : misuse(name, "the stream was destroyed");
  });
}

inline cudaError_t block_until(const Clock& clock) {
  ++caller.counts.host_waits;
  await(clock);
  return cudaSuccess;
}

}  // namespace doubles
