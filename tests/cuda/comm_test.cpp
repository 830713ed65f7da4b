// Communication of Cuda tensors, and memory that they share with other libraries. The CPU gives the expected values.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/cuda.hpp>
#include <tessera/thrust.hpp>

#include "support/transports.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_comm {

using doctest::Contains;
using Floats = std::vector<float>;
template <class D, class F = Contiguous<1>, class S = Local>
using On = Tensor<D, float, F, S>;
using Vector = On<Cuda>;

/// With the doubles: with a GPU for each rank, with two for all, and with one. Otherwise on the GPUs that there are.
void on_gpus(int ranks, Body body) {
#ifdef TESSERA_TEST_DOUBLES
  for (const int gpus : {8, 2, 1}) {
    if (gpus == 2 && ranks <= 2) continue;
    CAPTURE(gpus);
    const doubles::Machine machine({.gpus = gpus});
    const doubles::Resources before = doubles::resources();
    on_ranks(ranks, body);
    CHECK(doubles::nccl_communicators() == 0);
    CHECK(doubles::resources() == before);
  }
#else
  on_ranks(ranks, body);
#endif
}

doctest::String message_of(detail::FunctionRef<void()> call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// Small whole numbers, so that the order of a sum does not matter.
Floats numbers(int seed, std::int64_t count) {
  Floats values(static_cast<std::size_t>(count));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((7 * seed + 5 * i) % 11) - 5;
  return values;
}

template <class X>
X tensor_of(int seed, const Shape<X::axes>& shape) {
  return from_values<X>(shape, numbers(seed, shape.numel()));
}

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

/// `x`, with a call of `action` when backward gets there.
template <class X, class Action>
X on_backward(const X& x, const Action& action) {
  return X(detail::record_unary("probe", variable_of(x)->array, *variable_of(x), [action](detail::ArrayPtr gradient) {
    action();
    return gradient;
  }));
}

/// Two of a `Chain`'s weights fill the first bucket.
struct SmallBuckets {
  std::size_t usual = std::exchange(detail::first_bucket_bytes, 300);
  ~SmallBuckets() { detail::first_bucket_bytes = usual; }
};

/// Weights in a chain of products.
template <class D>
struct Chain {
  using Weight = On<D, Contiguous<1>, Broadcast>;
  static constexpr std::int64_t width = 44;

  explicit Chain(const Placement<1>& placement) {
    for (int i = 0; i < 5; ++i) {
      weights.push_back(full<Weight>(placement, {width}, 1));
      weights.back().set_requires_grad(true);
      parameters.add(weights.back());
    }
  }

  On<D> through(const std::vector<int>& layers, const On<D>& x) const {
    On<D> y = x;
    for (const int layer : layers) y = y * weights[static_cast<std::size_t>(layer)];
    return y;
  }

  std::vector<Weight> weights;
  Parameters<D> parameters;
};

/// Weight 4 is never used. Returns the weights after each step, and the bytes of its all-reduces.
template <class D>
Floats train_unevenly(World& world) {
  const Chain<D> chain(world.placement());
  optim::Sgd<D> optimizer(chain.parameters, {.lr = 0.25, .weight_decay = 0.5});
  const bool first = world.rank() == 0;
  const auto x = tensor_of<On<D>>(world.rank(), {Chain<D>::width});
  const auto loss = [&](const std::vector<int>& layers) { return sum(chain.through(layers, x)); };
  const auto meeting = [&] { comm::barrier(world.placement()); };  // Stands for the collective of a batch norm.
  Floats results;
  for (int step = 0; step < 6; ++step) {
    const Traffic before = world.traffic();
    if (step == 0) {
      backward(loss({0, 1}));  // An earlier micro-batch.
      optimizer.minimize(loss({0, 1, 2, 3, 1}));
    } else if (step == 1) {  // Other heads on one trunk.
      const On<D> trunk = on_backward(chain.through({0, 1}, x), meeting);
      optimizer.minimize(sum(first ? chain.through({2, 3, 2}, trunk) : trunk));
    } else if (step == 2) {  // Other trunks under one head.
      optimizer.minimize(sum(chain.through(
          {2, 3}, on_backward(chain.through(first ? std::vector{0, 1, 1} : std::vector{1}, x), meeting))));
    } else if (step == 3) {
      if (first) optimizer.minimize(loss({0, 1, 2, 3}));
      if (!first) optimizer.step();
      optimizer.zero_grad();
    } else if (step == 4) {  // As many nodes, with the collective at another place among them.
      const auto met = [&](const On<D>& y, bool here) { return here ? on_backward(y, meeting) : y; };
      optimizer.minimize(sum(met(chain.through({1, 2, 3}, met(chain.through({0}, x), first)), !first)));
    } else {  // A backward within a node adds to a weight that is on its way.
      optimizer.minimize(
          sum(chain.through({1, 2, 3}, on_backward(chain.through({0}, x), [&] { backward(loss({3})); }))));
    }
    if (step < 5) results.push_back(static_cast<float>((world.traffic() - before).bytes(Collective::all_reduce)));
    for (const auto& weight : chain.weights) {
      const Floats values = to_vector(weight);
      results.insert(results.end(), values.begin(), values.end());
      const NoGrad unrecorded;
      auto handle = weight;
      fill_(handle, 1);  // Keeps the numbers exact.
    }
  }
  return results;
}

TEST_CASE_FIXTURE(SmallBuckets, "minimize reduces each gradient once, however the ranks' graphs differ") {
  on_gpus(2, [](World& world) { CHECK(train_unevenly<Cuda>(world) == train_unevenly<Cpu>(world)); });
}

TEST_CASE("to_device keeps layout and gradients, and has read its operand when it returns") {
  on_ranks(2, [](World& world) {
    const Floats values = numbers(0, 18);
    auto host = from_values<On<Cpu, ChannelsLast<3>, Split<0>>>(world.placement(), {3, 2, 3}, values);
    host.set_requires_grad(true);
    const On<Cuda, ChannelsLast<3>, Split<0>> device = to_device<Cuda>(host);
    CHECK(variable_of(to_device<Cuda>(device)) == variable_of(device));
    auto alias = detach(host);
    fill_(alias, 0);
    const auto back = to_device<Cpu>(to_global<Broadcast>(device));
    CHECK(to_vector(back) == values);
    backward(back, detach(back));
    CHECK(to_vector(to_global<Broadcast>(host.grad())) == values);
  });
}

TEST_CASE("thrust vectors are copied in logical order, or shared by from_blob") {
  on_ranks(1, [](World&) {
    const Floats values = numbers(1, 12);
    // [thrust]
    using Image = Tensor<Cuda, float, ChannelsLast<3>, Local>;
    thrust::device_vector<float> pixels = to_device_vector(from_values<Image>({2, 3, 2}, values));
    const auto copy = from_device_vector<Image>({2, 3, 2}, pixels);
    auto shared = from_blob<Tensor<Cuda, float, Contiguous<1>, Local>>(thrust::raw_pointer_cast(pixels.data()), {12});
    // [thrust]
    CHECK(to_vector(shared) == values);
    auto tail = from_blob<Vector>(thrust::raw_pointer_cast(pixels.data()) + 1, {11});  // Not aligned for wide accesses.
    fill_(tail, 9);
    CHECK(std::ranges::count(to_vector(shared), 9) == 11);
    CHECK(to_vector(copy) == values);
    CHECK(to_device_vector(zeros<Vector>({0})).size() == std::size_t{0});
    CHECK(message_of([&] { (void)from_device_vector<Vector>({5}, pixels); }) == Contains("12 values for shape [5]"));
    Floats host(3);
    CHECK(message_of([&] { (void)from_blob<Vector>(host.data(), {3}); }) == Contains("this is host memory"));
  });
}

/// As in <dlpack.h> 1.0.
struct DLManagedTensorVersioned {
  struct {
    std::uint32_t major, minor;
  } version;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  std::uint64_t flags;
  struct {
    void* data;
    struct {
      std::int32_t device_type, device_id;
    } device;
    std::int32_t ndim;
    struct {
      std::uint8_t code, bits;
      std::uint16_t lanes;
    } dtype;
    std::int64_t* shape;
    std::int64_t* strides;
    std::uint64_t byte_offset;
  } dl_tensor;
};

template <class D>
void check_dlpack() {
  using Matrix = On<D, Contiguous<2>>;
  using Managed = DLManagedTensorVersioned;
  const auto x = from_values<Matrix>({2, 3}, {0, 1, 2, 3, 4, 5});
  const auto owners = [&] { return detail::array_of(x).storage.use_count(); };
  const auto lent = [&](detail::FunctionRef<void(Managed&)> change) {
    auto* managed = to_dlpack<Managed>(x);
    change(*managed);
    return managed;
  };
  const auto shares = [&](const Matrix& y) { return detail::array_of(y).data() == detail::array_of(x).data(); };
  {
    // [dlpack]
    auto* managed = to_dlpack<DLManagedTensorVersioned>(x);  // Whoever takes it calls its deleter.
    const auto same_memory = from_dlpack<Matrix>(managed);
    // [dlpack]
    CHECK((shares(same_memory) && owners() == 2 && same_memory.shape() == x.shape()));
    CHECK(managed->dl_tensor.device.device_type == (std::same_as<D, Cpu> ? 1 : 2));
  }
  CHECK(!shares(from_dlpack<Matrix>(to_dlpack<Managed>(x, {.copy = true}))));
  CHECK(!shares(from_dlpack<Matrix>(to_dlpack<Managed>(x), {.copy = true})));
  CHECK(!shares(from_dlpack<Matrix>(lent([](Managed& m) { m.flags = 1; }))));
  CHECK(shares(from_dlpack<Matrix>(lent([](Managed& m) { m.dl_tensor.strides = nullptr; }))));
  CHECK(from_dlpack<Matrix>(to_dlpack<Managed>(zeros<Matrix>({0, 3}))).shape() == Shape<2>{0, 3});

  const auto window = [&](const Matrix& of, std::uint64_t offset, std::int64_t down, std::int64_t across) {
    auto* managed = to_dlpack<Managed>(of);
    auto& tensor = managed->dl_tensor;
    tensor.byte_offset = offset;
    tensor.shape[1] = 2;
    tensor.strides[0] = down;
    tensor.strides[1] = across;
    return to_vector(from_dlpack<Matrix>(managed));
  };
  CHECK(window(x, 8, 2, 1) == Floats{2, 3, 4, 5});
  CHECK(window(x, 4, 1, 3) == Floats{1, 4, 2, 5});
  CHECK(window(x, 20, -3, -1) == Floats{5, 4, 2, 1});
  CHECK(window(x, 4, 0, 1) == Floats{1, 2, 1, 2});
  Floats shifted(6);
  const Floats four{1, 2, 3, 4};
  std::memcpy(reinterpret_cast<char*>(shifted.data()) + 2, four.data(), 16);
  const auto unaligned = to_device<D>(from_blob<On<Cpu, Contiguous<2>>>(shifted.data(), {2, 3}));
  CHECK(window(unaligned, 10, -2, 1) == Floats{3, 4, 1, 2});

  const auto refusal = [&](detail::FunctionRef<void(Managed&)> change) {
    return message_of([&] { (void)from_dlpack<Matrix>(lent(change), {.copy = false}); });
  };
  CHECK(refusal([](Managed& m) { m.version.major = 2; }) == Contains("DLPack 2"));
  CHECK(refusal([](Managed& m) { m.flags = 1; }) == Contains("read-only"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.strides[0] = 1; }) == Contains("strides are [1, 1], not [3, 1]"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.device.device_type ^= 3; }) ==
        Contains("Ask for a tensor on its own device"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.dtype.code = 0; }) == Contains("which is not float"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.ndim = 1; }) == Contains("1 axes, not 2"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.shape[0] = -1; }) == Contains("[-1, 3]"));
  CHECK(owners() == 1);
}

