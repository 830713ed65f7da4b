"""Ops that write by index, select by value, sort and count."""

import torch
from torchvision import ops
from writer import Writer, sample

SHAPE = (2, 4, 3)


def distinct(*shape, count):
    """Indices along axis 1 that name no place twice, where PyTorch leaves the winner open."""
    return sample(*shape).argsort(1)[:, :count]


with Writer(__file__) as out:
    out.case("scatter", lambda x, source, index: x.scatter(1, index, source), sample(*SHAPE), sample(2, 3, 3), distinct(*SHAPE, count=3))
    out.case("scatter_number", lambda x, index: x.scatter(1, index, 7), sample(*SHAPE), distinct(*SHAPE, count=2))
    out.case("scatter_add", lambda x, source, index: x.scatter_add(1, index, source[:, :5]), sample(*SHAPE), sample(2, 6, 3),
             torch.randint(4, (2, 5, 3)))
    out.case("index_add", lambda x, source, index: x.index_add(1, index, source), sample(1, 3, 18), sample(1, 4, 18), torch.randint(3, (4,)))
    out.case("index_put", lambda x, values, i, j: x.index_put((i, j), values), sample(*SHAPE), sample(3), torch.tensor([1, 0, -1]),
             torch.tensor([-4, 2, 3]))
    out.case("index_put_add", lambda x, values, i, j: x.index_put((i, j), values, accumulate=True), sample(*SHAPE), sample(4, 3),
             torch.tensor([1, 0, -1, 0]), torch.tensor([3, 2, 3, 0]))
    out.case("masked_select", torch.masked_select, sample(4, 3, 2), sample(3, 1) > 0)
    out.case("nonzero", torch.nonzero, sample(4, 3, 2).relu())
    out.case("repeat_by_counts", lambda x, counts: x.repeat_interleave(counts, 1), sample(*SHAPE), torch.tensor([2, 0, 1, 3]))

    out.case("sort", lambda x: x.sort(1).values, sample(*SHAPE))
    out.case("argsort", lambda x: x.argsort(dim=1, descending=True, stable=True), sample(2, 7, 3).round())
    steps = torch.tensor([-1.0, 0, 0, 1, 1.5])
    out.case("searchsorted", torch.searchsorted, steps, sample(*SHAPE).round())
    out.case("searchsorted_rows", lambda rows, x: torch.searchsorted(rows, x, right=True), sample(2, 4, 5).round().sort().values,
             sample(*SHAPE).round())
    out.case("bincount", torch.bincount, torch.randint(5, (9,)))
    out.case("bincount_weights", lambda weights, x: torch.bincount(x, weights.detach(), minlength=7), sample(9), torch.randint(5, (9,)))
    corners = torch.randint(0, 8, (40, 2)) / 2
    out.case("batched_nms", lambda *operands: ops.batched_nms(*operands, 0.3), torch.cat([corners, corners + 3], 1), sample(40),
             torch.randint(3, (40,)))
