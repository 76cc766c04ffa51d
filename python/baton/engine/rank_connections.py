"""Registration, from the side that dials: a rank or a scheduler connects, and proves that it belongs to the worker."""

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

from baton.config.server_args import ServerArgs
from baton.engine.rank_messages import RANK_CONNECTIONS, SOCKET, ConnectionKind, Register, shared_settings
from baton.utils.auth import PeerSecrets, prove
from baton.utils.errors import StartupError
from baton.utils.net import keep_alive, listen
from baton.utils.rpc import Callee, encode_frame, read_frame

_RETRY_S = 0.05
_CONNECT_TIMEOUT_S = 5


@dataclass(frozen=True)
class RankConnections:
    """A rank's two connections to the engine, and where torch.distributed's rendezvous takes place."""

    steps: Callee
    control: Callee
    own_address: str  # from which it reaches the other ranks
    rendezvous_host: str
    rendezvous_listener: socket.socket | None


def connect_to_engine(args: ServerArgs, secrets: PeerSecrets, folder: str, rank: int) -> RankConnections:
    address = args.dist_address() if args.nnodes > 1 else f"{folder}/{SOCKET}"
    connections = [_connect(args, address) for _ in RANK_CONNECTIONS]
    host = args.dist_address()[0] if args.nnodes > 1 else "127.0.0.1"
    listener = listen(host, 0, "--dist-init-addr") if rank == 0 and args.topology.ranks > 1 else None
    steps, control = _register_rank(args, secrets, rank, connections, listener)
    return RankConnections(steps, control, connections[0].getsockname()[0] if args.nnodes > 1 else host, host, listener)


def connect_to_scheduler(args: ServerArgs, secrets: PeerSecrets, address: tuple[str, int], rank: int) -> list[Callee]:
    """Returns the connections for steps and for control."""
    return _register_rank(args, secrets, rank, [_connect(args, address) for _ in RANK_CONNECTIONS], None)


def register_scheduler(args: ServerArgs, secrets: PeerSecrets) -> tuple[socket.socket, socket.socket]:
    """Returns its connection to the engine, and the socket on which it listens for its ranks."""
    connection = _connect(args, args.dist_address())
    listener = listen(connection.getsockname()[0], 0, "--dist-init-addr")
    with connection.makefile("rb", buffering=1) as stream:  # which reads no further than it is asked to
        _register(args, secrets, args.node_rank, ConnectionKind.SCHEDULER, connection, stream, listener)
    return connection, listener


def _register_rank(
    args: ServerArgs,
    secrets: PeerSecrets,
    rank: int,
    connections: Sequence[socket.socket],
    listener: socket.socket | None,
) -> list[Callee]:
    callees = []
    for kind, connection in zip(RANK_CONNECTIONS, connections, strict=True):
        _register(args, secrets, rank, kind, connection, stream := connection.makefile("rb"), listener)
        callees.append(Callee(connection, stream))
    return callees


def _register(
    args: ServerArgs,
    secrets: PeerSecrets,
    number: int,
    kind: ConnectionKind,
    connection: socket.socket,
    stream: BinaryIO,
    listener: socket.socket | None,
) -> None:
    if args.nnodes > 1:
        keep_alive(connection, args.node_timeout, is_always_read=kind is not ConnectionKind.STEPS)
    proof = prove(secrets.accepted[0], "rank", msgspec.msgpack.decode(read_frame(stream), type=bytes))
    address = listener.getsockname()[:2] if listener else None
    connection.sendall(encode_frame(Register(number, kind, proof, shared_settings(args), address)))
    if refusal := msgspec.msgpack.decode(read_frame(stream), type=str):
        raise StartupError(f"Node 0 has refused this one: {refusal}.")


def _connect(args: ServerArgs, address: str | tuple[str, int]) -> socket.socket:
    deadline_s = time.monotonic() + args.dist_timeout
    while True:
        try:
            return _dial(address)
        except OSError as error:
            if time.monotonic() > deadline_s:
                is_engine = isinstance(address, str) or address == args.dist_address()
                who = "Node 0" if is_engine else f"The scheduler at {address[0]}"
                raise StartupError(
                    f"{who} did not answer in {args.dist_timeout:g} s (--dist-timeout): {error}."
                ) from None
        time.sleep(_RETRY_S)


def _dial(address: str | tuple[str, int]) -> socket.socket:
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        return connection
    connection = socket.create_connection(address, _CONNECT_TIMEOUT_S)
    connection.settimeout(None)
    return connection
