#include <doctest/doctest.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>

#include <tessera/tessera.hpp>

#include "support/values.hpp"

namespace tessera::test::inspect_inspect {

template <class S>
using Matrix = Tensor<Cpu, float, Contiguous<2>, S>;
template <class S>
using Labels = Tensor<Cpu, std::int64_t, Contiguous<1>, S>;
using Rows = Matrix<Split<0>>;
using Columns = Matrix<Split<1>>;

void check_kinds(const Plan& plan, const Traffic& used) {
  for (std::size_t kind = 1; kind < detail::collective_names.size(); ++kind)
    require((used.calls(static_cast<Collective>(kind)) > 0) == (plan.count(static_cast<Collective>(kind)) > 0), plan,
            "\n", used);
}

/// The plan of `function` must name the collectives that running it makes, forward and backward.
template <class A, class B, class Function>
void check_plan(const World& world, const A& a, const B& b, Function function) {
  static constexpr Plan plan = plan_of<decltype(function(placeholder<A>(), placeholder<B>()))>;
  const Traffic before = world.traffic();
  const auto y = function(a, b);
  const Traffic between = world.traffic();
  backward(y, ones<typename decltype(y)::Gradient>(y.placement(), y.shape()));
  check_kinds(plan, between - before);
  check_kinds(plan.backward(), world.traffic() - between);
}

template <class A, class B>
void check_plans(const World& world, const PlacementFor<A>& placement) {
  auto x = ones<Matrix<A>>(placement, {4, 4});
  auto y = ones<Matrix<B>>(placement, {4, 4});
  x.set_requires_grad(true);
  y.set_requires_grad(true);
  check_plan(world, x, y, [](const auto& a, const auto& b) { return relu(matmul(a, b)); });
  check_plan(world, x, y, [](const auto& a, const auto& b) { return softmax<1>(a * b); });
  check_plan(world, x, y, [](const auto& a, const auto& b) { return cat<0>(a, to_global<A>(b)); });
}

std::size_t occurrences(const std::string& text, const std::string& part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST_CASE("a plan prints its steps") {
  CHECK(to_string(plan_of<decltype(relu(matmul(placeholder<Columns>(), placeholder<Matrix<Broadcast>>())))>) ==
        "matmul: operand 1 from Broadcast to Split<0>, locally\n"
        "relu: operand 0 from PartialSum to Broadcast, by all_reduce");
  CHECK(to_string(plan_of<decltype(cross_entropy(placeholder<Columns>(), placeholder<Labels<Split<0>>>()))>) ==
        "cross_entropy: operand 0 from Split<1> to Split<0>, by all_to_all\n"
        "cross_entropy: inside, across Split<0>, by all_reduce");
  CHECK(to_string(plan_of<decltype(placeholder<Rows>() + 1)>) == "no conversions");
}

TEST_CASE("a plan covers backward, and lists a reused value's steps once") {
  CHECK(to_string(plan_of<decltype(relu(matmul(placeholder<Rows>(), placeholder<Rows>())))>.backward()) ==
        "matmul: operand 1 from Split<0> to Broadcast, by all_gather\n"
        "matmul: operand 1 from PartialSum to Split<0>, by reduce_scatter");
  CHECK(
      !plan_of<decltype(cross_entropy(placeholder<Rows>(), placeholder<Labels<Split<0>>>()))>.backward().communicates());
  using Whole = decltype(relu(placeholder<Matrix<PartialSum>>()));
  CHECK(plan_of<decltype(std::declval<Whole>() * std::declval<Whole>())>.collectives() == 2);
  CHECK(plan_of<decltype(std::declval<Whole>() * reuse(std::declval<Whole>()))>.collectives() == 1);
}

TEST_CASE("a plan sees through a module, and counts a move to a placement") {
  using Sharded = nn::Linear<Cpu, float, Split<0>>;
  const auto network = [](const Sharded& layer, const AnyTensor auto& x) { return layer(relu(layer(x))); };
  CHECK(plan_of<decltype(network(std::declval<Sharded>(), placeholder<Rows>()))>.count(Collective::all_gather) == 4);
  CHECK(plan_of<decltype(to_global<Split<0>>(placeholder<Rows>(), std::declval<Placement<1>>()))>.communicates());
}

TEST_CASE("plans agree with the traffic") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    check_plans<Split<0>, Broadcast>(world, world.placement());
    check_plans<Split<1>, Split<0>>(world, world.placement());
    check_plans<PartialSum, Split<1>>(world, world.placement());
    check_plans<Nd<Split<0>, Split<1>>, Nd<Split<1>, Split<0>>>(world, world.mesh(2, 2));
  }));
}

