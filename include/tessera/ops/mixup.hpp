#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

#include <tessera/core/philox.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/roll.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// With the names of timm's `Mixup`.
struct MixupOptions {
  std::int64_t classes = 0;    ///< Labels are below this. It must be given.
  double mixup_alpha = 1;      ///< A blend's share is drawn from Beta(alpha, alpha). With 0, images are never blended.
  double cutmix_alpha = 0;     ///< The same for the area that CutMix leaves. With 0, no box is ever pasted.
  double prob = 1;             ///< The chance that a batch is mixed at all.
  double switch_prob = 0.5;    ///< The chance of CutMix, if both alphas are above 0.
  double label_smoothing = 0;  ///< The share of each target that is spread over all classes.
};

/// What `mixup` gives.
template <AnyTensor Images, AnyTensor Targets>
struct Mixed {
  Images images;    ///< In the format of those given.
  Targets targets;  ///< [N, classes], for `cross_entropy`.
};

namespace detail {

/// How a batch is mixed.
struct MixPlan {
  double own = 1;    ///< The share of each sample in its own result.
  double blend = 1;  ///< Its share in each pixel outside the box.
  Range rows{};
  Range columns{};
};

/// Draws on the device, so that each replay of a captured step mixes anew.
struct DrawMixPlan {
  MixupOptions options;
  RandomDraw draw;
  std::int64_t height;
  std::int64_t width;
  MixPlan* plan = nullptr;

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    *plan = {};
    const bool blends = options.mixup_alpha > 0, pastes = options.cutmix_alpha > 0;
    if (draw.uniform<double>(0) >= options.prob || (!blends && !pastes) || height * width == 0) return;
    const bool cuts = pastes && (!blends || draw.uniform<double>(1) < options.switch_prob);
    const double alpha = cuts ? options.cutmix_alpha : options.mixup_alpha;
    std::int64_t next = 4;
    const double first = log_gamma_variate(alpha, next);
    const double own = 1 / (1 + std::exp(log_gamma_variate(alpha, next) - first));
    if (!cuts) {
      *plan = {own, own};
      return;
    }
    const Range rows = side(height, std::sqrt(1 - own), 2), columns = side(width, std::sqrt(1 - own), 3);
    const auto area = static_cast<double>((rows.end - rows.begin) * (columns.end - columns.begin));
    *plan = {1 - area / static_cast<double>(height * width), 1, rows, columns};
  }

  /// A box's side around a random centre, cut off at the image's edges.
  [[nodiscard]] TESSERA_HOST_DEVICE Range side(std::int64_t extent, double share, std::int64_t position) const {
    const auto centre = static_cast<std::int64_t>(draw.uniform<double>(position) * static_cast<double>(extent));
    const std::int64_t half = static_cast<std::int64_t>(share * static_cast<double>(extent)) / 2;
    return {centre > half ? centre - half : 0, centre + half < extent ? centre + half : extent};
  }

  /// Marsaglia and Tsang's method for alpha + 1, brought down to alpha. It accepts 19 tries in 20.
  TESSERA_HOST_DEVICE double log_gamma_variate(double alpha, std::int64_t& next) const {
    const double d = alpha + 2.0 / 3;
    double cube = 1;
    for (bool accepted = false; !accepted;) {
      const auto normal = draw.normal<double>(next++);
      const double root = 1 + normal / std::sqrt(9 * d);
      cube = root * root * root;
      accepted = cube > 0 &&
                 std::log(1 - draw.uniform<double>(next++)) <= normal * normal / 2 + d * (1 - cube + std::log(cube));
    }
    return std::log(d * cube) + std::log(1 - draw.uniform<double>(next++)) / alpha;
  }
};

struct OwnShareOfPixel {
  const MixPlan* plan;
  TESSERA_HOST_DEVICE double operator()(std::int64_t row, std::int64_t column) const {
    const bool boxed =
        row >= plan->rows.begin && row < plan->rows.end && column >= plan->columns.begin && column < plan->columns.end;
    return boxed ? 0 : plan->blend;
  }
};

/// A pixel that is not taken is not read, so a NaN stays in its own image.
struct BlendPixels {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W own, W other, W share) const {
    return (share != 0 ? own : W{}) * share + (share != 1 ? other : W{}) * (1 - share);
  }
};

struct ShareOfGradient {
  bool own;
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W dy, W share) const {
    return dy * (own ? share : 1 - share);
  }
};

template <class X>
struct MixImages {
  using D = typename X::Device;
  using Shares = Shard<D, Wide<typename X::Dtype>, typename X::Format>;
  static constexpr std::string_view name = "mixup";
  static constexpr bool floating_only = true;
  DrawMixPlan draw;
  Shares shares{};

