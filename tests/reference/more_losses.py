"""Losses on probabilities and log-probabilities."""

import torch
import torch.nn.functional as F
from writer import Writer, sample

LABELS = torch.tensor([2, 0, -100, 1])
WEIGHT = torch.tensor([0.5, 2, 0.25])


def chances(*shape):
    return sample(*shape, low=0, high=1)


with Writer(__file__) as out:
    bce = F.binary_cross_entropy_with_logits
    out.case("bce", bce, sample(4, 3), chances(4, 3))
    out.case("bce_far", bce, torch.tensor([[0.0, 800, -800], [0, 800, -800]]), torch.tensor([[1.0] * 3, [0.0] * 3]))
    out.case("bce_weighted", bce, sample(4, 3), chances(4, 3), WEIGHT, constants=1)
    out.case("bce_positive", lambda x, y, p: bce(x, y, pos_weight=p), sample(4, 3), chances(4, 3), WEIGHT, constants=1)
    both = sample(4, 3), chances(4, 3), WEIGHT, WEIGHT.flip(0)
    out.case("bce_both", lambda x, y, w, p: bce(x, y, w, pos_weight=p, reduction="none"), *both, constants=2)
    out.case("l1", F.l1_loss, sample(4, 3), sample(4, 3) + 2**-7)

    out.case("kl", lambda x, y: F.kl_div(x, y, reduction="batchmean"), sample(4, 3), chances(4, 3) + 0.125)
    zeros = chances(4, 3).round() / 2
    out.case("kl_zeros", lambda x, y: F.kl_div(x, y, reduction="batchmean"), sample(4, 3), zeros, constants=1)
    out.case("kl_log", lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True), sample(4, 3), sample(4, 3))

    out.case("nll", F.nll_loss, sample(4, 3), LABELS)
    out.case("nll_weighted", F.nll_loss, sample(4, 3), LABELS, WEIGHT, constants=1)
    grid = torch.tensor([[0, 2], [1, 1], [2, 2], [1, 0]])
    out.case("nll_grid", lambda x, y: F.nll_loss(x, y, ignore_index=1, reduction="none"), sample(4, 3, 2), grid)

    out.case("soft", F.cross_entropy, sample(4, 3), chances(4, 3))
    out.case("soft_smooth", lambda x, y: F.cross_entropy(x, y, label_smoothing=0.2), sample(4, 3), chances(4, 3))
    maps = sample(4, 3, 2), chances(4, 3, 2), WEIGHT
    out.case("soft_grid", lambda x, y, w: F.cross_entropy(x, y, w, label_smoothing=0.2), *maps, constants=1)
