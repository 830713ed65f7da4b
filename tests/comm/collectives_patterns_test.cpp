// Each pattern of the transports, started and awaited later, in groups that are small and large. Plain loops and the
// box exchange give the expected values.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <tessera/array/redistribute.hpp>
#include <tessera/tensor/collectives_async.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>

#include "support/device.hpp"
#include "support/transports.hpp"

namespace tessera::test::comm_collectives_patterns {

using detail::Parts, detail::Payload;
using Floats = std::vector<float>;
template <class T>
using Own = Vector<Local, T>;

/// More than `small_group`, and no power of two.
constexpr int many = 11;

float value(std::size_t rank, std::int64_t i) {
  return static_cast<float>((7 * static_cast<std::int64_t>(rank) + 5 * i) % 23 - 9);
}

Floats tabulate(std::int64_t count, detail::FunctionRef<float(std::int64_t)> at) {
  Floats values(static_cast<std::size_t>(count));
  for (std::int64_t i = 0; i < count; ++i) values[static_cast<std::size_t>(i)] = at(i);
  return values;
}

Parts parts_of(std::size_t ranks, detail::FunctionRef<std::int64_t(std::size_t)> size) {
  detail::List<std::int64_t> cuts{0};
  for (std::size_t peer = 0; peer < ranks; ++peer) cuts.push_back(cuts.back() + size(peer));
  return Parts::cut_at(std::move(cuts));
}

/// The ranks' parts end to end, where `at(peer, i)` is element `i` of a part.
Floats joined(std::size_t ranks, const Parts& parts, detail::FunctionRef<float(std::size_t, std::int64_t)> at) {
  Floats values;
  for (std::size_t peer = 0; peer < ranks; ++peer)
    for (std::int64_t i = 0; i < parts.size(peer); ++i) values.push_back(at(peer, i));
  return values;
}

/// Starts collectives one after the other, and awaits the last first.
class UnderWay {
 public:
  explicit UnderWay(const detail::Group& group) : group_(&group) {}

  void start(std::int64_t count, Floats expected, detail::FunctionRef<Payload(const float*, float*)> payload) {
    const auto in = from_values<Own<float>>({count}, tabulate(count, [&](auto i) { return value(group_->self, i); }));
    const auto out = zeros<Own<float>>({expected.size()});
    const detail::Array &from = detail::array_of(in), &to = detail::array_of(out);
    auto request = detail::current<detail::Communicator>()->start(
        *group_, {Collective::exchange, "test", &from.elements()},
        payload(static_cast<const float*>(from.data()), static_cast<float*>(to.data()))
            .keeping(from.storage)
            .keeping(to.storage));
    started_.push_back({std::move(request), out, std::move(expected)});
  }

  void check() {
    for (; !started_.empty(); started_.pop_back()) {
      CAPTURE(started_.size());
      started_.back().request->wait();
      CHECK((to_vector(started_.back().out) == started_.back().expected));
    }
  }

 private:
  struct Started {
    std::shared_ptr<detail::Request> request;
    Own<float> out;
    Floats expected;
  };

