// Communication of Cuda tensors. The CPU gives the expected values.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/cuda.hpp>

#include "cuda/ranks.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_comm {

using cuda_ranks::Floats, cuda_ranks::On, cuda_ranks::Vector, cuda_ranks::message_of, cuda_ranks::numbers,
    cuda_ranks::on_gpus, cuda_ranks::tensor_of;
using doctest::Contains;

template <class D>
std::vector<Floats> every_collective(int rank, const Placement<1>& placement) {
  using X = On<D, ChannelsLast<3>>;
  std::vector<Floats> results;
  const auto note = [&](const X& x) { results.push_back(to_vector(x)); };
  const int root = placement.ranks().back();
  X even = tensor_of<X>(rank, {2, 3, 2});
  const X uneven = tensor_of<X>(rank, {rank, 3, 2});
  std::vector<X> parts;
  for (const int peer : placement.ranks()) parts.push_back(tensor_of<X>(4 * rank + peer, {rank, 2, peer + 1}));

  auto awaited = comm::all_reduce_async(even, placement, ReduceOp::max);
  (void)comm::all_reduce_async(even, placement);
  note(clone(even));  // In the memory that the dropped handle has given back.
  note(comm::all_reduce(even, placement));
  note(comm::all_reduce(tensor_of<X>(0, {2, 0, 1}), placement, ReduceOp::min));
  if (const auto reduced = comm::reduce(even, placement, root)) note(*reduced);
  note(comm::reduce_scatter(even, placement));
  note(comm::reduce_scatter<1>(even, placement, ReduceOp::product));
  note(comm::all_gather<0>(even, placement));
  note(comm::all_gather<1>(even, placement));
  note(comm::all_gather<0>(uneven, placement));
  for (const X& x : comm::all_gather(uneven, placement)) note(x);
  for (const X& x : comm::gather(uneven, placement, root)) note(x);
  for (const X& x : comm::all_to_all(parts, placement)) note(x);
  note(comm::scatter(parts, placement, root));
  note(comm::broadcast(even, placement, root));
  comm::broadcast_(even, placement, root);
  comm::all_reduce_(even, placement);
  note(even);
  note(awaited.wait());

  for (const int peer : placement.ranks()) comm::send(uneven, peer);
  auto sent = comm::isend(even, root);
  for (const int peer : placement.ranks()) note(comm::recv<X>(peer));
  for (const int peer : placement.ranks())
    if (rank == root) note(comm::irecv<X>(peer).wait());
  sent.wait();
  return results;
}

TEST_CASE("collectives on any placement give the CPU's results and traffic") {
  for (const int ranks : {1, 2, 4}) {
    on_gpus(ranks, [&](World& world) {
      std::vector<Placement<1>> placements{world.placement()};
      if (ranks == 4) placements.insert(placements.end(), {world.placement({3, 0}), world.placement({2, 0, 1})});
      for (const Placement<1>& placement : placements) {
        if (!placement.contains(world.rank())) continue;
        const Traffic before = world.traffic();
        const std::vector<Floats> expected = every_collective<Cpu>(world.rank(), placement);
        const Traffic between = world.traffic();
        CHECK(every_collective<Cuda>(world.rank(), placement) == expected);
        CHECK(to_string(world.traffic() - between) == to_string(between - before));
      }
    });
  }
}

/// Below the types and with bytes for copies, which compiles no kernels for each dtype.
template <class T>
void check_reductions(World& world, const std::vector<std::array<double, 3>>& by_rank) {
  const detail::Elements& host = detail::elements_of<Cpu, T>;
  detail::Elements device = detail::elements_of<Cuda, std::uint8_t>;
  device.dtype = host.dtype;
  device.size = host.size;
  using Bytes = Tensor<Cuda, std::uint8_t, Contiguous<1>, Local>;
  constexpr std::int64_t most = 8;
  const auto count = std::ssize(by_rank);
  std::array<T, most> in{};
  for (std::size_t i = 0; i < by_rank.size(); ++i) in.at(i) = static_cast<T>(by_rank[i][world.rank()]);

  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max, ReduceOp::product, ReduceOp::mean}) {
    if (op == ReduceOp::mean && sizeof(T) == 1) continue;
    const auto reduce = [&](const detail::Elements& elements, void* data) {
      void* rest = elements.advance(data, 1);
      const std::array<detail::Segment, 3> segments{{{data, data, 1}, {}, {rest, rest, count - 1}}};
      detail::current<detail::Communicator>()->all_reduce(
          mesh_of(world.placement())->group(), {Collective::all_reduce, "test", &elements, {}, op}, segments);
    };
    std::array<T, most> expected = in;
    reduce(host, expected.data());
    std::vector<std::uint8_t> bytes(sizeof(in));
    std::memcpy(bytes.data(), in.data(), sizeof(in));
    const auto x = from_values<Bytes>({bytes.size()}, bytes);
    reduce(device, detail::array_of(x).data());
    std::array<T, most> got{};
    std::memcpy(got.data(), to_vector(x).data(), sizeof(got));
    for (std::size_t i = 0; i < got.size(); ++i) {
      const Wide<T> a = got[i];
      const Wide<T> b = expected[i];
      CHECK_MESSAGE((a == b || (std::isnan(a) && std::isnan(b))),
                    detail::text(host.dtype, " ", op, " at ", i, ": ", a, " for ", b));
    }
  }
}

