"""PyTorch's times for the rows of everyday.cpp. Prints "case<TAB>median milliseconds".

Where PyTorch gives a view and Tessera a copy, the row makes the view contiguous, as its next reader would have to.
"""

import argparse
import importlib.util
from unittest import mock

import torch
import torch_compile
from operators import median_milliseconds
from torch.nn import functional
from torchvision import ops
from torchvision.transforms import v2

floats = torch.rand


def integers(bound, *shape):
    return torch.randint(bound, shape)


def row(name, op, *operands):
    """Times `op(*operands)`."""
    if arguments.only in name:
        print(f"{name}\t{median_milliseconds(lambda: op(*operands), arguments.rounds, on_gpu=False):.4f}", flush=True)


def both_ways(name, op, x, *others):
    """Times `op(x, *others)` and the gradient of `x`."""
    if arguments.only in name:
        dy = torch.full_like(op(x, *others), 0.5)
        leaf = x.detach().requires_grad_()
        row(name, lambda: torch.autograd.grad(op(leaf, *others), leaf, dy))


def shapes():
    feature_map, heads, matrix = floats(8, 56, 56, 96), floats(8, 12, 256, 64), floats(1024, 1024)
    row("`permute` of heads, [8, 12, 256, 64]", lambda x: x.permute(0, 2, 1, 3).contiguous(), heads)
    row("`permute` of a matrix, [1024, 1024]", lambda x: x.permute(1, 0).contiguous(), matrix)
    row("`roll`, [8, 56, 56, 96]", lambda x: x.roll((-3, -3), (1, 2)), feature_map)
    row("`flip` of columns, [1024, 1024]", lambda x: x.flip(1), matrix)
    both_ways("`expand` and backward, [197, 768] to 8", lambda x: x.expand(8, -1, -1).contiguous(), floats(197, 768))
    row("`repeat`, [1024, 1024] 2 x 2 times", lambda x: x.repeat(2, 2), matrix)
    row("`repeat_interleave` of heads, [8, 12, 256, 64]", lambda x: x.repeat_interleave(2, 1), heads)
    row("`chunk`, [8, 56, 56, 96] in 3", lambda x: [part.contiguous() for part in x.chunk(3, 3)], feature_map)
    row("`tril`, [1024, 1024]", torch.tril, matrix)
    row("`meshgrid`, 1024 x 1024", lambda x: [grid.contiguous() for grid in torch.meshgrid(x, x, indexing="ij")], floats(1024))
    row("`pixel_shuffle`, [8, 64, 64, 64]", lambda x: functional.pixel_shuffle(x, 2), floats(8, 64, 64, 64))


def indexing():
    matrix, mask = floats(1024, 1024), floats(1024, 1024) > 0.5
    index, corners = integers(1024, 1024, 1024), floats(4000, 2)
    row("`masked_fill`, [1024, 1024]", lambda x, m: x.masked_fill(m, -1), matrix, mask)
    row("`where` of two numbers, [1024, 1024]", lambda m: torch.where(m, 0.0, -1.0), mask)
    row("`copy_slice_`, half of [1024, 1024]", lambda x, y: x[:, 256:768].copy_(y), matrix.clone(), floats(1024, 512))
    row("`one_hot`, 1024 of 1000 classes", lambda x: functional.one_hot(x, 1000), integers(1000, 1024))
    row("`masked_select`, half of [1024, 1024]", torch.masked_select, matrix, mask)
    row("`nonzero`, half of [1024, 1024]", torch.nonzero, mask)
    row("`scatter`, [1024, 1024]", lambda x, i: x.scatter(1, i, x), matrix, index)
    row("`scatter_add` along rows, [1024, 1024]", lambda x, i: x.scatter_add(1, i, x), matrix, index)
    row("`scatter_add` along columns, [1024, 1024]", lambda x, i: x.scatter_add(0, i, x), matrix, index)
    row("`index_add`, 1024 rows of 1024", lambda x, i: x.index_add(0, i, x), matrix, integers(1024, 1024))
    row("`index_put_`, 2^18 elements of [1024, 1024]", lambda x, i, j, y: x.index_put_((i, j), y), matrix.clone(), integers(1024, 1 << 18), integers(1024, 1 << 18),
        floats(1 << 18))
    row("`sort`, 1024 rows of 1024", torch.sort, matrix)
    row("`sort`, 2^14 rows of 64", torch.sort, floats(1 << 14, 64))
    row("`argsort`, one row of 2^20", torch.argsort, floats(1 << 20))
    row("`topk`, 50 of 50,257 in 8 rows", lambda x: x.topk(50), floats(8, 50257))
    row("`topk`, 5 of 1024 in 1024 rows", lambda x: x.topk(5), matrix)
    row("`topk`, 2 of 8 in 2^14 rows", lambda x: x.topk(2), floats(1 << 14, 8))
    row("`searchsorted`, 2^18 values in 1024", torch.searchsorted, floats(1024).sort().values, floats(1 << 18))
    row("`bincount`, 2^20 values in 1000 bins", torch.bincount, integers(1000, 1 << 20))
    row("`batched_nms`, 4000 boxes of 80 classes", lambda *operands: ops.batched_nms(*operands, 0.5), torch.cat([corners, corners + 0.2], 1), floats(4000),
        integers(80, 4000))


