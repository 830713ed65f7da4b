// Prints docs/signatures.md from the ops' own rules. Calls stand only inside `decltype`, so no kernel is compiled.
#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/tessera.hpp>

namespace tessera::test::docs_signatures {

template <int Axes, class T = float>
using Operand = decltype(placeholder<Tensor<Cpu, T, Contiguous<Axes>, Broadcast>>());

extern const Operand<1> row, bias, gain;
extern const Operand<2> x, y, weight, logits, boxes;
extern const Operand<3> batch, signals, taps, tokens;
extern const Operand<4> images, filters, heads, grid;
extern const Operand<5> volumes, cubes;
extern const Operand<2, bool> condition;
extern const Operand<1, std::int64_t> index, labels;
extern const Operand<2, std::int64_t> indices, counts;

/// The last op behind a traced tensor.
template <class D, class T, class F, class S, class Op, class... Xs>
detail::Inference<Op, Xs...> last_op(const Tensor<D, T, F, detail::Traced<S, detail::Inference<Op, Xs...>>>&);

std::string short_name(AxisSbp sbp) {
  if (sbp.is_split()) return detail::text("S", sbp.axis);
  return sbp.is_partial() ? "P" : "B";
}

/// The axes of the first operand across whose split the op itself communicates.
template <class Op>
unsigned communicating_axes() {
  unsigned axes = 0;
  if constexpr (requires { Op::reduces_across; }) axes |= Op::reduces_across;
  if constexpr (requires { Op::gathers_across; }) axes |= Op::gathers_across;
  if constexpr (requires { Op::exchanges_across; }) axes |= Op::exchanges_across;
  axes |= detail::halo_axes_of<Op>();
  if constexpr (requires { &Op::operand_boundary; }) axes |= axis_set(Op::shifted_axis);
  return axes;
}

/// The cells that follow the call.
template <class Op, class... Xs>
std::string cells_of(detail::Inference<Op, Xs...> /*call*/) {
  std::string axes;
  ((axes += detail::text(axes.empty() ? "" : ", ", Xs::axes)), ...);
  std::string rules;
  for (const auto& [operands, result] : Op::signatures()) {
    std::string given;
    for (const AxisSbp each : operands) given += detail::text(given.empty() ? "" : ",", short_name(each));
    const bool inside = operands[0].is_split() && detail::contains(communicating_axes<Op>(), operands[0].axis);
    rules += detail::text(" `", given, "→", short_name(result), "`", inside ? "†" : "");
  }
  return detail::text(axes, " |", rules);
}

/// Prints a table, in which neighbouring calls with the same rule share a row.
class Table {
 public:
  explicit Table(const char* title) { std::printf("\n## %s\n\n| Call | Axes | Signatures |\n|---|---|---|\n", title); }
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() { end_row(); }

  void add(std::string_view call, std::string cells) {
    if (cells != cells_) end_row();
    calls_ += detail::text(calls_.empty() ? "`" : ", `", call, "`");
    cells_ = std::move(cells);
  }

 private:
  void end_row() {
    if (!calls_.empty()) std::printf("| %s | %s |\n", calls_.c_str(), cells_.c_str());
    calls_.clear();
  }

