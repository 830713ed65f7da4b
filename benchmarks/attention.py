"""PyTorch's side of attention.cpp. For each line on standard input it takes a step, and prints the same three numbers."""

import argparse
import math
import resource
import sys
import time

import torch
from torch.nn.functional import scaled_dot_product_attention as attend


def numbers(shape, seed):
    return torch.arange(math.prod(shape), dtype=torch.float32).mul_(seed).sin_().reshape(shape)


def long_step(mask):
    operands = [numbers((2, 9, 2048, 64), seed).requires_grad_() for seed in [1, 1, 1]]
    dy = numbers((2, 9, 2048, 64), 4)

    def step():
        y = attend(*operands, mask)
        torch.autograd.grad(y, operands, dy)
        return y

    return step


def masked():
    return long_step(numbers((2, 1, 2048, 2048), 3) > -0.8)


def padded():
    """PyTorch takes either `is_causal` or a mask."""
    keys = torch.arange(2048)
    return long_step((keys <= keys[:, None]) & (keys < torch.tensor([2048, 1536]).view(2, 1, 1, 1)))


def windows():
    qkv, bias = numbers((512, 49, 288), 1).requires_grad_(), numbers((3, 49, 49), 2).requires_grad_()
    mask, dy = torch.where(numbers((64, 1, 49, 49), 3) > -0.8, 0, -math.inf), numbers((512, 49, 96), 4)

    def step():
        y = attend(*qkv.view(512, 49, 3, 3, 32).permute(2, 0, 3, 1, 4), (bias + mask).repeat(8, 1, 1, 1))
        y = y.transpose(1, 2).flatten(2)
        torch.autograd.grad(y, [qkv, bias], dy)
        return y

    return step


def decode():
    def by_heads(tokens, heads, seed):
        return numbers((1, tokens, heads, 64), seed).bfloat16().transpose(1, 2).contiguous()

    q, key, value = by_heads(1, 9, 1), by_heads(2048, 3, 1), by_heads(2048, 3, 1)
    caches = [(key.clone(), value.clone()) for _ in range(128)]
    return lambda: [attend(q, *cache, enable_gqa=True) for cache in caches][-1]


if __name__ == "__main__":
    cases = {case.__name__: case for case in [masked, padded, windows, decode]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    step = cases[arguments.case]()
    for _ in sys.stdin:
        start = time.perf_counter()
        mean_square = step().detach().float().square().mean().item()
        took = 1e3 * (time.perf_counter() - start)
        print(f"{took:.3f} {mean_square:.6f} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}", flush=True)
