#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/ops/assign.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/collectives_async.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/from_blob.hpp>
#include <tessera/tensor/read.hpp>

#include "support/device.hpp"
#include "support/transports.hpp"

namespace tessera::test::comm_collectives {

template <class T, class F = Contiguous<1>>
using Own = Tensor<Device, T, F, Local>;
using Vector = Own<float>;
using detail::text;
using Floats = std::vector<float>;

Vector vector_of(const Floats& values) { return from_values<Vector>({values.size()}, values); }

/// Element (i, j, k) of rank `rank`'s tensor. Sums and products over four ranks are exact in `float`.
float element(int rank, std::int64_t i, std::int64_t j, std::int64_t k) {
  return static_cast<float>((7 * rank + 5 * i + 3 * j + k * k) % 23 - 9);
}

Floats tabulate(const Shape<3>& shape, detail::FunctionRef<float(std::int64_t, std::int64_t, std::int64_t)> value) {
  Floats values;
  for (std::int64_t i = 0; i < shape[0]; ++i)
    for (std::int64_t j = 0; j < shape[1]; ++j)
      for (std::int64_t k = 0; k < shape[2]; ++k) values.push_back(value(i, j, k));
  return values;
}

Floats values_of(int rank, const Shape<3>& shape) {
  return tabulate(shape, [&](auto i, auto j, auto k) { return element(rank, i, j, k); });
}

/// The block of `shape` at `offset` of the ranks' tensors combined.
Floats combined(const std::vector<int>& ranks, ReduceOp op, const Shape<3>& shape, const Shape<3>& offset = {0, 0, 0}) {
  return tabulate(shape, [&](auto i, auto j, auto k) {
    float total = element(ranks[0], offset[0] + i, offset[1] + j, offset[2] + k);
    for (std::size_t r = 1; r < ranks.size(); ++r) {
      const float x = element(ranks[r], offset[0] + i, offset[1] + j, offset[2] + k);
      if (op == ReduceOp::min || op == ReduceOp::max) {
        total = op == ReduceOp::min ? std::min(total, x) : std::max(total, x);
      } else {
        total = op == ReduceOp::product ? total * x : total + x;
      }
    }
    return op == ReduceOp::mean ? total / static_cast<float>(ranks.size()) : total;
  });
}

/// The world, the world backwards, a subset and a mesh, as far as this rank is in them.
void on_placements(detail::FunctionRef<void(int rank, int position, const Placement<1>&)> body) {
  on_ranks({1, 2, 3, 4}, [&](World& world) {
    std::vector<int> backwards = world.placement().ranks();
    std::reverse(backwards.begin(), backwards.end());
    std::vector placements{world.placement(), world.placement(backwards)};
    if (world.size() == 4) placements.push_back(world.placement({3, 0, 2}));
    if (world.size() == 4) placements.push_back(world.mesh(2, 2).slice<1>(world.rank() % 2));
    for (const Placement<1>& placement : placements)
      if (placement.contains(world.rank()))
        body(world.rank(), mesh_of(placement)->position_of(world.rank()), placement);
  });
}

std::string error_of(detail::FunctionRef<void()> call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

#define CHECK_ERROR(call, sentence) \
  CHECK(doctest::String(error_of([&] { (void)(call); }).c_str()) == doctest::Contains(sentence))

using Planar = Own<float, Contiguous<3>>;
using Interleaved = Own<float, ChannelsLast<3>>;

template <class X>
X tensor_of(int rank, const Shape<3>& shape) {
  return from_values<X>(shape, values_of(rank, shape));
}

template <class X>
bool is_tensor_of(const X& x, int rank, const Shape<3>& shape) {
  return x.shape() == shape && to_vector(x) == values_of(rank, shape);
}

TEST_CASE_TEMPLATE("reductions match plain loops", X, Planar, Interleaved) {
  on_placements([](int rank, int position, const Placement<1>& placement) {
    const std::vector<int>& ranks = placement.ranks();
    for (const Shape<3>& shape : {Shape<3>{2, 5, 3}, Shape<3>{1, 1, 1}, Shape<3>{2, 0, 3}}) {
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max, ReduceOp::product, ReduceOp::mean}) {
        const Floats expected = combined(ranks, op, shape);
        X x = tensor_of<X>(rank, shape);
        CHECK(to_vector(comm::all_reduce(x, placement, op)) == expected);
        CHECK(to_vector(comm::all_reduce_async(x, placement, op).wait()) == expected);

        const auto reduced = comm::reduce(x, placement, ranks.back(), op);
        CHECK(reduced.has_value() == (rank == ranks.back()));
        if (reduced) CHECK(to_vector(*reduced) == expected);

        const detail::Range rows = detail::balanced_part({0, shape[0]}, placement.size(), position);
        const detail::Range columns = detail::balanced_part({0, shape[1]}, placement.size(), position);
        CHECK(to_vector(comm::reduce_scatter(x, placement, op)) ==
              combined(ranks, op, {rows.size(), shape[1], shape[2]}, {rows.begin, 0, 0}));
        CHECK(to_vector(comm::reduce_scatter<-2>(x, placement, op)) ==
              combined(ranks, op, {shape[0], columns.size(), shape[2]}, {0, columns.begin, 0}));

        CHECK(is_tensor_of(x, rank, shape));
        comm::all_reduce_(x, placement, op);
        CHECK(to_vector(x) == expected);
      }
    }
  });
}

