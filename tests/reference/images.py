"""Group norm, adaptive pooling, bicubic resizing and grid_sample."""

from functools import partial

import torch.nn.functional as F
from writer import Writer, sample


def norms():
    group_norm = lambda x, w, b: F.group_norm(x, 2, w, b)
    out.case("group_norm", group_norm, sample(3, 4, 2, 3), sample(4), sample(4))
    out.case("group_norm_plain", lambda x: F.group_norm(x, 1, eps=0.1), sample(2, 3, 2, 2))
    out.case("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), sample(2, 3, 2, 3), sample(3), sample(3))
    for name, shape in ("even", (4, 16, 24, 28)), ("odd", (3, 6, 41, 39)), ("points", (5, 16, 1, 1)):
        out.large(f"group_norm_{name}", group_norm, shape, shape[1:2], shape[1:2])


def windows():
    for kind, pool in ("avg", F.adaptive_avg_pool2d), ("max", F.adaptive_max_pool2d):
        out.case(f"adaptive_{kind}", partial(pool, output_size=(3, 4)), sample(2, 2, 7, 3))
        out.large(f"adaptive_{kind}_large", partial(pool, output_size=(5, 7)), (3, 21, 23, 28))
    out.case("adaptive_avg_1d", partial(F.adaptive_avg_pool1d, output_size=3), sample(2, 2, 8))
    out.case("adaptive_max_3d", partial(F.adaptive_max_pool3d, output_size=2), sample(2, 2, 3, 2, 5))
    bicubic = partial(F.interpolate, mode="bicubic")
    out.case("bicubic", partial(bicubic, size=(5, 3)), sample(2, 2, 3, 4))
    out.case("bicubic_corners", partial(bicubic, size=(1, 7), align_corners=True), sample(2, 2, 3, 4))
    out.case("bicubic_scaled", partial(bicubic, scale_factor=(1.7, 0.6)), sample(2, 2, 3, 6))
    out.large("bicubic_large", partial(bicubic, scale_factor=2), (3, 5, 19, 22))
    out.case("circular", lambda x: F.pad(x, (3, 1, -1, 2), "circular"), sample(2, 2, 4, 3))


def grids():
    for mode in "nearest", "bilinear", "bicubic":
        for padding in "zeros", "border", "reflection":
            for corners in False, True:
                read = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
                out.case(f"grid_{mode}_{padding}_{corners:d}", read, sample(2, 2, 3, 4), sample(2, 2, 2, 2) * 1.01)
    read = partial(F.grid_sample, align_corners=False)
    out.case("grid", read, sample(2, 2, 4, 4), sample(2, 2, 2, 2, low=-1, high=1))
    out.case("grid_volume", read, sample(2, 2, 2, 3, 2), sample(2, 1, 2, 2, 3, low=-1.1, high=1.2))
    out.large("grid_large", read, (3, 5, 11, 13), (3, 12, 17, 2))


with Writer(__file__) as out:
    norms()
    windows()
    grids()
