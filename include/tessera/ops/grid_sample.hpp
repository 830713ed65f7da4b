#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/grid_taps.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// With PyTorch's defaults.
struct GridSampleOptions {
  InterpolateMode mode = InterpolateMode::linear;  ///< `bicubic` is for two spatial axes only.
  GridPadding padding_mode = GridPadding::zeros;   ///< What lies outside the image.
  bool align_corners = false;  ///< -1 and 1 are the centres of the corner pixels, not their outer edges.
};

namespace detail {

/// Where the operands lie. Points are numbered within their sample.
template <class T, std::size_t N>
struct GridProblem {
  std::array<GridAxis<Wide<T>>, N> axes;
  std::int64_t channels, pixels, points;
  std::int64_t x_channel, y_channel, y_point;  ///< Strides.
  const T* x;
  const T* grid;
};

/// Finds the taps of up to `Tile` points of a sample, and takes them through the channels. Channels that lie apart go a
/// few at a time, since they compete for the same places in a cache.
template <class T, std::size_t N, std::size_t K, std::int64_t Tile>
struct GridKernel {
  using W = Wide<T>;
  using Taps = PointTaps<W, N, K>;
  GridProblem<T, N> p;

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t tiles() const { return ceil_div(p.points, Tile); }

  /// Calls `visit(taps, inside, i, channels)` for each point `first + i`. `inside` is the taps', as a constant.
  template <class Visit>
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void each_point(std::int64_t sample, std::int64_t first,
                                                             const Visit& visit) const {
    const auto count = static_cast<std::size_t>(Tile == 1 || p.points - first > Tile ? Tile : p.points - first);
    const T* coordinates = p.grid + (sample * p.points + first) * std::int64_t{N};
    const std::int64_t step = Tile == 1 || p.x_channel == 1 ? p.channels : 4;
    std::array<Taps, Tile> taps;
    for (std::size_t i = 0; i < count; ++i) taps[i].set(p.axes, coordinates + i * N);
    for (std::int64_t c = 0; c < p.channels; c += step) {
      const Range channels{c, c + step < p.channels ? c + step : p.channels};
      for (std::size_t i = 0; i < count; ++i)
        Tile > 1 && taps[i].inside ? visit(taps[i], true, i, channels) : visit(taps[i], false, i, channels);
    }
  }
};

template <class T, std::size_t N, std::size_t K, std::int64_t Tile>
struct SampleGrid : GridKernel<T, N, K, Tile> {
  using Taps = PointTaps<Wide<T>, N, K>;
  T* y;

  [[gnu::flatten]] TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const GridProblem<T, N> p = this->p;
    const std::int64_t sample = call / this->tiles(), first = call % this->tiles() * Tile;
    const T* image = p.x + sample * p.channels * p.pixels;
    T* result = y + sample * p.channels * p.points + first * p.y_point;
    this->each_point(sample, first, [&](const Taps& taps, bool inside, std::size_t i, Range channels) {
      T* to = result + static_cast<std::int64_t>(i) * p.y_point;
      for (std::int64_t c = channels.begin; c < channels.end; ++c) {
        Wide<T> sum = 0;
        unrolled<Taps::count>([&](std::size_t tap) {
          if (inside || taps.offset[tap] >= 0)
            sum += taps.weight[tap] * widen(image[c * p.x_channel + taps.offset[tap]]);
        });
        to[c * p.y_channel] = convert<T>(sum);
      }
    });
  }
};

