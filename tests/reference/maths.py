"""Elementary functions, activations, remainders, and the reductions and scans beyond sums."""

import torch
import torch.nn.functional as F
from writer import Writer, sample

SHAPE = (4, 3)
KINKS = torch.tensor([[-800, -6, -3], [0, 3, 6], [30, 800, -0.5]])
SPECIAL = torch.tensor([[-torch.inf, 0, torch.nan], [torch.inf, 1, -2]])
ZEROS = torch.tensor([[2, 0, 3], [0, 0, -1.5], [0.5, 4, 2], [1.5, -2, 0]])

with Writer(__file__) as out:
    for name in "exp2 expm1 atan sinh cosh asinh erfc trunc".split():
        out.case(name, getattr(torch, name), sample(*SHAPE))
    for name in "tan asin acos atanh".split():
        out.case(name, getattr(torch, name), sample(*SHAPE, low=-0.875, high=0.875))
    for name in "log2 log10 acosh".split():
        out.case(name, getattr(torch, name), sample(*SHAPE, low=1.25, high=5.25))
    for name in "atan2 logaddexp".split():
        out.case(name, getattr(torch, name), sample(*SHAPE), sample(3))

    activations = {name: getattr(F, name) for name in "elu relu6 hardswish hardsigmoid mish".split()}
    activations["softplus"] = lambda x: F.softplus(x, threshold=40)
    activations["log_sigmoid"] = F.logsigmoid
    for name, function in activations.items():
        out.case(name, function, sample(*SHAPE, low=-8, high=8))
        out.case(name + "_kinks", function, KINKS)
    out.case("softplus_beta", lambda x: F.softplus(x, 2.5), sample(*SHAPE))
    out.case("elu_alpha", lambda x: F.elu(x, 0.5), sample(*SHAPE))
    out.case("prelu", F.prelu, sample(4, 3, 2), sample(3))
    out.case("prelu_shared", F.prelu, sample(4, 3, 2), sample(1))

    for name in "remainder fmod floor_divide".split():
        function = getattr(torch, name)
        divisors = torch.tensor([0.75, -0.5, 1.25])
        out.case(name, function, sample(*SHAPE), divisors, constants=2 * (name == "floor_divide"))
        out.case(name + "_integer", function, torch.randint(-9, 10, SHAPE), torch.tensor([3, -4, -1]))
    out.case("remainder_number", lambda x: x % -0.75, sample(*SHAPE))
    out.case("lerp", torch.lerp, sample(*SHAPE), sample(*SHAPE), sample(3))
    out.case("lerp_number", lambda a, b: torch.lerp(a, b, 0.75), sample(*SHAPE), sample(*SHAPE))
    for name in "isnan isinf isfinite".split():
        out.case(name, getattr(torch, name), SPECIAL)

    for name in "cumsum cumprod prod".split():
        out.case(name, lambda x: getattr(torch, name)(x, 0), sample(*SHAPE))
        out.case(name + "_zeros", lambda x: getattr(torch, name)(x, 0), ZEROS)
        out.case(name + "_integer", lambda x: getattr(torch, name)(x, 0), torch.randint(-3, 9, SHAPE))
    out.case("cumprod_long", lambda x: x.cumprod(1), (64 * sample(2, 70, low=0.75, high=1.25)).round() / 64)
    for name in "any all".split():
        out.case(name, lambda x: getattr(torch, name)(x, 0), torch.tensor([[0, 0, 2], [0, torch.nan, 1], [0, 0, -1]]))
    out.case("logsumexp", lambda x: x.logsumexp(0), sample(*SHAPE))
    out.case("logsumexp_far", lambda x: x.logsumexp(0), torch.tensor([[1000, -2000], [1001, -torch.inf]]))
    infinite = torch.tensor([[-torch.inf, torch.inf], [-torch.inf, 1]])
    out.case("logsumexp_infinite", lambda x: x.logsumexp(0), infinite, constants=1)
    out.case("var", lambda x: x.var(0), sample(*SHAPE))
    out.case("var_biased", lambda x: x.var(0, correction=0), sample(*SHAPE))
    out.case("stddev", lambda x: x.std((0, 2), keepdim=True), sample(4, 3, 2))
    out.case("stddev_constant", lambda x: x.std((0, 2), keepdim=True), torch.ones(2, 1, 2))
    for p in [2, 1, 0.5, 3, -1, 0, torch.inf, -torch.inf]:
        out.case(f"norm_{p}", lambda x: torch.linalg.vector_norm(x, p, 0, keepdim=True), sample(*SHAPE), constants=p == 0)
    for p in [2, 1, torch.inf]:
        ties = torch.tensor([[0.0, 2], [0, -2], [0, 1]])
        out.case(f"norm_ties_{p}", lambda x: torch.linalg.vector_norm(x, p, 0, keepdim=True), ties)
    out.case("normalize", lambda x: F.normalize(x, dim=0), sample(*SHAPE))
    out.case("normalize_small", lambda x: F.normalize(x, 1, 0, eps=4), sample(*SHAPE))
    out.case("cosine_similarity", lambda a, b: F.cosine_similarity(a, b, 0), sample(*SHAPE), sample(4, 1))
