// Conversions between all SBPs, meshes and placements, swept below the types. It runs on threads and under mpirun.
#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/local.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/device.hpp"
#include "support/values.hpp"

namespace tessera::test::tensor_conversion {

using detail::ArrayPtr, detail::Dims, detail::Distribution;
using detail::MeshPtr;

std::vector<MeshSbp> every_sbp(int mesh_axes, int tensor_axes) {
  std::vector<MeshSbp> all{{{}, mesh_axes}};
  for (int k = 0; k < mesh_axes; ++k) {
    for (MeshSbp each : std::vector(all)) {
      for (int axis = -1; axis < tensor_axes; ++axis) {
        each[k] = axis < 0 ? sbp::partial_sum : sbp::split(axis);
        all.push_back(each);
      }
    }
  }
  return all;
}

void make_ragged(Distribution& where, std::mt19937& random) {
  for (int axis = 0; axis < where.shape.size(); ++axis) {
    detail::Boundaries cuts = where.boundaries(axis);
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i)
      cuts[i] = std::uniform_int_distribution<std::int64_t>(cuts[i - 1], where.shape[axis])(random);
    where.set_boundaries(axis, cuts);
  }
}

/// Checks this rank's shard by a way that shares no code with conversions: a bare all-reduce adds up the summands.
void check_holds(const ArrayPtr& array, const Values& want, const std::string& what) {
  const Distribution& where = array->distribution();
  if (!where.has_self()) return expect(array->count() == 0 && array->shape() == want.shape);
  Values got = shard_values(*array);
  const detail::Segment whole{got.data.data(), got.data.data(), array->count()};
  detail::communicator_of(*where.mesh, "test")
      .all_reduce(where.mesh->group(detail::partial_axes(where.sbp)),
                  {Collective::metadata, "test", &detail::elements_of<Cpu, double>}, {&whole, 1});
  const Dims strides = detail::row_major_strides(want.shape);
  for (std::int64_t i = 0; i < array->count(); ++i) {
    std::int64_t rest = i, position = 0;
    for (int axis = want.shape.size() - 1; axis >= 0; rest /= array->box.shape[axis--])
      position += (array->box.offset[axis] + rest % array->box.shape[axis]) * strides[axis];
    require(got.data[static_cast<std::size_t>(i)] == want.data[static_cast<std::size_t>(position)], "wrong ", what);
  }
}

/// Converts forward and backward between all pairs of SBPs. The CUDA doubles are slow, and try a sample on meshes.
template <class F>
void sweep_pairs(const MeshPtr& source, const MeshPtr& target, const Dims& shape, bool ragged) {
  const Values values = sample(shape, 1), upstream = sample(shape, 2);
  std::mt19937 random(3);
  for (const MeshSbp& from : every_sbp(source->axes(), shape.size())) {
    for (const MeshSbp& to : every_sbp(target->axes(), shape.size())) {
      if (on_doubles && source->axes() + target->axes() > 2 && random() % (source->axes() > 2 ? 128 : 8) != 0) continue;
      detail::Layout before = detail::layout_of<Device, double, F>({shape, source, from});
      detail::Layout after = before.with({shape, target, to});
      if (ragged) make_ragged(before.distribution, random);
      if (ragged && random() % 2 == 0) make_ragged(after.distribution, random);
      const std::string what = detail::text(from, " on ", *source, " to ", to, " on ", *target);

      const auto x = detail::make_variable(scatter(values, before), detail::make_node());
      const auto y = detail::convert_variable(x, after, "to_global");
      expect(y->array->layout.same_as(after));
      check_holds(y->array, values, what);
      detail::run_backward(y->node, scatter(upstream, after.gradient()), false);
      expect(x->node->gradient.value()->layout.same_as(before.gradient()));
      check_holds(x->node->gradient.value(), upstream, "gradient of " + what);
    }
  }
}

template <class To, class X>
Traffic traffic_of(const World& world, const X& x) {
  const Traffic before = world.traffic();
  to_global<To>(x);
  return world.traffic() - before;
}

bool is_one(const Traffic& traffic, Collective kind, std::int64_t elements) {
  return traffic.calls() == 1 && traffic.calls(kind) == 1 && traffic.bytes() == 8 * elements;
}