def maths():
    matrix = floats(1024, 1024)
    other = floats(1024, 1024) + 0.125
    near_one = floats(1024, 1024) / 8 + 0.9375
    row("`exp2`, [1024, 1024]", torch.exp2, matrix)
    row("`expm1`, [1024, 1024]", torch.expm1, matrix)
    row("`log2`, [1024, 1024]", torch.log2, matrix)
    row("`log10`, [1024, 1024]", torch.log10, matrix)
    row("`tan`, [1024, 1024]", torch.tan, matrix)
    row("`asin`, [1024, 1024]", torch.asin, matrix)
    row("`acos`, [1024, 1024]", torch.acos, matrix)
    row("`atan`, [1024, 1024]", torch.atan, matrix)
    row("`sinh`, [1024, 1024]", torch.sinh, matrix)
    row("`cosh`, [1024, 1024]", torch.cosh, matrix)
    row("`asinh`, [1024, 1024]", torch.asinh, matrix)
    row("`atanh`, [1024, 1024]", torch.atanh, matrix)
    row("`erfc`, [1024, 1024]", torch.erfc, matrix)
    row("`trunc`, [1024, 1024]", torch.trunc, matrix)
    row("`isnan`, [1024, 1024]", torch.isnan, matrix)
    row("`isfinite`, [1024, 1024]", torch.isfinite, matrix)
    row("`acosh`, [1024, 1024]", torch.acosh, matrix + 1)
    row("`atan2`, [1024, 1024]", torch.atan2, matrix, other)
    row("`logaddexp`, [1024, 1024]", torch.logaddexp, matrix, other)
    row("`remainder`, [1024, 1024]", torch.remainder, matrix, other)
    row("`floor_divide`, [1024, 1024]", torch.floor_divide, matrix, other)
    row("`lerp`, [1024, 1024]", lambda x, y: x.lerp(y, 0.25), matrix, other)
    row("`cumsum` of rows, [1024, 1024]", lambda x: x.cumsum(1), matrix)
    row("`cumsum` of columns, [1024, 1024]", lambda x: x.cumsum(0), matrix)
    both_ways("`cumprod` and backward, [1024, 1024]", lambda x: x.cumprod(1), near_one)
    row("`prod`, [1024, 1024]", lambda x: x.prod(1), near_one)
    row("`any`, [1024, 1024]", lambda x: x.any(1), matrix > 2)
    row("`var` of rows, [1024, 1024]", lambda x: x.var(1), matrix)
    both_ways("`stddev` of columns and backward, [1024, 1024]", lambda x: x.std(0), matrix)
    row("`norm`, [1024, 1024]", lambda x: x.norm(dim=1), matrix)
    both_ways("`normalize` and backward, [1024, 1024]", functional.normalize, matrix)
    row("`logsumexp`, [1024, 1024]", lambda x: x.logsumexp(1), matrix)


