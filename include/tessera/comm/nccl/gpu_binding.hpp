#pragma once

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <span>
#include <tuple>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/device/cuda/runtime/status.hpp>

namespace tessera::detail {

/// A hash of this machine's name and boot, by which NCCL too tells machines apart.
inline std::uint64_t machine_id() {
  std::array<char, 320> letters{};
  std::ignore = gethostname(letters.data(), 255);
  if (std::FILE* file = std::fopen("/proc/sys/kernel/random/boot_id", "r")) {
    std::ignore = std::fread(&letters[256], 1, 64, file);
    std::fclose(file);
  }
  std::uint64_t hash = 0;
  for (const char letter : letters) hash = hash_combine(hash, letter);
  return hash;
}

/// Where a rank's kernels run. A GPU's number would not tell: each process may see other GPUs.
struct GpuBinding {
  using Id = std::array<std::uint64_t, 2>;

  Id uuid{};
  Id slot{};  ///< The machine and the PCI address, which the parts of a partitioned GPU share.
  Id process{};

  static GpuBinding of(int gpu) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
    const std::uint64_t machine = machine_id();
    GpuBinding binding{{}, {machine, 0}, {machine, static_cast<std::uint64_t>(getpid())}};
    std::memcpy(binding.uuid.data(), &properties.uuid, sizeof(Id));
    for (const int part : {properties.pciDomainID, properties.pciBusID, properties.pciDeviceID})
      binding.slot[1] = hash_combine(binding.slot[1], part);
    return binding;
  }
};

/// Whether two of the bindings have the same `id`.
inline bool any_share(std::span<const GpuBinding> bindings, GpuBinding::Id GpuBinding::* id) {
  std::vector<GpuBinding::Id> ids;
  for (const GpuBinding& binding : bindings) ids.push_back(binding.*id);
  std::sort(ids.begin(), ids.end());
  return std::adjacent_find(ids.begin(), ids.end()) != ids.end();
}

}  // namespace tessera::detail
