#include <doctest/doctest.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <tessera/core/format.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/device/cpu/runtime/numa.hpp>

#include "support/eventually.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" __attribute__((weak)) int __asan_address_is_poisoned(const volatile void* addr);

namespace tessera::test::device_cpu {

using namespace detail;

std::vector<double> counting(std::int64_t count) {
  std::vector<double> values(static_cast<std::size_t>(count));
  std::iota(values.begin(), values.end(), 1);
  return values;
}

/// Where row-major element `position` of `shape` lies under `strides`.
std::size_t locate(std::int64_t position, const Dims& shape, const Dims& strides) {
  std::int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; position /= shape[axis--])
    offset += position % shape[axis] * strides[axis];
  return static_cast<std::size_t>(offset);
}

const std::vector<Dims> shapes{{70001, 1, 1}, {3, 131, 257}, {1, 2, 40000}, {300, 301, 2}, {4, 0, 3}};
const std::vector<Dims> orders{{0, 1, 2}, {0, 2, 1}, {2, 1, 0}};

TEST_CASE("map visits each element once, in any pair of formats, on any number of threads") {
  for (const int threads : {1, 2, 5}) {
    const CpuRuntime runtime(threads, false);
    for (const Dims& shape : shapes) {
      for (const Dims& order : orders) {
        const Dims from = dense_strides(shape, order);
        const Dims to = row_major_strides(shape);
        const std::vector<double> in = counting(shape.product());
        std::vector<double> out(in.size(), 0.5), want(in.size());
        for (std::int64_t i = 0; i < shape.product(); ++i)
          want[locate(i, shape, to)] = in[locate(i, shape, from)] + 0.5;
        const View<double*> result{out.data(), to};
        Cpu::map(shape, Combine<ReduceOp::sum, double>{}, result, result, View<const double*>{in.data(), from});
        CHECK(out == want);
      }
    }
  }
}

TEST_CASE("reduce sums over every set of axes, on any number of threads") {
  for (const int threads : {1, 2, 5}) {
    const CpuRuntime runtime(threads, false);
    for (const Dims& shape : shapes) {
      for (unsigned trial = 0; trial < 8 * orders.size(); ++trial) {
        Dims kept = shape;
        for (int axis = 0; axis < 3; ++axis) kept[axis] = (trial >> axis) % 2 == 1 ? 1 : shape[axis];
        Dims to = row_major_strides(kept);
        for (int axis = 0; axis < 3; ++axis) to[axis] = kept[axis] == 1 ? 0 : to[axis];
        const Dims from = dense_strides(shape, orders[trial / 8]);
        const std::vector<double> in = counting(shape.product());
        std::vector<double> out(static_cast<std::size_t>(kept.product()), -1), want(out.size());
        for (std::int64_t i = 0; i < shape.product(); ++i) want[locate(i, shape, to)] += in[locate(i, shape, from)];
        Cpu::reduce<ReduceOp::sum>(shape, Identity{}, View<double*>{out.data(), to}, kept.product(),
                                   View<const double*>{in.data(), from});
        CHECK(out == want);
      }
    }
  }
}

TEST_CASE("a float sum keeps growing past 2^24 terms") {
  const float one = 1;
  float total = 0;
  Cpu::reduce<ReduceOp::sum>({1 << 25}, Identity{}, View<float*>{&total, {0}}, 1, View<const float*>{&one, {0}});
  CHECK(total == 0x1p25F);
}

TEST_CASE("the pool passes on a worker's exception, and goes on working") {
  for (const bool spin : {false, true}) {
    const CpuRuntime runtime(3, spin);
    const auto faulty = [](std::int64_t task, int) {
      if (task == 2) throw std::runtime_error("task 2");
    };
    CHECK_THROWS_WITH(parallel_tasks(9, faulty), "task 2");
    std::atomic<std::int64_t> total = 0;
    parallel_tasks(100, [&](std::int64_t, int) { parallel_for(7, 1, [&](Range inner) { total += inner.size(); }); });
    CHECK(total == 700);
  }
}

TEST_CASE("each task runs once, on any number of threads") {
  for (const int threads : {2, 3, 9}) {
    const CpuRuntime runtime(threads, false);
    for (const std::size_t tasks : {0U, 1U, 2U, 8U, 9U, 1000U}) {
      std::vector<int> runs(tasks);
      parallel_tasks(std::ssize(runs), [&](std::int64_t task, int) { ++runs[static_cast<std::size_t>(task)]; });
      CHECK(runs == std::vector<int>(tasks, 1));
    }
  }
}

TEST_CASE("threads beyond the number of tasks take none, since they may have no scratch memory") {
  const CpuRuntime runtime(5, false);
  std::atomic<int> strangers = 0;
  for (int round = 0; round < 500; ++round)
    parallel_tasks(3, [&](std::int64_t, int thread) { strangers += thread >= 3 ? 1 : 0; });
  CHECK(strangers == 0);
}