TEST_CASE("every dtype reduces as on the CPU: 16 bits in float, a NaN wins, means are exact") {
  on_gpus(3, [](World& world) {
    constexpr double nan = std::numeric_limits<double>::quiet_NaN();
    constexpr double inf = std::numeric_limits<double>::infinity();
    const std::vector<std::array<double, 3>> floats{{1, 2048, 1}, {1, 256, 1},          {-3, -0.5, -8},
                                                    {1, nan, -1}, {-nan, 2, inf},       {-inf, 0, 1},
                                                    {5, 5, 5},    {49152, 49152, 49152}};
    check_reductions<float>(world, floats);
    check_reductions<double>(world, floats);
    check_reductions<Half>(world, floats);
    check_reductions<BFloat16>(world, floats);
    check_reductions<std::int32_t>(world, {{0, -1, -4}, {7, 1, 3}});
    check_reductions<std::int64_t>(world, {{0, -1, -4}, {0x1p60, 1, 1}});
    check_reductions<std::uint8_t>(world, {{200, 100, 3}, {0, 1, 2}});
    check_reductions<bool>(world, {{1, 1, 1}, {0, 1, 1}, {0, 0, 0}});
  });
}

TEST_CASE("every conversion on a mesh, and to another placement, gives the CPU's shards") {
  on_gpus(4, [](World& world) {
    using detail::Distribution;
    const Shape<2> shape{3, 1};  // Uneven along one axis, and with empty shards along the other.
    const auto mesh = mesh_of(world.mesh(2, 2));
    const std::array kinds{Split<0>::value[0], Split<1>::value[0], Broadcast::value[0], PartialSum::value[0]};
    std::vector<Distribution> all{{shape, mesh_of(world.placement({3, 1})), Split<0>::value}};
    for (std::size_t i = 0; i < 16; ++i) {
      all.emplace_back(shape, mesh, Nd<Broadcast, Broadcast>::value);
      all.back().sbp[0] = kinds[i / 4];
      all.back().sbp[1] = kinds[i % 4];
    }
    for (std::size_t i = 0; i < all.size(); ++i) {
      const detail::ArrayPtr host = detail::make_array(detail::layout_of<Cpu, float, Contiguous<2>>(all[i]));
      std::ranges::copy(numbers(world.rank(), host->count()), static_cast<float*>(host->data()));
      const detail::ArrayPtr device = detail::copy_to_device(*host, detail::elements_of<Cuda, float>);
      for (std::size_t j = i % 2; j < all.size(); j += 2) {
        CHECK(detail::download_shard<Cuda, float>(*detail::redistribute(device, all[j], "test")) ==
              detail::download_shard<Cpu, float>(*detail::redistribute(host, all[j], "test")));
      }
    }
  });
}

TEST_CASE("ranks that disagree get an error that names them, and may go on") {
  on_gpus(2, [](World& world) {
    const auto all = world.placement();
    const bool first = world.rank() == 0;
    for (int round = 0; round < 2; ++round) {  // Before and after the group is set up.
      CHECK(message_of([&] { (void)comm::all_reduce(zeros<Vector>({4 + world.rank()}), all); }) ==
            Contains("but rank 1 calls all_reduce (sum) of float [5] on Cuda"));
      CHECK(message_of([&] {
              (void)comm::all_reduce(zeros<Vector>({4}), all, first ? ReduceOp::sum : ReduceOp::mean);
            }) == Contains("but rank 1 calls all_reduce (mean)"));
      CHECK(message_of([&] { (void)comm::broadcast(zeros<Vector>({4}), all, world.rank()); }) ==
            Contains("on Cuda with root 1"));
      CHECK(message_of([&] {
              if (first) (void)comm::all_reduce(zeros<Vector>({4}), all);
              if (!first) (void)comm::all_reduce(zeros<On<Cpu>>({4}), all);
            }) == Contains("[4] on Cuda in comm::all_reduce, but rank 1 calls all_reduce (sum) of float [4] in"));
      CHECK(item(comm::all_reduce(full<Vector>({1}, 2), all)) == 4);
    }
  });
}

