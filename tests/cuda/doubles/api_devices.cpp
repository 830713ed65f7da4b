// The runtime's functions for errors and devices.

#include <cstddef>
#include <cstdio>
#include <utility>

#include "blocks.hpp"
#include "driver.hpp"

namespace doubles {
namespace {

bool is_gpu(int gpu) { return gpu >= 0 && gpu < driver().hardware.gpus; }

}  // namespace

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
    case cudaErrorStreamCaptureUnsupported: return "cudaErrorStreamCaptureUnsupported";
    case cudaErrorStreamCaptureInvalidated: return "cudaErrorStreamCaptureInvalidated";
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

// Every use of a rank's GPU asks, so it takes no lock.
cudaError_t cudaGetDevice(int* gpu) {
  *gpu = caller.gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  return api(__func__, [&] {
    if (!is_gpu(gpu)) return cudaErrorInvalidDevice;
    caller.gpu = gpu;
    driver().contexts.insert(gpu);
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
    properties->multiProcessorCount = driver().hardware.multiprocessors;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->sharedMemPerBlockOptin = most_shared_bytes;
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
  return api(__func__, [] {
    const cudaError_t status = check_outside_capture("cudaDeviceSynchronize", false);
    return status != cudaSuccess ? status : block_until(clock_of_gpu(caller.gpu));
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace doubles
