"""SGD, Adam, their schedules, and torchvision's ResNets."""

import zlib

import torch
import torchvision
from torch.optim import lr_scheduler
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from writer import Writer, sample


def hashed(shape, salt):
    """Values in [-1, 1) that the C++ test can compute too, so that the weights need no file."""
    i = torch.arange(torch.Size(shape).numel()) + 7919 * salt
    return ((i * i % 1000003 * 31337 + i) % 2003 / 1001.5 - 1).reshape(shape)


def sgd(out):
    w0, x = sample(3, 2), sample(5, 2)
    out.tensor("sgd.w", w0)
    out.tensor("sgd.x", x)
    for name, options in {
        "plain": {},
        "momentum": {"momentum": 0.9, "dampening": 0.25, "weight_decay": 0.1},
        "nesterov": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        "clipped": {"momentum": 0.5},
    }.items():
        w = w0.clone().requires_grad_()
        optimizer = torch.optim.SGD([w], lr=0.05, **options)
        for _ in range(4):
            optimizer.zero_grad()
            torch.nn.functional.linear(x, w).square().mean().backward()
            if name == "clipped":
                torch.nn.utils.clip_grad_norm_([w], 0.5)
            optimizer.step()
        out.tensor(f"sgd.{name}", w)
    adam(out, w0, x)


def adam(out, w0, x):
    """The bias is used in every other step, so it counts fewer steps than the weight."""
    tuned = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    for name, (kind, options) in {
        "adam.plain": (torch.optim.Adam, {}),
        "adam.tuned": (torch.optim.Adam, tuned),
        "adamw.plain": (torch.optim.AdamW, {}),
        "adamw.clipped": (torch.optim.AdamW, tuned),
    }.items():
        w, b = w0.clone().requires_grad_(), torch.ones(3, requires_grad=True)
        optimizer = kind([w, b], lr=0.05, **options)
        for step in range(6):
            optimizer.zero_grad()
            torch.nn.functional.linear(x, w, b if step % 2 else b.detach()).square().mean().backward()
            if name.endswith("clipped"):
                torch.nn.utils.clip_grad_norm_([w, b], 0.5)
            optimizer.step()
        out.tensor(f"{name}.w", w)
        out.tensor(f"{name}.b", b)


def schedules(out):
    for name, make in {
        "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 19, eta_min=0.1),
        "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 1, total_steps=20, cycle_momentum=False),
        "warmup": lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.2, total_iters=5), lr_scheduler.CosineAnnealingLR(o, 15)], [5]
        ),
    }.items():
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        scheduler = make(optimizer)
        rates = [scheduler.get_last_lr()[0]]
        for _ in range(19):
            optimizer.step()
            scheduler.step()
            rates.append(scheduler.get_last_lr()[0])
        out.tensor(f"schedule.{name}", torch.tensor(rates))


def structures(out):
    """The number of parameters, and a checksum of the names and shapes of all parameters and buffers, in order."""
    for depth in (18, 34, 50, 101):
        model = torchvision.models.get_model(f"resnet{depth}")
        listing = "".join(f"{name}{list(x.shape)}" for name, x in [*model.named_parameters(), *model.named_buffers()])
        count = sum(x.numel() for x in model.parameters())
        out.tensor(f"resnet{depth}", torch.tensor([count, zlib.crc32(listing.encode())]))


def steps(out):
    for name, block in {"basic": BasicBlock, "bottleneck": Bottleneck}.items():
        model = ResNet(block, [2, 1, 1, 1], num_classes=5)
        with torch.no_grad():
            for salt, weight in enumerate(x for x in model.parameters() if x.dim() > 1):
                weight.copy_(hashed(weight.shape, salt) / weight[0].numel() ** 0.5)
            model.fc.bias.zero_()
        images, labels = hashed((5, 3, 40, 33), 99), torch.tensor([3, 1, 4, 1, 0])
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)
        losses = []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(model(images), labels))
            losses[-1].backward()
            optimizer.step()
        out.tensor(f"{name}.losses", torch.stack(losses))
        out.tensor(f"{name}.bn1.bias", model.bn1.bias)
        out.tensor(f"{name}.bn1.running_var", model.bn1.running_var)
        out.tensor(f"{name}.eval", model.eval()(images))


with Writer(__file__) as writer:
    for topic in (sgd, schedules, structures, steps):
        topic(writer)
