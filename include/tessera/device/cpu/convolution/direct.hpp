#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include <tessera/core/dtype.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/convolution/padding.hpp>
#include <tessera/device/cpu/gemm/kept_panels.hpp>
#include <tessera/device/cpu/gemm/lanewise.hpp>
#include <tessera/device/cpu/gemm/multiply.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/loops/window.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// The inputs along one axis that are equal modulo the stride. The same taps reach all of them, from neighbouring
/// outputs, so their gradient is a convolution with stride 1 that multiplies no inserted zeros.
struct Phase {
  Sequence inputs;
  Sequence taps;
  Sequence outputs;  ///< For the first input, the output behind each tap.

  /// Of the inputs `among`, which start with its first.
  [[gnu::noinline]] Phase(const WindowAxis& axis, Range among) {
    const std::int64_t common = std::gcd(axis.stride, axis.dilation), position = among.begin + axis.padding;
    std::int64_t tap = 0;
    while (tap < axis.kernel && (position - tap * axis.dilation) % axis.stride != 0) ++tap;
    const std::int64_t count = ceil_div(axis.kernel - tap, axis.stride / common);
    inputs = {among.begin, ceil_div(among.size(), axis.stride), axis.stride};
    taps = {count > 0 ? tap : 0, count, axis.stride / common};
    outputs = {(position - taps.first * axis.dilation) / axis.stride, count, -axis.dilation / common};
  }
};

/// Any convolution, as products of matrices that are views of the operands.
template <class T, class Simd>
class DirectConvolution {
 public:
  /// The batch starts at image `skipped` of the arrays.
  explicit DirectConvolution(const ConvolutionShape& shape, std::int64_t skipped = 0)
      : window_(shape.window),
        groups_(shape.groups),
        ins_(shape.in_channels / shape.groups),
        outs_(shape.out_channels / shape.groups),
        skipped_(skipped),
        x_(input_layout(shape)),
        w_(weight_layout(shape)),
        y_(output_layout(shape)) {}

  /// y[pixel, out] = patches[pixel, (tap, in)] x w[(tap, in), out]. The packed filters may be kept in their `home`.
  void forward(const T* x, const T* w, const Wide<T>* bias, const Output<T>& y, Storage* home = nullptr) const {
    const Matrix<const T> b = filters(w).transposed();
    const KeptPanels<T> kept(groups_ == 1 ? home : nullptr, b, y_.size() / outs_, panel_width<Wide<T>>(Simd::bytes()));
    for (const Tranche& tranche : output_tranches()) {
      correlate({.a = patches(padded(x, x_, tranche), tranche),
                 .b = b,
                 .c = outputs(y.sums(), tranche),
                 .bias = bias,
                 .groups = groups_,
                 .output = y.if_unfinished(),
                 .packed_b = kept.data()});
    }
  }

  /// For each phase, dx[pixel, in] = patches of dy[pixel, (tap, out)] x w[(tap, out), in].
  void backward_input(const T* dy, const T* w, const Output<T>& dx) const {
    const auto reach = [&](std::size_t i, Range inputs) {
      const WindowAxis& axis = window_[i];
      return Range{(inputs.begin + axis.padding - (axis.kernel - 1) * axis.dilation) / axis.stride,
                   (inputs.end - 1 + axis.padding) / axis.stride + 1};
    };
    for (const Tranche& tranche : plan_tranches(y_, x_, w_.size(), reach)) {
      const PaddedImages<T> images = padded(dy, y_, tranche);
      const Region& box = tranche.positions;
      const auto count = [&](std::size_t axis) { return std::min(window_[axis].stride, box[axis].size()); };
      const auto phase = [&](std::size_t axis, std::int64_t index) {
        return Phase(window_[axis], {box[axis].begin + index, box[axis].end});
      };
      for (std::int64_t z = 0; z < count(0); ++z)
        for (std::int64_t y = 0; y < count(1); ++y)
          for (std::int64_t x = 0; x < count(2); ++x)
            backward_phase({phase(0, z), phase(1, y), phase(2, x)}, images, w, dx, tranche.images);
    }
  }