TEST_CASE_TEMPLATE("tensors of uneven and empty shapes arrive whole and in order", X, Planar, Interleaved) {
  on_placements([](int rank, int position, const Placement<1>& placement) {
    const std::vector<int>& ranks = placement.ranks();
    const int root = ranks.back();
    const auto shape_of = [](int owner) { return Shape<3>{2, (owner + 2) % 3, 3}; };
    const X x = tensor_of<X>(rank, shape_of(rank));
    std::vector<X> parts;
    parts.reserve(ranks.size());
    for (const int peer : ranks) parts.push_back(tensor_of<X>(4 * rank + peer, {rank + 1, 2, peer}));

    const std::vector<X> all = comm::all_gather(x, placement);
    const std::vector<X> at_root = comm::gather(x, placement, root);
    const std::vector<X> swapped = comm::all_to_all(parts, placement);
    REQUIRE((all.size() == ranks.size() && swapped.size() == ranks.size()));
    REQUIRE(at_root.size() == (rank == root ? ranks.size() : 0));
    std::vector<std::pair<int, int>> columns;  // Of the joined tensor: the owner, and the index there.
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      CHECK(is_tensor_of(all[i], ranks[i], shape_of(ranks[i])));
      if (rank == root) CHECK(is_tensor_of(at_root[i], ranks[i], shape_of(ranks[i])));
      CHECK(is_tensor_of(swapped[i], 4 * ranks[i] + rank, {ranks[i] + 1, 2, rank}));
      for (int j = 0; j < shape_of(ranks[i])[1]; ++j) columns.emplace_back(ranks[i], j);
    }
    CHECK(detail::array_of(all[position]).data() != detail::array_of(x).data());
    CHECK(to_vector(comm::all_gather<1>(x, placement)) == tabulate({2, columns.size(), 3}, [&](auto i, auto j, auto k) {
            return element(columns[j].first, i, columns[j].second, k);
          }));

    if (rank != root) parts.clear();
    CHECK(is_tensor_of(comm::scatter(parts, placement, root), 4 * root + rank, {root + 1, 2, rank}));

    X same_shape = tensor_of<X>(rank, {2, 3, 2});
    CHECK(is_tensor_of(comm::broadcast(same_shape, placement, root), root, {2, 3, 2}));
    CHECK(is_tensor_of(same_shape, rank, {2, 3, 2}));
    comm::broadcast_(same_shape, placement, root);
    CHECK(is_tensor_of(same_shape, root, {2, 3, 2}));
  });
}

