"""Sums, means, extrema and global pooling."""

import torch
from writer import Writer, sample

SHAPE = (4, 3, 2)

with Writer(__file__) as out:
    for name, function in [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax), ("min", torch.amin)]:
        out.case(name, function, sample(*SHAPE))
        out.case(name + "_last", lambda x: function(x, -1), sample(*SHAPE))
        out.case(name + "_kept", lambda x: function(x, (0, 2), keepdim=True), sample(*SHAPE))
        out.case(name + "_no_rows", lambda x: function(x, -1), sample(0, 3, 2))
    out.case("sum_of_nothing", lambda x: x.sum(-1), sample(4, 3, 0))
    out.case("mean_of_nothing", lambda x: x.mean(-1), sample(4, 3, 0))
    out.case("sum_integer", torch.sum, torch.randint(100, 256, SHAPE))
    out.case("sum_bool", torch.sum, sample(*SHAPE) > 0)

    ties = torch.randint(-1, 2, SHAPE)
    out.case("max_ties", torch.amax, ties.double())
    out.case("min_ties", torch.amin, ties.double())
    out.case("max_integer", torch.amax, ties - 5)
    out.case("min_bool", lambda x: x.amin(-1), ties > -1)
    for name, function in [("argmax", torch.argmax), ("argmin", torch.argmin)]:
        out.case(name, function, (sample(*SHAPE) * 1.3).round())
        out.case(name + "_last", lambda x: function(x, -1), ties.double())
        out.case(name + "_kept", lambda x: function(x, 0, keepdim=True), ties.double())

    with_nan = sample(*SHAPE)
    with_nan[2, 1, 0] = with_nan[3, 0, 1] = torch.nan
    out.case("argmax_nan", torch.argmax, with_nan)
    out.case("argmin_nan", torch.argmin, with_nan)

    out.case("global_avg_pool", lambda x: x.mean((2, 3)), sample(2, 3, 4, 2))
    out.case("global_max_pool", lambda x: x.amax((2, 3)), sample(2, 3, 4, 2))