  /// dw[out, (tap, in)] = dy[out, pixel] x patches[pixel, (tap, in)].
  void backward_weight(const T* dy, const T* x, const Output<T>& dw) const {
    const List<Tranche> tranches = output_tranches();
    for (const Tranche& tranche : tranches) {
      const PaddedImages<T> images = padded(x, x_, tranche);
      const Product<T> product{.a = outputs(dy, tranche).transposed(),
                               .b = patches(images, tranche),
                               .c = filters(dw.sums()),
                               .groups = groups_,
                               .accumulate = &tranche != tranches.begin(),
                               .output = &tranche == &tranches.back() ? dw.if_unfinished() : nullptr};
      // Short runs of channels are slow to pack.
      if (ins_ <= 32) {
        multiply_transposed(product, is_lanewise() ? Lanewise<T>::sum_over_pixels : multiply<Simd, T>);
      } else {
        multiply<Simd>(product);
      }
    }
  }

 private:
  [[nodiscard]] bool is_lanewise() const { return Lanewise<T>::suits(groups_, ins_, outs_); }

  void correlate(const Product<T>& product) const {
    is_lanewise() ? Lanewise<T>::correlate(product) : multiply<Simd>(product);
  }

  [[nodiscard]] List<Tranche> output_tranches() const {
    return plan_tranches(x_, y_, w_.size(),
                         [&](std::size_t axis, Range outputs) { return inputs_of(window_[axis], outputs); });
  }

  /// Where `images` start in an array with that layout.
  [[nodiscard]] std::int64_t start(const ImageLayout& layout, Range images) const {
    return (skipped_ + images.begin) * layout.image_size();
  }

  [[nodiscard]] PaddedImages<T> padded(const T* data, const ImageLayout& layout, const Tranche& tranche) const {
    return {data + start(layout, tranche.images), layout.with_batch(tranche.images.size()), tranche.reach};
  }

  /// [pixel, (tap, in)]
  [[nodiscard]] Matrix<const T> patches(const PaddedImages<T>& x, const Tranche& tranche) const {
    Lattice corners{};
    Lattice taps{};
    for (std::size_t i = 0; i < 3; ++i) {
      corners[i] = {tranche.reach[i].begin, tranche.positions[i].size(), window_[i].stride};
      taps[i] = {0, window_[i].kernel, window_[i].dilation};
    }
    return {x.at(corners), x.layout().pixels(corners), x.layout().patch(taps, {ins_, 1}), ins_};
  }

  /// [out, (tap, in)]
  template <class U>
  [[nodiscard]] Matrix<U> filters(U* w) const {
    return {w, {outs_, w_.image_size()}, {w_.image_size(), 1}, outs_ * w_.image_size()};
  }

  /// [pixel, out]
  template <class U>
  [[nodiscard]] Matrix<U> outputs(U* y, const Tranche& tranche) const {
    Lattice pixels{};
    for (std::size_t i = 0; i < 3; ++i) pixels[i] = {tranche.positions[i].begin, tranche.positions[i].size(), 1};
    return {y + start(y_, tranche.images) + y_.start(pixels),
            y_.with_batch(tranche.images.size()).pixels(pixels),
            {outs_, 1},
            outs_};
  }

  void backward_phase(const std::array<Phase, 3>& phases, const PaddedImages<T>& dy, const T* w, const Output<T>& dx,
                      Range images) const {
    Lattice inputs{}, taps{}, patch{}, corners{};
    for (std::size_t i = 0; i < 3; ++i) {
      if (dx.adds() && phases[i].taps.count == 0) return;
      inputs[i] = phases[i].inputs;
      taps[i] = phases[i].taps;
      patch[i] = phases[i].outputs;
      corners[i] = {0, inputs[i].count, 1};
    }
    correlate({.a = {dy.at(patch), dy.layout().pixels(corners), dy.layout().patch(patch, {outs_, 1}), outs_},
               .b = {w + w_.start(taps), w_.patch(taps, {outs_, w_.image_size()}), {ins_, 1}, outs_ * w_.image_size()},
               .c = {dx.sums() + start(x_, images) + x_.start(inputs),
                     x_.with_batch(images.size()).pixels(inputs),
                     {ins_, 1},
                     ins_},
               .groups = groups_,
               .accumulate = dx.accumulates(),
               .output = dx.if_unfinished()});
  }

  Window window_;
  std::int64_t groups_;
  std::int64_t ins_;   // Input channels of a group.
  std::int64_t outs_;  // Output channels of a group.
  std::int64_t skipped_;
  ImageLayout x_;
  ImageLayout w_;
  ImageLayout y_;
};

}  // namespace tessera::detail::tiled
