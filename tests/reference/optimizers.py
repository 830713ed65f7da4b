"""RMSprop, LAMB and Muon, the schedules, and the layers that have no op of their own."""

from unittest import mock

import timm.optim
import torch
from torch import nn
from writer import Writer, sample


def optimizers():
    start, gradients = sample(6, 4), [sample(6, 4) for _ in range(3)]
    out.tensor("start", start)
    for i, each in enumerate(gradients):
        out.tensor(f"gradient{i}", each)

    def run(name, make, view=lambda x: x, **options):
        weight = nn.Parameter(view(start).clone())
        optimizer = make([weight], lr=0.1, **options)
        for each in gradients:
            weight.grad = view(each).clone()
            optimizer.step()
        out.tensor(name, weight)

    run("rmsprop", torch.optim.RMSprop)
    run("rmsprop_full", torch.optim.RMSprop, alpha=0.9, weight_decay=0.1, momentum=0.5, centered=True)
    run("lamb", timm.optim.Lamb, max_grad_norm=None)
    run("lamb_plain", timm.optim.Lamb, max_grad_norm=None, weight_decay=0)
    run("lamb_clipped", timm.optim.Lamb, max_grad_norm=None, weight_decay=0, always_adapt=True, trust_clip=True)
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # PyTorch would iterate in 16 bits.
        run("muon", torch.optim.Muon)
        run("muon_wide", torch.optim.Muon, lambda x: x.reshape(2, 12), nesterov=False, adjust_lr_fn="match_rms_adamw")


def schedules():
    def run(name, make, metrics=None, **options):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
        schedule, factors = make(optimizer, **options), []
        for step in range(12):
            factors.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step(metrics[step]) if metrics else schedule.step()
        out.tensor(name, torch.tensor(factors))

    run("step", torch.optim.lr_scheduler.StepLR, step_size=5, gamma=0.5)
    run("milestones", torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 9])
    run("linear", torch.optim.lr_scheduler.LinearLR, start_factor=0.9, end_factor=0.2, total_iters=7)
    metrics = [5, 4, 4, 3.9, float("nan"), 3, 3, 3, 3, 3, 3, 3]
    out.tensor("metrics", torch.tensor(metrics))
    run("plateau", torch.optim.lr_scheduler.ReduceLROnPlateau, metrics, factor=0.5, patience=1, threshold=0.05, cooldown=1, min_lr=0.2)


def layers():
    def write(name, layer, call):
        for key, each in layer.named_parameters():
            each.data = sample(*each.shape, low=-1, high=1)
            out.tensor(f"{name}.{key}", each)
        y = call(layer)
        y.sum().backward()
        out.tensor(f"{name}.y", y)
        for key, each in layer.named_parameters():
            out.tensor(f"{name}.{key}.grad", each.grad)

    x, memory, images = sample(2, 3, 4), sample(2, 5, 3), sample(2, 2, 3, 4)
    for name, value in ("x", x), ("memory", memory), ("images", images):
        out.tensor(name, value)
    future = torch.ones(3, 3).triu(1).bool()
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    write("self", nn.MultiheadAttention(4, 2, batch_first=True), lambda f: f(x, x, x, attn_mask=future)[0])
    write("cross", nn.MultiheadAttention(4, 2, bias=False, kdim=3, vdim=3, batch_first=True),
          lambda f: f(x, memory, memory, key_padding_mask=padding)[0])
    write("embedding", nn.Embedding(4, 2, padding_idx=-2), lambda f: f(torch.tensor([2, 0, 2, 3])))
    layers = [nn.Conv2d(2, 4, 3, padding=(1, 2), padding_mode="reflect"), nn.GroupNorm(2, 4), nn.ReLU(),
              nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"), nn.InstanceNorm2d(2), nn.ReLU()]
    write("sequential", nn.Sequential(*layers), lambda f: f(images))


with Writer(__file__) as out:
    optimizers()
    schedules()
    layers()