TEST_CASE_TEMPLATE("every dtype travels and reduces", T, double, Half, BFloat16, std::int32_t, std::int64_t,
                   std::uint8_t, bool) {
  on_ranks(4, [](World& world) {
    const auto mesh = world.mesh(2, 2);
    const auto is = [](const Own<T>& x, const std::vector<int>& expected) {
      return to_vector(x) == std::vector<T>(expected.begin(), expected.end());
    };
    const int rank = world.rank();
    const auto x = from_values<Own<T>>({3}, {static_cast<T>(rank), static_cast<T>(0), static_cast<T>(3)});
    CHECK(is(comm::all_reduce(x, mesh), {6, 0, 12}));
    CHECK(is(comm::all_reduce(x, mesh, ReduceOp::min), {0, 0, 3}));
    CHECK(is(comm::all_reduce(x, mesh, ReduceOp::max), {3, 0, 3}));
    CHECK(is(comm::all_reduce(x, mesh, ReduceOp::product), {0, 0, 81}));
    CHECK(is(comm::all_gather<0>(x, mesh), {0, 0, 3, 1, 0, 3, 2, 0, 3, 3, 0, 3}));
    comm::send(x, rank ^ 1);
    CHECK(is(comm::recv<Own<T>>(rank ^ 1), {rank ^ 1, 0, 3}));
  });
}

TEST_CASE("16-bit floats are summed in float, a NaN wins, and 64-bit integers stay exact") {
  on_ranks(3, [](World& world) {
    const auto all = world.placement();
    const bool first = world.rank() == 0;
    CHECK(item(comm::all_reduce(full<Own<Half>>({1}, first ? 2048 : 1), all)) == 2050);
    CHECK(item(comm::all_reduce(full<Own<BFloat16>>({1}, first ? 256 : 1), all)) == 258);
    CHECK(item(comm::all_reduce(full<Own<Half>>({1}, 60000), all, ReduceOp::mean)) == 60000);
    const Vector x = vector_of({world.rank() == 1 ? std::numeric_limits<float>::quiet_NaN() : 1});
    CHECK(std::isnan(item(comm::all_reduce(x, all, ReduceOp::min))));
    CHECK(std::isnan(item(comm::all_reduce(x, all, ReduceOp::max))));
    constexpr std::int64_t large = (std::int64_t{1} << 60) + 1;
    CHECK(item(comm::all_reduce(full<Own<std::int64_t>>({1}, large), all)) == 3 * large);
    CHECK(item(comm::all_reduce(full<Own<std::int64_t, Contiguous<0>>>({}, -world.rank() * world.rank()), all,
                                ReduceOp::mean)) == -1);
  });
}

