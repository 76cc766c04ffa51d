"""`python -m baton.check_env`: reports this host's packages and hardware, and which back ends can load on it.

Back ends are probed in a child process, since loading one may crash or hang.
"""

import argparse
import importlib
import json
import os
import platform
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ctypes.util import find_library
from functools import partial
from importlib import metadata
from pathlib import Path

from baton.disaggregation.transports.base import TransportError
from baton.disaggregation.transports.catalog import TRANSPORTS, TransportEntry
from baton.disaggregation.transports.select import RDMA_DEVICES_FOLDER
from baton.utils.errors import StartupError
from baton.utils.version import __version__

Rows = Iterator[tuple[str, str]]

_PROBE_TIMEOUT_S = 120
_TOOL_TIMEOUT_S = 30
# The packages to report, each with the extra that installs it.
_PACKAGES = {
    **dict.fromkeys(("torch", "tokenizers", "safetensors", "huggingface-hub", "llguidance", "fastapi", "uvicorn")),
    "triton": "cuda",
    "cuda-bindings": "cuda",
    "sglang-kernel": "cuda",
    "flashinfer-python": "cuda",
    "sgl-deep-ep": "deepep",
    "sgl-deep-gemm": "deepep",
    "mooncake-transfer-engine-cuda13": "mooncake",
    "mooncake-transfer-engine": "mooncake-cuda12",
    "mooncake-transfer-engine-non-cuda": "mooncake-cpu",
    "nixl-cu13": "nixl",
    "nixl-cu12": "nixl-cuda12",
    "amd-mori": "mori",
}
_RELEVANT_VARIABLE = re.compile(
    r"(BATON|SGLANG|CUDA|HIP|NCCL|RCCL|GLOO|NVSHMEM|UCX|MC|MORI|TRITON|PYTORCH|OMP)_|(HOST_IP|WITH_NVIDIA_PEERMEM)$"
)
_SECRET_VARIABLE = re.compile(r"KEY|SECRET|PASSWORD|OTLP|TOKEN(?!S)")


def installed_versions() -> dict[str, str]:
    versions = {"baton": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _versions() -> Rows:
    installed = installed_versions()
    yield from installed.items()
    for package, extra in _PACKAGES.items():
        if package not in installed:
            yield package, f"not installed; it comes with baton-llm{f'[{extra}]' if extra else ''}"


def _host() -> Rows:
    yield "system", platform.platform()
    yield "cores", str(len(os.sched_getaffinity(0)))
    yield "memory", f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB"
    for node in sorted(Path("/sys/devices/system/node").glob("node[0-9]*")):
        yield f"NUMA {node.name}", f"CPUs {_read(node / 'cpulist')}"
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)  # a server raises its own limit to the hard one
    lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    for name, limit in (("open files", files), ("lockable bytes", lockable)):
        yield name, "unlimited" if limit == resource.RLIM_INFINITY else str(limit)
    for tool in ("gcc", "c++", "nvcc"):
        yield tool, shutil.which(tool) or "not on PATH"


def _gpus() -> Rows:
    if shutil.which("rocm-smi") is not None:
        yield "rocm-smi", _output("rocm-smi", "--showproductname", "--showdriverversion", "--showmeminfo", "vram")
        return
    if shutil.which("nvidia-smi") is None:
        yield "driver", "none found: neither nvidia-smi nor rocm-smi is on PATH"
        return
    columns = "index,name,memory.used,memory.total,compute_cap,pci.bus_id,driver_version"
    yield "nvidia-smi", _output("nvidia-smi", f"--query-gpu={columns}", "--format=csv")
    yield "topology", _output("nvidia-smi", "topo", "-m").partition("\n\nLegend")[0]
    yield "nvidia_peermem", "loaded" if Path("/sys/module/nvidia_peermem").exists() else "not loaded"
    yield "IBGDA", ibgda_support()


def ibgda_support(root: Path = Path("/")) -> str:
    """Reports whether IBGDA, which DeepEP needs between nodes, is available through the driver or GDRCopy."""
    driver = _read(root / "proc/driver/nvidia/params")
    if "EnableStreamMemOPs: 1" in driver and re.search(r"PeerMappingOverride=(0x)?1", driver):
        return "yes: by the driver's settings"
    parts = {"/dev/gdrdrv": (root / "dev/gdrdrv").exists(), "libgdrapi": find_library("gdrapi")}
    if absent := [name for name, is_there in parts.items() if not is_there]:
        return f"no: the driver lacks the settings for it, and GDRCopy lacks {' and '.join(absent)}"
    return "yes: by GDRCopy"


def rdma_ports(folder: Path = RDMA_DEVICES_FOLDER) -> Rows:
    ports = sorted(folder.glob("*/ports/*"))
    if not ports:
        yield "devices", f"none in {folder}"
    for port in ports:
        device, state = port.parent.parent, _read(port / "state").rpartition(" ")[2]
        details = state, _read(port / "link_layer"), _read(port / "rate"), f"NUMA {_read(device / 'device/numa_node')}"
        yield f"{device.name} port {port.name}", ", ".join(details)


