"""Functions of one tensor, element by element."""

import torch
import torch.nn.functional as F
from writer import Writer, sample

SHAPE = (4, 3, 2)
EDGES = torch.tensor([-torch.inf, -800, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 800, torch.inf, torch.nan]).reshape(2, 3, 2)

with Writer(__file__) as out:
    for name in "neg abs sign square reciprocal exp sin cos erf floor ceil round relu sigmoid tanh".split():
        out.case(name, getattr(torch, name), sample(*SHAPE))
    for name in "sqrt rsqrt log log1p".split():
        out.case(name, getattr(torch, name), sample(*SHAPE, low=0, high=4))
    out.case("leaky_relu", F.leaky_relu, sample(*SHAPE))
    out.case("leaky_relu_steep", lambda x: F.leaky_relu(x, 0.25), sample(*SHAPE))
    out.case("clamp", lambda x: x.clamp(-0.5, 1), sample(*SHAPE))
    out.case("clamp_min", lambda x: x.clamp(min=-0.5), sample(*SHAPE))
    out.case("clamp_max", lambda x: x.clamp(max=1), sample(*SHAPE))
    out.case("cast_float", lambda x: x.float(), sample(*SHAPE))
    out.case("cast_integer", lambda x: x.int(), sample(*SHAPE))
    out.case("cast_bool", lambda x: x.bool(), sample(*SHAPE).round() / 4)

    for name in "abs round relu sigmoid tanh".split():
        out.case(name + "_edges", getattr(torch, name), EDGES)
    out.case("clamp_edges", lambda x: x.clamp(-0.5, 1), EDGES)

    for name in "neg abs sign square relu".split():
        out.case(name + "_integer", getattr(torch, name), torch.randint(-4, 5, SHAPE))
    out.case("clamp_integer", lambda x: x.clamp(-1, 2), torch.randint(-4, 5, SHAPE))
