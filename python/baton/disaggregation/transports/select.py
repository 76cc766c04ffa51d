"""Turns `--disaggregation-transfer-backend` into transports. Back ends are imported only when opened."""

import logging
from dataclasses import replace
from pathlib import Path

from baton.disaggregation.transports.base import Memory, Transport, TransportError, TransportOptions
from baton.disaggregation.transports.catalog import BACKENDS, TRANSPORTS
from baton.utils.net import is_loopback

logger = logging.getLogger(__name__)

RDMA_DEVICES_FOLDER = Path("/sys/class/infiniband")


def open_transports(backend: str, memory: Memory, options: TransportOptions) -> list[Transport]:
    """Opens the transports that a value of the flag stands for, in order of preference."""
    if backend not in BACKENDS:
        raise TransportError(f"there is no transfer backend {backend!r}: choose one of {', '.join(BACKENDS)}")
    if backend == "auto":
        transports = _open_available(memory, options)
    elif backend == "mooncake":  # as in SGLang, it finds its own devices, and takes TCP only if there are none
        transports = _open_mooncake_rdma(memory, options) or [_open(backend, memory, options)]
    else:
        transports = [_open(backend, memory, options)]
    logger.info("Transfer backend %s: using %s", backend, ", then ".join(transport.name for transport in transports))
    return transports


def _open(backend: str, memory: Memory, options: TransportOptions) -> Transport:
    entry = TRANSPORTS[backend]
    if not entry.uses_rdma:
        options = replace(options, ib_devices=())
    _check_devices(options)
    return entry.load()(memory, options)


def _check_devices(options: TransportOptions) -> None:
    present = _rdma_devices()
    if unknown := [device for device in options.ib_devices if device not in present]:
        raise TransportError(
            f"--disaggregation-ib-device names {', '.join(unknown)}, but this host has "
            + (f"only {', '.join(present)}" if present else "no RDMA device: leave the flag out")
        )


def _open_available(memory: Memory, options: TransportOptions) -> list[Transport]:
    _check_devices(options)
    transports: list[Transport] = []
    try:
        if memory.cuda_device is not None:
            transports += _open_if_possible("cuda_ipc", memory, options)
        transports += _open_rdma(memory, options)
        transports.append(_open("tcp", memory, options))
    except BaseException:
        for transport in transports:
            transport.close()
        raise
    return transports


def _open_rdma(memory: Memory, options: TransportOptions) -> list[Transport]:
    """Opens Mooncake for `auto`. It exposes the KV pool on every interface, so it needs RDMA and a wildcard --host."""
    if not options.finds_rdma or not (options.ib_devices or _active_devices()):
        return []
    if options.bind_host not in ("0.0.0.0", "::"):
        logger.log(
            logging.INFO if is_loopback(options.bind_host) and not options.ib_devices else logging.WARNING,
            "Not using RDMA: Mooncake would listen on every interface, and --host is %s. "
            "To allow that, give --host 0.0.0.0 or --disaggregation-transfer-backend mooncake",
            options.bind_host,
        )
        return []
    return _open_mooncake_rdma(memory, options)


def _open_mooncake_rdma(memory: Memory, options: TransportOptions) -> list[Transport]:
    """Opens Mooncake on the devices that were named, or else on those of the host's that it can use."""
    if options.ib_devices:
        return [_open("mooncake", memory, options)]
    if not (devices := _active_devices()):
        return []
    return _open_if_possible("mooncake", memory, replace(options, ib_devices=devices, needs_every_device=False))


def _open_if_possible(backend: str, memory: Memory, options: TransportOptions) -> list[Transport]:
    try:
        return [_open(backend, memory, options)]
    except TransportError as error:
        logger.warning("Not using %s: %s", backend, error)
        return []


def _rdma_devices() -> list[str]:
    return sorted(path.name for path in RDMA_DEVICES_FOLDER.glob("*"))


def _active_devices() -> tuple[str, ...]:
    return tuple(filter(_has_active_port, _rdma_devices()))


def _has_active_port(device: str) -> bool:
    return any("ACTIVE" in state.read_text() for state in (RDMA_DEVICES_FOLDER / device).glob("ports/*/state"))
