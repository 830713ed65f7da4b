"""Batch norm, windows in one and three dimensions, resampling, indexing, and torchvision's ops."""

from functools import partial

import torch
import torch.nn.functional as F
from torchvision import ops
from writer import Writer, sample


def weight(*shape):
    return sample(*shape, low=-0.5, high=0.5)


def random_boxes(count, size):
    corner = torch.randint(-8, 4 * size, (count, 2))
    return torch.cat([corner, corner + torch.randint(1, 3 * size, (count, 2))], 1) / 4


def norm(x, w, b):
    return F.batch_norm(x, None, None, w, b, training=True)


def fused_norm(x, w, b, residual):
    return F.relu(norm(x, w, b) + residual)


def batch_norm():
    for shape in (5, 3), (2, 3, 4), (2, 3, 2, 3), (2, 3, 2, 2, 2):
        out.case(f"batch_norm_{len(shape)}", norm, sample(*shape), sample(3), sample(3))
    out.case("batch_norm_fused", fused_norm, sample(3, 3, 2, 2), sample(3), sample(3), sample(3, 3, 2, 2))
    mean, var = torch.tensor([0.5, -1, 0.25]), torch.tensor([2, 0.5, 1])
    out.case("batch_norm_eval", lambda x, w, b: F.batch_norm(x, mean, var, w, b, eps=0.01), sample(2, 3, 2, 2), sample(3), sample(3))
    F.batch_norm(x := sample(3, 3, 2, 2), mean, var, training=True, momentum=0.3)
    for name, value in ("x", x), ("mean", mean), ("var", var):
        out.tensor(f"batch_norm_running.{name}", value)
    shape = (3, 37, 7, 9, 11)
    out.large("batch_norm_large", norm, shape, (37,), (37,))
    out.large("batch_norm_fused_large", fused_norm, shape, (37,), (37,), shape)


def windows():
    out.case("conv1d", partial(F.conv1d, stride=2, padding=2, dilation=2), sample(2, 3, 7), weight(2, 3, 3), weight(2))
    conv3d = partial(F.conv3d, stride=(2, 1, 1), padding=(1, 0, 1), groups=2)
    out.case("conv3d", conv3d, sample(2, 2, 3, 3, 2), weight(4, 1, 2, 2, 3), weight(4))
    out.large("conv1d_large", partial(F.conv1d, padding=1), (3, 19, 601), (21, 19, 3), (21,))
    out.large("conv3d_large", partial(F.conv3d, padding=1), (3, 19, 7, 9, 11), (21, 19, 3, 3, 3), (21,))

    up1 = partial(F.conv_transpose1d, stride=2, padding=1, output_padding=2, dilation=3)
    out.case("conv_transpose1d", up1, sample(2, 3, 4), weight(3, 2, 2), weight(2))
    up2 = partial(F.conv_transpose2d, stride=(2, 3), padding=(2, 0), output_padding=(1, 0), groups=2)
    out.case("conv_transpose2d", up2, sample(2, 4, 3, 2), weight(4, 1, 2, 2))
    out.case("conv_transpose3d", partial(F.conv_transpose3d, stride=(2, 1, 1)), sample(2, 2, 2, 1, 2), weight(2, 3, 2, 2, 1), weight(3))
    out.large("conv_transpose2d_large", partial(F.conv_transpose2d, padding=1), (3, 33, 17, 19), (33, 35, 3, 3))
    up3 = partial(F.conv_transpose3d, stride=2, padding=1, output_padding=1)
    out.large("conv_transpose3d_large", up3, (3, 19, 4, 5, 7), (19, 21, 3, 3, 3), (21,))

    overlapping = dict(kernel_size=3, stride=2, padding=1, ceil_mode=True)
    out.case("max_pool1d", partial(F.max_pool1d, dilation=2, **overlapping), sample(2, 3, 8))
    out.case("avg_pool1d", partial(F.avg_pool1d, count_include_pad=False, **overlapping), sample(2, 3, 8))
    out.case("max_pool3d", partial(F.max_pool3d, kernel_size=(2, 1, 2)), sample(2, 2, 4, 2, 3))
    out.case("avg_pool3d", partial(F.avg_pool3d, **overlapping), sample(2, 1, 4, 3, 3))
    for name, shape in ("1d", (3, 37, 1001)), ("3d", (3, 37, 10, 11, 13)):
        for kind in "max", "avg":
            out.large(f"{kind}_pool{name}_large", partial(getattr(F, f"{kind}_pool{name}"), **overlapping), shape)


