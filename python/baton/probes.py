"""Tries to load each back end, in another process: a native library may crash or hang as it is imported."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from baton.disaggregation.transports.base import TransportError
from baton.disaggregation.transports.catalog import TRANSPORTS, Entry
from baton.errors import StartupError

_TIMEOUT_S = 120


def _load(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise StartupError(f"{module} does not load ({error}); it comes with baton-llm[{extra}]") from None


def _cuda() -> str:
    import torch

    from baton.platforms import open_gpu

    if torch.version.cuda is None and torch.version.hip is None:
        raise StartupError(f"torch {torch.__version__} is built without CUDA or ROCm")
    torch.cuda.current_device()  # starts CUDA, whose error says what is wrong with the driver
    return f"torch sees {torch.cuda.device_count()} GPUs; the first is {open_gpu(0).description}"


def _collectives(name: str) -> None:
    import torch

    if not torch.distributed.is_backend_available(name):
        raise StartupError(f"torch {torch.__version__} is built without it")


def _attention(name: str, module: str | None = None) -> None:
    import torch

    from baton.layers.attention.backends import obstacle
    from baton.platforms import has_gpu, platform_of

    if lack := obstacle(name, platform_of(torch.device("cuda" if has_gpu() else "cpu"))):
        raise StartupError(f"it {lack}")
    if module:
        _load(module, "cuda")


def _transport(entry: Entry) -> str:
    return entry.load().probe()


# Each raises the reason why its back end cannot load, or else may return a remark. None opens a port.
PROBES: dict[str, dict[str, Callable[[], str | None]]] = {
    "Devices and collectives": {
        "cuda": _cuda,
        "nccl": partial(_collectives, "nccl"),
        "gloo": partial(_collectives, "gloo"),
    },
    "Attention (--attention-backend)": {
        "fa3": partial(_attention, "fa3", "flashinfer"),
        "flashinfer": partial(_attention, "flashinfer", "flashinfer"),
        "triton": partial(_attention, "triton", "triton"),
        "torch_native": partial(_attention, "torch_native"),
    },
    "Transports (--disaggregation-transfer-backend)": {
        name: partial(_transport, entry) for name, entry in TRANSPORTS.items()
    },
    "Dispatchers (--moe-a2a-backend)": {
        "none": partial(_collectives, "gloo"),
        "deepep": partial(_load, "deep_ep", "deepep"),
    },
}
_BY_NAME = {name: probe for probes in PROBES.values() for name, probe in probes.items()}


def run_probes(names: Sequence[str] = tuple(_BY_NAME), timeout_s: float = _TIMEOUT_S) -> dict[str, str]:
    """They share a process until one ends it. That one gets a fresh process, so it is not blamed for another."""
    verdicts: dict[str, str] = {}
    while waiting := [name for name in names if name not in verdicts]:
        answers, ending = _in_one_process(waiting, timeout_s)
        verdicts |= zip(waiting, answers or [f"no: loading it {ending}"], strict=False)
    return verdicts


def _in_one_process(names: Sequence[str], timeout_s: float) -> tuple[list[str], str]:
    with tempfile.NamedTemporaryFile("r") as answers:  # libraries write to the standard streams
        command = [sys.executable, "-m", "baton.probes", answers.name, *names]
        quiet = subprocess.DEVNULL
        try:
            status = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=timeout_s).returncode
            ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        except subprocess.TimeoutExpired:
            ending = f"did not end in {timeout_s:g} s"
        return [json.loads(line) for line in answers], ending


def _verdict(name: str) -> str:
    try:
        remark = _BY_NAME[name]()
    except (StartupError, TransportError) as error:
        return f"no: {error}"
    except Exception as error:
        return f"no: {type(error).__name__}: {error}"
    return f"yes: {remark}" if remark else "yes"


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as file:
        for asked in sys.argv[2:]:
            print(json.dumps(" ".join(_verdict(asked).split())), file=file, flush=True)
    os._exit(0)  # a library's threads must not hold up the report
