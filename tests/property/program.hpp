#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/values.hpp"

// Random programs on matrices, as data. A seed decides all of one: its ranks, mesh, shapes, values, layouts and ops.

namespace tessera::test::property_programs {

enum class Kind {
  leaf,
  // These change the layout and nothing else.
  convert,
  visit_elsewhere,
  pass_through_local,
  convert_by_columns,
  // One operand.
  tanh,
  relu,
  scale,
  shift,
  transpose,
  reshape,
  sum_rows,
  mean_columns,
  max_rows,
  softmax_columns,
  log_softmax_rows,
  slice_rows,
  slice_columns,
  select_rows,
  // Two.
  add,
  multiply,
  matmul,
  cat_rows
};

inline constexpr auto kind_names = std::to_array<std::string_view>({"leaf",
                                                                    "convert",
                                                                    "visit_elsewhere",
                                                                    "pass_through_local",
                                                                    "convert_by_columns",
                                                                    "tanh",
                                                                    "relu",
                                                                    "scale",
                                                                    "shift",
                                                                    "transpose",
                                                                    "reshape",
                                                                    "sum_rows",
                                                                    "mean_columns",
                                                                    "max_rows",
                                                                    "softmax_columns",
                                                                    "log_softmax_rows",
                                                                    "slice_rows",
                                                                    "slice_columns",
                                                                    "select_rows",
                                                                    "add",
                                                                    "multiply",
                                                                    "matmul",
                                                                    "cat_rows"});
static_assert(kind_names.size() == static_cast<std::size_t>(Kind::cat_rows) + 1);

constexpr bool only_moves(Kind kind) { return kind >= Kind::convert && kind <= Kind::convert_by_columns; }
constexpr bool is_binary(Kind kind) { return kind >= Kind::add; }

/// Step i of a program makes its value i.
struct Step {
  Kind kind = Kind::leaf;
  std::size_t a = 0;  ///< The operands.
  std::size_t b = 0;
  Shape<2> shape{0, 0};
  /// Picks, modulo their number, among the SBPs of the mesh: that of a leaf or a conversion, and of an op's result if
  /// the inferred one is not among them.
  std::size_t layout = 0;
  std::size_t layout_elsewhere = 0;
  bool frozen = false;
  std::vector<double> numbers{};  ///< A leaf's values, a slice's start, stop and step, or indices.
  double bound = 1;               ///< No element is larger.
};

struct Program {
  std::uint64_t seed = 0;
  int world = 0;
  detail::Dims mesh{};
  std::vector<int> ranks{};      ///< Of the mesh.
  std::vector<int> elsewhere{};  ///< The ranks of a second placement.
  std::vector<Step> steps{};     ///< The last gives the result.
};

/// `here` and `elsewhere` are the SBPs that steps pick among.
inline std::string listing(const Program& program, std::span<const MeshSbp> here, std::span<const MeshSbp> elsewhere) {
  using detail::list_text;
  using detail::text;
  std::string out = text("the program of seed ", program.seed, ", on ranks ", list_text(program.ranks), " of ",
                         program.world, " as a ", program.mesh, " mesh; elsewhere is ", list_text(program.elsewhere));
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    out += text("\n  v", i, " ", step.shape, " = ", step.frozen ? "frozen " : "",
                kind_names[static_cast<std::size_t>(step.kind)]);
    if (step.kind != Kind::leaf) out += text(" v", step.a);
    if (is_binary(step.kind)) out += text(" v", step.b);
    if (step.kind != Kind::leaf && !step.numbers.empty()) out += text(" ", list_text(step.numbers));
    if (step.kind == Kind::visit_elsewhere) out += text(" as ", elsewhere[step.layout_elsewhere % elsewhere.size()]);
    const bool is_given = step.kind < Kind::tanh && step.kind != Kind::pass_through_local;
    out += text(is_given ? " -> " : " -> inferred, or else ", here[step.layout % here.size()]);
  }
  return out;
}

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : engine_(seed), program_{.seed = seed} {
    constexpr std::array worlds{2, 3, 4, 4, 6};
    program_.world = worlds[pick(worlds.size())];
    choose_mesh();
    program_.elsewhere = some_ranks(1 + below(program_.world));
    leaf({extent(), extent()});
    for (std::int64_t left = 2 + below(7); left > 0; --left) extend();
  }

  [[nodiscard]] const Program& program() const { return program_; }

 private:
  std::size_t pick(std::size_t count) { return engine_() % count; }
  std::int64_t below(std::int64_t count) { return static_cast<std::int64_t>(pick(static_cast<std::size_t>(count))); }
  /// Often fewer than the ranks, and now and then 0.
  std::int64_t extent() { return below(24) == 0 ? 0 : 1 + below(7); }
  [[nodiscard]] std::size_t last() const { return program_.steps.size() - 1; }

  std::vector<int> some_ranks(std::int64_t count) {
    std::vector<int> ranks(static_cast<std::size_t>(program_.world));
    std::iota(ranks.begin(), ranks.end(), 0);
    if (below(2) == 0)
      for (std::size_t i = 1; i < ranks.size(); ++i) std::swap(ranks[i], ranks[pick(i + 1)]);
    ranks.resize(static_cast<std::size_t>(count));
    return ranks;
  }

  /// Mostly the whole world. A grid has 2 x 2 or more where the world has room, but may have an axis of 1.
  void choose_mesh() {
    const std::int64_t world = program_.world;
    if (below(3) == 0 || (world < 4 && below(2) == 0)) {
      program_.mesh = {below(4) == 0 ? 1 + below(world) : world};
    } else {
      const std::int64_t rows = world >= 4 && below(4) != 0 ? 2 + below(world / 2 - 1) : 1 + below(world);
      program_.mesh = {rows, world / rows};
    }
    program_.ranks = some_ranks(program_.mesh.product());
  }

  std::size_t push(Step step) {
    step.layout = engine_();
    step.layout_elsewhere = engine_();
    program_.steps.push_back(std::move(step));
    return last();
  }

  std::size_t leaf(const Shape<2>& shape) {
    Step step{.shape = shape, .frozen = below(6) == 0};
    step.numbers.resize(static_cast<std::size_t>(shape.numel()));
    for (double& value : step.numbers) value = static_cast<double>(engine_() >> 11U) * 0x1p-52 - 1;
    return push(std::move(step));
  }

  /// A value that exists already, so that gradients add up, or a new leaf.
  std::size_t value_of_shape(const Shape<2>& shape) {
    for (std::size_t i = 0; i <= last(); ++i)
      if (program_.steps[i].shape == shape && below(2) == 0) return i;
    return leaf(shape);
  }

  /// Adds a random step on the last value, unless its shape rules that step out.
  void extend() {
    const Step x = program_.steps.back();
    const std::int64_t rows = x.shape[0];
    const std::int64_t columns = x.shape[1];
    Step step{
        .kind = static_cast<Kind>(1 + pick(kind_names.size() - 1)), .a = last(), .shape = x.shape, .bound = x.bound};
    if (below(5) == 0) step.kind = static_cast<Kind>(static_cast<int>(Kind::add) + below(4));
    if (x.bound > 100) step.kind = Kind::tanh;  // Large values that cancel would leave only rounding to compare.

    if (is_binary(step.kind)) return combine(std::move(step));
    if (step.kind == Kind::relu || step.kind == Kind::max_rows) {
      // At a kink or a tie, rounding would decide the gradient. Fresh values added first leave none.
      step.a = push({.kind = Kind::add, .a = step.a, .b = leaf(x.shape), .shape = x.shape, .bound = ++step.bound});
    }
    switch (step.kind) {
      case Kind::tanh:
      case Kind::softmax_columns: step.bound = 1; break;
      case Kind::shift: step.bound += 1; break;
      case Kind::log_softmax_rows: step.bound = 2 * x.bound + 4; break;
      case Kind::transpose:
      case Kind::reshape: step.shape = {columns, rows}; break;
      case Kind::sum_rows:
        step.shape[0] = 1;
        step.bound *= static_cast<double>(rows);
        break;
      case Kind::mean_columns:
        if (columns == 0) return;
        step.shape[1] = 1;
        break;
      case Kind::max_rows:
        if (rows == 0) return;
        step.shape[0] = 1;
        break;
      case Kind::slice_rows: narrow(step, 0); break;
      case Kind::slice_columns: narrow(step, 1); break;
      case Kind::select_rows:
        step.shape[0] = rows == 0 ? 0 : extent();
        while (std::ssize(step.numbers) < step.shape[0]) step.numbers.push_back(static_cast<double>(below(rows)));
        break;
      default: break;
    }
    push(std::move(step));
  }

  /// A slice leaves ragged boundaries.
  void narrow(Step& step, int axis) {
    const std::int64_t start = below(step.shape[axis] / 2 + 1);
    const std::int64_t stop = std::max(start, step.shape[axis] - below(3) / 2);
    const std::int64_t stride = 1 + below(3) / 2;
    step.numbers = {static_cast<double>(start), static_cast<double>(stop), static_cast<double>(stride)};
    step.shape[axis] = (stop - start + stride - 1) / stride;
  }

  /// Finds `step` a second operand, which may come first.
  void combine(Step step) {
    const bool swapped = below(2) == 0;
    Shape<2> other = step.shape;
    std::int64_t terms = 1;
    if (step.kind == Kind::matmul) {
      const int inner = swapped ? 0 : 1;
      terms = other[1 - inner] = step.shape[inner];
      step.shape[inner] = other[inner] = extent();
    } else if (step.kind == Kind::cat_rows) {
      other[0] = below(2) == 0 && other[0] < 8 ? other[0] : extent();
      step.shape[0] += other[0];
    } else {
      for (const int axis : {0, 1}) {  // Either operand may broadcast.
        if (step.shape[axis] == 1) step.shape[axis] = other[axis] = extent();
        if (other[axis] == program_.steps[step.a].shape[axis] && below(5) == 0) other[axis] = 1;
      }
    }
    step.b = value_of_shape(other);
    const double bound = program_.steps[step.b].bound;
    const bool is_product = step.kind == Kind::multiply || step.kind == Kind::matmul;
    step.bound = is_product ? step.bound * bound * static_cast<double>(terms) : step.bound + bound;
    if (swapped) std::swap(step.a, step.b);
    push(std::move(step));
  }

  std::mt19937_64 engine_;
  Program program_;
};

}  // namespace tessera::test::property_programs
