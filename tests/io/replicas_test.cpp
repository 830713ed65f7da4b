#include <doctest/doctest.h>

#include <filesystem>
#include <tessera/io/safetensors.hpp>
#include <tessera/nn/batch_norm.hpp>
#include <tessera/ops/assign.hpp>

#include "io/folders.hpp"
#include "support/values.hpp"

namespace tessera::test::io_replicas {

TEST_CASE("a save refuses a parameter whose replicas differ, and takes the first rank's buffers") {
  const TemporaryFolder folder;
  const auto saving = [&](bool of_parameter) {
    return [&, of_parameter](World& world) {
      nn::BatchNorm<Cpu, float, Nd<Broadcast, Split<0>>> norm(world.mesh(2, 2), 4, {.sync = false});
      const NoGrad no_grad;
      fill_(norm.running_mean, world.rank());
      fill_(norm.weight, of_parameter && world.rank() == 3 ? 7 : world.rank() % 2);
      io::save(folder.path / "x", norm);
    };
  };
  CHECK(fails_with("the Broadcast parameter \"weight\" [4] differs between rank 1 and rank 3", 4, saving(true)));
  CHECK_FALSE(std::filesystem::exists(folder.path / "x"));
  on_ranks(4, saving(false));
  CHECK(to_vector(
            io::read<Tensor<Cpu, float, Contiguous<1>, Local>>(io::Reader(folder.path / "x")["running_mean"]))[3] == 0);
}

TEST_CASE("ranks with different numbers of threads round differently, which stops no save") {
  io_folders::in_folder(2, [](World& world, const std::filesystem::path& folder) {
    const detail::CpuRuntime own_threads(1 + world.rank(), false);
    nn::BatchNorm<Cpu, float> norm(world.placement(), 4);
    const NoGrad no_grad;
    fill_(norm.weight, 1 + 0x1p-23 * world.rank());
    io::save(folder / "x", norm);
    CHECK(to_vector(io::read<Tensor<Cpu, float, Contiguous<1>, Local>>(io::Reader(folder / "x")["weight"]))[0] == 1);
  });
}

}  // namespace tessera::test::io_replicas