def _environment() -> Rows:
    for name in sorted(filter(_RELEVANT_VARIABLE.match, os.environ)):
        yield name, "(hidden)" if _SECRET_VARIABLE.search(name) else os.environ[name]


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return "unknown"


def _output(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TOOL_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"failed: {error}"
    text = re.sub(r"\x1b\[\d*m", "", result.stdout + result.stderr).expandtabs().rstrip()
    return f"failed: {text}" if result.returncode else text


def _load(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise StartupError(f"{module} does not load ({error}); it comes with baton-llm[{extra}]") from None


def _cuda() -> str:
    import torch

    from baton.device.platforms import open_gpu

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

    from baton.device.platforms import has_gpu, platform_of
    from baton.layers.attention.backends import obstacle

    if lack := obstacle(name, platform_of(torch.device("cuda" if has_gpu() else "cpu"))):
        raise StartupError(f"it {lack}")
    if module:
        _load(module, "cuda")


def _flash_mla() -> None:
    from baton_kernel.sglang_kernel import obstacle

    if lack := obstacle():
        raise StartupError(f"it {lack}")
    _load("sgl_kernel.flashmla_ops", "cuda")


def _cpp() -> str:
    import torch

    from baton.selection.kernels import cpp_obstacle
    from baton_kernel.cpp.library import library

    if obstacle := cpp_obstacle(torch.float32):
        raise StartupError(f"it {obstacle}")
    return f"from {library().file.name}"


def _transport(entry: TransportEntry) -> str | None:
    return entry.load().probe()


# A probe raises the reason why its back end cannot load, or else may return a remark. No probe opens a port.
PROBES: dict[str, dict[str, Callable[[], str | None]]] = {
    "Devices and collectives": {
        "cuda": _cuda,
        "nccl": partial(_collectives, "nccl"),
        "gloo": partial(_collectives, "gloo"),
    },
    "Attention (--attention-backend)": {
        "fa3": partial(_attention, "fa3", "sgl_kernel.flash_attn"),
        "flashinfer": partial(_attention, "flashinfer", "flashinfer"),
        "triton": partial(_attention, "triton", "triton"),
        "cpp": _cpp,
        "torch_native": partial(_attention, "torch_native"),
    },
    "Sparse attention": {"flash_mla": _flash_mla},
    "Transports (--disaggregation-transfer-backend)": {
        name: partial(_transport, entry) for name, entry in TRANSPORTS.items()
    },
    "Dispatchers (--moe-a2a-backend)": {
        "none": partial(_collectives, "gloo"),
        "deepep": partial(_load, "deep_ep", "deepep"),
    },
    "Experts under DeepEP": {"deep_gemm": partial(_load, "deep_gemm", "deepep")},
}
_BY_NAME = {name: probe for probes in PROBES.values() for name, probe in probes.items()}


def run_probes(names: Sequence[str] = tuple(_BY_NAME), timeout_s: float = _PROBE_TIMEOUT_S) -> dict[str, str]:
    """Returns each back end's verdict. Probes share a child process until one ends it; that one is tried again in a
    fresh process, so that it is not blamed for another's fault.
    """
    verdicts: dict[str, str] = {}
    while waiting := [name for name in names if name not in verdicts]:
        answers, ending = _in_one_process(waiting, timeout_s)
        verdicts |= zip(waiting, answers or [f"no: loading it {ending}"], strict=False)
    return verdicts


def _in_one_process(names: Sequence[str], timeout_s: float) -> tuple[list[str], str]:
    with tempfile.NamedTemporaryFile("r") as answers:  # libraries write to the standard streams
        program = "from baton.check_env import answer_probes; answer_probes()"
        command = [sys.executable, "-c", program, answers.name, *names]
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


def answer_probes() -> None:
    """The child process: appends the verdict on each back end in its arguments to the file that comes first."""
    with Path(sys.argv[1]).open("a") as file:
        for asked in sys.argv[2:]:
            print(json.dumps(" ".join(_verdict(asked).split())), file=file, flush=True)
    os._exit(0)  # a library's threads must not hold up the report


def _show(title: str, rows: Rows) -> None:
    listed = list(rows)
    width = max((len(name) for name, _ in listed), default=0)
    print(title)
    for name, text in listed:
        print(f"  {name:{width}}  " + text.replace("\n", "\n" + " " * (width + 4)))
    print(flush=True)


def main() -> None:
    argparse.ArgumentParser("python -m baton.check_env", description=__doc__).parse_args()
    _show("Versions", _versions())
    _show("Host", _host())
    _show("GPUs", _gpus())
    _show("RDMA", rdma_ports())
    _show("Environment", _environment())
    verdicts = run_probes()
    for title, probes in PROBES.items():
        _show(title, ((name, verdicts[name]) for name in probes))


if __name__ == "__main__":
    main()
