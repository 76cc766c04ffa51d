"""Turns `--disaggregation-transfer-backend` into transports. Back ends are imported only when opened."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from baton.disaggregation.transports.base import Memory, Transport, TransportError, TransportOptions

logger = logging.getLogger(__name__)

RDMA_DEVICES_FOLDER = Path("/sys/class/infiniband")


def _tcp(memory: Memory, options: TransportOptions) -> Transport:
    from baton.disaggregation.transports.tcp import TcpTransport

    return TcpTransport(memory, options)


def _check_devices(options: TransportOptions) -> None:
    present = _rdma_devices()
    if unknown := [device for device in options.ib_devices if device not in present]:
        raise TransportError(
            f"--disaggregation-ib-device names {', '.join(unknown)}, but this host has "
            + (f"only {', '.join(present)}" if present else "no RDMA device: leave the flag out")
        )


def _mooncake(memory: Memory, options: TransportOptions) -> Transport:
    from baton.disaggregation.transports.mooncake import MooncakeTransport

    _check_devices(options)
    return MooncakeTransport(memory, options)


def _mooncake_tcp(memory: Memory, options: TransportOptions) -> Transport:
    return _mooncake(memory, replace(options, ib_devices=()))


def _cuda_ipc(memory: Memory, options: TransportOptions) -> Transport:
    from baton.disaggregation.transports.cuda_ipc import CudaIpcTransport

    return CudaIpcTransport(memory, options)


def _nixl(memory: Memory, options: TransportOptions) -> Transport:
    from baton.disaggregation.transports.nixl import NixlTransport

    _check_devices(options)
    return NixlTransport(memory, options)


def _mori(memory: Memory, options: TransportOptions) -> Transport:
    from baton.disaggregation.transports.mori import MoriTransport

    _check_devices(options)
    return MoriTransport(memory, options)


_OPENERS: dict[str, Callable[[Memory, TransportOptions], Transport]] = {
    "tcp": _tcp,
    "mooncake": _mooncake,
    "mooncake_tcp": _mooncake_tcp,
    "cuda_ipc": _cuda_ipc,
    "nixl": _nixl,
    "mori": _mori,
}
BACKENDS: tuple[str, ...] = ("auto", *_OPENERS)


def open_transports(backend: str, memory: Memory, options: TransportOptions) -> list[Transport]:
    """The transports that the back end stands for, in order of preference."""
    if backend not in BACKENDS:
        raise TransportError(f"there is no transfer backend {backend!r}: choose one of {', '.join(BACKENDS)}")
    transports = _open_available(memory, options) if backend == "auto" else [_OPENERS[backend](memory, options)]
    logger.info("Transfer backend %s: using %s", backend, ", then ".join(transport.name for transport in transports))
    return transports


def _open_available(memory: Memory, options: TransportOptions) -> list[Transport]:
    transports: list[Transport] = []
    try:
        if memory.cuda_device is not None:
            transports += _open_if_possible("cuda_ipc", memory, options)
        # Mooncake listens on every interface, which only RDMA is worth.
        if options.ib_devices:
            transports.append(_mooncake(memory, options))
        elif active := tuple(device for device in _rdma_devices() if _has_active_port(device)):
            transports += _open_if_possible("mooncake", memory, replace(options, ib_devices=active))
        transports.append(_tcp(memory, options))
    except BaseException:
        for transport in transports:
            transport.close()
        raise
    return transports


def _open_if_possible(backend: str, memory: Memory, options: TransportOptions) -> list[Transport]:
    try:
        return [_OPENERS[backend](memory, options)]
    except TransportError as error:
        logger.warning("Not using %s: %s", backend, error)
        return []


def _rdma_devices() -> list[str]:
    return sorted(path.name for path in RDMA_DEVICES_FOLDER.glob("*"))


def _has_active_port(device: str) -> bool:
    return any("ACTIVE" in state.read_text() for state in (RDMA_DEVICES_FOLDER / device).glob("ports/*/state"))
