#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tessera/array/distribution.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

using TextGrid = List<List<std::string>>;

template <class = OnDemand>
std::string draw_grid(const TextGrid& grid) {
  List<std::size_t> widths(grid[0].size());
  for (const auto& row : grid)
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  std::string rule = "+";
  for (const std::size_t width : widths) rule += std::string(width + 2, '-') + '+';
  std::string out = rule;
  for (const auto& row : grid) {
    out += "\n|";
    for (std::size_t i = 0; i < row.size(); ++i)
      out += text(" ", row[i], std::string(widths[i] - row[i].size(), ' '), " |");
    out += '\n' + rule;
  }
  return out;
}

/// Draws the shards of a global tensor: the first split axis runs down, the second across, and a third gets a grid for
/// each of its ranges.
class Picture {
 public:
  explicit Picture(const Distribution& where) : where_(&where) {
    for (int axis = 0; axis < where.shape.size(); ++axis)
      if (where.splitting(axis) != 0) axes_.push_back(axis);
  }

  template <class = OnDemand>
  [[nodiscard]] std::string draw() const {
    std::string out = text(where_->shape, " ", where_->sbp, " on ", *where_->mesh);
    for (std::int64_t layer = 0; layer < parts(2); ++layer) {
      if (axes_.size() > 2) out += text("\n", label(2, layer));
      TextGrid grid;
      if (axes_.size() > 1) {
        grid.push_back({""});
        for (std::int64_t column = 0; column < parts(1); ++column) grid[0].push_back(label(1, column));
      }
      for (std::int64_t row = 0; row < parts(0); ++row) {
        grid.push_back({axes_.empty() ? "whole" : label(0, row)});
        for (std::int64_t column = 0; column < parts(1); ++column) grid.back().push_back(holders({row, column, layer}));
      }
      out += '\n' + draw_grid(grid);
    }
    return out;
  }

 private:
  [[nodiscard]] AxisSet along(std::size_t level) const {
    return level < axes_.size() ? where_->splitting(axes_[level]) : 0;
  }
  [[nodiscard]] std::int64_t parts(std::size_t level) const { return where_->mesh->size_along(along(level)); }

  [[nodiscard]] std::string label(std::size_t level, std::int64_t part) const {
    const Boundaries cuts = where_->boundaries(axes_[level]);
    const auto index = static_cast<std::size_t>(part);
    return text("axis ", axes_[level], ": ", cuts[index], ":", cuts[index + 1]);
  }

  /// "0 + 1" for summands, and "0, 1" for replicas.
  template <class = OnDemand>
  [[nodiscard]] std::string holders(const Dims& cell) const {
    const Mesh& mesh = *where_->mesh;
    List<std::string> replicas(static_cast<std::size_t>(mesh.size_along(broadcast_axes(where_->sbp))));
    for (int position = 0; position < mesh.size(); ++position) {
      const Coordinate at = mesh.coordinate_at(position);
      if (cell != Dims{mesh.index_along(at, along(0)), mesh.index_along(at, along(1)), mesh.index_along(at, along(2))})
        continue;
      std::string& summands = replicas[static_cast<std::size_t>(mesh.index_along(at, broadcast_axes(where_->sbp)))];
      summands += text(summands.empty() ? "" : " + ", mesh.rank_at(position));
    }
    std::string out;
    for (const std::string& summands : replicas) out += text(out.empty() ? "rank " : ", ", summands);
    return out;
  }

  const Distribution* where_;
  List<int> axes_;
};

}  // namespace detail

/// A table of which rank holds which part of `x`. Any one rank can draw it.
template <GlobalTensor X>
std::string picture(const X& x) {
  return detail::Picture(detail::array_of(x).distribution()).draw();
}

}  // namespace tessera