  const detail::Group* group_;
  std::vector<Started> started_;
};

void check_patterns(const detail::Group& group, std::int64_t unit, bool even) {
  const std::size_t n = group.size(), self = group.self;
  const auto size_for = [&](std::size_t key) { return even ? unit : unit * static_cast<std::int64_t>(key % 3); };
  const Parts parts = parts_of(n, size_for);
  const Parts sent = parts_of(n, [&](std::size_t peer) { return size_for(self + 2 * peer); });
  const Parts received = parts_of(n, [&](std::size_t peer) { return size_for(peer + 2 * self); });
  const auto total = [&](std::int64_t i) {
    float sum = 0;
    for (std::size_t peer = 0; peer < n; ++peer) sum += value(peer, i);
    return sum;
  };
  UnderWay calls(group);
  calls.start(parts.size(self), joined(n, parts, &value),
              [&](const float* in, float* out) { return Payload::all_gather(in, out, parts); });
  calls.start(parts.begin(n), tabulate(parts.size(self), [&](auto i) { return total(parts.begin(self) + i); }),
              [&](const float* in, float* out) { return Payload::reduce_scatter(in, out, parts); });
  calls.start(unit + 1, tabulate(unit + 1, total), [&](const float* in, float* out) {
    return Payload::all_reduce(std::array<detail::Segment, 2>{{{in, out, 1}, {in + 1, out + 1, unit}}});
  });
  calls.start(unit, tabulate(unit, [&](auto i) { return value(n - 1, i); }),
              [&](const float* in, float* out) { return Payload::broadcast(in, out, unit, n - 1); });
  const auto from_peer = [&](std::size_t peer, std::int64_t i) {
    for (std::size_t before = 0; before < self; ++before) i += size_for(peer + 2 * before);
    return value(peer, i);
  };
  calls.start(sent.begin(n), joined(n, received, from_peer),
              [&](const float* in, float* out) { return Payload::all_to_all(in, sent, out, received); });
  const std::size_t left = (self + n - 1) % n;
  calls.start(unit, tabulate(unit, [&](auto i) { return value(left, i); }), [&](const float* in, float* out) {
    std::vector<detail::Transfer> neighbours(n);
    neighbours[(self + 1) % n] = {in, unit};
    neighbours[left].receive = out;
    neighbours[left].receive_count = unit;
    return Payload::exchange(neighbours);
  });
  calls.check();
}

TEST_CASE("every pattern goes on beside the others, with even, uneven and empty parts of any length") {
  on_ranks({2, 3, many}, [](World& world) {
    std::vector<int> ranks = world.placement().ranks();
    std::reverse(ranks.begin(), ranks.end());
    if (world.size() == many) ranks.pop_back();
    const auto placement = world.placement(ranks);
    if (!placement.contains(world.rank())) return;
    for (const std::int64_t unit : {0, 3, world.size() == 2 ? 140'000 : 2'000})
      for (const bool even : {true, false}) check_patterns(mesh_of(placement)->group(), unit, even);
  });
}

TEST_CASE("a large group reduces every dtype as a small one does") {
  on_ranks(many, [](World& world) {
    const auto all = world.placement();
    const int rank = world.rank();
    const auto reduced = [&]<class T>(T term, ReduceOp op) {
      const auto x = full<Own<T>>({many}, term);
      const T result = to_vector(comm::all_reduce(x, all, op)).back();
      const auto part = static_cast<Wide<T>>(to_vector(comm::reduce_scatter(x, all, op)).back());
      CHECK((part == static_cast<Wide<T>>(result) || std::isnan(part)));
      return result;
    };
    const float nan = std::numeric_limits<float>::quiet_NaN();
    CHECK(std::isnan(reduced(rank == 4 ? nan : 1.0F, ReduceOp::min)));
    CHECK(std::isnan(reduced(rank == 9 ? nan : 1.0F, ReduceOp::max)));
    CHECK(reduced(static_cast<float>(rank), ReduceOp::mean) == 5);
    CHECK(reduced(2.0, ReduceOp::product) == 2048);
    CHECK(reduced(Half(rank == 0 ? 2048 : 1), ReduceOp::sum) == 2058);
    CHECK(reduced(Half(60000), ReduceOp::mean) == 60000);
    CHECK(reduced(BFloat16(-rank), ReduceOp::min) == -10);
    CHECK(reduced((std::int64_t{1} << 59) + 1, ReduceOp::sum) == many * ((std::int64_t{1} << 59) + 1));
    CHECK(reduced(std::int32_t{-rank * rank}, ReduceOp::mean) == -35);
    CHECK(reduced(std::uint8_t{100}, ReduceOp::sum) == 1100 % 256);
    CHECK(reduced(rank == 3, ReduceOp::sum));
    CHECK(!reduced(rank != 3, ReduceOp::product));

    const std::vector<Own<float>> each = comm::all_gather(full<Own<float>>({rank % 3}, rank), all);
    for (int peer = 0; peer < many; ++peer) CHECK(to_vector(each[peer]) == Floats(peer % 3, static_cast<float>(peer)));
  });
}

TEST_CASE("a conversion's collective gives what the box exchange does") {
  on_ranks({3, many}, [](World& world) {
    const std::array sbps{Split<0>::value, Split<1>::value, Split<2>::value, PartialSum::value, Broadcast::value};
    for (const MeshSbp& from : sbps) {
      const detail::Distribution where(Shape<3>{2, 25, 4}, mesh_of(world.placement()), from);
      const detail::Layout layout = detail::layout_of<Device, float, ChannelsLast<3>>(where);
      const std::int64_t count = where.own_box().shape.product();
      const auto own = static_cast<std::size_t>(from[0].is_broadcast() ? 0 : world.rank());
      const auto flat = from_values<Own<float>>({count}, tabulate(count, [&](auto i) { return value(own, i); }));
      const detail::ArrayPtr x = detail::make_array(layout, detail::array_of(flat).storage);
      for (const MeshSbp& to : sbps) {
        if (detail::collective_between(from[0], to[0]) == Collective::none) continue;
        CHECK(detail::download_shard<Device, float>(*detail::redistribute(x, where.with_sbp(to), "test")) ==
              detail::download_shard<Device, float>(
                  *detail::exchange_boxes(*x, where.with_sbp(to), Collective::exchange, "test")));
      }
    }
  });
}

TEST_CASE("in a large group too, ranks that disagree all get the error, and can go on") {
  on_ranks(many, [](World& world) {
    const auto all = world.placement();
    for (const int odd : {3, many - 1}) {
      const std::string names = detail::text("but rank ", odd, " calls all_reduce (sum) of float [5]");
      CHECK_THROWS_WITH_AS((void)comm::all_reduce(zeros<Own<float>>({world.rank() == odd ? 5 : 4}), all),
                           doctest::Contains(names.c_str()), Error);
      CHECK(item(comm::all_reduce(ones<Own<float>>({1}), all)) == many);
    }
  });
}

}  // namespace tessera::test::comm_collectives_patterns
