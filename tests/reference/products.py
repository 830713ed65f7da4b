"""matmul and linear."""

import torch
import torch.nn.functional as F
from writer import Writer, sample

with Writer(__file__) as out:
    out.case("matmul", torch.matmul, sample(4, 3), sample(3, 2))
    out.case("linear", F.linear, sample(3, 2, 4), sample(3, 4), sample(3))
    out.case("linear_no_bias", F.linear, sample(4), sample(3, 4))
