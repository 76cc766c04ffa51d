"""A rank's side of its registration: it connects to the engine twice, and proves that it belongs to the worker."""

import socket
import time
from dataclasses import dataclass

import msgspec

from baton.config.server_args import ServerArgs
from baton.engine.rank_messages import SOCKET, ConnectionKind, Register, shared_settings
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
    connections = [_connect(args, folder) for _ in ConnectionKind]
    host = args.dist_address()[0] if args.nnodes > 1 else "127.0.0.1"
    listener = listen(host, 0, "--dist-init-addr") if rank == 0 and args.topology.ranks > 1 else None
    callees = []
    for kind, connection in zip(ConnectionKind, connections, strict=True):
        if args.nnodes > 1:
            keep_alive(connection, args.node_timeout, is_always_read=kind is ConnectionKind.CONTROL)
        stream = connection.makefile("rb")
        proof = prove(secrets.accepted[0], "rank", msgspec.msgpack.decode(read_frame(stream), type=bytes))
        port = listener.getsockname()[1] if listener else 0
        connection.sendall(encode_frame(Register(rank, kind, proof, shared_settings(args), port)))
        if refusal := msgspec.msgpack.decode(read_frame(stream), type=str):
            raise StartupError(f"Node 0 has refused this one: {refusal}.")
        callees.append(Callee(connection, stream))
    steps, control = callees
    return RankConnections(steps, control, connections[0].getsockname()[0] if args.nnodes > 1 else host, host, listener)


def _connect(args: ServerArgs, folder: str) -> socket.socket:
    deadline_s = time.monotonic() + args.dist_timeout
    while True:
        try:
            return _dial(args, folder)
        except OSError as error:
            if time.monotonic() > deadline_s:
                raise StartupError(
                    f"Node 0 did not answer in {args.dist_timeout:g} s (--dist-timeout): {error}."
                ) from None
        time.sleep(_RETRY_S)


def _dial(args: ServerArgs, folder: str) -> socket.socket:
    if args.nnodes == 1:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"{folder}/{SOCKET}")
        return connection
    connection = socket.create_connection(args.dist_address(), _CONNECT_TIMEOUT_S)
    connection.settimeout(None)
    return connection