TEST_CASE("all pairs on a line of ranks, with even, uneven, empty and ragged shards") {
  CHECK_NOTHROW(on_ranks({1, 2, 3, 4}, [](World& world) {
    const MeshPtr all = mesh_of(world.placement());
    for (const bool ragged : {false, true}) {
      for (const Dims& shape : {Dims{4, 3, 2}, Dims{1, 7, 5}, Dims{3, 0, 2}}) {
        sweep_pairs<Contiguous<3>>(all, all, shape, ragged);
        sweep_pairs<ChannelsLast<3>>(all, all, shape, ragged);
      }
    }
    sweep_pairs<Contiguous<0>>(all, all, {}, false);
  }));
}

TEST_CASE("all pairs on meshes") {
  CHECK_NOTHROW(on_ranks({4, 6}, [](World& world) {
    const MeshPtr mesh = mesh_of(world.mesh(2, world.size() / 2));
    for (const bool ragged : {false, true}) sweep_pairs<ChannelsLast<3>>(mesh, mesh, {5, 3, 7}, ragged);
  }));
  CHECK_NOTHROW(on_ranks(8, [](World& world) {
    sweep_pairs<Contiguous<2>>(mesh_of(world.mesh(2, 2, 2)), mesh_of(world.mesh(2, 2, 2)), {10, 3}, false);
  }));
}

TEST_CASE("all pairs across placements: disjoint, overlapping, reordered, and of other shapes") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const std::vector meshes{mesh_of(world.placement({0, 1})),    mesh_of(world.placement({3, 2})),
                             mesh_of(world.placement({2, 0, 1})), mesh_of(world.placement({3})),
                             mesh_of(world.mesh(2, 2)),           mesh_of(world.mesh(Shape<2>{1, 3}, {3, 1, 0}))};
    for (const MeshPtr& source : meshes)
      for (const MeshPtr& target : meshes) sweep_pairs<Contiguous<2>>(source, target, {5, 3}, false);
    sweep_pairs<Contiguous<2>>(meshes[4], meshes[2], {5, 3}, true);
    sweep_pairs<Contiguous<0>>(meshes[0], meshes[1], {}, false);
  }));
}

TEST_CASE("splits are balanced, and nest on a mesh") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const auto rank = static_cast<std::size_t>(world.rank());
    expect(zeros<Vector<Split<0>>>(world.placement(), {10}).local_shape()[0] == std::array{3, 3, 2, 2}[rank]);
    const auto nested = zeros<Vector<Nd<Split<0>, Split<0>>>>(world.mesh(2, 2), {10});
    expect(nested.local_shape()[0] == std::array{3, 2, 3, 2}[rank] &&
           nested.local_offset()[0] == std::array{0, 3, 5, 8}[rank]);
    expect(world.mesh(2, 2).slice<0>(1) == world.placement({2, 3}) &&
           world.mesh(2, 2).slice<1>(1).ranks() == std::vector{1, 3});
  }));
}

TEST_CASE("each conversion is one collective with the textbook's bytes") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const auto all = world.placement();
    const auto split = ones<Matrix<Split<0>>>(all, {8, 8});
    const auto partial = ones<Matrix<PartialSum>>(all, {8, 8});
    const auto whole = ones<Matrix<Broadcast>>(all, {8, 8});
    expect(is_one(traffic_of<Broadcast>(world, split), Collective::all_gather, 3 * 16));
    expect(is_one(traffic_of<Split<1>>(world, split), Collective::all_to_all, 3 * 4));
    expect(is_one(traffic_of<Split<1>>(world, partial), Collective::reduce_scatter, 3 * 16));
    expect(is_one(traffic_of<Broadcast>(world, partial), Collective::all_reduce, 2 * 3 * 16));
    expect(traffic_of<PartialSum>(world, split).calls() + traffic_of<Split<0>>(world, split).calls() == 0);
    expect(traffic_of<PartialSum>(world, whole).calls() + traffic_of<Split<1>>(world, whole).calls() == 0);
    const auto on_mesh = ones<Matrix<Nd<PartialSum, Broadcast>>>(world.mesh(2, 2), {8, 8});
    expect(is_one(traffic_of<Nd<Broadcast, Split<0>>>(world, on_mesh), Collective::all_reduce, 32));
  }));
}

