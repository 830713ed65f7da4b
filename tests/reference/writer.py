"""Writes values from PyTorch for tests/support/reference.hpp. `python <topic>.py` rewrites <topic>.txt.

Each line of a file is one tensor: its name, its extents, a colon, and its values in row-major order.
"""

import math
import pathlib
import zlib

import torch

torch.set_default_dtype(torch.float64)


def sample(*shape, low=-2.0, high=2.0):
    """Distinct values between the bounds. Up to 128 of them in the default range are exact in every float dtype."""
    count = math.prod(shape)
    slots = max(128, 1 << (count - 1).bit_length())
    return (low + (high - low) * (torch.randperm(slots)[:count] + 0.5) / slots).reshape(shape)


def pattern(shape, seed):
    return ((((torch.arange(math.prod(shape)) + 1000 * seed) * 40507 % 65521) - 32760) / 32768).reshape(shape)


def digest(values):
    i = torch.arange(values.numel())
    terms = values.detach().flatten() * torch.cos((i * i % 1009).double()) / math.sqrt(len(i))
    return torch.zeros(7).index_add(0, i % 7, terms)


class Writer:
    """Use as `with Writer(__file__) as out:`."""

    def __init__(self, script):
        self.script = pathlib.Path(script)
        self.lines = [f"# Written by {self.script.name} with PyTorch {torch.__version__.split('+')[0]}."]
        torch.manual_seed(0)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is None:
            self.script.with_suffix(".txt").write_text("\n".join(self.lines) + "\n")

    def tensor(self, name, value):
        values = [f"{each:.10g}" for each in value.detach().double().flatten().tolist()]
        self.lines.append(" ".join([name, *map(str, value.shape), ":", *values]))

    def case(self, name, function, *operands, constants=0):
        """Writes the operands as <name>.x0, .x1, ..., the result as .y, its gradient as .dy, and theirs as .dx0, ....

        The last `constants` operands get no gradient.
        """
        leaves = [
            x.detach().clone().requires_grad_(x.is_floating_point() and i + constants < len(operands))
            for i, x in enumerate(operands)
        ]
        for i, x in enumerate(leaves):
            self.tensor(f"{name}.x{i}", x)
        y = function(*leaves)
        self.tensor(f"{name}.y", y)
        if y.requires_grad:
            dy = torch.randint(1, 9, y.shape) * (torch.randint(0, 2, y.shape) - 0.5) / 2
            self.tensor(f"{name}.dy", dy)
            y.backward(dy)
            for i, x in enumerate(leaves):
                if x.grad is not None:
                    self.tensor(f"{name}.dx{i}", x.grad)
        torch.manual_seed(zlib.crc32(name.encode()))  # A new case changes only the one after it.

    def large(self, name, function, *operands):
        """For support/large_cases.hpp. An operand is a shape, or a tensor that is stored and gets no gradient."""
        leaves = [x if torch.is_tensor(x) else pattern(x, i).requires_grad_() for i, x in enumerate(operands)]
        y = function(*leaves)
        y.backward(pattern(y.shape, 9))
        self.tensor(f"{name}.y", digest(y))
        for i, x in enumerate(leaves):
            if x.requires_grad:
                self.tensor(f"{name}.shape{i}", torch.tensor(x.shape))
                self.tensor(f"{name}.dx{i}", digest(x.grad))
            else:
                self.tensor(f"{name}.x{i}", x)