  std::string calls_;
  std::string cells_;
};

#define ROW(...) table.add(#__VA_ARGS__, cells_of(decltype(last_op(__VA_ARGS__)){}))

/// For a function whose return type is its operand's, and so names no op.
template <class Op>
std::string unary_cells() {
  return cells_of(detail::Inference<Op, Operand<2>>{});
}

void elementwise() {
  Table table("Element by element");
  ROW(add(x, y));
  ROW(sub(x, y));
  ROW(lerp(x, y, 0.5));
  ROW(add(x, row));
  ROW(mul(x, y));
  ROW(div(x, y));
  ROW(div(counts, counts));
  ROW(pow(x, y));
  ROW(maximum(x, y));
  ROW(minimum(x, y));
  ROW(remainder(x, y));
  ROW(fmod(x, y));
  ROW(floor_divide(x, y));
  ROW(atan2(x, y));
  ROW(logaddexp(x, y));
  ROW(eq(x, y));
  ROW(ne(x, y));
  ROW(lt(x, y));
  ROW(le(x, y));
  ROW(gt(x, y));
  ROW(ge(x, y));
  ROW(logical_and(x, y));
  ROW(logical_or(x, y));
  ROW(where(condition, x, y));
  ROW(where(condition, 1, 0));
  ROW(masked_fill(x, condition, 0));
  ROW(add(x, 1));
  ROW(mul(x, 2));
  ROW(div(x, 2));
  ROW(neg(x));
  ROW(cast<double>(x));
  table.add("dropout(x)", unary_cells<detail::Dropout<Cpu, float, Contiguous<2>>>());
  ROW(div(2, x));
  ROW(cast<Half>(x));
  ROW(cast<int>(x));
  ROW(logical_not(x));
  ROW(clamp(x, 0, 1));
  ROW(abs(x));
  ROW(sign(x));
  ROW(square(x));
  ROW(sqrt(x));
  ROW(rsqrt(x));
  ROW(reciprocal(x));
  ROW(exp(x));
  ROW(log(x));
  ROW(log1p(x));
  ROW(sin(x));
  ROW(cos(x));
  ROW(erf(x));
  ROW(floor(x));
  ROW(ceil(x));
  ROW(round(x));
  ROW(relu(x));
  ROW(leaky_relu(x));
  ROW(sigmoid(x));
  ROW(tanh(x));
  ROW(gelu(x));
  ROW(silu(x));
  ROW(exp2(x));
  ROW(expm1(x));
  ROW(log2(x));
  ROW(log10(x));
  ROW(tan(x));
  ROW(asin(x));
  ROW(acos(x));
  ROW(atan(x));
  ROW(sinh(x));
  ROW(cosh(x));
  ROW(asinh(x));
  ROW(acosh(x));
  ROW(atanh(x));
  ROW(erfc(x));
  ROW(trunc(x));
  ROW(isnan(x));
  ROW(isinf(x));
  ROW(isfinite(x));
  ROW(softplus(x));
  ROW(log_sigmoid(x));
  ROW(elu(x));
  ROW(relu6(x));
  ROW(hardswish(x));
  ROW(hardsigmoid(x));
  ROW(mish(x));
  ROW(bernoulli(x));
  ROW(lerp(x, y, weight));
}

void reductions() {
  Table table("Reductions and losses");
  ROW(sum(x));
  ROW(mean(x));
  ROW(sum<0>(x));
  ROW(mean<0>(x));
  ROW(sum<0>(x, keepdim));
  ROW(max<0>(x));
  ROW(min<0>(x));
  ROW(argmax<0>(x));
  ROW(argmin<0>(x));
  ROW(prod<0>(x));
  ROW(var<0>(x));
  ROW(stddev<0>(x));
  ROW(norm<0>(x));
  ROW(logsumexp<0>(x));
  ROW(any<0>(x));
  ROW(all<0>(x));
  ROW(cumsum<0>(x));
  ROW(cumprod<0>(x));
  ROW(multinomial(x, 1));
  ROW(softmax<1>(x));
  ROW(log_softmax<1>(x));
  ROW(cross_entropy(logits, labels));
  ROW(cross_entropy<Reduction::sum>(logits, labels));
  ROW(cross_entropy<Reduction::none>(logits, labels));
  ROW(nll_loss(logits, labels));
}

void shapes() {
  Table table("Shapes and indexing");
  ROW(flatten<1>(batch));
  ROW(squeeze<0>(batch));
  ROW(unflatten<0>(x, {4, -1}));
  ROW(unsqueeze<0>(x));
  ROW(reshape<2>(batch, {-1, 4}));
  ROW(transpose(x));
  ROW(permute<2, 0, 1>(batch));
  ROW(expand(x, {4, -1, -1}));
  ROW(repeat(x, {4, 1, 1}));
  ROW(roll<0>(x, 1));
  ROW(flip<0>(x));
  ROW(pixel_shuffle(images, 2));
  ROW(pixel_unshuffle(images, 2));
  ROW(pad(x, {1, 1}));
  table.add("slice<0>(x, 1)", unary_cells<detail::Slice<Cpu, float, Contiguous<2>, 0>>());
  ROW(repeat_interleave<0>(x, 2));
  ROW(tril(x));
  ROW(triu(x));
  ROW(cat<0>(x, y));
  table.add("copy_slice_<0>(x, 1, y)",
            cells_of(detail::Inference<detail::CopySliceFor<Operand<2>, Operand<2>, 0>, Operand<2>, Operand<2>>{}));
  ROW(index_select<0>(x, index));
  ROW(gather<1>(x, indices));
  ROW(scatter<1>(x, indices, y));
  ROW(scatter_add<1>(x, indices, y));
  ROW(index_add<0>(x, index, y));
  ROW(masked_select(x, condition));
  ROW(one_hot(labels, 10));
  ROW(topk<1>(x, 5).indices);
  ROW(sort<1>(x).indices);
  ROW(argsort<1>(x));
  ROW(searchsorted(row, x));
  ROW(bincount(labels));
  ROW(bincount(labels, row));
  ROW(embedding(indices, weight));
}

void layers() {
  Table table("Products, norms and attention");
  ROW(matmul(x, y));
  ROW(matmul(batch, y));
  ROW(matmul(batch, batch));
  ROW(matmul(x, row));
  ROW(einsum<"bqd,bkd->bqk">(batch, batch));
  ROW(linear(x, weight, bias));
  ROW(linear(batch, weight, bias));
  ROW(layer_norm(tokens, gain, bias));
  ROW(add_layer_norm(tokens, tokens, gain, bias).normalized);
  ROW(rms_norm(tokens, gain));
  ROW(add_rms_norm(tokens, tokens, gain).normalized);
  ROW(scaled_dot_product_attention(heads, heads, heads));
  ROW(multi_head_attention(tokens, tokens, tokens, 8));
  ROW(multi_head_attention(tokens, 8));
  ROW(rotary_embedding(tokens, indices, 8));
  table.add(
      "update_cache_(cache, tokens, offsets)",
      cells_of(
          detail::Inference<detail::UpdateCache<Cpu, float, 3>, Operand<3>, Operand<3>, Operand<1, std::int64_t>>{}));
  ROW(linear_cross_entropy(x, weight, labels));
}

void vision() {
  Table table("Images and boxes");
  ROW(conv1d(signals, taps, bias));
  ROW(conv2d(images, filters, bias));
  ROW(conv3d(volumes, cubes, bias));
  ROW(conv_transpose1d(signals, taps, bias));
  ROW(conv_transpose2d(images, filters, bias));
  ROW(conv_transpose3d(volumes, cubes, bias));
  ROW(max_pool1d(signals));
  ROW(max_pool2d(images));
  ROW(max_pool3d(volumes));
  ROW(avg_pool1d(signals));
  ROW(avg_pool2d(images));
  ROW(avg_pool3d(volumes));
  ROW(adaptive_max_pool1d(signals, 2));
  ROW(adaptive_max_pool2d(images, 2));
  ROW(adaptive_max_pool3d(volumes, 2));
  ROW(adaptive_avg_pool1d(signals, 2));
  ROW(adaptive_avg_pool2d(images, 2));
  ROW(adaptive_avg_pool3d(volumes, 2));
  ROW(interpolate(images, {.size = 8}));
  ROW(grid_sample(images, grid));
  ROW(global_avg_pool(images));
  ROW(global_max_pool(images));
  ROW(batch_norm(images, gain, bias));
  ROW(batch_norm_add(images, images, gain, bias));
  ROW(group_norm(images, 2, gain, bias));
  ROW(instance_norm(images, gain, bias));
  ROW(drop_path(images, {}));
  ROW(mixup(images, labels, {}).images);
  ROW(roi_align(images, boxes));
  ROW(box_iou(boxes, boxes));
}

constexpr const char* introduction = R"(# Signatures

<!-- Printed by tests/docs/signatures.cpp. Edit that, and not this page. -->

A signature is a layout of the operands in which an op runs on each rank's shards as they are, and the layout of its result.
`S0,B→S0` says that `Split<0>` and `Broadcast` operands give `Split<0>`; `P` is `PartialSum`. Operands in other layouts are
[converted to one of them](ops.md#how-layouts-are-inferred), for each mesh axis on its own. These tables are printed from the
`constexpr` rules that the compiler uses.

- Every op also runs with all operands `B`, which gives `B`.
- "Axes" are those of the tensor operands in the call shown. Other numbers of axes follow the same pattern.
- † The op itself communicates in this layout: a few values a row or channel; for `cat`, `roll` and `flip` the parts that
  change rank; or [halos, or attention's keys](large-samples.md).
- Without its bias, an op has the same signatures less that operand.
)";

constexpr const char* other_ops = R"(
## Ops without a rule of their own

| Op | Follows |
|---|---|
| `+ - * /`, `< <= > >=` | `add`, `sub`, `mul`, `div`, `neg`; `lt`, `le`, `gt`, `ge` |
| `add_`, `sub_`, `mul_`, `div_`, `relu_`, `clamp_`, `lerp_` | The op without the underscore, where the first operand keeps its layout and nothing is sent |
| `copy_`, `fill_` | `add_` |
| `stack` | `unsqueeze`, then `cat` |
| `mse_loss`, `smooth_l1_loss` | `sub`, a function like `square`, then `mean` or `sum` |
| `fuse`, `prelu` | `pow`, for any number of operands |
| `l1_loss`, `kl_div`, `binary_cross_entropy_with_logits` | `fuse`, then `mean` or `sum` |
| `cross_entropy` with soft labels | `log_softmax`, `fuse`, then `sum` and `mean` |
| `normalize`, `cosine_similarity` | `norm`, `fuse`, and for the second `sum` |
| `split`, `chunk`, `unbind` | `slice` for each part, then for `unbind` `squeeze` |
| `meshgrid` | `expand`; vector k under `S0` gives a grid under `Sk` |
| `nonzero` | `masked_select` |
| `masked_fill_`, `scatter_`, `scatter_add_`, `index_add_` | The op without the underscore, as `add_` does |
| `index_put_` | `x` keeps any layout. The indices are `B`, and the values are split only along the axes of `x` that have no index |
| `nms`, `batched_nms` | Makes all operands `B`, and gives `B` |

`cross_entropy` first adds up logits that are `P`. `add_layer_norm` and `add_rms_norm` give their residual the SBP of their
input. `batch_norm_add` has its residual as the last operand. `roi_align` refuses features that are `S0`.
`searchsorted` has its values as the first operand. What `reshape`, `repeat`, `copy_slice_` and the selections
[send along a split axis](shapes.md#along-a-split-axis) depends on the sizes.
)";

}  // namespace tessera::test::docs_signatures

int main() {
  using namespace tessera::test::docs_signatures;
  std::fputs(introduction, stdout);
  elementwise();
  reductions();
  shapes();
  layers();
  vision();
  std::fputs(other_ops, stdout);
}
