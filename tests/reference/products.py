"""matmul and linear, and convolution and pooling in two dimensions."""

import torch
import torch.nn.functional as F
from writer import Writer, sample


def weight(*shape):
    return sample(*shape, low=-0.5, high=0.5)


def conv(**options):
    return lambda *operands: F.conv2d(*operands, **options)


with Writer(__file__) as out:
    out.case("matmul", torch.matmul, sample(4, 3), weight(3, 2))
    out.case("matmul_no_terms", torch.matmul, sample(4, 0), weight(0, 2))
    out.case("linear", F.linear, sample(3, 2, 4), weight(3, 4), weight(3))
    out.case("linear_vector", F.linear, sample(4), weight(3, 4))
    out.case("linear_no_rows", F.linear, sample(0, 2, 4), weight(3, 4), weight(3))

    out.case("conv", conv(padding=1), sample(2, 2, 4, 3), weight(3, 2, 3, 3), weight(3))
    out.case("conv_plain", conv(), sample(2, 2, 3, 3), weight(2, 2, 1, 2))
    options = dict(stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    out.case("conv_strided", conv(**options), sample(2, 2, 5, 3), weight(2, 2, 2, 3), weight(2))
    out.case("conv_grouped", conv(groups=2), sample(2, 4, 3, 2), weight(6, 2, 2, 2), weight(6))
    out.case("conv_depthwise", conv(stride=2, padding=1, groups=3), sample(2, 3, 3, 3), weight(3, 1, 3, 3), weight(3))
    out.case("conv_no_images", conv(padding=1), sample(0, 2, 4, 3), weight(3, 2, 3, 3), weight(3))

    def pooling(name, function, **options):
        out.case(name, lambda x: function(x, **options), sample(2, 2, 5, 4))

    pooling("max_pool", F.max_pool2d, kernel_size=2)
    pooling("max_pool_overlapping", F.max_pool2d, kernel_size=3, stride=2, padding=1)
    options = dict(kernel_size=2, stride=(2, 3), padding=(0, 1), dilation=(1, 2))
    pooling("max_pool_ceil", F.max_pool2d, **options, ceil_mode=True)
    pooling("avg_pool", F.avg_pool2d, kernel_size=2)
    pooling("avg_pool_ceil", F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    options = dict(kernel_size=(2, 3), stride=2, padding=1)
    pooling("avg_pool_inside", F.avg_pool2d, **options, ceil_mode=True, count_include_pad=False)
    out.case("max_pool_ties", lambda x: F.max_pool2d(x, 2), torch.randint(0, 2, (2, 2, 4, 2)).double())