/// Points that read the same pixel must add in a fixed order. So on the host a call scatters a whole sample into `dx`.
/// On a GPU it takes one point, and lists its `terms` [points, K^N, channels] and the `pixels` that they belong to.
template <class T, std::size_t N, std::size_t K, std::int64_t Tile>
struct GridGradients : GridKernel<T, N, K, Tile> {
  using W = Wide<T>;
  using Taps = PointTaps<W, N, K>;
  static constexpr std::int64_t taps_a_point = Taps::count;
  const T* dy;
  T* dgrid;  ///< May be null.
  W* terms;  ///< Or on the host `dx`, which starts as zeros. May be null.
  std::int64_t* pixels;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    if constexpr (Tile == 1) {
      tile(call / this->p.points, call % this->p.points);
    } else {
      for (std::int64_t first = 0; first < this->p.points; first += Tile) tile(call, first);
    }
  }

 private:
  [[gnu::flatten]] TESSERA_HOST_DEVICE void tile(std::int64_t sample, std::int64_t first) const {
    const GridProblem<T, N> p = this->p;
    const std::int64_t image = sample * p.channels * p.pixels;
    std::array<std::array<W, Taps::count>, Tile> products{};  // Of each tap's pixel with the point's gradient.
    this->each_point(sample, first, [&](const Taps& taps, bool inside, std::size_t i, Range channels) {
      const std::int64_t point = first + static_cast<std::int64_t>(i), listed = sample * p.points + point;
      const T* from = dy + sample * p.channels * p.points + point * p.y_point;
      auto sums = products[i];
      for (std::int64_t c = channels.begin; c < channels.end; ++c) {
        const W gradient = widen(from[c * p.y_channel]);
        unrolled<Taps::count>([&](std::size_t tap) {
          if (!inside && taps.offset[tap] < 0) return;
          const std::int64_t at = image + c * p.x_channel + taps.offset[tap];
          const std::int64_t term = listed * taps_a_point + static_cast<std::int64_t>(tap);
          if (K > 1 && dgrid != nullptr) sums[tap] += gradient * widen(p.x[at]);
          if (terms == nullptr) return;
          if (Tile > 1) terms[at] += gradient * taps.weight[tap];
          if (Tile == 1) terms[term * p.channels + c] = gradient * taps.weight[tap];
          if (Tile == 1 && c == 0) pixels[term] = sample * p.pixels + taps.offset[tap] / p.axes[0].stride;
        });
      }
      products[i] = sums;
      if (dgrid == nullptr || channels.end < p.channels) return;
      unrolled<N>(
          [&](std::size_t axis) { (dgrid + listed * std::int64_t{N})[axis] = convert<T>(taps.slope(axis, sums)); });
    });
  }
};

template <class D, class T, class F>
class GridSample {
  using W = Wide<T>;
  using X = Shard<D, T, F>;
  using Grid = Shard<D, T, Contiguous<F::axes>>;
  static constexpr std::size_t spatial = F::axes == 5 ? 3 : 2;
  static constexpr std::int64_t tile = D::asynchronous ? 1 : 64;

 public:
  static constexpr std::string_view name = "grid_sample";
  static constexpr bool floating_only = true;

