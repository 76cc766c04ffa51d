"""What the hand-off machines have to tell the world."""

from dataclasses import dataclass, field

from msgspec import Struct

from baton.core.handoff.io import Cause, Effect
from baton.core.messages import Transfer


class Failure(Struct, frozen=True):
    room: int | None
    cause: Cause
    detail: str
    fell_back: bool = False


@dataclass
class Journal:
    effects: list[Effect] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def take(self) -> "Journal":
        taken = Journal(self.effects, self.transfers, self.failures)
        self.effects, self.transfers, self.failures = [], [], []
        return taken