#ifdef TESSERA_TEST_DOUBLES

using doubles::NcclFault;

/// The calling rank's NCCL calls since the last look.
std::string nccl_calls() {
  std::string names;
  for (const doubles::NcclRecord& call : std::exchange(doubles::nccl_log(), {})) {
    CHECK(call.stream != Cuda::stream());
    names += call.function.substr(4) + " ";
  }
  return names;
}

TEST_CASE("each tensor takes its own transport and NCCL's own call, and the host does not wait") {
  const doubles::Machine machine({.gpus = 2});
  on_ranks({2, 3}, [](World& world) {
    const auto pair = world.placement({0, 1});
    const auto x = full<Vector>({4}, 1);
    if (world.size() == 3) CHECK(to_vector(comm::all_reduce(x, world.placement())) == Floats(4, 3));
    doubles::nccl_log().clear();
    if (world.rank() == 2) return;
    (void)comm::all_reduce(full<On<Cpu>>({4}, 1), pair);
    CHECK(nccl_calls().empty());

    doubles::set_nccl_fault(NcclFault::stall);  // A host that waited for its GPU would time out.
    const Vector total = comm::all_reduce_async(comm::all_reduce(x, pair), pair).wait();
    CHECK(nccl_calls() == "AllReduce AllReduce ");
    (void)comm::all_gather<0>(x, pair);
    CHECK(nccl_calls() == "AllGather ");
    (void)comm::all_gather<0>(full<Vector>({1 + world.rank()}, 1), pair);
    (void)comm::broadcast(x, pair, 1);
    CHECK(nccl_calls() == "AllGather Broadcast ");
    (void)comm::reduce_scatter(x, pair);
    CHECK(nccl_calls() == "ReduceScatter ");
    doubles::set_nccl_fault(NcclFault::none);
    CHECK(to_vector(total) == Floats(4, 4));
    if (world.rank() == 0 || under_mpirun()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(doubles::nccl_communicators() == 2);  // Rank 0's stays for as long as a peer may use it.
  });
}

TEST_CASE("a failure aborts NCCL on every rank, names its cause and leaks nothing") {
  if (under_mpirun()) return;
  const doubles::Machine machine({.gpus = 3});
  const auto failure = [](NcclFault fault, double timeout, Body then) {
    const doubles::Resources before = doubles::resources();
    const doctest::String message = message_of([&] {
      launch({.ranks = 3, .threads = 1, .timeout = timeout}, [&](World& world) {
        if (world.rank() == 1) doubles::set_nccl_fault(fault == NcclFault::remote_error ? NcclFault::stall : fault);
        (void)comm::all_reduce_async(full<Vector>({4}, 1), world.placement());
        if (world.rank() == 1) doubles::set_nccl_fault(fault);
        then(world);
      });
    });
    CHECK(doubles::nccl_communicators() == 0);
    CHECK(doubles::resources() == before);
    return message;
  };
  const auto nothing = [](World&) {};
  const auto compute_for_ever = [](World&) {
    for (const auto x = full<On<Cpu>>({1}, 1);; std::this_thread::sleep_for(std::chrono::milliseconds(1)))
      (void)(x * x);
  };
  const char* remote =
      "NCCL failed while rank 1 waits among ranks [0, 1, 2] for all_reduce (sum) of float [4] on Cuda in "
      "comm::all_reduce_async: remote process exited";
  CHECK(failure(NcclFault::remote_error, 60, nothing) == Contains(remote));
  CHECK(failure(NcclFault::remote_error, 60, compute_for_ever) == Contains(remote));
  CHECK(failure(NcclFault::stall, 1, nothing) == Contains("Every rank has called it, but NCCL has not finished"));
  CHECK(failure(NcclFault::absent, 1, nothing) == Contains("but ncclCommInitRankConfig has not finished"));
  CHECK(failure(NcclFault::stall, 60, [](World& world) {
          if (world.rank() == 2) throw std::runtime_error("disk full");
        }) == "disk full (rank 2 of 3)");
  CHECK(failure(NcclFault::none, 60, [](World& world) {
          if (world.rank() != 1) (void)comm::all_reduce(full<Vector>({4}, 1), world.placement());
        }) == Contains("rank 1 returned while rank"));
}

#endif

}  // namespace tessera::test::cuda_comm
