"""The C++ kernels refuse what would take them outside a tensor. The sanitizer's build shows that nothing else does."""

from dataclasses import replace

import pytest
import torch

from baton_kernel import load_kernel
from baton_kernel.cpp import kernels
from baton_kernel.cpp.library import call
from baton_kernel.packed import Packed
from baton_kernel.quantized import Quantized
from unit.cpp.cases import CASES


def damaged(tensor, draw):
    """A tensor with one thing wrong. It has an allocation of its own, so that a read past its end is seen."""
    dim, harm = draw.randrange(tensor.dim()), draw.choice(["shorter", "shorter", "empty", "dtype", "strided", "index"])
    if harm == "index" and tensor.numel() and tensor.dtype in (torch.int32, torch.int64):
        wrong = draw.choice([-1, -(2**31), 2**31 - 1, int(tensor.max()) + 1, torch.iinfo(tensor.dtype).max])
        return tensor.clone().masked_fill_(torch.rand(tensor.shape) < 0.6, wrong)
    if harm == "dtype":
        return tensor.to(torch.int8)
    if harm == "strided":
        return tensor[..., :1].clone().expand(tensor.shape)
    return tensor.narrow(dim, 0, max(0, tensor.shape[dim] - 1) * (harm != "empty")).clone()


@pytest.mark.parametrize("name", CASES)
def test_damaged_arguments_are_refused_or_harmless(build, draws, name):
    refusals = 0
    for draw in draws(60):
        arguments = list(CASES[name](build, draw))
        at = draw.choice(
            [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor | Packed | Quantized)]
        )
        if isinstance(wrong := arguments[at], Packed):
            arguments[at] = replace(wrong, values=damaged(wrong.values, draw))
        elif isinstance(wrong, Quantized):
            part, tensor = draw.choice(list(wrong.tensors.items()))
            arguments[at] = replace(wrong, **{part: damaged(tensor, draw)})
        else:
            arguments[at] = damaged(wrong, draw)
        try:
            load_kernel(name, "cpp")(*arguments)
        except (ValueError, ZeroDivisionError, RuntimeError):  # the last two from a wrapper that sizes its output
            refusals += 1
    assert refusals >= 10


def attend(table=((0, 1),), row=0, length=5, first=0):
    cache, numbers = torch.zeros(2, 1, 4, 8), (torch.tensor([number]) for number in (row, length, first))
    pages = cache, cache, torch.tensor(table, dtype=torch.int32), next(numbers), next(numbers)
    return kernels.decode_attention(torch.zeros(1, 2, 8), *pages, 1.0, None, next(numbers))


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"table": [[0, 2]]}, r"table\["),
        ({"table": [[-1, 0]]}, r"table\["),
        ({"row": 1}, "rows"),
        ({"length": 9}, "lengths"),
        ({"length": 0}, "cached >= 0"),
        ({"first": 5}, "firsts"),
    ],
)
def test_a_refusal_names_what_is_wrong(build, wrong, named):
    assert attend(table=[[-1, 1]], first=4).isfinite().all()
    with pytest.raises(ValueError, match=named):
        attend(**wrong)


def test_calls_that_no_wrapper_makes_are_refused(build):
    x, released = torch.zeros(2, 4), torch.zeros(2, 4)
    released.untyped_storage().resize_(0)
    for arguments, reason in [
        (("transpose", x), "no such kernel"),
        (("activate_and_mul", x, False), "number of arguments"),
        (("activate_and_mul", None, False, x), "wrong dtype"),
        (("activate_and_mul", x, x, x), "wrong dtype"),
        (("activate_and_mul", released, False, x[:, :2]), "wrong dtype"),
        (("activate_and_mul", x.to("meta"), False, x), "on meta"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call(*arguments)