  static constexpr Signatures<2> signatures() { return elementwise_signatures<2>({X::axes, X::axes}); }
  static Shape<X::axes> shape(const Shape<X::axes>& x, const Shape<X::axes>& /*others*/) { return x; }

  void forward(const OpContext& /*context*/, X& y, const X& x, const X& others) {
    const Scratch<D, MixPlan> plan(1);
    draw.plan = plan.data();
    D::for_each(1, draw);
    Shape<X::axes> one = x.shape();
    one[0] = 1;
    shares = Shares::empty(one);
    map_elements(OwnShareOfPixel{plan.data()}, shares, along<D>(2, one, Counter{x.offset()[2]}),
                 along<D>(3, one, Counter{x.offset()[3]}));
    map_elements(BlendPixels{}, y, x, others, shares);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, X& dothers) const {
    if (dx) map_elements(ShareOfGradient{true}, dx, dy, shares);
    if (dothers) map_elements(ShareOfGradient{false}, dothers, dy, shares);
  }
};

struct MixedTarget {
  const MixPlan* plan;
  double smoothing;
  double classes;
  TESSERA_HOST_DEVICE double operator()(std::int64_t own, std::int64_t other, std::int64_t column) const {
    return smoothing / classes +
           (1 - smoothing) * ((own == column ? plan->own : 0) + (other == column ? 1 - plan->own : 0));
  }
};

template <class D, class T>
struct MixLabels {
  using Labels = Shard<D, std::int64_t, Contiguous<1>>;
  static constexpr std::string_view name = "mixup";
  DrawMixPlan draw;

  static constexpr Signatures<2> signatures() { return elementwise_signatures<2>({1, 1}); }
  [[nodiscard]] Shape<2> shape(const Shape<1>& labels, const Shape<1>& /*others*/) const {
    return {labels[0], draw.options.classes};
  }

  void forward(const OpContext& /*context*/, Shard<D, T, Contiguous<2>>& y, const Labels& labels,
               const Labels& others) {
    check_indices(name, labels, 1, y.global_shape());
    const Scratch<D, MixPlan> plan(1);
    draw.plan = plan.data();
    D::for_each(1, draw);
    const MixedTarget kernel{plan.data(), draw.options.label_smoothing, static_cast<double>(draw.options.classes)};
    map_elements(kernel, y, along<D>(0, y.shape(), labels.data()), along<D>(0, y.shape(), others.data()),
                 y.positions(axis_set(1)));
  }
};

template <class X>
using MixLabelsFor = MixLabels<typename X::Device, typename X::Dtype>;

}  // namespace detail

/// Mixup and CutMix: mixes each of `images` [N, C, H, W] with the one before it, by a blend or by pasting a box, and
/// their `int64_t` `labels` [N] in the same proportion. One draw serves the batch, so the result is the same on any
/// number of ranks. Each rank sends one image.
template <AnyTensor X, AnyTensor L>
Mixed<OpResult<detail::MixImages<ShardOf<X>>, X, X>, OpResult<detail::MixLabelsFor<X>, L, L>> mixup(
    const X& images, const L& labels, const MixupOptions& options) {
  static_assert(X::axes == 4, "mixup takes images [N, C, H, W]. Use unsqueeze or flatten first.");
  static_assert(LocalTensor<X> == LocalTensor<L>,
                "mixup needs the labels of its images. Make both global, or both Local.");
  require(options.classes >= 1, "mixup: .classes is ", options.classes, ". Give the number of classes");
  require(labels.shape()[0] == images.shape()[0], "mixup: the images are ", images.shape(), ", but the labels ",
          labels.shape(), ". Give one label for each image");
  for (const double alpha : std::array{options.mixup_alpha, options.cutmix_alpha}) {
    require(alpha == 0 || (alpha >= 1e-30 && alpha <= 1e9), "mixup: an alpha is ", alpha, ". Give 0, or up to 1e9");
  }
  for (const double chance : std::array{options.prob, options.switch_prob, options.label_smoothing}) {
    require(chance >= 0 && chance <= 1, "mixup: prob is ", options.prob, ", switch_prob ", options.switch_prob,
            " and label_smoothing ", options.label_smoothing, ". Give 0 to 1 for each");
  }
  const detail::DrawMixPlan draw{options, kit::next_draw(images), images.shape()[-2], images.shape()[-1]};
  return {apply(detail::MixImages<ShardOf<X>>{draw}, images, roll<0>(images, 1)),
          apply(detail::MixLabelsFor<X>{draw}, labels, roll<0>(labels, 1))};
}

}  // namespace tessera
