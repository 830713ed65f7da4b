#pragma once

// A program that includes this is built as NAME for the CPU, and by nvcc as NAME_cuda. One that takes --dtype is also
// built as NAME_bfloat16 and NAME_cuda_bfloat16, so that no build compiles a model twice.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <memory>
#include <string>

#ifdef WITH_CUDA
#include <tessera/cuda.hpp>
using Device = tessera::Cuda;
#else
#include <tessera/tessera.hpp>
using Device = tessera::Cpu;
#endif

#ifdef WITH_BFLOAT16
using Real = tessera::BFloat16;
#else
using Real = float;
#endif

inline constexpr bool on_gpu = Device::name == "Cuda";
inline constexpr const char* real_name = sizeof(Real) == 2 ? "bfloat16" : "float";

/// Call it on each rank. It lets a GPU multiply `float` on its tensor cores, as PyTorch's convolutions do unasked.
inline void use_tensor_cores() {
#ifdef WITH_CUDA
  tessera::Cuda::set_options({.tf32 = true});
#endif
}

/// Adds `--device cpu|cuda`, and with `takes_dtype` also `--dtype float|bfloat16`. If they name another build, that one
/// gets the whole command line.
inline void add_device_flag(CLI::App& flags, char** argv, bool takes_dtype = false) {
  struct Build {
    std::string device = on_gpu ? "cuda" : "cpu";
    std::string dtype = real_name;

    [[nodiscard]] std::string suffix() const {
      return std::string(device == "cuda" ? "_cuda" : "") + (dtype == "float" ? "" : "_" + dtype);
    }
  };
  const auto wanted = std::make_shared<Build>();
  flags.add_option("--device", wanted->device, "Where tensors live")
      ->check(CLI::IsMember({"cpu", "cuda"}))
      ->capture_default_str();
  if (takes_dtype)
    flags.add_option("--dtype", wanted->dtype, "Of weights and activations. On a GPU, float multiplies in TF32")
        ->check(CLI::IsMember({"float", "bfloat16"}))
        ->capture_default_str();

  flags.final_callback([wanted, argv] {
    const Build own;
    if (wanted->suffix() == own.suffix()) return;
    const std::string program = argv[0];
    std::string other = program.substr(0, program.rfind(own.suffix())) + wanted->suffix();
    argv[0] = other.data();
    if (other != program) execvp(argv[0], argv);
    const bool lacks_cuda = wanted->device == "cuda" && !on_gpu;
    throw CLI::ValidationError(
        wanted->device != own.device ? "--device" : "--dtype",
        "this program was built for " + (wanted->device != own.device ? own.device : own.dtype) + " only, and " +
            other + " is missing. " +
            (lacks_cuda ? "Install CUDA, cuDNN and NCCL, and build with -DTESSERA_BUILD_CUDA=ON"
                        : "Build that too. The target bfloat16_examples has all that are for bfloat16"));
  });
}
