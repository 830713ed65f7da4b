"""Arithmetic, comparisons and where."""

import torch
from writer import Writer, sample


def positive(*shape):
    return sample(*shape, low=0, high=2)


def apart(*shape):
    """Never equal to a value of `sample`, and not near zero."""
    return (torch.randint(2, 8, shape) * (torch.randint(0, 2, shape) - 0.5)) / 2


def small(*shape):
    return torch.randint(-2, 3, shape)


def in_place(a, b):
    y = a.clone()
    y.add_(b).mul_(b).sub_(a).div_(b)
    y += 1.5
    y *= y.clone()
    y -= 0.5
    y /= 4
    return y


with Writer(__file__) as out:
    for name in "add sub mul div pow maximum minimum".split():
        function = getattr(torch, name)
        first = positive if name == "pow" else sample
        out.case(name, function, first(4, 1, 2), apart(3, 2))
        out.case(name + "_number", lambda a: function(a, torch.tensor(1.5)), first(2, 3, 2))
        out.case("number_" + name, lambda b: function(torch.tensor(0.875), b), apart(2, 3, 2))
    out.case("maximum_ties", torch.maximum, small(4, 3, 2).double(), small(3, 2).double())
    out.case("minimum_ties", torch.minimum, small(4, 3, 2).double(), small(3, 2).double())
    out.case("pow_zeros", torch.pow, torch.tensor([0.0, 1, 2]).reshape(3, 1, 1), torch.tensor([[0.0, 1], [2, 3]]))
    out.case("add_empty", torch.add, sample(0, 1, 2), sample(3, 2))
    out.case("in_place", in_place, sample(4, 3, 2), apart(3, 2))
    out.case("copy", lambda a, b: a.clone().copy_(b), sample(4, 3, 2), sample(3, 2))
    out.case("fill", lambda a: a.clone().fill_(2.5), sample(2, 3, 2))

    def integers(a, b):
        quotient = torch.div(a * 7 + b - 1, b, rounding_mode="trunc")
        return torch.maximum(quotient, a) - torch.minimum(a, b) + torch.div(torch.tensor(9), b, rounding_mode="trunc")

    out.case("integers", integers, torch.randint(-9, 10, (4, 1, 2)), torch.tensor([[-3, -1], [1, 2], [4, -2]]))

    for name in "eq ne lt le gt ge logical_and logical_or".split():
        function = getattr(torch, name)
        out.case(name, function, small(4, 1, 2).double(), small(3, 2).double())
        out.case(name + "_number", lambda a: function(a, torch.tensor(1.0)), small(2, 3, 2).double())
    out.case("logical_not", torch.logical_not, small(2, 3, 2).double())
    out.case("operators", lambda a, b: ((a < b) & (0 <= a)) | ((a > 1) & (b >= a)), small(4, 3, 2), small(3, 2))
    out.case("eq_half", lambda a: a.half() == 0.1, torch.tensor([0.1, 0.2]).half().reshape(2, 1, 1))

    out.case("where", torch.where, torch.tensor([[True], [False], [True]]), sample(4, 1, 2), sample(3, 2))
    out.case("where_number", lambda c, a: torch.where(c, a, 1.5), torch.tensor([[True], [False]]), sample(4, 1, 2))
    out.case("number_where", lambda c, b: torch.where(c, 1.5, b), torch.tensor([[True], [False]]), sample(4, 1, 2))
