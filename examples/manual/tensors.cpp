// The programs that docs/tensors.md, docs/ops.md and docs/inspecting.md quote.
#include <ostream>
#include <vector>

#include "manual.hpp"

using namespace tessera;

namespace {

// [matrix]
template <class Sbp>
using Matrix = Tensor<Cpu, float, Contiguous<2>, Sbp>;
// [matrix]

void basics(World& world, std::ostream& out) {
  // [basics]
  const auto x = from_values<Matrix<Split<0>>>(world.placement(), {3, 2}, {1, 2, 3, 4, 5, 6});
  const auto total = sum(x);  // PartialSum: each rank has summed its own rows, and nothing was sent.
  out << x << '\n' << item(to_global<Broadcast>(total)) << '\n';
  // [basics]
}

void gradient(World& world, std::ostream& out) {
  // [gradient]
  const auto x = from_values<Matrix<Split<0>>>(world.placement(), {4, 1}, {1, 2, 3, 4});
  const auto w = nn::parameter(full<Matrix<Broadcast>>(world.placement(), {1, 1}, 5));
  backward(sum(matmul(x, w)));
  out << w.grad() << "\nin all: " << item(to_global<Broadcast>(w.grad())) << '\n';
  // [gradient]
}

void shared_reshape(World& /*world*/, std::ostream& out) {
  // [reshape]
  const auto x = ones<Matrix<Local>>({2, 3});
  auto flat = flatten(x);  // Copies nothing.
  flat += 1;               // Now `flat` gets memory of its own, so `x` keeps its values.
  out << item(sum(x)) << ' ' << item(sum(flat)) << '\n';
  // [reshape]
}

void windows(World& world, std::ostream& out) {
  // [windows]
  const auto maps = ones<Tensor<Cpu, float, Contiguous<4>, Split<0>>>(world.placement(), {4, 14, 14, 8});
  const auto cut = reshape<6>(roll<1, 2>(maps, {-3, -3}), {4, 2, 7, 2, 7, 8});
  out << reshape<3>(permute<0, 1, 3, 2, 4, 5>(cut), {-1, 49, 8}).shape() << '\n';
  // [windows]
}

void lists(World& world, std::ostream& out) {
  // [lists]
  const std::vector parts(3, ones<Matrix<Split<0>>>(world.placement(), {4, 2}));
  out << cat<1>(parts).shape() << ' ' << stack<0>(parts).shape() << '\n';
  // [lists]
}

void local(World& world, std::ostream& out) {
  // [local]
  const auto mine = full<Matrix<Local>>({world.rank() + 1, 1}, world.rank());  // Each rank brings its own rows.
  const auto joined = to_global<Split<0>>(mine, world.placement());
  out << joined.shape() << ' ' << item(to_global<Broadcast>(sum(joined))) << ' ' << to_local(joined).shape() << '\n';
  // [local]
}

void mesh(World& world, std::ostream& out) {
  // [mesh]
  const int rows = world.size() % 2 == 0 ? 2 : 1;
  const auto grid = world.mesh(rows, world.size() / rows);
  const auto x = ones<Matrix<Nd<Split<0>, Broadcast>>>(grid, {6, 4});
  const auto w = ones<Matrix<Nd<Broadcast, Split<1>>>>(grid, {4, 10});
  const auto y = matmul(x, w);
  out << picture(y) << '\n';
  const auto moved = to_global<Split<0>>(y, grid.slice<0>(0));  // To the ranks of the first row.
  out << moved.local_shape() << '\n';
  // [mesh]
}

void guard(World& world, std::ostream& out) {
  // [guard]
  const auto x = ones<Matrix<Split<0>>>(world.placement(), {12, 12});
  const NoImplicitCommunication explicit_only;
  try {
    matmul(x, x);
  } catch (const Error& error) {
    out << error.what() << '\n';
  }
  matmul(x, to_global<Broadcast>(x));
  out << to_string(world.traffic()) << '\n';
  // [guard]
}

void disagree(World& world, std::ostream& out) {
  const auto loss = sum(ones<Matrix<Split<0>>>(world.placement(), {4, 4}));
  try {
    // [disagree]
    if (world.rank() == 0) out << item(to_global<Broadcast>(loss)) << '\n';  // Wrong: only rank 0 converts.
    comm::barrier(world.placement());
    // [disagree]
  } catch (const Error& error) {
    out << error.what() << '\n';
  }
}

void timeline(World& world, std::ostream& /*out*/) {
  // [timeline]
  const Timeline timeline(world);
  relu(sum(ones<Matrix<Split<0>>>(world.placement(), {64, 64})));
  timeline.save("trace.json");
  // [timeline]
}

}  // namespace

int main() {
  run_example("basics", basics);
  run_example("gradient", gradient);
  run_example("reshape", shared_reshape);
  run_example("windows", windows);
  run_example("lists", lists);
  run_example("local", local);
  run_example("mesh", mesh);
  run_example("guard", guard);
  run_example("disagree", disagree);
  run_example("timeline", timeline);
}
