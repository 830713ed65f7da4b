// Random programs give one device's values and gradients, whatever their layouts, meshes and shapes.
// TESSERA_PROGRAMS sets how many run, and TESSERA_FIRST_SEED where they start.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <tessera/ops/activations.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/cat.hpp>
#include <tessera/ops/extrema.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/ops/matmul.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/ops/transpose.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/local.hpp>
#include <tessera/tensor/to_global.hpp>

#include "property/program.hpp"
#include "support/values.hpp"

namespace tessera::test::property_programs {

using S0 = Split<0>;
using S1 = Split<1>;
using B = Broadcast;
using P = PartialSum;

template <class S>
using Matrix = Tensor<Cpu, double, Contiguous<2>, S>;

struct ColumnMajor {
  static constexpr std::string_view name = "ColumnMajor";
  static constexpr int axes = 2;
  static constexpr std::array<int, 2> order{1, 0};
};

/// The layouts that a value can have on a mesh. The first is `Broadcast` throughout.
template <class Whole, class... Others>
struct Layouts {
  using Mesh = PlacementFor<Whole>;
  using Value = std::variant<Matrix<Whole>, Matrix<Others>...>;
  using Indices = Tensor<Cpu, std::int64_t, Contiguous<1>, Whole>;
  static constexpr std::array sbps{Whole::value, Others::value...};

  /// `make(S{})` for the SBP that `layout` picks.
  template <class Make>
  static Value pick(std::size_t layout, const Make& make) {
    static constexpr std::array makers{&made<Whole, Make>, &made<Others, Make>...};
    return makers[layout % makers.size()](make);
  }

  template <class X>
  static Value convert(const X& x, std::size_t layout) {
    return pick(layout, [&]<class S>(S) { return to_global<S>(x); });
  }

  /// An op's result as it is, or converted if its layout is not among these.
  template <class S>
  static Value hold(const Matrix<S>& x, std::size_t layout) {
    if constexpr (std::same_as<S, Whole> || (std::same_as<S, Others> || ...)) {
      return Value(std::in_place_type<Matrix<S>>, x);
    } else {
      return convert(x, layout);
    }
  }

 private:
  template <class S, class Make>
  static Value made(const Make& make) {
    return hold(make(S{}), 0);
  }
};

using Line = Layouts<B, S0, S1, P>;
// Seven of the sixteen: each op on each pair of them is an instantiation.
using Plane = Layouts<Nd<B, B>, Nd<S0, S1>, Nd<S0, S0>, Nd<B, S0>, Nd<S1, B>, Nd<P, S1>, Nd<S0, P>>;

/// The result, then the gradient of each value that has one.
using Results = std::vector<std::optional<Values>>;

template <class L>
class Interpreter {
 public:
  Interpreter(const World& world, const Program& program)
      : mesh_(world.mesh(program.mesh.as_shape<mesh_axes>(), program.ranks)),
        elsewhere_(world.placement(program.elsewhere)) {
    for (const Step& step : program.steps) values_.push_back(evaluate(step));
  }

  /// Runs backward.
  Results results(const Program& program) const {
    Results found{std::visit([&](const auto& y) { return finish(y); }, values_.back())};
    for (std::size_t i = 0; i < values_.size(); ++i) {
      const auto gradient = [](const auto& x) {
        return x.has_grad() ? std::optional(values_of(x.grad())) : std::nullopt;
      };
      found.push_back(program.steps[i].kind == Kind::leaf ? std::visit(gradient, values_[i]) : std::nullopt);
    }
    return found;
  }

 private:
  using Value = L::Value;
  static constexpr int mesh_axes = L::sbps[0].mesh_axes;

  template <class Y>
  Values finish(const Y& y) const {
    if (y.requires_grad()) backward(y, make_tensor<typename Y::Gradient>(mesh_, sample(y.shape())));
    return values_of(y);
  }

  Value evaluate(const Step& step) const {
    if (step.kind == Kind::leaf) {
      return L::pick(step.layout, [&]<class S>(S) {
        auto x = make_tensor<Matrix<S>>(mesh_, {step.shape, step.numbers});
        x.set_requires_grad(!step.frozen);
        return x;
      });
    }
    return std::visit([&](const auto& a) { return evaluate(step, a); }, values_[step.a]);
  }

