// Who writes and reads which bytes, and saves that go on beside training.

#include <doctest/doctest.h>
#include <sys/inotify.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <io/folders.hpp>
#include <support/device.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/ops/assign.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera::test::io_background {
namespace {

using namespace io_folders;

template <class S>
using Matrix = test::Matrix<S, float>;

/// What this thread has had from read calls ("rchar:"), or given to write calls ("wchar:").
std::int64_t bytes_so_far(const std::string& label) {
  std::ifstream counts("/proc/thread-self/io");
  std::int64_t bytes = 0;
  for (std::string found; found != label && counts >> found >> bytes;) continue;
  return bytes;
}

std::int64_t bytes_during(const std::string& label, detail::FunctionRef<void()> work) {
  const std::int64_t before = bytes_so_far(label);
  work();
  return bytes_so_far(label) - before;
}

/// Three tensors of 0, 1, 2, ..., which have `bytes` together.
struct Model {
  static constexpr Shape<2> shape{200, 121};
  static constexpr std::int64_t bytes = 3 * 4 * 200 * 121;

  explicit Model(const World& world)
      : rows(arange<Matrix<Split<0>>>(world.placement(), shape)),
        columns(arange<Matrix<Split<1>>>(world.placement(), shape)),
        replicated(nn::parameter(arange<Matrix<Broadcast>>(world.placement(), shape))) {}

  void clear() {
    const NoGrad no_grad;
    fill_(rows, 0);
    fill_(columns, 0);
    fill_(replicated, 0);
  }