TEST_CASE("sharing out a broadcast leaves its rows whole") {
  const CpuRuntime runtime(2, false);
  for (const Dims& shape : {Dims{24, 196, 256}, Dims{16, 49, 2048}}) {
    const Dims dense = row_major_strides(shape), per_sample{shape[2], 0, 1};
    std::atomic<std::int64_t> whole_rows = 0;
    LoopNest(shape, {&dense, &per_sample}, 0).run([&](const auto&, const auto&, std::int64_t count) {
      whole_rows += count == shape[2] ? 1 : 0;
    });
    CHECK(whole_rows == shape[0] * shape[1]);
  }
}

TEST_CASE("the tasks of a thread that is held up go to another") {
  const CpuRuntime runtime(2, false);
  std::atomic<int> finished = 0;
  bool relieved = false;
  parallel_tasks(10, [&](std::int64_t task, int) {
    if (task == 0) relieved = eventually([&] { return finished == 9; });
    ++finished;
  });
  CHECK(relieved);
}

TEST_CASE("the memory pool hands out aligned blocks that do not overlap, and merges them again") {
  const auto pool = std::make_shared<MemoryPool>();
  struct Block {
    Storage storage;
    std::size_t bytes;
    unsigned char mark;
    Block(const std::shared_ptr<MemoryPool>& pool, std::size_t bytes, unsigned char mark)
        : storage(pool, bytes), bytes(bytes), mark(mark) {
      std::memset(storage.data(), mark, bytes);
    }
  };
  std::mt19937 random(1);
  std::list<Block> live;
  int faults = 0;
  for (unsigned step = 0; step < 3000; ++step) {
    const Block& added = live.emplace_back(pool, 1 + random() % (1U << (random() % 21)), step % 251);
    faults += reinterpret_cast<std::uintptr_t>(added.storage.data()) % 64 == 0 ? 0 : 1;
    if (live.size() < 40) continue;
    const auto victim = std::next(live.begin(), static_cast<std::ptrdiff_t>(random() % live.size()));
    const auto* bytes = static_cast<const unsigned char*>(victim->storage.data());
    faults +=
        std::count(bytes, bytes + victim->bytes, victim->mark) == static_cast<std::ptrdiff_t>(victim->bytes) ? 0 : 1;
    live.erase(victim);
  }
  CHECK(faults == 0);
  live.clear();
  CHECK(pool->use().in_use == 0);
  const std::size_t reserved = pool->use().reserved;
  const Storage large(pool, reserved / 2);
  CHECK(pool->use().reserved == reserved);
}

TEST_CASE("the memory pool returns the pages between blocks that stay, and those keep their bytes") {
  for (const std::size_t first : {std::size_t{1} << 13, std::size_t{1} << 20}) {
    const auto pool = std::make_shared<MemoryPool>();
    std::list<Storage> kept;
    for (std::size_t size = first; size <= 1 << 27; size *= 2) {
      std::list<Storage> passing;
      for (std::size_t i = 0; i < (1 << 27) / size; ++i) {
        passing.emplace_back(pool, size);
        if (i * size % (1 << 20) == 0) std::memset(kept.emplace_back(pool, 100).data(), 7, 100);
      }
      CHECK(pool->use().reserved < 2 * pool->use().peak);
    }
    for (const Storage& block : kept) {
      const auto* bytes = static_cast<const char*>(block.data());
      REQUIRE(std::count(bytes, bytes + 100, 7) == 100);
    }
  }
}

TEST_CASE("running out of memory is an error") {
  const auto pool = std::make_shared<MemoryPool>();
  for (const std::size_t bytes : {memory_headroom() + (std::size_t{1} << 30), std::size_t{1} << 60, ~std::size_t{0}})
    CHECK_THROWS_WITH_AS(Storage(pool, bytes), doctest::Contains("out of memory"), Error);
  CHECK(pool->use().in_use == 0);
  CHECK_THROWS_WITH_AS((Scratch<Cpu, double>(std::int64_t{1} << 61)), doctest::Contains("out of memory"), Error);
}

TEST_CASE("the limits on memory and cores are the least of a control group and those above it") {
  const auto root = std::filesystem::temp_directory_path() / text("tessera_cgroups_", getpid());
  std::filesystem::create_directories(root / "job/step");
  std::filesystem::create_directories(root / "memory");
  std::ofstream(root / "job/step/memory.max") << "max\n";
  std::ofstream(root / "job/memory.max") << "5000\n";
  std::ofstream(root / "memory.max") << "9000\n";
  std::ofstream(root / "memory/memory.limit_in_bytes") << "7000\n";
  CHECK(cgroup_memory_limit("0::/job/step\n", root.c_str()) == 5000);
  CHECK(cgroup_memory_limit("0::/\n", root.c_str()) == 9000);
  CHECK(cgroup_memory_limit("5:cpu:/job\n4:memory:/docker/1f\n0::/job\n", root.c_str()) == 7000);
  CHECK(cgroup_memory_limit("", root.c_str()) == no_limit);

  std::filesystem::create_directories(root / "cpu/docker");
  std::ofstream(root / "job/step/cpu.max") << "max 100000\n";
  std::ofstream(root / "job/cpu.max") << "350000 100000\n";
  std::ofstream(root / "cpu/cpu.cfs_quota_us") << "-1\n";
  std::ofstream(root / "cpu/docker/cpu.cfs_quota_us") << "20000\n";
  for (const char* group : {"cpu", "cpu/docker"}) std::ofstream(root / group / "cpu.cfs_period_us") << "100000\n";
  CHECK(cgroup_core_limit("0::/job/step\n", root.c_str()) == 3);
  CHECK(cgroup_core_limit("6:cpuset:/job\n4:cpu,cpuacct:/docker/1f\n0::/job\n", root.c_str()) == 1);
  CHECK(cgroup_core_limit("4:cpu:/\n", root.c_str()) == no_limit);
  std::filesystem::remove_all(root);
}