def products():
    matrix = floats(1024, 1024)
    heads = floats(8, 12, 128, 64)
    both_ways("`einsum` of scores and backward, [8, 12, 128, 64]",
              lambda x, y: torch.einsum("bhqd,bhkd->bhqk", x, y), heads, heads)
    row("`einsum` with heads inside, [8, 12, 128, 64]",
        lambda x, y: torch.einsum("bqhd,bkhd->bhqk", x, y), floats(8, 128, 12, 64), floats(8, 128, 12, 64))
    row("`matmul` of a broadcast batch, [8, 12, 128, 64]", lambda x, y: x @ y, heads, floats(12, 64, 128))
    row("`matmul` by a vector, [1024, 1024]", lambda x, y: x @ y, matrix, floats(1024))
    row("`matmul` of a vector, [1024, 1024]", lambda x, y: x @ y, floats(1024), matrix)


def creation():
    matrix = floats(1024, 1024)
    row("`rand_like`, [1024, 1024]", torch.rand_like, matrix)
    row("`randn_like`, [1024, 1024]", torch.randn_like, matrix)
    row("`zeros_like`, [1024, 1024]", torch.zeros_like, matrix)
    row("`bernoulli`, [1024, 1024]", torch.bernoulli, matrix)
    row("`randint`, [1024, 1024]", lambda: torch.randint(1000, (1024, 1024)))
    row("`randperm`, a million", lambda: torch.randperm(1000000))
    row("`linspace`, a million", lambda: torch.linspace(0, 1, 1000000))
    row("`eye`, [1024, 1024]", lambda: torch.eye(1024))
    row("`multinomial`, 1 of [8, 50257]", lambda x: x.multinomial(1), floats(8, 50257))
    row("`multinomial`, 16 of [1024, 1024]", lambda x: x.multinomial(16), matrix)


def activations_and_losses():
    matrix = floats(1024, 1024)
    logits = floats(1024, 1024) * 16 - 8
    both_ways("`softplus` and backward, [1024, 1024]", functional.softplus, logits)
    both_ways("`log_sigmoid` and backward, [1024, 1024]", functional.logsigmoid, logits)
    both_ways("`elu` and backward, [1024, 1024]", functional.elu, logits)
    both_ways("`relu6` and backward, [1024, 1024]", functional.relu6, logits)
    both_ways("`hardswish` and backward, [1024, 1024]", functional.hardswish, logits)
    both_ways("`hardsigmoid` and backward, [1024, 1024]", functional.hardsigmoid, logits)
    both_ways("`mish` and backward, [1024, 1024]", functional.mish, logits)
    both_ways("`prelu` and backward, [8, 64, 56, 56]", functional.prelu, floats(8, 64, 56, 56) - 0.5, floats(64))
    both_ways("Binary cross-entropy and backward, [1024, 1024]",
              functional.binary_cross_entropy_with_logits, logits, matrix)
    both_ways("Soft `cross_entropy` and backward, [1024, 1024]", functional.cross_entropy, logits, matrix)
    both_ways("`nll_loss` and backward, [1024, 1024]", functional.nll_loss, logits, integers(1024, 1024))
    both_ways("`kl_div` and backward, [1024, 1024]",
              lambda x, y: functional.kl_div(x, y, reduction="batchmean"), logits, matrix)
    both_ways("`l1_loss` and backward, [1024, 1024]", functional.l1_loss, logits, matrix)
    both_ways("`cosine_similarity` and backward, [1024, 1024]", functional.cosine_similarity, logits, matrix)


