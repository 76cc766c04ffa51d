"""What a parser makes of a reply, or of one piece of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    """What a part of a reply is."""

    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


@dataclass(slots=True)
class Part:
    """A run of reasoning, of content, or of one call's arguments. No other part comes between those of a call."""

    kind: Kind
    text: str
    index: int = 0  # of a call
    name: str | None = None  # only in the part that opens a call


class Collector:
    """A buffer of parsed fragments, which keeps their order and joins neighbours of one kind."""

    def __init__(self) -> None:
        self._runs: list[tuple[Kind, int, str | None, list[str]]] = []

    def reasoning(self, text: str) -> None:
        self._append(Kind.REASONING, text)

    def content(self, text: str) -> None:
        self._append(Kind.CONTENT, text)

    def call(self, index: int, name: str | None, arguments: str) -> None:
        self._append(Kind.CALL, arguments, index, name)

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._append(part.kind, part.text, part.index, part.name)

    def take(self) -> list[Part]:
        runs, self._runs = self._runs, []
        return [Part(kind, "".join(fragments), index, name) for kind, index, name, fragments in runs]

    def _append(self, kind: Kind, text: str, index: int = 0, name: str | None = None) -> None:
        if self._runs and self._runs[-1][:2] == (kind, index):
            self._runs[-1][3].append(text)
        elif text or name:
            self._runs.append((kind, index, name, [text]))