  explicit GridSample(const GridSampleOptions& options) : options_(options) {
    require(spatial == 2 || options.mode != InterpolateMode::bicubic,
            "grid_sample: bicubic is for two spatial axes. Use InterpolateMode::linear");
  }

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<2> list{{{split(0), split(0)}, split(0)}, {{split(1), broadcast}, split(1)}};
    for (int axis = 1; axis < F::axes - 1; ++axis) list.add({broadcast, split(axis)}, split(axis + 1));
    return list.add({partial_sum, broadcast}, partial_sum);
  }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x, const Shape<F::axes>& grid) const {
    require(grid[0] == x[0] && grid[F::axes - 1] == F::axes - 2, "grid_sample: the input is ", x, " and the grid ",
            grid, ". Give a grid for each of the ", x[0], " samples, with ", F::axes - 2,
            " coordinates on its last axis");
    Shape<F::axes> y = x;
    for (int axis = 2; axis < F::axes; ++axis) {
      require(x[axis] > 0, "grid_sample: the input ", x, " has no pixels to read");
      y[axis] = grid[axis - 1];
    }
    return y;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Grid& grid) {
    x_ = x;
    grid_ = grid;
    if (y.size() == 0) return;
    with_taps([&]<std::size_t K>() {
      const SampleGrid<T, spatial, K, tile> kernel{{problem(y)}, y.data()};
      D::for_each(y.shape()[0] * kernel.tiles(), kernel, 4 * tile * y.shape()[1]);
    });
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Grid& dgrid) const {
    if (dy.size() == 0) {
      if (dx) zero(dx);
      if (dgrid) zero(dgrid);
      return;
    }
    with_taps([&]<std::size_t K>() {
      GridGradients<T, spatial, K, tile> kernel{{problem(dy)}, dy.data(), data_or_null<T>(dgrid), nullptr, nullptr};
      if constexpr (D::asynchronous) {
        sort_and_sum(kernel, dx);
      } else {
        scatter_by_sample(kernel, dx);
      }
    });
  }

 private:
  template <class Run>
  void with_taps(const Run& run) const {
    if (options_.mode == InterpolateMode::nearest) return run.template operator()<1>();
    if (options_.mode == InterpolateMode::linear) return run.template operator()<2>();
    if constexpr (spatial == 2) run.template operator()<4>();
  }

  [[nodiscard]] GridProblem<T, spatial> problem(const X& y) const {
    const std::int64_t planes = y.shape()[0] * y.shape()[1];
    GridProblem<T, spatial> p{{},
                              y.shape()[1],
                              x_.size() / planes,
                              y.size() / planes,
                              x_.strides()[1],
                              y.strides()[1],
                              y.strides()[F::axes - 1],
                              x_.data(),
                              grid_.data()};
    for (std::size_t i = 0; i < spatial; ++i) {
      const int axis = F::axes - 1 - static_cast<int>(i);
      p.axes[i] = {x_.shape()[axis], x_.strides()[axis], options_.padding_mode, options_.align_corners};
    }
    return p;
  }

  template <class Kernel>
  void scatter_by_sample(Kernel& kernel, X& dx) const {
    Shard<D, W, F> sums;
    if constexpr (Narrow<T>) {
      if (dx) sums = Shard<D, W, F>::empty(dx.shape());
    } else {
      sums = dx;
    }
    if (sums) zero(sums);
    kernel.terms = data_or_null<W>(sums);
    D::for_each(x_.shape()[0], kernel, 4 * kernel.p.points * kernel.p.channels);
    if (Narrow<T> && dx) copy_into(dx, sums);
  }

  template <class Kernel>
  void sort_and_sum(Kernel& kernel, X& dx) const {
    using Rows = Shard<D, W, Contiguous<2>>;
    const auto [samples, channels, pixels] = std::array{x_.shape()[0], kernel.p.channels, kernel.p.pixels};
    const std::int64_t points = samples * kernel.p.points;
    if (!dx) return D::for_each(points, kernel, channels);
    Rows terms = Rows::empty({points * Kernel::taps_a_point, channels});
    auto owners = Shard<D, std::int64_t, Contiguous<1>>::empty({terms.shape()[0]});
    map_elements(Constant<std::int64_t>{samples * pixels}, owners);  // A tap outside the image belongs to no pixel.
    kernel.terms = terms.data();
    kernel.pixels = owners.data();
    D::for_each(points, kernel, channels);
    Rows sums = Rows::empty({samples * pixels, channels});
    sum_selected(sums, terms, 0, owners);
    const Dims strides = dense_strides(dx.shape(), order_of<ChannelsLast<F::axes>>);
    copy_into(dx, Strided<D, const W*>(dx.shape(), {sums.data(), strides}));
  }

  GridSampleOptions options_;
  X x_;
  Grid grid_;
};

template <class X>
using GridSampleFor = GridSample<typename X::Device, typename X::Dtype, typename UsualFormat<typename X::Format>::Type>;

}  // namespace detail

/// Reads `x` [N, C, H, W] at the points of `grid` [N, rows, columns, 2]; returns [N, C, rows, columns]. A point is
/// (x, y), from -1 at the top left to 1 at the bottom right. For volumes both have one more axis, and a point is
/// (x, y, z). Gradients reach both operands, and repeat bit for bit.
template <AnyTensor X, AnyTensor G>
WithFormat<OpResult<detail::GridSampleFor<X>, X, G>, typename X::Format> grid_sample(
    const X& x, const G& grid, const GridSampleOptions& options = {}) {
  constexpr bool is_spatial = X::axes == 4 || X::axes == 5;
  static_assert(is_spatial, "grid_sample needs [N, C, H, W] or [N, C, D, H, W]. Use unsqueeze first.");
  if constexpr (is_spatial) {
    return detail::in_format<typename X::Format>(apply(detail::GridSampleFor<X>(options), x, grid));
  } else {
    __builtin_unreachable();
  }
}

}  // namespace tessera