TEST_CASE("small and large segments in one call give every rank the bits of the sum in rank order") {
  on_ranks({2, 3, 4}, [](World& world) {
    const auto value = [](int rank, std::size_t i) {
      return static_cast<float>((i * 2654435761U + 40503U * static_cast<unsigned>(rank)) % 1000003) / 977;
    };
    std::vector<std::int64_t> counts{3, 0, 700'001, 1, 16'384, 16'385, 40'000};
    counts.resize(60, 9'001);
    std::size_t total = 0;
    for (const std::int64_t count : counts) total += static_cast<std::size_t>(count) + 1;
    Floats in(total);
    for (std::size_t i = 0; i < total; ++i) in[i] = value(world.rank(), i);
    Floats out = in;
    Floats expected = in;
    std::vector<detail::Segment> segments;
    std::size_t at = 0;
    for (const std::int64_t count : counts) {  // Half are in place, and the gaps between them must stay untouched.
      segments.push_back({segments.size() % 2 == 0 ? &out[at] : &in[at], &out[at], count});
      for (const std::size_t end = at + static_cast<std::size_t>(count); at < end; ++at) {
        expected[at] = value(0, at);
        for (int rank = 1; rank < world.size(); ++rank) expected[at] += value(rank, at);
      }
      ++at;
    }
    detail::current<detail::Communicator>()->all_reduce(
        mesh_of(world.placement())->group(), {Collective::all_reduce, "test", &detail::elements_of<Cpu, float>},
        segments);
    CHECK(out == expected);
  });
}

TEST_CASE("a ring in which all send before they receive, in messages too long for MPI to buffer") {
  on_ranks({1, 2, 3, 4}, [](World& world) {
    const int next = (world.rank() + 1) % world.size();
    const int previous = (world.rank() + world.size() - 1) % world.size();
    constexpr std::size_t length = 300'000;
    auto buffer = full<Vector>({length}, world.rank());
    auto first = comm::irecv<Vector>(previous);
    comm::send(from_blob<Vector>(static_cast<float*>(detail::array_of(buffer).data()), {length}), next);
    fill_(buffer, -1);
    const auto image = tensor_of<Interleaved>(world.rank(), {2, 3, world.rank()});
    auto sent = comm::isend(image, next);
    for (int i = 0; i < 50; ++i) comm::send(full<Vector>({i}, i), next);

    const auto arrived = comm::recv<Interleaved>(previous);
    CHECK(is_tensor_of(arrived, previous, {2, 3, previous}));
    CHECK(detail::array_of(arrived).data() != detail::array_of(image).data());
    for (int i = 0; i < 50; ++i) CHECK(to_vector(comm::recv<Vector>(previous)) == Floats(i, static_cast<float>(i)));
    CHECK(to_vector(first.wait()) == Floats(length, static_cast<float>(previous)));
    sent.wait();
  });
}

TEST_CASE("asynchronous all-reduces may be awaited in any order, around other calls, or never") {
  on_ranks({2, 3}, [](World& world) {
    const auto all = world.placement();
    const auto ranks = static_cast<float>(world.size());
    auto large = comm::all_reduce_async(full<Vector>({600'000}, 1), all);
    (void)comm::all_reduce_async(full<Vector>({600'000}, 5), all);
    auto small = comm::all_reduce_async(full<Vector>({2}, 2), all);
    const auto check_large = [&] { CHECK(to_vector(large.wait()) == Floats(600'000, ranks)); };
    if (world.rank() == 0) check_large();  // The others are at the barrier by now.
    comm::barrier(all);
    CHECK(to_vector(small.wait()) == Floats(2, 2 * ranks));
    if (world.rank() != 0) check_large();
    CHECK_ERROR(small.wait(), "wait() was called already");

    Vector x = vector_of({1});
    auto earlier = comm::all_reduce_async(x, all);
    comm::all_reduce_(x, all);
    CHECK(item(earlier.wait()) == static_cast<float>(world.size()));  // Of x as it was.
  });
}

TEST_CASE("thousands of sends may be under way before the first receive") {
  on_ranks(2, [](World& world) {
    constexpr int messages = 4000;
    for (int i = 0; i < messages; ++i) comm::send(full<Vector>({1}, i), 1 - world.rank());
    int in_order = 0;
    for (int i = 0; i < messages; ++i)
      in_order += item(comm::recv<Vector>(1 - world.rank())) == static_cast<float>(i) ? 1 : 0;
    CHECK(in_order == messages);
  });
}

TEST_CASE("the manual's example") {
  on_ranks({1, 2, 3, 4}, [](World& world) {
    // [collectives]
    using Mine = Tensor<Cpu, float, Contiguous<1>, Local>;
    const auto all = world.placement();
    const int rank = world.rank(), n = world.size();

    auto total = comm::all_reduce_async(full<Mine>({1}, rank), all);
    const Mine joined = comm::all_gather<0>(full<Mine>({rank}, rank), all);  // 1, 2, 2, 3, 3, 3 on four ranks.
    comm::send(full<Mine>({1}, rank), (rank + 1) % n);
    const Mine from_left = comm::recv<Mine>((rank + n - 1) % n);
    const float sum_of_ranks = item(total.wait());
    // [collectives]
    Floats expected{1, 2, 2, 3, 3, 3};
    expected.resize(static_cast<std::size_t>(n * (n - 1) / 2));
    CHECK(to_vector(joined) == expected);
    CHECK(item(from_left) == static_cast<float>((rank + n - 1) % n));
    CHECK(sum_of_ranks == static_cast<float>(expected.size()));
  });
}

TEST_CASE("a long chain of waits is no deadlock, and a barrier holds until the last rank comes") {
  on_ranks(3, [](World& world) {
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    if (world.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(700));
    const std::int64_t entered = now();
    if (world.rank() != 0) comm::barrier(world.placement({1, 2}));
    if (world.rank() != 2) comm::barrier(world.placement({0, 1}));
    const std::int64_t left = now();
    CHECK(item(comm::broadcast(full<Own<std::int64_t>>({1}, entered), world.placement(), 2)) <= left);
  });
}

TEST_CASE("ranks that disagree all get the error, and can go on") {
  on_ranks(3, [](World& world) {
    const auto all = world.placement();
    const bool odd = world.rank() == 2;
    const Vector x = vector_of({1, 2});
    const char* on = std::is_same_v<Device, Cpu> ? "" : " on Cuda";
    CHECK_ERROR((odd ? comm::all_gather(zeros<Own<float, Contiguous<0>>>({}), all).size()
                     : comm::all_gather(zeros<Own<float, Contiguous<2>>>({3, 4}), all).size()),
                text("rank 0 calls metadata of float [?, ?]", on,
                     " in comm::all_gather, but rank 2 calls metadata of float []", on, " in")
                    .c_str());
    CHECK_ERROR((odd ? comm::all_gather(zeros<Own<std::int32_t>>({2}), all).size() : comm::all_gather(x, all).size()),
                text("but rank 2 calls metadata of int32_t [?]", on, " in comm::all_gather").c_str());
    CHECK_ERROR(comm::all_gather<0>(zeros<Planar>({1, odd ? 3 : 2, 1}), all),
                "rank 0 brings [1, 2, 1] and rank 2 brings [1, 3, 1], but only axis 0 may differ");
    CHECK_ERROR(comm::broadcast(x, all, odd ? 1 : 0),
                text("but rank 2 calls broadcast of float [2]", on, " with root 1").c_str());
    CHECK_ERROR((odd ? comm::all_reduce(zeros<Interleaved>({2, 2, 2}), all).shape()
                     : comm::all_reduce(zeros<Planar>({2, 2, 2}), all).shape()),
                "with another format");
    CHECK(to_vector(comm::all_reduce(x, all)) == Floats{3, 6});
  });
}

TEST_CASE("bad arguments are refused before anything is sent") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    Vector x = vector_of({1});
    CHECK_ERROR(comm::barrier(world.placement({1 - world.rank()})), "comm::barrier: this rank is not among rank");
    CHECK_ERROR(comm::gather(x, all, 2), "the root, rank 2, is not among ranks [0, 1]");
    CHECK_ERROR(comm::broadcast(x, all, -1), "the root, rank -1, is not among");
    CHECK_ERROR(comm::all_to_all(std::vector{x}, all), "1 tensors for 2 ranks");
    CHECK_ERROR(comm::send(x, 2), "comm::send: no rank 2 in a world of 2");
    CHECK_ERROR(comm::all_reduce(zeros<Own<bool>>({1}), all, ReduceOp::mean), "the mean of bool would overflow");
    CHECK_ERROR(from_blob<Vector>(nullptr, {1}), "a null pointer");
    x.set_requires_grad(true);
    CHECK_ERROR(comm::all_reduce(x, all), "have no gradient. Pass detach(x)");
    CHECK(world.traffic().calls() == 0);
  });
  CHECK_ERROR(comm::recv<Vector>(0), "Call it inside launch()");
}

TEST_CASE("traffic counts each kind's calls and the bytes sent") {
  on_ranks(4, [](World& world) {
    const auto all = world.placement();
    const bool root = world.rank() == 0;
    const auto x = zeros<Vector>({100});
    auto cost = [&, before = world.traffic()](Collective kind, std::int64_t bytes) mutable {
      const Traffic added = world.traffic() - std::exchange(before, world.traffic());
      return added.calls(kind) == 1 && added.bytes(kind) == bytes &&
             added.calls() - added.calls(Collective::metadata) == 1;
    };
    (void)comm::all_reduce(x, all);
    CHECK(cost(Collective::all_reduce, 600));
    (void)comm::all_reduce_async(x, all).wait();
    CHECK(cost(Collective::all_reduce, 600));
    (void)comm::reduce_scatter(x, all);
    CHECK(cost(Collective::reduce_scatter, 300));
    (void)comm::all_gather(x, all);
    CHECK(cost(Collective::all_gather, 1200));
    (void)comm::broadcast(x, all, 0);
    CHECK(cost(Collective::broadcast, root ? 1200 : 0));
    (void)comm::gather(x, all, 0);
    CHECK(cost(Collective::gather, root ? 0 : 400));
    comm::send(x, world.rank() ^ 1);
    CHECK(cost(Collective::send, 400));
    (void)comm::recv<Vector>(world.rank() ^ 1);
    CHECK(cost(Collective::recv, 0));
    (void)comm::all_reduce(x, world.placement({world.rank()}));
    comm::barrier(all);
    CHECK(cost(Collective::barrier, 0));
  });
}

}  // namespace tessera::test::comm_collectives
