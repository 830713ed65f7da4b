"""PyTorch's times for the rows of everyday.cpp. Prints "case<TAB>median milliseconds".

Where PyTorch gives a view and Tessera a copy, the row makes the view contiguous, as its next reader would have to.
"""

import argparse

import torch
from operators import median_milliseconds
from torch.nn import functional
from torchvision import ops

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each case")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    shapes()
    indexing()