TEST_CASE("the guard lets explicit and local conversions pass, and names what to write for the others") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto x = ones<Rows>(world.placement(), {4, 4});
    {
      const NoImplicitCommunication guard({.allow_reductions = true});
      max(matmul(x, to_global<Broadcast>(x)) + ones<Matrix<Broadcast>>(world.placement(), {4, 4}));
    }
    matmul(x, x);
  }));
  const auto guarded = [](auto body) {
    return [body](World& world) {
      const NoImplicitCommunication guard;
      body(ones<Rows>(world.placement(), {4, 4}));
    };
  };
  for (const int ranks : {1, 2}) {
    CHECK(
        fails_with("matmul: converting operand 1 from Split<0> to Broadcast communicates, which "
                   "NoImplicitCommunication forbids. Write to_global<Broadcast>(x) for it",
                   ranks, guarded([](const Rows& x) { matmul(x, x); })));
    CHECK(fails_with("max: reducing across Split<0> communicates", ranks, guarded([](const Rows& x) { max(x); })));
  }
  CHECK(fails_with("add: moving the boundaries of operand 1 along axis 0 from [0, 0, 2] to [0, 2, 2]", 2,
                   guarded([](const Rows& x) { slice<0>(x, 0, 2) + slice<0>(x, 2, 4); })));
}

TEST_CASE("a picture shows which rank holds what") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    expect(picture(zeros<Matrix<Nd<Split<1>, Split<0>>>>(world.mesh(2, 2), {3, 10})) ==
           "[3, 10] Nd<Split<1>, Split<0>> on ranks [0, 1, 2, 3] as a [2, 2] mesh\n"
           "+-------------+-------------+--------------+\n"
           "|             | axis 1: 0:5 | axis 1: 5:10 |\n"
           "+-------------+-------------+--------------+\n"
           "| axis 0: 0:2 | rank 0      | rank 2       |\n"
           "+-------------+-------------+--------------+\n"
           "| axis 0: 2:3 | rank 1      | rank 3       |\n"
           "+-------------+-------------+--------------+");
    const auto summed = zeros<Matrix<Nd<Broadcast, PartialSum>>>(world.mesh(2, 2), {1, 1});
    expect(picture(summed).find("| whole | rank 0 + 1, 2 + 3 |") != std::string::npos);
  }));
}

TEST_CASE("traffic prints as a table") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    to_global<Broadcast>(ones<Rows>(world.placement(), {2, 8}));
    expect(to_string(world.traffic()) ==
           "collective        calls     bytes sent\n"
           "all_gather            1             32\n"
           "total                 1             32");
  }));
}

TEST_CASE("a timeline holds each rank's ops, backward passes and collectives") {
  const std::string path =
      std::filesystem::temp_directory_path() / detail::text("tessera_timeline_", getpid(), ".json");
  on_ranks(3, [&](World& world) {
    const auto x = nn::parameter(ones<Rows>(world.placement(), {4, 4}));
    relu(x);  // Before the timeline starts.
    const Timeline timeline(world);
    backward(sum(matmul(x, x)));
    timeline.save(path);
  });
  std::ifstream file(path);
  const std::string json(std::istreambuf_iterator<char>(file), {});
  std::filesystem::remove(path);
  CHECK(json.starts_with("{\"traceEvents\": [\n{"));
  CHECK(json.ends_with("\n]}\n"));
  CHECK(occurrences(json, ",\n{") + 1 == occurrences(json, "\"ph\""));
  CHECK(occurrences(json, "relu") == 0);
  for (const char* event :
       {R"("op", "name": "matmul")", R"("backward", "name": "sum")", R"("collective", "name": "reduce_scatter")"})
    for (int rank = 0; rank < 3; ++rank) CHECK(occurrences(json, detail::text(event, ", \"pid\": ", rank)) == 1);
  // A split parameter is gathered for forward, and again for backward.
  for (int rank = 0; rank < 3; ++rank)
    CHECK(occurrences(json, detail::text(R"("collective", "name": "all_gather", "pid": )", rank)) == 2);
  CHECK(fails_with("cannot write /no/such/folder/trace.json", 2,
                   [](World& world) { Timeline(world).save("/no/such/folder/trace.json"); }));
}

}  // namespace tessera::test::inspect_inspect