  Matrix<Split<0>> rows;
  Matrix<Split<1>> columns;
  Matrix<Broadcast> replicated;
  io::Checkpoint checkpoint{{"rows", rows}, {"columns", columns}, {"replicated", replicated}};
};

void check_file(const Path& path) {
  const io::Reader file(path);
  CHECK(file.size() == 3);
  for (const auto& [name, stored] : file)
    CHECK((to_vector(io::read<Matrix<Local>>(stored)) == to_vector(arange<Matrix<Local>>(Model::shape))));
}

TEST_CASE("saving: on a shared disk each rank writes its share, and without one rank 0 writes the same file") {
  for (const int ranks : {2, 3}) {
    in_folder(ranks, [](World& world, const Path& folder) {
      const Model model(world);
      const auto written = [&](const Path& path) {
        return bytes_during("wchar:", [&] { model.checkpoint.save(path); });
      };
      const std::int64_t share = written(folder / "shared");
      CHECK((share > 0.97 * Model::bytes / world.size() && share < 1.03 * Model::bytes / world.size()));
      const Path own_disk = world.rank() == 1 ? folder / "elsewhere" : folder;
      const std::int64_t all = written(own_disk / "apart");
      CHECK((world.rank() == 0 ? all > Model::bytes : all < 1000));
      model.checkpoint.save_async(own_disk / "apart later").wait();
      check_file(folder / "shared");
      CHECK(bytes_in(folder / "apart") == bytes_in(folder / "shared"));
      CHECK(bytes_in(folder / "apart later") == bytes_in(folder / "shared"));
      CHECK(names_in(folder) == Names{"shared", "apart", "apart later"});
    });
  }
}

TEST_CASE("loading: a reader from before a background save has been waited for is refused") {
  in_folder(2, [](World& world, const Path& folder) {
    const auto x = ones<Matrix<Split<0>>>(world.placement(), {2, 2});
    io::save(folder / "x", {{"x", x}});
    io::save_async(folder / "x", {{"x", x}});
    check_refused([&] { io::load(io::Reader(folder / "x"), {{"x", x}}); }, {"wait()"});
    io::load(io::Reader(folder / "x"), {{"x", x}});
  });
}

TEST_CASE("loading: replicas divide the reading, unless the ranks load different things") {
  in_folder(3, [](World& world, const Path& folder) {
    Model model(world);
    model.checkpoint.save(folder / "x");
    const auto expected = to_vector(model.replicated);
    for (const bool alike : {true, false}) {
      model.clear();
      io::Tensors wanted{{"replicated", model.replicated}};
      io::LoadOptions options{.skip = {"columns", "rows"}};
      if (!alike && world.rank() == 1) {
        wanted.add("rows", model.rows);
        options.skip.pop_back();
      }
      const std::int64_t read = bytes_during("rchar:", [&] { io::load(folder / "x", wanted, options); });
      CHECK((read >= Model::bytes / 9 - 500 && (read < Model::bytes / 9 + 2000) == alike));
      CHECK((to_vector(model.replicated) == expected));
    }
  });
}

TEST_CASE("saving: a background save has the values of its call, and arrives while the ranks call nothing") {
  for (const int ranks : {1, 3}) {
    in_folder(ranks, [](World& world, const Path& folder) {
      for (const Path& path : {folder / "run", folder / "run.json"}) {
        Model model(world);
        const io::SaveOptions options =
            path.has_extension() ? io::SaveOptions{.max_shard_bytes = 1} : io::SaveOptions{};
        CHECK(bytes_during("wchar:", [&] { model.checkpoint.save_async(path, options); }) < 2000);
        model.clear();
        for (int i = 0; i < 6000 && !exists(path); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        check_file(path);

        // Each save or load waits for the one before.
        model.checkpoint.save_async(path, options);
        Model(world).checkpoint.save_async(path, options);
        CHECK(model.checkpoint.resume(path));
        CHECK(to_vector(model.replicated).back() == 200 * 121 - 1);
      }
      CHECK(names_in(folder).size() == 2 + 3);
    });
  }
}

TEST_CASE("saving: the launch ends after its last save") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  on_ranks(3, [&](World& world) { Model(world).checkpoint.save_async(folder.path / "run"); });
  check_file(folder.path / "run");
  CHECK(names_in(folder.path) == Names{"run"});
}

/// As on a disk that fills up, writes past the first `bytes` of a file fail.
struct FullDisk {
  explicit FullDisk(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit limit{bytes, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  }

  rlimit before{};
  void (*handler)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

TEST_CASE("saving: a part that cannot be written is an error on all ranks, and the last good file stays") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  const Path path = folder.path / "run";
  on_ranks(2, [&](World& world) {
    Model(world).checkpoint.save(path);
    const auto x = zeros<Matrix<Split<0>>>(world.placement(), {2000, 1000});
    const detail::AllRanks all("io::save_async");
    detail::SavePlan plan(all, path, list_of(io::Tensors{{"x", x}}), {});
    std::optional<FullDisk> full;
    if (world.rank() == 0) full.emplace(6'000'000);  // In the middle of rank 1's part.
    const io::PendingSave save(plan.save_in_background());
    for (int i = 0; i < 2; ++i) check_refused([&] { save.wait(); }, {"io::save_async on rank 1: ", "File too large"});
  });
  check_file(path);
  CHECK(names_in(folder.path) == Names{"run"});
}

TEST_CASE("saving: a failure that nobody waits for comes out of the next save or load, or out of the launch") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  const Path path = folder.path / "config.json";
  put_bytes(path, "{}");
  const std::vector<std::string> cause{"Checkpoint::save_async", "not ours to replace"};
  on_ranks(2, [&](World& world) {
    const Model model(world);
    model.checkpoint.save_async(path);
    check_refused([&] { model.checkpoint.save(folder.path / "run"); }, cause);
    model.checkpoint.save_async(path);
    check_refused([&] { model.checkpoint.resume(folder.path / "run"); }, cause);
    model.checkpoint.save(folder.path / "run");
  });
  check_refused([&] { on_ranks(2, [&](World& world) { Model(world).checkpoint.save_async(path); }); }, cause);
  CHECK(bytes_in(path) == "{}");
  CHECK(names_in(folder.path) == Names{"config.json", "run"});
}

TEST_CASE("saving: a rank that outlives its job cannot write into the next save") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  const detail::StagingFolder killed(folder.path / "run", 1);
  killed.create();
  put_bytes(killed.file(0), "");
  const std::array<std::byte, 1000> stray{};
  detail::StagedWriter survivor(killed, true);
  survivor.write(0, 0, stray);
  on_ranks(2, [&](World& world) { Model(world).checkpoint.save(folder.path / "run"); });
  survivor.write(0, 2000, stray);
  check_file(folder.path / "run");
  CHECK(names_in(folder.path) == Names{"run"});
}

TEST_CASE("loading: the folder is opened before a file is taken to be absent, since NFS needs that") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  const int events = inotify_init1(IN_NONBLOCK);
  REQUIRE(inotify_add_watch(events, folder.path.c_str(), IN_OPEN) >= 0);
  std::array<char, 4096> buffer{};
  on_ranks(1, [&](World& world) { CHECK(!Model(world).checkpoint.resume(folder.path / "run")); });
  CHECK(read(events, buffer.data(), buffer.size()) > 0);
  check_refused([&] { (void)io::Reader(folder.path / "run"); }, {"cannot open it"});
  CHECK(read(events, buffer.data(), buffer.size()) > 0);
  close(events);
}

}  // namespace
}  // namespace tessera::test::io_background
