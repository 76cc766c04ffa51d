"""The compiled library: which build suits this CPU, and how calls reach it."""

import ctypes
import platform
import struct
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

Argument = Tensor | float | None

# As `Call` and `Argument` in csrc, and in the order of its `Dtype`.
HEADER, ARGUMENT = struct.Struct("24sq"), struct.Struct("qdPq4q4q")
_DTYPES = None, float, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32, torch.int64
_CODES = {dtype: code for code, dtype in enumerate((*_DTYPES, torch.bool))}
_PADDING = [(0,) * (4 - dims) for dims in range(5)]
_BUILDS = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}  # by what torch has found that this x86 CPU runs


class Recording(Protocol):
    """A capture, which takes calls instead of the library."""

    def add(self, encoded: bytes, arguments: Sequence[Argument]) -> None: ...

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Library:
    """One build of the kernels."""

    def __init__(self, file: Path) -> None:
        loaded = ctypes.CDLL(str(file))
        self.file = file
        self.panel_rows: int = loaded.baton_panel_rows()
        self._run = loaded.baton_run
        self._run.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_char_p)
        self._run.restype = ctypes.c_char_p

    def run(self, calls: bytes) -> None:
        """Runs encoded calls without the GIL, on as many threads as torch would use."""
        kernel = ctypes.c_char_p()
        if reason := self._run(calls, len(calls), torch.get_num_threads(), kernel):
            raise ValueError(f"The kernel {(kernel.value or b'').decode()} refuses a call: {reason.decode()}")


@cache
def library() -> Library:
    """The widest build that this CPU runs. Raises OSError, which says why, if there is none."""
    capability = torch.backends.cpu.get_cpu_capability()
    names = ("neon",) if platform.machine() in ("aarch64", "arm64") else _BUILDS.get(capability)
    if not names:
        raise OSError("this CPU has neither AVX2 nor NEON")
    files = [file for name in names for file in Path(__file__).parent.glob(f"_{name}.*so")]
    if not files:
        raise OSError("it was not built; install a C++ compiler, then Baton from source with --no-cache-dir")
    return Library(files[0])


def call(kernel: str, *arguments: Argument) -> None:
    encoded = b"".join([HEADER.pack(kernel.encode(), len(arguments)), *map(_encoded, arguments)])
    if (capture := recording.get()) is None:
        library().run(encoded)
    else:
        capture.add(encoded, arguments)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocates a kernel's output."""
    capture = recording.get()
    return torch.empty(shape, dtype=dtype, device="cpu") if capture is None else capture.empty(shape, dtype)


def _encoded(argument: Argument) -> bytes:
    if not isinstance(argument, Tensor):
        return ARGUMENT.pack(_CODES[None if argument is None else float], argument or 0, 0, 0, *_PADDING[0] * 2)
    shape = argument.shape
    if not argument.is_cpu or len(shape) > 4:
        raise ValueError(f"No C++ kernel takes a tensor of {len(shape)} dimensions on {argument.device}")
    code, padding = _CODES.get(argument.dtype, len(_CODES)), _PADDING[len(shape)]
    return ARGUMENT.pack(code, 0, argument.data_ptr(), len(shape), *shape, *padding, *argument.stride(), *padding)
