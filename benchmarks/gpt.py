"""PyTorch's side of the GPT benchmark: one rank of it, with the protocol of gpt.cpp."""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torch_steps

SIZES = {"small": (256, 256, 384, 6, 6), "gpt2": (50257, 1024, 768, 12, 12)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", choices=SIZES, default="small")
parser.add_argument("--batch", type=int, default=8, help="sequences over all ranks")
parser.add_argument("--strategy", choices=["data", "zero3", "tensor"], default="data")
parser.add_argument("--ranks", type=int, default=1)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--compile", action="store_true", help="torch.compile each block, or on a GPU the whole model")
parser.add_argument("--onednn", action="store_true", help="multiply with oneDNN instead of MKL")
parser.add_argument("--state", help="write the weights and tokens to this file")
parser.add_argument("--rendezvous", help="a fresh file through which the ranks find each other")
torch_steps.add_flags(parser)
args = parser.parse_args()
on_gpu = args.device == "cuda"
if on_gpu and args.ranks > 1:
    parser.error("on a GPU there is one rank")

VOCABULARY, CONTEXT, WIDTH, LAYERS, HEADS = SIZES[args.model]
DEPTH = WIDTH // HEADS


class Block(nn.Module):
    """Query, key and value are one product, ordered head by head so that a split of it keeps whole heads."""

    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.attention_output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp_input, self.mlp_output = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.attention_norm(x)).unflatten(2, (-1, 3, DEPTH)).unbind(3)
        mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), is_causal=True)
        x = x + self.attention_output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_output(F.gelu(self.mlp_input(self.mlp_norm(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embedding, self.position_embedding = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.final_norm = nn.LayerNorm(WIDTH)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens, labels):
        x = self.final_norm(self.blocks(self.token_embedding(tokens) + self.position_embedding.weight))
        return F.cross_entropy(F.linear(x, self.token_embedding.weight).flatten(0, 1), labels.flatten())


def write_safetensors(path, tensors):
    """Under Tessera's names. PyTorch itself has no writer."""
    for name in [name for name in tensors if ".qkv." in name]:
        parts = tensors.pop(name).unflatten(0, (HEADS, 3, DEPTH)).unbind(1)
        tensors |= {name.replace("qkv", new): part.flatten(0, 1) for new, part in zip(["query", "key", "value"], parts)}
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        dtype = "F32" if tensor.is_floating_point() else "I64"
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data)


torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
kernels = torch_steps.multiply_with_onednn() if args.onednn else None
torch.manual_seed(0)
model = Gpt()
tokens, labels = torch.randint(VOCABULARY, (2, args.batch, CONTEXT))
if args.state and args.rank == 0:
    write_safetensors(args.state, {"tokens": tokens, "labels": labels, **model.state_dict()})
if args.strategy != "tensor":
    tokens, labels = tokens.chunk(args.ranks)[args.rank], labels.chunk(args.ranks)[args.rank]
if on_gpu:
    torch.backends.cuda.matmul.allow_tf32 = args.tf32
    model, tokens, labels = model.cuda(), tokens.cuda(), labels.cuda()

blocks = list(model.blocks)
if args.ranks > 1:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{args.rendezvous}", rank=args.rank, world_size=args.ranks)
    mesh = dist.init_device_mesh("cpu", (args.ranks,))
    if args.strategy == "tensor":
        pairs = {"qkv": ColwiseParallel, "attention_output": RowwiseParallel, "mlp_input": ColwiseParallel, "mlp_output": RowwiseParallel}
        for block in blocks:
            parallelize_module(block, mesh, {name: style() for name, style in pairs.items()})
    elif args.strategy == "zero3":
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
if args.compile:
    for module in [model] if on_gpu else blocks:
        module.compile()
# A fused step takes plain tensors or DTensors, not both.
kinds = dict.fromkeys(map(type, model.parameters()))
groups = [{"params": [each for each in model.parameters() if type(each) is kind]} for kind in kinds]
optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True, capturable=args.capture)


def step():
    with torch_steps.precision(args):
        loss = model(tokens, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach().clone()


torch_steps.serve(step, args)
