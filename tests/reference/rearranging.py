"""Ops that reorder, repeat, cut and mask elements."""

import torch
from torch.nn import functional
from writer import Writer, sample

SHAPE = (4, 3, 2)


def written(x, start, source):
    x = x.clone()
    x[start:start + len(source)] = source
    return x


with Writer(__file__) as out:
    out.case("permute", lambda x: x.permute(2, 0, 1), sample(*SHAPE))
    out.case("permute_inner", lambda x: x.permute(0, 2, 1), sample(*SHAPE))
    out.case("reshape", lambda x: x.reshape(3, -1), sample(*SHAPE))
    out.case("roll", lambda x: x.roll((-1, 5), (0, 1)), sample(*SHAPE))
    out.case("flip", lambda x: x.flip(0, 2), sample(*SHAPE))
    out.case("slice_back", lambda x: x[[5, 3, 1]], sample(7, 2, 1))
    out.case("expand", lambda x: x.expand(2, -1, 3), sample(4, 1))
    out.case("meshgrid", lambda a, b: torch.cat(torch.meshgrid(a, b, indexing="ij")), sample(3), sample(2))
    out.case("repeat", lambda x: x.repeat(2, 3, 2), sample(3, 2))
    out.case("repeat_all", lambda x: x.repeat(2, 2, 2, 2), sample(1, 2, 3, 1))
    out.case("repeat_interleave", lambda x: x.repeat_interleave(2, 0), sample(*SHAPE))
    out.case("split", lambda x: torch.cat(x.split([1, 0, 4, 2])[::-2]), sample(7, 2, 1))
    out.case("split_size", lambda x: torch.cat(x.split(3)[::-1]), sample(7, 2, 1))
    out.case("chunk", lambda x: torch.cat(x.chunk(4)[::-1]), sample(6, 2, 1))
    out.case("unbind", lambda x: torch.cat(x.unbind(1)[::-1]), sample(*SHAPE))
    out.case("tril", lambda x: x.tril(-1), sample(2, 4, 3))
    out.case("triu", lambda x: x.triu(1), sample(2, 3, 4))
    out.case("pixel_shuffle", lambda x: functional.pixel_shuffle(x, 2), sample(8, 3, 2))
    out.case("pixel_unshuffle", lambda x: functional.pixel_unshuffle(x, 2), sample(2, 6, 4))
    out.case("copy_slice", lambda x, source: written(x, 1, source), sample(5, 2, 2), sample(3, 2, 2))
    out.case("masked_fill", lambda x, mask: x.masked_fill(mask, -3), sample(*SHAPE), sample(3, 2) > 0)
    out.case("where_numbers", lambda mask: torch.where(mask, 0.5, -3), sample(3, 2) > 0)
    out.case("one_hot", lambda labels: functional.one_hot(labels, 4), torch.randint(0, 4, (3, 2)))