  template <class S>
  Value evaluate(const Step& step, const Matrix<S>& x) const {
    const std::size_t layout = step.layout;
    const auto number = [&](std::size_t i) { return static_cast<std::int64_t>(step.numbers[i]); };
    switch (step.kind) {
      case Kind::convert: return L::convert(x, layout);
      case Kind::visit_elsewhere:
        return bring_back(Line::pick(step.layout_elsewhere, [&]<class To>(To) { return to_global<To>(x, elsewhere_); }),
                          layout);
      case Kind::pass_through_local:
        return L::hold(detail::partial_axes(S::value) != 0 ? x : to_global<S>(to_local(x), mesh_), layout);
      case Kind::convert_by_columns: return convert_back(to_format<ColumnMajor>(x), layout);
      case Kind::tanh: return L::hold(tanh(x), layout);
      case Kind::relu: return L::hold(relu(x), layout);
      case Kind::scale: return L::hold(x * -0.7, layout);
      case Kind::shift: return L::hold(x + 0.3, layout);
      case Kind::transpose: return L::hold(transpose(x), layout);
      case Kind::reshape: return L::hold(unflatten<0>(flatten(x), step.shape), layout);
      case Kind::sum_rows: return L::hold(sum<0>(x, keepdim), layout);
      case Kind::mean_columns: return L::hold(mean<1>(x, keepdim), layout);
      case Kind::max_rows: return L::hold(max<0>(x, keepdim), layout);
      case Kind::softmax_columns: return L::hold(softmax<1>(x), layout);
      case Kind::log_softmax_rows: return L::hold(log_softmax<0>(x), layout);
      case Kind::slice_rows: return L::hold(slice<0>(x, number(0), number(1), number(2)), layout);
      case Kind::slice_columns: return L::hold(slice<1>(x, number(0), number(1), number(2)), layout);
      case Kind::select_rows:
        return L::hold(index_select<0>(x, make_tensor<typename L::Indices>(mesh_, {{step.shape[0]}, step.numbers})),
                       layout);
      default: return std::visit([&](const auto& y) { return combine(step, x, y); }, values_[step.b]);
    }
  }

  template <class X, class Y>
  static Value combine(const Step& step, const X& x, const Y& y) {
    switch (step.kind) {
      case Kind::add: return L::hold(x + y, step.layout);
      case Kind::multiply: return L::hold(x * y, step.layout);
      case Kind::matmul: return L::hold(matmul(x, y), step.layout);
      default: return L::hold(cat<0>(x, y), step.layout);
    }
  }

  template <class X>
  static Value convert_back(const X& x, std::size_t layout) {
    return L::pick(layout, [&]<class S>(S) { return to_format<Contiguous<2>>(to_global<S>(x)); });
  }

  Value bring_back(const Line::Value& away, std::size_t layout) const {
    return std::visit(
        [&](const auto& x) { return L::pick(layout, [&]<class S>(S) { return to_global<S>(x, mesh_); }); }, away);
  }

  L::Mesh mesh_;
  Placement<1> elsewhere_;
  std::vector<Value> values_;
};

Results run(const World& world, const Program& program) {
  if (program.mesh.size() == 1) return Interpreter<Line>(world, program).results(program);
  return Interpreter<Plane>(world, program).results(program);
}

/// The same computation on one rank, where all is `Broadcast` and nothing moves.
Program on_one_device(Program program) {
  program.mesh = {1};
  program.ranks = program.elsewhere = {0};
  for (Step& step : program.steps) {
    step.layout = 0;
    if (only_moves(step.kind)) step.kind = Kind::convert;
  }
  return program;
}

void require_same(const Results& got, const Results& want) {
  for (std::size_t i = 0; i < want.size(); ++i) {
    const Verdict same = got[i] && want[i] ? compare(*got[i], *want[i], 1e-10)
                                           : Verdict{got[i] || want[i] ? "only one side has it" : ""};
    if (!same) detail::fail(i == 0 ? "the result" : detail::text("the gradient of v", i - 1), ": ", same.fault);
  }
}

/// Calls `body(world, i)` for each program, in one launch.
void for_each_program(const std::vector<Program>& programs, int ranks,
                      detail::FunctionRef<void(const World&, std::size_t)> body) {
  on_ranks(ranks, [&](World& world) {
    for (std::size_t i = 0; i < programs.size(); ++i) {
      try {
        body(world, i);
      } catch (const Error& error) {
        const Program& program = programs[i];
        throw Error(detail::text(error.what(), "\nin ",
                                 program.mesh.size() == 1 ? listing(program, Line::sbps, Line::sbps)
                                                          : listing(program, Plane::sbps, Line::sbps),
                                 "\n"));
      }
    }
  });
}

void check_seeds(std::uint64_t first, std::uint64_t count) {
  std::map<int, std::vector<Program>> by_world;
  for (std::uint64_t i = 0; i < count; ++i) {
    const Generator generator(first + i);
    by_world[generator.program().world].push_back(generator.program());
  }
  for (const auto& entry : by_world) {
    const std::vector<Program>& programs = entry.second;
    std::vector<Results> wanted;
    for_each_program(programs, 1, [&](const World& world, std::size_t i) {
      wanted.push_back(run(world, on_one_device(programs[i])));
    });
    for_each_program(programs, entry.first,
                     [&](const World& world, std::size_t i) { require_same(run(world, programs[i]), wanted[i]); });
  }
}

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoull(value) : otherwise;
}

TEST_CASE("random programs give one device's values and gradients") {
  constexpr std::uint64_t batch = 2000;
  const std::uint64_t first = setting("TESSERA_FIRST_SEED", 0);
  const std::uint64_t count = setting("TESSERA_PROGRAMS", 1000);
  REQUIRE(count > 0);
  for (std::uint64_t done = 0; done < count; done += batch)
    REQUIRE(verdict_of([&] { check_seeds(first + done, std::min(batch, count - done)); }));
}

}  // namespace tessera::test::property_programs
