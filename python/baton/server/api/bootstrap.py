"""The fields by which a router tells both workers where a prompt's hand-off takes place."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field

from baton.core.messages import Bootstrap
from baton.errors import RequestError
from baton.peers import peer_host
from baton.server.api.schema import Items, Schema, per_prompt

ROOMS = 2**63
NO_TRANSFER_HOST = "2.2.2.2"  # what SGLang's warm-ups and benchmarks send; it is never to be dialled

T = TypeVar("T")
Host = Annotated[str, Field(max_length=255), AfterValidator(peer_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
Room = Annotated[int, Field(ge=0, lt=ROOMS)]


class BootstrapFields(Schema):
    bootstrap_host: Host | Items[Host | None] | None = None
    bootstrap_port: Port | Items[Port | None] | None = None
    bootstrap_room: Room | Items[Room | None] | None = None

    def bootstraps(self, prompts: int, n: int, default_port: int) -> list[Bootstrap | None]:
        """One for each prompt: its `n` samples share a hand-off."""
        hosts = _spread(self.bootstrap_host, prompts, n, "bootstrap_host")
        ports = _spread(self.bootstrap_port, prompts, n, "bootstrap_port")
        rooms = _spread(self.bootstrap_room, prompts, n, "bootstrap_room")
        if isinstance(self.bootstrap_room, int):
            rooms = [(self.bootstrap_room + i) % ROOMS for i in range(prompts)]
        return [_bootstrap(h, p or default_port, r) for h, p, r in zip(hosts, ports, rooms, strict=True)]


def _spread(value: T | list[T | None] | None, prompts: int, n: int, name: str) -> list[T | None]:
    if isinstance(value, list) and len(value) == prompts * n:  # routers send one for each sample of a chat
        return value[::n]
    return per_prompt(value, prompts, name)


def _bootstrap(host: str | None, port: int, room: int | None) -> Bootstrap | None:
    if host == NO_TRANSFER_HOST or (host is None and room is None):
        return None
    if host is None or room is None:
        missing = "bootstrap_host" if host is None else "bootstrap_room"
        raise RequestError(f"{missing} is missing: send both bootstrap_host and bootstrap_room.", param=missing)
    return Bootstrap(host, port, room)