def fused():
    chain = torch_compile.compiled(lambda x, gate, shift: torch.tanh(x * torch.sigmoid(gate) + shift) * x - gate)
    row("`fuse` of 6 ops beside `torch.compile`, [1024, 1024]", chain, *(floats(1024, 1024) for _ in range(3)))
    leaves, dy = [floats(1024, 1024).requires_grad_() for _ in range(3)], torch.full((1024, 1024), 0.5)
    row("The same `fuse` and all three gradients", lambda: torch.autograd.grad(chain(*leaves), leaves, dy))


def images(memory_format, suffix):
    maps, small, photos = (floats(shape).contiguous(memory_format=memory_format)
                           for shape in [(8, 128, 64, 64), (8, 64, 32, 32), (8, 3, 128, 128)])
    weight, bias = floats(128).requires_grad_(), floats(128).requires_grad_()

    def with_gradients(op, size, function, x, *learned):
        if arguments.only in (name := f"{op} and backward, {size}{suffix}"):
            leaf = x.detach().requires_grad_()
            dy = torch.full_like(function(leaf), 0.5)
            row(name, lambda: torch.autograd.grad(function(leaf), [leaf, *learned], dy))

    with_gradients("`group_norm`", "[8, 128, 64, 64]", lambda x: functional.group_norm(x, 32, weight, bias), maps, weight, bias)
    # The faster way to it depends on the format.
    with_gradients("`instance_norm`", "[8, 128, 64, 64]", lambda x: functional.instance_norm(x, weight=weight, bias=bias)
                   if suffix else functional.group_norm(x, 128, weight, bias), maps, weight, bias)
    with_gradients("`adaptive_avg_pool2d`", "[8, 128, 64, 64] to 7", lambda x: functional.adaptive_avg_pool2d(x, 7), maps)
    with_gradients("`adaptive_max_pool2d`", "[8, 128, 64, 64] to 7", lambda x: functional.adaptive_max_pool2d(x, 7), maps)
    with_gradients("Bicubic `interpolate`", "[8, 64, 32, 32] to 64", lambda x: functional.interpolate(x, scale_factor=2, mode="bicubic"), small)
    with_gradients("Circular `pad`", "[8, 64, 32, 32]", lambda x: functional.pad(x, (1, 1, 1, 1), "circular"), small)
    for x in small, photos:
        grid = (floats(8, *x.shape[2:], 2) * 2 - 1).requires_grad_()
        with_gradients("`grid_sample`", list(x.shape), lambda each: functional.grid_sample(each, grid, align_corners=False), x, grid)


def training():
    both_ways("`drop_path` and backward, [8, 3136, 96]", lambda x: x * torch.empty(8, 1, 1).bernoulli_(0.9).div_(0.9), floats(8, 3136, 96))
    row("`mixup`, [32, 3, 224, 224]", v2.MixUp(num_classes=1000), floats(32, 3, 224, 224), integers(1000, 32))
    weight = torch.nn.Parameter(floats(2048, 512))
    weight.grad = torch.randn_like(weight)
    row("`RmsProp` step, [2048, 512]", torch.optim.RMSprop([weight], foreach=True).step)
    if importlib.util.find_spec("timm"):
        row("`Lamb` step, [2048, 512]", importlib.import_module("timm.optim").Lamb([weight], max_grad_norm=None).step)
    if hasattr(torch.optim, "Muon") and arguments.only in (name := "`Muon` step, [2048, 512]"):
        # Its 16-bit products are slow on a processor without instructions for them, so the faster of two ways counts.
        step, times = torch.optim.Muon([weight]).step, []
        for narrow in [torch.Tensor.clone] + [torch.Tensor.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported():
            with mock.patch.object(torch.Tensor, "bfloat16", narrow):
                times.append(median_milliseconds(step, arguments.rounds, on_gpu=False))
        print(f"{name}\t{min(times):.4f}", flush=True)
    row("`Ema` update, [2048, 512]", lambda mean, now: mean.lerp_(now, 1e-4), floats(2048, 512), weight.detach())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each case")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    images(torch.contiguous_format, "")
    images(torch.channels_last, ", channels-last")
    training()
    shapes()
    indexing()
    maths()
    products()
    creation()
    activations_and_losses()
    fused()
