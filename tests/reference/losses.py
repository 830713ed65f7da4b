"""Softmax and the losses."""

import torch
import torch.nn.functional as F
from writer import Writer, sample

LABELS = torch.tensor([2, 0, -100, 3, 3])
GRID = torch.tensor([[0, 2], [1, 1], [2, 2], [1, 0]])
WEIGHT = torch.tensor([0.5, 2, 1, 0.25])
EXTREME = torch.tensor([[1000, 1001, -torch.inf, 999], [-torch.inf, -torch.inf, -2000, -2001]])

with Writer(__file__) as out:
    for name in ["softmax", "log_softmax"]:
        function = getattr(torch, name)
        out.case(name, lambda x: function(x, 1), sample(2, 4, 3))
        out.case(name + "_last", lambda x: function(x, -1), sample(2, 4, 3))
        out.case(name + "_extreme", lambda x: function(x, 1), EXTREME)
        out.case(name + "_empty", lambda x: function(x, 1), sample(2, 0, 3))

    for reduction in ["mean", "sum", "none"]:

        def loss(**options):
            return lambda *operands: F.cross_entropy(*operands, reduction=reduction, **options)

        name = "cross_entropy_" + reduction
        out.case(name, loss(), sample(5, 4), LABELS)
        out.case(name + "_smooth", loss(label_smoothing=0.2), sample(5, 4), LABELS)
        out.case(name + "_weighted", loss(), sample(5, 4), LABELS, WEIGHT, constants=1)
        grid_loss = loss(ignore_index=1, label_smoothing=0.2)
        out.case(name + "_grid", grid_loss, sample(4, 3, 2), GRID, WEIGHT[:3], constants=1)
        out.case("mse_" + reduction, lambda x, y: F.mse_loss(x, y, reduction=reduction), sample(4, 3), sample(4, 3))
    out.case("cross_entropy_extreme", F.cross_entropy, EXTREME, torch.tensor([3, 2]))
