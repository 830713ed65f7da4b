#include <doctest/doctest.h>

#include <cstddef>
#include <string>
#include <vector>

#include <io/folders.hpp>
#include <support/device.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/optim/sgd.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera::test::io_groups {
namespace {

using namespace io_folders;
using Rates = std::vector<double>;

/// Parameters "a" to "d". Each text of `groups` lists those of a group, whose rate is `first_rate` plus its place.
struct Run {
  Run(World& world, const std::vector<std::string>& groups, double first_rate, double momentum = 0.5)
      : tensors(make_tensors(world)),
        optimizer(named(groups[0]), {.lr = first_rate, .momentum = momentum}),
        count(groups.size()) {
    for (std::size_t i = 1; i < count; ++i)
      optimizer.add_group(named(groups[i]), {.lr = first_rate + static_cast<double>(i), .momentum = momentum});
    for (std::size_t i = 0; i < tensors.size(); ++i) checkpoint.add({std::string(1, "abcd"[i]), tensors[i]});
  }

  static std::vector<Matrix<Broadcast>> make_tensors(World& world) {
    const auto make = [&] { return nn::parameter(zeros<Matrix<Broadcast>>(world.placement(), {1, 1})); };
    return {make(), make(), make(), make()};
  }

  [[nodiscard]] Parameters<Device> named(const std::string& letters) const {
    const auto& first = tensors[static_cast<std::size_t>(letters.front() - 'a')];
    const auto& last = tensors[static_cast<std::size_t>(letters.back() - 'a')];
    return letters.size() == 1 ? Parameters<Device>{first} : Parameters<Device>{first, last};
  }

  void step() {
    for (auto& each : tensors) each.set_grad(ones<Matrix<Broadcast>::Gradient>(each.placement(), each.shape()));
    optimizer.step();
  }

  [[nodiscard]] Rates rates() const {
    Rates all;
    for (std::size_t i = 0; i < count; ++i) all.push_back(optimizer.lr(i));
    return all;
  }

  std::vector<Matrix<Broadcast>> tensors;
  optim::Sgd<Device> optimizer;
  std::size_t count;
  io::Checkpoint checkpoint{{"optimizer", optimizer}};
};

TEST_CASE("groups: options follow their parameters, with or without state") {
  in_folder(2, [](World& world, const Path& folder) {
    for (const double momentum : {0.0, 0.5}) {
      Run saved(world, {"a", "bc", "d"}, 1, momentum);
      saved.step();
      saved.checkpoint.save(folder / "run");
      saved.step();
      Run run(world, {"d", "a", "cb"}, 10);
      run.checkpoint.load(folder / "run");
      CHECK(run.rates() == Rates{3, 1, 2});
      run.step();
      for (std::size_t i = 0; i < 4; ++i) CHECK(item(run.tensors[i]) == item(saved.tensors[i]));
    }
  });
}

TEST_CASE("groups: state that a load skips starts again") {
  in_folder(1, [](World& world, const Path& folder) {
    Run saved(world, {"ab", "cd"}, 1);
    saved.optimizer.options().dampening = 0.5;
    saved.step();
    saved.checkpoint.save(folder / "run");
    Run run(world, {"ab", "cd"}, 1);
    run.checkpoint.load(folder / "run", {.skip = {"*.a.momentum_buffer"}});
    run.step();
    CHECK(item(run.tensors[0]) == -2);  // One more undampened first step.
    CHECK(item(run.tensors[2]) == -5);  // At a rate of 2, with the velocities 1 and 1.5.
  });
}

TEST_CASE("groups: other groups are refused, unless their options are skipped") {
  in_folder(2, [](World& world, const Path& folder) {
    Run(world, {"a", "bc"}, 1).checkpoint.save(folder / "run");
    const auto rates = [&](const std::vector<std::string>& groups, const io::LoadOptions& options = {}) {
      const Run run(world, groups, 10);
      run.checkpoint.load(folder / "run", options);
      return run.rates();
    };
    check_refused([&] { rates({"ab", "c"}); }, {R"("a" and "b" share a group here)", "optimizer.groups.*"});
    check_refused([&] { rates({"a", "b", "c"}); }, {"\"c\" shares a group with parameters of optimizer.groups.1."});
    check_refused([&] { rates({"d", "bc"}); }, {"missing: optimizer.groups.0.", "extra: optimizer.groups.0."});
    check_refused([&] { rates({"bc"}); }, {"extra: optimizer.groups.0."});
    CHECK(rates({"ab", "c"}, {.skip = {"optimizer.groups.*"}}) == Rates{10, 11});
    CHECK(rates({"d", "bc", "a"}, {.skip = {"optimizer.groups.0.*"}}) == Rates{10, 2, 1});
    CHECK(rates({"bc", "a"}, {.skip = {"optimizer.groups.0.lr"}}) == Rates{10, 1});
    CHECK(rates({"a"}, {.skip = {"optimizer.groups.1.*"}}) == Rates{1});
    CHECK(rates({"bc", "d"}, {.rename = {{"a", "x"}, {"d", "a"}, {"x", "d"}}}) == Rates{2, 1});
  });
}

// Tessera 0.1 wrote this file, which lists no group's parameters, after one step of {"a", "bc", "d"} from a rate of 1.
TEST_CASE("groups: a file of 0.1 opens whole, but not into groups in another order") {
  on_ranks(2, [](World& world) {
    const Path path = files / "version1_groups.safetensors";
    Run run(world, {"a", "cb", "d"}, 10);
    run.checkpoint.load(path);
    CHECK(run.rates() == Rates{1, 2, 3});
    run.step();
    CHECK(item(run.tensors[3]) == -3 - 3 * 1.5F);
    const Run swapped(world, {"a", "d", "bc"}, 10);
    check_refused([&] { swapped.checkpoint.load(path); }, {"belongs to an earlier group in the file"});
    swapped.checkpoint.load(path, {.skip = {"optimizer.groups.*"}});
    CHECK(swapped.rates() == Rates{10, 11, 12});
  });
}

}  // namespace
}  // namespace tessera::test::io_groups
