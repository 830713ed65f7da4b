#pragma once

// A program that includes this is built twice: as NAME for the CPU, and by nvcc as NAME_cuda.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <string>

#ifdef WITH_CUDA
#include <tessera/cuda.hpp>
using Device = tessera::Cuda;
#else
#include <tessera/tessera.hpp>
using Device = tessera::Cpu;
#endif

inline constexpr bool on_gpu = Device::name == "Cuda";

/// Adds `--device cpu|cuda`, which hands the whole command line to the other build if that is the one it names.
inline void add_device_flag(CLI::App& flags, char** argv) {
  const std::string own = on_gpu ? "cuda" : "cpu";
  const auto choose = [own, argv](const std::string& device) {
    if (device == own) return;
    const std::string program = argv[0];
    std::string other = on_gpu ? program.substr(0, program.rfind("_cuda")) : program + "_cuda";
    argv[0] = other.data();
    if (other != program) execvp(argv[0], argv);
    throw CLI::ValidationError(
        "--device",
        "this program was built for " + own + " only, and " + other + " is missing. " +
            (on_gpu ? "Build that too" : "Install CUDA, cuDNN and NCCL, and build with -DTESSERA_BUILD_CUDA=ON"));
  };
  flags.add_option_function<std::string>("--device", choose, "Where tensors live")
      ->check(CLI::IsMember({"cpu", "cuda"}))
      ->default_str(own);
}