TEST_CASE("DLPack shares what it can, copies the rest, and ends every loan") {
  DLManagedTensorVersioned* survivor = nullptr;
  on_ranks(1, [&](World&) {
    check_dlpack<Cpu>();
    check_dlpack<Cuda>();

    // The other library reads on its own stream, and the pool then hands the memory out again.
    const detail::Stream theirs;
    const auto copy = zeros<Vector>({4});
    Cuda::synchronize();
    auto* managed = to_dlpack<DLManagedTensorVersioned>(full<Vector>({4}, 3), {.stream = theirs.get()});
    CHECK(cudaMemcpyAsync(detail::array_of(copy).data(), managed->dl_tensor.data, 16, cudaMemcpyDeviceToDevice,
                          theirs.get()) == cudaSuccess);
    managed->deleter(managed);
    survivor = to_dlpack<DLManagedTensorVersioned>(full<Vector>({4}, 8));
    CHECK(to_vector(copy) == Floats(4, 3));
  });
  if (under_mpirun()) return;
  Floats values(4);
  CHECK(cudaMemcpy(values.data(), survivor->dl_tensor.data, 16, cudaMemcpyDeviceToHost) == cudaSuccess);
  CHECK(values == Floats(4, 8));
  survivor->deleter(survivor);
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

TEST_CASE("each tensor takes its own transport and the most regular call, and the host does not wait") {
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
    CHECK(nccl_calls() == "Broadcast Broadcast Broadcast ");
    (void)comm::reduce_scatter(x, pair);
    CHECK(nccl_calls() == "Send Recv ");
    doubles::set_nccl_fault(NcclFault::none);
    CHECK(to_vector(total) == Floats(4, 4));
    if (world.rank() == 0 || under_mpirun()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(doubles::nccl_communicators() == 2);  // Rank 0's stays for as long as a peer may use it.
  });
}

