"""How PyTorch's sides take a step: in which precision, whether as a CUDA graph, and how it is timed."""

import os
import resource
import sys
import time
import warnings

import torch
import torch.distributed as dist


def add_flags(parser):
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tf32", action="store_true", help="let a GPU multiply floats on its tensor cores")
    parser.add_argument("--dtype", choices=["float", "bfloat16"], default="float", help="bfloat16 is by autocast")
    parser.add_argument("--capture", action="store_true", help="replay the whole step as a CUDA graph")


def precision(args):
    """A context for forward. Autocast's cache of weights must be off under a CUDA graph."""
    return torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16", cache_enabled=not args.capture)


def multiply_with_onednn():
    """Takes the linear layers' products from MKL, which is slow on some AMD cores, for as long as the result lives.
    It replaces the kernels and not the layers, so that autograd, FSDP and DTensor work as before."""

    def product(a, b, bias=None):
        return torch.ops.mkldnn._linear_pointwise(a, b.t(), bias, "none", [], "")

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", product, "CPU")
        library.impl("addmm", lambda bias, a, b: product(a, b, bias), "CPU")
    return library


class Captured:
    """Takes two steps on a side stream, as PyTorch's manual asks, then records one and replays it. `step` leaves no
    gradients, and returns a tensor."""

    def __init__(self, step):
        self.step, self.calls, self.graph, self.side = step, 0, torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self):
        self.calls += 1
        if self.calls < 3:
            self.side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.side):
                self.result = self.step()
            torch.cuda.current_stream().wait_stream(self.side)
            return self.result
        if self.calls == 3:
            with torch.cuda.graph(self.graph):
                self.result = self.step()
        self.graph.replay()
        return self.result


def serve(step, args):
    """Takes a step for each line of input, and prints its milliseconds, its loss and the peak memory in MB."""
    if args.capture:
        step = Captured(step)
    for _ in sys.stdin:
        if args.ranks > 1:
            dist.barrier()
        start = time.perf_counter()
        loss = step()
        if args.ranks > 1:
            dist.all_reduce(loss)
        if args.device == "cuda":
            torch.cuda.synchronize()
        took = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{took * 1e3:.3f} {loss.item() / args.ranks:.6f} {peak}", flush=True)
    if args.ranks > 1:
        dist.destroy_process_group()
        os._exit(0)  # With gloo, PyTorch often aborts while the interpreter shuts down.
