"""PyTorch's side of the training benchmark: one rank of it, with the protocol of training.cpp."""

import argparse
import os
import warnings

import torch
import torch_compile
import torch.distributed as dist
import torchvision
from torch import nn

import torch_steps


class UNet(nn.Module):
    """The network of examples/unet3d.hpp."""

    def __init__(self):
        super().__init__()

        def layer(inputs, outputs):
            conv = nn.Conv3d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))

        self.down = nn.ModuleList([layer(1, 8), layer(8, 16), layer(16, 32)])
        self.widen = nn.ModuleList([nn.ConvTranspose3d(32, 16, 2, 2), nn.ConvTranspose3d(16, 8, 2, 2)])
        self.up = nn.ModuleList([layer(32, 16), layer(16, 8)])
        self.classifier = nn.Conv3d(8, 3, 1)

    def forward(self, x):
        full = self.down[0](x)
        half = self.down[1](torch.max_pool3d(full, 2))
        quarter = self.down[2](torch.max_pool3d(half, 2))
        merged = self.up[0](torch.cat([half, self.widen[0](quarter)], 1))
        return self.classifier(self.up[1](torch.cat([full, self.widen[1](merged)], 1)))


warnings.filterwarnings("ignore", ".broadcast_buffers. is deprecated")  # Its successor is only in the newest PyTorch.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet50")
parser.add_argument("--ranks", type=int, default=1)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--batch", type=int, default=16, help="images a rank")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--inference", action="store_true")
parser.add_argument("--best", action="store_true", help="channels_last, fused SGD and cudnn.benchmark")
parser.add_argument("--compile", action="store_true", help="torch.compile the model")
parser.add_argument("--state", help="write the weights and images to this file")
parser.add_argument("--rendezvous", help="a fresh file through which the ranks find each other")
torch_steps.add_flags(parser)
args = parser.parse_args()
on_gpu = args.device == "cuda"

torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
torch.manual_seed(0)
volumes = args.model == "unet3d"
model = (UNet() if volumes else torchvision.models.get_model(args.model)).train(not args.inference)
images = torch.randn(args.batch * args.ranks, *([1, args.size] if volumes else [3]), args.size, args.size)
if args.state and args.rank == 0:
    with open(args.state, "wb") as file:
        for tensor in [*model.parameters(), images]:
            tensor.detach().numpy().tofile(file)
images = images.chunk(args.ranks)[args.rank].clone()
labels = (images > 0).squeeze(1).long() if volumes else torch.arange(args.batch) + args.batch * args.rank

if on_gpu:
    torch.cuda.set_device(args.rank)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.tf32
    torch.backends.cudnn.benchmark = args.best
    model, images, labels = model.cuda(), images.cuda(), labels.cuda()
if args.best:
    memory_format = torch.channels_last_3d if volumes else torch.channels_last
    model = model.to(memory_format=memory_format)
    images = images.to(memory_format=memory_format)
if args.ranks > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, init_method=f"file://{args.rendezvous}", rank=args.rank, world_size=args.ranks)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=args.best, broadcast_buffers=not args.best)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=args.best or None)
if args.compile:
    model = torch_compile.compiled(model)
if args.best and args.inference:  # Folds batch norm into the convolutions, and packs their weights.
    model = torch.jit.optimize_for_inference(torch.jit.trace(model, images))


def step():
    with torch.inference_mode(args.inference), torch_steps.precision(args):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    if not args.inference:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach().clone()


torch_steps.serve(step, args)
