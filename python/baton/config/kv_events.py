"""The value of `--kv-events-config`: where a worker publishes its KV events. The keys are SGLang's."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from baton.utils.errors import StartupError
from baton.utils.flags import json_object
from baton.utils.net import canonical_host, is_loopback

FLAG = "--kv-events-config"
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"  # SGLang's is on every interface, but events reveal prompts
_WILDCARDS = ("*", "0.0.0.0", "::")
_TCP = re.compile(r"tcp://(\[.+\]|[^:]+):([0-9]{1,9})")
_LAST_PORT = 65535


@dataclass(frozen=True)
class Endpoint:
    """A ZeroMQ address: a host and a TCP port, or the path of a Unix socket and no port."""

    host: str
    port: int | None
    binds: bool  # or else connects to a subscriber that listens there

    def __post_init__(self) -> None:
        if self.port is not None and not 0 < self.port <= _LAST_PORT:
            raise StartupError(f"{FLAG} needs port {self.port}, but ports run from 1 to {_LAST_PORT}.")

    def __str__(self) -> str:
        return f"ipc://{self.host}" if self.port is None else f"tcp://{self.url_host}:{self.port}"

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def is_local(self) -> bool:
        return self.port is None or is_loopback(self.host)

    def moved(self, offset: int, suffix: str = "_dp") -> "Endpoint":
        """The endpoint of the DP rank `offset`. A path has no port to raise, and gets a suffix."""
        if self.port is not None:
            return replace(self, port=self.port + offset)
        return replace(self, host=f"{self.host}{suffix}{offset}") if offset else self


class KVEventsConfig(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The keys of `--kv-events-config`."""

    publisher: Literal["null", "zmq"]
    endpoint: str | None = None
    bind: bool | None = None
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Annotated[int, Meta(ge=0)] = 10_000
    hwm: Annotated[int, Meta(ge=1, lt=2**31)] = 10_000  # batches that may wait for one subscriber
    max_queue_size: int | None = None  # has no effect, since nothing is queued before the socket
    format: Literal["default", "dynamo"] = "default"  # they differ only in what hashes cover under EAGLE

    @property
    def live(self) -> Endpoint:
        """DP rank 0's PUB socket. As in SGLang, it connects to a named host unless `bind` says otherwise."""
        host, port = _parse("endpoint", DEFAULT_ENDPOINT if self.endpoint is None else self.endpoint)
        binds = self.endpoint is None or port is None or host in _WILDCARDS
        if self.bind is False and host in _WILDCARDS:
            raise StartupError(f'{FLAG} cannot connect to {self.endpoint}; name a host, or leave out "bind".')
        return Endpoint(host, port, binds if self.bind is None else self.bind)

    @property
    def replay(self) -> Endpoint | None:
        """DP rank 0's ROUTER socket."""
        if self.replay_endpoint is None:
            return None
        return Endpoint(*_parse("replay_endpoint", self.replay_endpoint), binds=True)

    def bound_ports(self, dp_ranks: int) -> list[int]:
        """The TCP ports on which a worker listens. Raises StartupError if two of its sockets would collide."""
        firsts = [first for first in (self.live, self.replay) if first and first.binds]
        bound = [first.moved(dp_rank) for first in firsts for dp_rank in range(dp_ranks)]
        if len({endpoint.port or endpoint.host for endpoint in bound}) < len(bound):
            raise StartupError(
                f"In {FLAG}, {self.live} and {self.replay} collide: each takes a port for every DP rank, so give "
                f'"replay_endpoint" one that is at least {dp_ranks} away.'
            )
        return [endpoint.port for endpoint in bound if endpoint.port]

    def with_ports_moved(self, offset: int) -> str:
        """The flag's value for another worker on this host. A subscriber to which workers connect stays as it is."""
        live, replay = self.live, self.replay and str(self.replay.moved(offset, "_"))
        endpoint = str(live.moved(offset, "_") if live.binds else live)
        moved = structs.replace(self, endpoint=endpoint, bind=live.binds, replay_endpoint=replay)
        return msgspec.json.encode(moved).decode()


def read_kv_events_config(text: str | None) -> KVEventsConfig | None:
    """Checks the flag's value. Returns None if nothing is to be published."""
    example = '{"publisher": "zmq"}'
    if not text or not (keys := json_object(text, f"{FLAG} must be a JSON object, such as {example}.")):
        return None
    if "publisher" not in keys:
        raise StartupError(f'{FLAG} names no publisher, so nothing would be published; add "publisher": "zmq".')
    try:
        config = msgspec.convert(keys, KVEventsConfig, strict=False)
        msgspec.json.encode(config)  # refuses text that is not Unicode
    except (msgspec.ValidationError, UnicodeError) as error:
        known = ", ".join(KVEventsConfig.__struct_fields__)
        raise StartupError(f"{FLAG} is not valid: {error}. It looks like {example}, with the keys {known}.") from None
    if config.publisher == "null":
        return None
    config.bound_ports(dp_ranks=1)
    return config


def _parse(key: str, text: str) -> tuple[str, int | None]:
    if (path := text.removeprefix("ipc://")) not in (text, "", "*") and path.isprintable():
        return path, None
    try:
        if match := _TCP.fullmatch(text):
            host = match[1] if match[1] == "*" else canonical_host(match[1])
            return "127.0.0.1" if host == "localhost" else host, int(match[2])  # ZeroMQ binds no host name
    except ValueError:
        pass
    raise StartupError(f'In {FLAG}, "{key}" cannot be {text!r}; write it like {DEFAULT_ENDPOINT} or ipc:///path.')
