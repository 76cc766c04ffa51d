"""NUMA and NIC affinity: binds a rank to its GPU's NUMA node, and picks the RDMA device nearest to that GPU."""

import ctypes
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

SYSFS = Path("/sys")

_FLAG = "--disaggregation-ib-device"
_MAP_EXAMPLE = '{"0": "mlx5_0", "1": "mlx5_1,mlx5_2"}'
_LIBNUMA = "libnuma.so.1"
_MPOL_PREFERRED = 1


def bind_to_numa_node(pci_bus_id: str) -> None:
    """Binds this process to a device's NUMA node, unless that is unknown or has no CPU that we may use."""
    node = _numa_node(_pci_device(pci_bus_id))
    if node is None or not (cpus := _cpus_of(node) & os.sched_getaffinity(0)):
        return
    _confine_threads(cpus)
    _prefer_memory(node)
    logger.info("Bound to NUMA node %d, with %d CPUs", node, len(cpus))


def nearest_ib_devices(
    setting: str | None, gpu: int | None, pci_bus_id: str | None, local_rank: int
) -> tuple[str, ...]:
    """Returns a rank's RDMA devices: its GPU's entry in a map, or the nearest in a list. Without a GPU, all."""
    text = (setting or "").strip()
    if not text:
        return ()
    if text.startswith(("{", "[")) or text.endswith(".json") or "/" in text:
        return _mapped_devices(_read_map(text), gpu)
    names = _device_names(text)
    # A misspelt name must reach the transport, which refuses it, even if another device is nearer.
    if gpu is None or not all(_ib_device(name).exists() for name in names):
        return names
    closeness = {name: _closeness(_pci_device(pci_bus_id), name) if pci_bus_id else (0, False) for name in names}
    nearest = [name for name in names if closeness[name] == max(closeness.values())]
    return (nearest[local_rank % len(nearest)],)


def _pci_device(pci_bus_id: str) -> Path:
    return SYSFS / "bus/pci/devices" / pci_bus_id.lower()


def _ib_device(name: str) -> Path:
    return SYSFS / "class/infiniband" / name


def _numa_node(device: Path) -> int | None:
    try:
        node = int((device / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def _cpus_of(node: int) -> set[int]:
    try:
        text = (SYSFS / f"devices/system/node/node{node}/cpulist").read_text()
    except OSError:
        return set()
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1)}


def _confine_threads(cpus: set[int]) -> None:
    """Sets the CPU affinity of every thread, also of those that start meanwhile. Later threads inherit it."""
    confined: set[int] = set()
    while threads := {int(task.name) for task in Path("/proc/self/task").iterdir()} - confined:
        for thread in threads:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
        confined |= threads


def _prefer_memory(node: int) -> None:
    """Sets the memory policy of this thread and its future ones. Other threads allocate on the node they run on."""
    try:
        libnuma = ctypes.CDLL(_LIBNUMA, use_errno=True)
    except OSError:
        logger.info("Cannot prefer the memory of NUMA node %d: install libnuma (on Debian or Ubuntu, libnuma1)", node)
        return
    mask = (ctypes.c_uint64 * (node // 64 + 1))()
    mask[node // 64] = 1 << node % 64
    bits = 64 * len(mask) + 1  # the kernel reads one fewer than it is told
    # Containers commonly forbid the call, and numa_set_preferred would not tell us.
    if libnuma.set_mempolicy(_MPOL_PREFERRED, mask, ctypes.c_ulong(bits)):
        logger.info("Cannot prefer the memory of NUMA node %d: %s", node, os.strerror(ctypes.get_errno()))


def _closeness(gpu: Path, name: str) -> tuple[int, bool]:
    """Ranks a NIC by the depth of the PCI bridge that it shares with the GPU, and then by a shared NUMA node."""
    nic = _ib_device(name) / "device"
    shared = Path(os.path.commonpath([gpu.resolve(), nic.resolve()]))
    depth = sum(":" in part for part in shared.relative_to(SYSFS.resolve()).parts)
    node = _numa_node(gpu)
    return depth, node is not None and node == _numa_node(nic)


def _device_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not names or not all(re.fullmatch(r"\w[\w.:-]*", name) for name in names):
        raise StartupError(f"{_FLAG} has {text!r}; list devices with commas, like mlx5_0,mlx5_1.")
    return names


def _read_map(setting: str) -> dict[int, tuple[str, ...]]:
    try:
        entries = json.loads(setting if setting.startswith(("{", "[")) else Path(setting).read_bytes())
    except OSError as error:
        raise StartupError(f"{_FLAG} names {setting!r}, which cannot be read: {error.strerror}.") from None
    except ValueError:
        entries = None
    is_map = isinstance(entries, dict) and all(k.isdecimal() and isinstance(v, str) for k, v in entries.items())
    if not (is_map and entries):
        raise StartupError(f"{_FLAG} must map GPU numbers to devices in JSON, like {_MAP_EXAMPLE}.")
    return {int(gpu): _device_names(names) for gpu, names in entries.items()}


def _mapped_devices(by_gpu: dict[int, tuple[str, ...]], gpu: int | None) -> tuple[str, ...]:
    if gpu is None:
        return tuple(dict.fromkeys(name for names in by_gpu.values() for name in names))
    if gpu not in by_gpu:
        raise StartupError(f"{_FLAG} maps only GPUs {', '.join(map(str, by_gpu))}; add an entry for GPU {gpu}.")
    return by_gpu[gpu]