TEST_CASE("16-bit summands add up in float") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const auto mine = full<Vector<Local, Half>>({3}, world.rank() == 0 ? 2048 : 1);  // In Half, 2048 + 1 is 2048.
    const auto parts = to_global<PartialSum>(mine, world.placement());
    expect(to_vector(to_global<Broadcast>(parts))[0] == 2050.0F);
    expect(item(to_local(to_global<Split<0>>(parts))) == 2050.0F);
  }));
}

TEST_CASE("local rows of any sizes become every row, in order") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    for (const std::array<int, 4>& rows : {std::array{3, 3, 3, 1}, std::array{2, 3, 4, 5}, std::array{0, 4, 0, 1}}) {
      const int first = std::accumulate(rows.begin(), rows.begin() + world.rank(), 0);
      std::vector<double> own(2 * static_cast<std::size_t>(rows.at(static_cast<std::size_t>(world.rank()))));
      std::iota(own.begin(), own.end(), 2 * first);
      auto mine = from_values<Matrix<Local>>({own.size() / 2, 2}, own);
      mine.set_requires_grad(true);
      const auto whole = to_global<Broadcast>(to_global<Split<0>>(mine, world.placement()));
      const auto counting =
          arange<Matrix<Broadcast>>(world.placement(), {std::accumulate(rows.begin(), rows.end(), 0), 2});
      expect(to_vector(whole) == to_vector(counting));
      backward(whole, counting);
      expect(to_vector(mine.grad()) == own);
    }
  }));
}

TEST_CASE("sync_data copies the first ranks' data, and its backward reduces to them") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const int row = world.rank() / 2;
    auto mine = full<Vector<Local>>({1 + row}, world.rank());
    mine.set_requires_grad(true);
    const auto global = to_global<Nd<Split<0>, Broadcast>>(mine, world.mesh(2, 2));
    expect(to_vector(to_global<Nd<Broadcast, Broadcast>>(global)) == std::vector<double>{0, 2, 2});
    expect(to_vector(mine)[0] == world.rank());
    backward(to_local(global), full<Vector<Local>>({1 + row}, 1 + world.rank()));
    expect(to_vector(mine.grad())[0] == std::array{3, 0, 7, 0}.at(static_cast<std::size_t>(world.rank())));

    const auto on_two = to_global<Split<0>>(detach(mine), world.placement({3, 0}));
    expect(on_two.shape() == Shape<1>{3} && to_local(on_two).shape()[0] == (world.rank() % 3 == 0 ? 1 + row : 0));
    expect(to_vector(to_global<Broadcast>(on_two, world.placement())) == std::vector<double>{3, 3, 0});
  }));
}

TEST_CASE("ranks outside the placement, or with nothing to learn, know the shape and join the backward") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    auto mine = ones<Vector<Local>>({world.rank() == 2 ? 0 : 2});
    mine.set_requires_grad(world.rank() == 0);
    const auto on_two = to_global<Broadcast>(mine, world.placement({0, 1}), {.check_meta = false});
    expect(on_two.shape() == Shape<1>{2});
    backward(to_global<Split<0>>(on_two, world.placement()), arange<Vector<Split<0>>>(world.placement(), {2}));
    expect(world.rank() != 0 || to_vector(mine.grad()) == std::vector<double>{0, 1});
  }));
}

TEST_CASE("without sync_data and check_meta nothing is sent, and memory is shared unless a copy is asked for") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto mine = ones<Matrix<Local>>({2, 3});
    const auto memory = [](const auto& x) { return detail::array_of(x).data(); };
    const auto shared = to_global<Split<1>>(mine, world.placement(), {.sync_data = false, .check_meta = false});
    const auto copied =
        to_global<Broadcast>(mine, world.placement(), {.sync_data = false, .check_meta = false, .copy = true});
    expect(shared.shape() == Shape<2>{2, 6} && world.traffic().calls() == 0);
    expect(memory(shared) == memory(mine) && memory(to_local(shared)) == memory(mine) &&
           memory(copied) != memory(mine));
  }));
}

TEST_CASE("check_meta makes shapes that do not fit an error on every rank") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    std::string message;
    try {
      to_global<Split<0>>(ones<Matrix<Local>>({2, world.rank() == 2 ? 4 : 3}), world.placement());
    } catch (const Error& error) {
      message = error.what();
    }
    expect(message.starts_with(
        "to_global: under Split<0>, ranks 0 and 2 must agree along axis 1, but they bring [2, 3] and [2, 4]"));
  }));
}

}  // namespace tessera::test::tensor_conversion
