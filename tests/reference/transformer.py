"""The ops of a transformer."""

import torch
import torch.nn.functional as F
from writer import Writer, sample


def merged(heads, **options):
    def attend(*operands):
        parted = [x.unflatten(2, (heads, -1)).transpose(1, 2) for x in operands]
        return F.scaled_dot_product_attention(*parted, **options).transpose(1, 2).flatten(2)

    return attend


with Writer(__file__) as out:
    wide = torch.tensor([-1000.0, -20, -6, -3, 0, 3, 6, 20, 1000]).reshape(1, 3, 3)
    for name, function in {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}.items():
        out.case(name, function, torch.cat([sample(3, 3, 3), wide]))

    out.case("layer_norm", lambda x, w, b: F.layer_norm(x, [5], w, b), sample(2, 3, 5), sample(5), sample(5))
    out.case("layer_norm_plain", lambda x, w: F.layer_norm(x, [5], w, eps=0.5), sample(2, 3, 5), sample(5))
    out.case("rms_norm", lambda x, w: F.rms_norm(x, [5], w, eps=1e-5), sample(2, 3, 5), sample(5))

    out.case("embedding", F.embedding, torch.tensor([[4, 0, 4], [2, 4, 1]]), sample(5, 3))
    out.case("matmul_batched", torch.matmul, sample(2, 3, 4, 3), sample(2, 3, 3, 2))
    out.case("matmul_shared", torch.matmul, sample(2, 4, 3), sample(3, 2))

    out.case("attention", merged(3, is_causal=True), *(sample(2, 4, 6) for _ in range(3)))
    for name, queries, options in [("cross", 2, {"scale": 0.5}), ("short", 2, {"is_causal": True}), ("long", 5, {"is_causal": True})]:
        operands = sample(2, 3, queries, 2), sample(2, 3, 3, 2), sample(2, 3, 3, 2)
        out.case(f"attention_{name}", lambda *x: F.scaled_dot_product_attention(*x, **options), *operands)
