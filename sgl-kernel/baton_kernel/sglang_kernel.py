"""Whether the `sglang-kernel` package, which holds FA3 and FlashMLA, may be loaded."""

from importlib.metadata import PackageNotFoundError, requires

import torch


def obstacle() -> str | None:
    """Why the package cannot serve. It uses torch's C++ ABI, so with another torch it may load and then crash."""
    try:
        pins = requires("sglang-kernel") or ()
    except PackageNotFoundError:
        return "needs the sglang-kernel package, which Baton's `cuda` extra installs"
    installed = torch.__version__.partition("+")[0]
    return None if f"torch=={installed}" in pins else f"needs a release of sglang-kernel for torch {installed}"
