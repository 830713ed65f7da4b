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
#include <tessera/device/cuda/status.hpp>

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
struct GpuSeat {
  using Id = std::array<std::uint64_t, 2>;

  Id uuid{};
  Id slot{};  ///< The machine and the PCI address, which the parts of a partitioned GPU share.
  Id process{};

  static GpuSeat of(int gpu) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
    const std::uint64_t machine = machine_id();
    GpuSeat seat{{}, {machine, 0}, {machine, static_cast<std::uint64_t>(getpid())}};
    std::memcpy(seat.uuid.data(), &properties.uuid, sizeof(Id));
    for (const int part : {properties.pciDomainID, properties.pciBusID, properties.pciDeviceID})
      seat.slot[1] = hash_combine(seat.slot[1], part);
    return seat;
  }
};

/// Whether two of the seats have the same `id`.
inline bool any_share(std::span<const GpuSeat> seats, GpuSeat::Id GpuSeat::* id) {
  std::vector<GpuSeat::Id> ids;
  for (const GpuSeat& seat : seats) ids.push_back(seat.*id);
  std::sort(ids.begin(), ids.end());
  return std::adjacent_find(ids.begin(), ids.end()) != ids.end();
}

}  // namespace tessera::detail
