#include <doctest/doctest.h>
#include <sys/resource.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include <io/folders.hpp>
#include <support/device.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera::test::io_loading {
namespace {

using namespace io_folders;
using detail::text;
using Floats = std::vector<float>;

template <class T, class S = Broadcast>
using Row = Tensor<Device, T, Contiguous<1>, S>;

/// Loads {1, `value`} from a file of `From` into `To`, of which only the last rank holds `value`.
template <class From, class To, class Value>
void check_load(World& world, const Path& path, Value value, bool fits) {
  const auto all = world.placement();
  io::save(path,
           {{"a", ones<Row<float>>(all, {1})}, {"x", from_values<Row<From>>(all, {2}, std::vector<Value>{1, value})}});
  const auto a = zeros<Row<float>>(all, {1});
  const auto x = zeros<Row<To, Split<0>>>(all, {2});
  const auto load = [&] { io::load(path, {{"a", a}, {"x", x}}); };
  const auto read = [&] { return to_vector(io::read<Row<To, Local>>(io::Reader(path)["x"])); };
  if (fits) {
    load();
    CHECK(read()[1] == detail::convert<To>(value));
  } else {
    const std::string reason = text("values that do not fit ", detail::dtype_name<To>());
    check_refused(load, {"io::load on rank 1: \"x\" has", reason});
    check_refused([&] { read(); }, {"\"x\" has", reason});
  }
  CHECK(item(a) == (fits ? 1 : 0));
}

TEST_CASE("loading: a real number stays finite and an integer keeps its value, or nothing is loaded") {
  in_folder(2, [](World& world, const Path& folder) {
    const Path path = folder / "x";
    check_load<BFloat16, Half>(world, path, 1e5F, false);
    check_load<float, Half>(world, path, -65520.F, false);
    check_load<float, Half>(world, path, 65519.F, true);
    check_load<float, Half>(world, path, 1e-10F, true);
    check_load<float, Half>(world, path, -std::numeric_limits<float>::infinity(), true);
    check_load<float, BFloat16>(world, path, std::numeric_limits<float>::max(), false);
    check_load<double, float>(world, path, 1e300, false);
    check_load<std::int32_t, Half>(world, path, 100000, false);
    check_load<std::int32_t, Half>(world, path, 2049, false);
    check_load<std::int32_t, Half>(world, path, -2048, true);
    check_load<std::int64_t, double>(world, path, (std::int64_t{1} << 60) + 1, false);
    check_load<std::int64_t, double>(world, path, std::numeric_limits<std::int64_t>::max(), false);
    check_load<std::int64_t, double>(world, path, std::numeric_limits<std::int64_t>::min(), true);
  });
}

/// As under `ulimit -n`, while it lives.
class FileLimit {
 public:
  explicit FileLimit(rlim_t most) {
    REQUIRE(getrlimit(RLIMIT_NOFILE, &before_) == 0);
    const rlimit lowered{most, before_.rlim_max};
    REQUIRE(setrlimit(RLIMIT_NOFILE, &lowered) == 0);
  }
  FileLimit(const FileLimit&) = delete;
  FileLimit& operator=(const FileLimit&) = delete;
  ~FileLimit() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("loading: more files and more ranks than the process may open files") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  const Path path = folder.path / "model.safetensors.index.json";
  constexpr int count = 80;
  const FileLimit limit(64);
  launch([&](World& world) {
    io::Tensors saved;
    for (int i = 0; i < count; ++i) saved.add(text("t", i), full<Row<float>>(world.placement(), {1}, i));
    io::save(path, saved, {.max_shard_bytes = 1});
  });
  launch({.ranks = 64}, [&](World& world) {
    using Host = Tensor<Cpu, float, Contiguous<1>, Broadcast>;
    std::vector<Host> tensors;
    io::Tensors loaded;
    for (int i = 0; i < count; ++i) loaded.add(text("t", i), tensors.emplace_back(zeros<Host>(world.placement(), {1})));
    io::load(path, loaded);
    for (std::size_t i = 0; i < tensors.size(); ++i) CHECK(item(tensors[i]) == static_cast<float>(i));
  });

  // A file that stayed open keeps its content, and one that did not is never taken for its successor.
  const io::Reader file(path);
  for (const char* name : {"model-00001-of-00080.safetensors", "model-00080-of-00080.safetensors"}) {
    std::filesystem::copy(folder.path / "model-00050-of-00080.safetensors", folder.path / "new");
    std::filesystem::rename(folder.path / "new", folder.path / name);
  }
  using Own = Tensor<Cpu, float, Contiguous<1>, Local>;
  CHECK(item(io::read<Own>(file["t0"])) == 0);
  check_refused([&] { io::read<Own>(file["t79"]); }, {"replaced since it was opened"});
}

TEST_CASE("loading: a folder with model.safetensors and an index opens, unless they are different models") {
  const TemporaryFolder folder;
  std::filesystem::copy(files / "ours.safetensors", folder.path / "model.safetensors");
  put_bytes(folder.path / "model.safetensors.index.json", R"({"weight_map":{"u8":"model.safetensors"}})");
  CHECK(io::Reader(folder.path).size() == io::Reader(files / "ours.safetensors").size());
  put_bytes(folder.path / "model.safetensors.index.json", R"({"weight_map":{"u8":"model.safetensors","x":"other"}})");
  check_refused([&] { (void)io::Reader(folder.path); }, {"a folder with both", "lists other"});
}

TEST_CASE("loading: each rank may have a copy of the file, but not another file with the same header") {
  in_folder(2, [](World& world, const Path& folder) {
    const auto all = world.placement();
    for (const char* name : {"first", "copy"})
      io::save(folder / name, {{"x", from_values<Row<float>>(all, {2}, {1, 2})}});
    io::save(folder / "stale", {{"x", from_values<Row<float>>(all, {2}, {1, 3})}});
    const auto x = zeros<Row<float>>(all, {2});
    const auto load = [&](const char* name) { io::load(folder / (world.rank() == 0 ? "first" : name), {{"x", x}}); };
    check_refused([&] { load("stale"); }, {"the ranks opened different files"});
    CHECK(to_vector(x) == Floats{0, 0});
    load("copy");
    CHECK(to_vector(x) == Floats{1, 2});
  });
}

TEST_CASE("loading: a copy of an index keeps its files under any name, and files of two saves do not mix") {
  in_folder(1, [](World& world, const Path& folder) {
    auto a = ones<Row<float>>(world.placement(), {1});
    int step = 1;
    const io::Checkpoint run{{"a", a}, {"b", a}, {"step", step}};
    run.save(folder / "run.json", {.max_shard_bytes = 1});
    std::filesystem::copy(folder / "run.json", folder / "best");
    step = 2;
    run.save(folder / "run.json", {.max_shard_bytes = 1});
    std::filesystem::rename(folder / "best", folder / "best.json");
    run.load(folder / "best.json");
    CHECK(step == 1);
    std::filesystem::rename(folder / "run-00002-of-00002.2.safetensors", folder / "run-00002-of-00002.safetensors");
    check_refused([&] { run.load(folder / "best.json"); }, {"different saves", "another tessera.value.step"});
  });
}

}  // namespace
}  // namespace tessera::test::io_loading