def resampling():
    def resize(name, shape, **options):
        out.case(name, partial(F.interpolate, **options), sample(*shape))

    # Output 23 falls on a border between inputs. PyTorch's choice there depends on the dtype; ours is that for float.
    out.case("nearest_border", lambda x: F.interpolate(x.float(), size=46), sample(1, 1, 14))
    resize("nearest_scaled", (2, 2, 3, 4), scale_factor=(1.7, 0.6))
    resize("linear_scaled", (2, 2, 5), scale_factor=1.5, mode="linear")
    resize("linear_same_size", (2, 2, 5), scale_factor=1.1, mode="linear")
    resize("bilinear", (2, 2, 3, 4), size=(5, 3), mode="bilinear")
    resize("bilinear_corners", (2, 2, 3, 4), size=(1, 7), mode="bilinear", align_corners=True)
    resize("trilinear", (2, 1, 2, 3, 2), size=(3, 2, 4), mode="trilinear")
    out.large("trilinear_large", partial(F.interpolate, scale_factor=2, mode="trilinear"), (3, 37, 5, 6, 7))
    out.large("nearest_large", partial(F.interpolate, scale_factor=2), (3, 37, 5, 6, 7))

    out.case("pad_constant", partial(F.pad, pad=(1, 2, -1, 1, 0, 0, 1, 0), value=1.5), sample(2, 2, 3, 2))
    out.case("pad_reflect", partial(F.pad, pad=(3, 1, -1, 2), mode="reflect"), sample(2, 2, 3, 4))
    out.case("pad_replicate", partial(F.pad, pad=(3, 0, 1, -1, 0, 1), mode="replicate"), sample(2, 1, 2, 3, 2))
    out.large("pad_large", partial(F.pad, pad=(3, 1, 2, 5), mode="reflect"), (3, 37, 21, 23))


def indexing():
    out.case("index_select", lambda x, i: x.index_select(1, i), sample(2, 4, 3), torch.tensor([3, 0, 3, 1, 3]))
    out.case("gather", lambda x, i: x.gather(1, i), sample(4, 3, 3), torch.randint(3, (3, 5, 2)))
    out.case("topk", lambda x: x.topk(3, 1).values, sample(2, 7, 3))
    out.case("topk_least_indices", lambda x: x.topk(7, 1, largest=False).indices, sample(2, 7, 3))
    out.large("index_select_large", lambda x, i: x.index_select(1, i), (3, 101, 701), torch.randint(101, (77,)))
    out.large("topk_large", lambda x: x.topk(97, 1).values, (3, 201, 301))
    for beta in 0.75, 0:
        out.case(f"smooth_l1_{beta}", partial(F.smooth_l1_loss, beta=beta), sample(4, 3), sample(4, 3) + 2**-6)
    out.case("smooth_l1_terms", partial(F.smooth_l1_loss, reduction="none"), sample(4, 3), sample(4, 3) + 2**-6)


def detection():
    # Inside, across two edges, smaller than a pixel, outside, and with its corners swapped.
    boxes = torch.tensor(
        [[1, 1, 0.5, 7.5, 6], [0, -5, 3, 4.5, 12], [1, 3.25, 3, 3.5, 3.75], [0, 20, 0, 30, 4], [1, 7, 6, 2, 1]]
    )
    for aligned in False, True:
        for ratio in 0, 2:
            align = partial(ops.roi_align, output_size=(2, 3), spatial_scale=0.5, sampling_ratio=ratio, aligned=aligned)
            out.case(f"roi_align_{int(aligned)}_{ratio}", align, sample(2, 2, 4, 5), boxes, constants=1)
    boxes = torch.cat([torch.randint(3, (41, 1)), random_boxes(41, 30)], 1)
    out.large("roi_align_large", partial(ops.roi_align, output_size=(4, 8), aligned=True), (3, 75, 23, 29), boxes)

    # In float this box is 14 long and has 2 samples a bin; the same numbers in double would have 3.
    x, box = sample(1, 1, 1, 16).float(), torch.tensor([[0, 0.1, 0, 14.1, 1]]).float()
    for name, value in ("x", x), ("box", box), ("y", ops.roi_align(x, box, (1, 7))):
        out.tensor(f"roi_align_rounding.{name}", value)

    out.case("box_iou", ops.box_iou, random_boxes(5, 3), random_boxes(4, 3) + 0.125)
    out.case("box_iou_shared_edges", ops.box_iou, torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 1, 2, 3], [2, 0, 3, 1]]))
    out.case("nms", partial(ops.nms, iou_threshold=0.3), random_boxes(60, 6), sample(60))


with Writer(__file__) as out:
    for topic in batch_norm, windows, resampling, indexing, detection:
        topic()
