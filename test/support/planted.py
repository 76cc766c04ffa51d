"""Wrong kernels, for the start-up checks to find.

Torch's references stand in for Triton's kernels, which would be slow in the interpreter, and a fault is put around one.
The C++ kernels are the real ones.
"""

from importlib import import_module
from types import SimpleNamespace

import torch

from baton_kernel.fp8 import Fp8
from baton_kernel.paged_field import PagedField


def plant(monkeypatch, vendors=(), **faults):
    """Each fault takes the right kernel and gives a wrong one. Only the `vendors` suit: {"kernel.library": fault}."""

    def load(module):
        if module.endswith("cpp.kernels"):
            right = vars(import_module(module))
            return SimpleNamespace(**right | {name: fault(right[name]) for name, fault in faults.items()})
        package, _, kind = module.rpartition(".")
        name, reference = package.rpartition(".")[2], import_module(f"{package}.reference")
        if kind == "reference":
            return reference
        fault = faults.get(name) if kind == "fused" else dict(vendors).get(f"{name}.{kind}")
        kernel = (fault or (lambda right: right))(getattr(reference, name))
        return SimpleNamespace(**{name: kernel}, suits=lambda device: f"{name}.{kind}" in vendors)

    monkeypatch.setattr("baton_kernel.import_module", load)


def does_not_load(kernel):
    raise ImportError("libplanted.so: cannot open shared object file")


def does_not_launch(kernel):
    def wrong(*arguments):
        raise RuntimeError("out of resource: shared memory")

    return wrong


def wrong_result(kernel, change=lambda result: result.roll(1, -1)):
    def wrong(*arguments):
        result = kernel(*arguments)
        if isinstance(result, Fp8):
            return Fp8(result.values, 2 * result.scales, result.block)
        return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)

    return wrong


def wrong_token(kernel):
    return wrong_result(kernel, lambda tokens: (tokens - 1).abs())


def skips_the_cache(kernel):
    """It returns the right result, and leaves its paged fields as they were."""

    def copied(value):
        if isinstance(value, PagedField):
            return value._replace(cache=value.cache.clone())
        return tuple(map(copied, value)) if type(value) is tuple else value

    return lambda *arguments: kernel(*copied(arguments))


def wrong_write(position):
    """It returns the right result, and leaves the argument at this position as it was."""

    def fault(kernel):
        def wrong(*arguments):
            written = arguments[position]
            return kernel(
                *arguments[:position], written if written is None else written.clone(), *arguments[position + 1 :]
            )

        return wrong

    return fault


def stray_write(kernel):
    """Of `rope_and_cache`: into a slot that it was not given."""

    def wrong(*arguments):
        arguments[6][-1, 0, -1] = 1
        return kernel(*arguments)

    return wrong


def reads_whole_pages(kernel):
    """Of attention: it gives the slots past a length no weight, but it loads them."""

    def wrong(q, keys, values, table, rows, lengths, *others):
        last_pages = values[table[rows, (lengths - 1) // values.shape[2]].long()]
        return kernel(q, keys, values, table, rows, lengths, *others) + 0 * last_pages.sum()

    return wrong


def reads_few_pages(kernel):
    def wrong(q, keys, values, table, rows, lengths, *others):
        return kernel(q, keys, values, table, rows, lengths.clamp(max=4 * keys.shape[2]), *others)

    return wrong


def in_batches(fault):
    """Only from the size at which FlashInfer takes over."""
    return lambda kernel: lambda q, *others: (fault(kernel) if len(q) >= 9 else kernel)(q, *others)


def wrong_from(tokens):
    """As if only its tile for many tokens were."""
    return lambda kernel: lambda x, *others: (wrong_result(kernel) if len(x) >= tokens else kernel)(x, *others)


def wrong_in_one_row(kernel):
    def change(result):
        return torch.cat([result[:-1], -result[-1:]]) if len(result) > 20 else result

    return wrong_result(kernel, change)
