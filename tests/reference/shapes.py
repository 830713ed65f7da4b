"""Ops that only move elements."""

import torch
from writer import Writer, sample

SHAPE = (4, 3, 2)

with Writer(__file__) as out:
    out.case("flatten", torch.flatten, sample(*SHAPE))
    out.case("flatten_last", lambda x: x.flatten(-2, -1), sample(*SHAPE))
    out.case("flatten_empty", torch.flatten, sample(4, 0, 2))
    out.case("unflatten", lambda x: x.unflatten(1, (-1, 3)), sample(2, 6, 2))
    out.case("unflatten_last", lambda x: x.unflatten(-1, (2, 1, 3)), sample(2, 2, 6))
    out.case("unsqueeze", lambda x: x.unsqueeze(0), sample(*SHAPE))
    out.case("unsqueeze_last", lambda x: x.unsqueeze(-1), sample(*SHAPE))
    out.case("squeeze", lambda x: x.squeeze(-2), sample(4, 1, 2))
    out.case("transpose", lambda x: x.transpose(-2, -1), sample(*SHAPE))
    out.case("transpose_outer", lambda x: x.transpose(0, 2), sample(*SHAPE))
    out.case("to_format", torch.clone, sample(*SHAPE))

    out.case("slice", lambda x: x[1:6:2], sample(7, 2, 2))
    out.case("slice_tail", lambda x: x[-3:], sample(7, 2, 1))
    out.case("slice_past_ends", lambda x: x[-100:100:5], sample(7, 2, 1))
    out.case("slice_empty", lambda x: x[5:2], sample(7, 2, 1))
    out.case("slice_last", lambda x: x[..., :-1], sample(2, 2, 4))

    out.case("cat", lambda *x: torch.cat(x, 0), sample(3, 2, 2), sample(1, 2, 2))
    out.case("cat_last", lambda *x: torch.cat(x, -1), sample(3, 2, 2), sample(3, 2, 0), sample(3, 2, 1))
    out.case("cat_vector", lambda a, b: torch.cat([a, b, b, a, b], 0), sample(3, 2, 1), sample(2, 2, 1))
    out.case("stack", lambda *x: torch.stack(x, 0), sample(3, 2), sample(3, 2))
    out.case("stack_last", lambda *x: torch.stack(x, -1), sample(3, 2), sample(3, 2))
    out.case("stack_vector", lambda a, b: torch.stack([a, b, a], 0), sample(3, 2), sample(3, 2))

    def rearrange(x):
        return torch.cat([x, x]).transpose(-2, -1)[1:6:2].flatten()

    out.case("rearrange_integer", rearrange, torch.randint(-9, 10, SHAPE))
    out.case("rearrange_bool", rearrange, sample(*SHAPE) > 0)