TEST_CASE_FIXTURE(SmallBuckets, "buckets are in NCCL's stream while backward's kernels still run") {
  const doubles::Machine machine({.gpus = 2});
  on_ranks(2, [](World& world) {
    const Chain<Cuda> chain(world.placement());
    optim::Sgd<Cuda> optimizer(chain.parameters, {.lr = 1});
    std::size_t started = 0;
    const auto look = [&] {
      Cuda::synchronize();  // Backward's kernels so far end, although no bucket can.
      started = doubles::nccl_log().size();
      doubles::set_nccl_fault(NcclFault::none);
    };
    const auto x = on_backward(chain.through({0}, full<Vector>({Chain<Cuda>::width}, 1 + world.rank())), look);
    doubles::nccl_log().clear();
    doubles::set_nccl_fault(NcclFault::stall);
    optimizer.minimize(sum(chain.through({1, 2, 3, 4}, x)));
    CHECK(started == 4);
    CHECK(doubles::nccl_log().size() == 5);
    for (const auto& weight : chain.weights) CHECK(to_vector(weight) == Floats(Chain<Cuda>::width, -2));
  });
}

TEST_CASE("a convolution that ranks repeat takes an engine that repeats, so replicas cannot drift apart") {
  on_ranks(2, [](World& world) {
    using Whole = On<Cuda, ChannelsLast<4>, Broadcast>;
    const auto all = world.placement();
    const auto weight = nn::parameter(ones<Whole>(all, {2, 2, 1, 1}));
    const auto engines_for = [&](const auto& x) {
      const auto transposed = conv_transpose2d(x, weight);
      const std::string first = doubles::cudnn_log().last_engine;
      const auto y = conv2d(x, weight);
      backward(y, ones<typename decltype(y)::Gradient>(all, y.shape()));
      return first + " " + doubles::cudnn_log().last_engine;
    };
    CHECK(engines_for(ones<On<Cuda, ChannelsLast<4>, Split<0>>>(all, {2, 2, 3, 3})) == "atomic atomic");
    Cuda::set_options({.benchmark = true});
    CHECK(engines_for(ones<Whole>(all, {2, 2, 3, 3})) == "roomy roomy");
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
