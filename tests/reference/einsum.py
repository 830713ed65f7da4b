"""einsum, and matmul of vectors and of batches that broadcast."""

import torch
from writer import Writer, sample

CASES = {
    "scores": ("bqd,bkd->bqk", (2, 3, 4), (2, 2, 4)),
    "scores_one_key": ("bqd,bkd->bqk", (2, 3, 4), (1, 2, 4)),
    "scores_one_query": ("bqd,bkd->bqk", (2, 1, 4), (2, 1, 4)),
    "scores_outer": ("bqd,bkd->bqk", (2, 3, 1), (2, 2, 1)),
    "scores_summed": ("bqd,bkd->bqk", (2, 3, 4), (2, 2, 1)),
    "scores_no_terms": ("bqd,bkd->bqk", (2, 3, 0), (2, 2, 0)),
    "shuffled": ("qbd,dkb->kbq", (3, 2, 4), (4, 2, 2)),
    "diagonal": ("iij,kjl->ki", (3, 3, 2), (4, 2, 2)),
    "trace": ("ii", (3, 3)),
    "implied": ("...ba", (2, 3, 4)),
    "three": ("bi,ij,bj->b", (4, 3), (3, 2), (4, 2)),
}
PRODUCTS = {
    "dot": [(4,), (4,)],
    "matrix_vector": [(2, 3, 4), (4,)],
    "vector_matrix": [(4,), (2, 4, 3)],
    "broadcast": [(2, 1, 3, 4), (3, 4, 2)],
    "broadcast_first": [(1, 1, 3, 4), (3, 4, 2)],
}

with Writer(__file__) as out:
    for name, (equation, *shapes) in CASES.items():
        out.case(name, lambda *x: torch.einsum(equation, *x), *(sample(*shape) for shape in shapes))
    for name, shapes in PRODUCTS.items():
        out.case(name, torch.matmul, *(sample(*shape) for shape in shapes))