/// A folder like /sys/devices/system/node, with a node for each list of cores.
struct MockNodes {
  std::filesystem::path root = std::filesystem::temp_directory_path() / text("tessera_nodes_", getpid());

  explicit MockNodes(const std::vector<std::string>& lists) {
    for (std::size_t node = 0; node < lists.size(); ++node) {
      std::filesystem::create_directories(root / text("node", node));
      std::ofstream(root / text("node", node) / "cpulist") << lists[node] << "\n";
    }
    std::ofstream(root / "online") << "0-" << lists.size() - 1 << "\n";
  }
  ~MockNodes() { std::filesystem::remove_all(root); }
};

std::vector<int> cores_in(const cpu_set_t& set) {
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  return cores;
}

std::vector<int> own_cores() {
  cpu_set_t set;
  sched_getaffinity(0, sizeof(set), &set);
  return cores_in(set);
}

TEST_CASE("ranks share out whole NUMA nodes, where that comes out even and crowds none") {
  const MockNodes nodes({"0-1,8", "2-3,9", "", "4-5", "6-7"});  // One has only memory.
  const auto cores = [&](int rank, int ranks, int threads, int allowed_count = 10) {
    cpu_set_t allowed{};
    for (int core = 0; core < allowed_count; ++core) CPU_SET(core, &allowed);
    return cores_in(cores_near_memory(rank, ranks, threads, allowed, nodes.root.c_str()));
  };
  CHECK(cores(1, 4, 2) == std::vector{2, 3, 9});
  CHECK(cores(1, 8, 1) == std::vector{0, 1, 8});
  CHECK(cores(7, 8, 1) == std::vector{6, 7});
  CHECK(cores(1, 2, 4) == std::vector{4, 5, 6, 7});
  CHECK(cores(1, 2, 2, 4) == std::vector{2, 3});
  CHECK(cores(0, 3, 1).size() == 10);
  CHECK(cores(0, 4, 3).size() == 10);
  CHECK(cores(0, 1, 1).size() == 10);
}

TEST_CASE("a rank's threads stay on its node" * doctest::skip(own_cores().size() < 2)) {
  const std::vector<int> all = own_cores();
  const MockNodes nodes({text(all[0]), text(all[1])});
  std::vector<std::vector<int>> found(2);
  std::thread([&] {
    stay_near_memory(1, 2, 1, nodes.root.c_str());
    ThreadPool(2, true).run([&](int thread) { found[static_cast<std::size_t>(thread)] = own_cores(); });
  }).join();
  CHECK(found == std::vector(2, std::vector{all[1]}));
}

TEST_CASE("under a watch, each thread runs its own tasks and no other's") {
  const CpuRuntime runtime(3, false);
  int regions = 0;
  const auto in_turn = [&](ThreadPool& pool, FunctionRef<void(int)> job) {
    ++regions;
    for (int thread = 0; thread < pool.size(); ++thread) job(thread);
  };
  RegionWatch watch{in_turn};
  const Current<RegionWatch> watching(watch);
  std::vector<int> threads;
  parallel_tasks(5, [&](std::int64_t, int thread) { threads.push_back(thread); });
  CHECK(regions == 1);
  CHECK(threads == std::vector{0, 0, 1, 1, 2});
}

TEST_CASE("AddressSanitizer sees the end of a block, and its release" * doctest::skip(!under_address_sanitizer())) {
  const auto pool = std::make_shared<MemoryPool>();
  const auto poisoned = [](const void* block, std::size_t offset) {
    return __asan_address_is_poisoned(static_cast<const std::byte*>(block) + offset) != 0;
  };
  for (const std::size_t bytes : {4U, 4U, 64U, 100U, 1U << 20U}) {
    const void* block = nullptr;
    {
      const Storage first(pool, bytes), second(pool, bytes);
      block = first.data();
      CHECK((!poisoned(block, 0) && !poisoned(block, bytes - 1) && poisoned(block, bytes)));
    }
    CHECK((poisoned(block, 0) && poisoned(block, bytes - 1)));
  }
}

}  // namespace tessera::test::device_cpu
