"""PyTorch's side of the Swin benchmark, with the protocol of swin.cpp: timm's model, fused attention and fused AdamW."""

import argparse
import os
import resource
import sys
import time

import timm
import torch
from safetensors.torch import save_file

import torch_steps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--onednn", action="store_true", help="multiply with oneDNN instead of MKL")
parser.add_argument("--compile", action="store_true", help="torch.compile the model")
parser.add_argument("--state", help="write the weights and images to this file")
args = parser.parse_args()

torch.set_num_threads(len(os.sched_getaffinity(0)))
kernels = torch_steps.multiply_with_onednn() if args.onednn else None
timm.layers.set_fused_attn(True, experimental=True)
torch.manual_seed(0)
model = timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0)
images, labels = torch.randn(args.batch, 3, 224, 224), torch.arange(args.batch)
if args.state:
    save_file({"images": images, **{f"model.{name}": each for name, each in model.state_dict().items()}}, args.state)
model, images = model.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
if args.compile:
    model.compile()

for _ in sys.stdin:
    start = time.perf_counter()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    took = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{took * 1e3:.3f} {loss.item():.6f} {peak}", flush=True)
