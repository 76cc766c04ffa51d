"""Choices are kept beside Triton's compiled kernels, so that a warm start measures nothing."""

import hashlib
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager

import baton_kernel


class Records:
    """Those of one kind of device, which hold until the kernels, this package, Triton or torch change."""

    def __init__(self, device_name: str, dtype: torch.dtype) -> None:
        digest = hashlib.sha256(f"{device_name} {dtype} {triton.__version__} {torch.__version__}".encode())
        for folder in (Path(baton_kernel.__file__).parent, Path(__file__).parent):
            for file in sorted(folder.rglob("*.py")):
                digest.update(file.read_bytes())
        self._files = get_cache_manager(digest.hexdigest())

    def get(self, question: str, answers: int) -> int | None:
        """Which of so many answers was chosen. None if none was, or the file is damaged."""
        path = self._files.get_file(_file_name(question))
        written = b"" if path is None else Path(path).read_bytes()
        return int(written) if written.isdigit() and int(written) < answers else None

    def put(self, question: str, answer: int) -> None:
        """Atomic, since the ranks of a host may all write it."""
        self._files.put(str(answer).encode(), _file_name(question))


def _file_name(question: str) -> str:
    return f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.choice"
