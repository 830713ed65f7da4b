"""Masked attention, rotary embeddings as `transformers` has them, and the loss over a vocabulary."""

import torch
import torch.nn.functional as F
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.gptj.modeling_gptj import rotate_every_two
from transformers.models.llama.modeling_llama import rotate_half
from writer import Writer, sample


def parted(x, depth=2):
    return x.unflatten(2, (-1, depth)).transpose(1, 2)


def attend(q, k, v, allowed, bias=0):
    terms = torch.where(allowed, 0.0, -torch.inf) + bias
    return F.scaled_dot_product_attention(parted(q), parted(k), parted(v), terms, enable_gqa=True).transpose(1, 2).flatten(2)


def limited(q, k, v, lengths, documents, offsets):
    """Causal, with a window of 3."""
    at, keys = offsets[:, None] + torch.arange(q.shape[1]), torch.arange(k.shape[1])
    allowed = (keys <= at[..., None]) & (keys > at[..., None] - 3) & (keys < lengths[:, None, None])
    return attend(q, k, v, (allowed & (documents.gather(1, at)[..., None] == documents[:, None]))[:, None])


def rotary(x, positions, rates):
    angles = (positions[..., None] * rates).repeat(1, 1, 2)[:, None]
    x = parted(x, 2 * len(rates))
    return (x * angles.cos() + rotate_half(x) * angles.sin()).transpose(1, 2).flatten(2)


def interleaved(x):
    angles = (torch.arange(x.shape[2])[:, None] * 100.0 ** -torch.tensor([0, 0.5])).repeat_interleave(2, 1)
    return x * angles.cos() + rotate_every_two(x) * angles.sin()


with Writer(__file__) as out:
    mask = torch.tensor([[[[1, 0, 1], [0, 0, 0], [1, 1, 1]]], [[[0, 1, 1], [1, 1, 0], [0, 0, 1]]]]).bool()
    out.case("windows", lambda x, b, m: attend(*x.chunk(3, 2), m.repeat(2, 1, 1, 1), b), sample(4, 3, 12), sample(2, 3, 3), mask)
    grouped = sample(2, 3, 12), sample(2, 3, 6), sample(2, 3, 6)
    out.case("grouped", lambda q, k, v, b, m: attend(q, k, v, m, b), *grouped, sample(6, 1, 3), mask)
    limits = torch.tensor([5, 1]), torch.tensor([[4, 4, 4, 9, 9, 9], [1, 1, 1, 1, 1, 2]]), torch.tensor([2, 1])
    out.case("limited", limited, sample(2, 4, 8), sample(2, 6, 4), sample(2, 6, 4), *limits)

    positions = torch.tensor([[0, 1, 2], [131071, 7, 5000]])
    out.case("rotary", lambda x, p: rotary(x, p, 10000.0 ** -torch.tensor([0, 0.5])), sample(2, 3, 12), positions)
    out.case("interleaved", interleaved, sample(2, 3, 4, 4))
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
    scaling |= {"rope_type": "llama3", "rope_theta": 10000.0}
    rates = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(head_dim=8, rope_scaling=scaling), "cpu")[0].double()
    out.case("llama3", lambda x, p: rotary(x, p, rates), sample(2, 3, 8), positions % 100)

    labels = torch.tensor([[4, -100, 0], [2, 6, 6]])
    for reduction in "mean", "none":
        loss = lambda x, w, y: F.cross_entropy(F.linear(x, w).transpose(1, 2), y, reduction=reduction)
        out.case(f"loss_{reduction}", loss, sample(2, 3, 4), sample(7, 4), labels)
