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
    quarantines_s: list[float] = field(default_factory=list)  # the lengths of those that have ended

    def take(self) -> "Journal":
        taken = Journal(self.effects, self.transfers, self.failures, self.quarantines_s)
        self.effects, self.transfers, self.failures, self.quarantines_s = [], [], [], []
        return taken
