"""`torch.compile` at its best on the CPU."""

import ctypes
import pathlib
import sys

import torch
import torch._inductor.config


def compiled(function, **options):
    """conda-forge's PyTorch keeps SLEEF in a library of its own, which compiled code is not linked with. The compiler's
    test for vector instructions then fails, and it writes scalar code."""
    for library in pathlib.Path(sys.prefix, "lib").glob("libsleef.so"):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        torch._inductor.config.cpp.vec_isa_ok = True
    return torch.compile(function, **options)
