"""What a parser makes of a reply, or of one piece of it."""

from dataclasses import dataclass, field


@dataclass
class ParsedCall:
    """A tool call, or a piece of one."""

    index: int
    name: str | None  # only in the piece that opens the call
    arguments: str


@dataclass
class ParsedReply:
    """The reasoning, content and tool calls in a reply, or in a piece of it."""

    reasoning: str = ""
    content: str = ""
    calls: list[ParsedCall] = field(default_factory=list)


class Collector:
    """A buffer of parsed fragments, which joins them once."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[int, tuple[str | None, list[str]]] = {}

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def content(self, text: str) -> None:
        self._content.append(text)

    def call(self, index: int, name: str | None, arguments: str) -> None:
        if name or arguments:
            self._calls.setdefault(index, (name, []))[1].append(arguments)

    def add(self, parts: ParsedReply) -> None:
        self.reasoning(parts.reasoning)
        self.content(parts.content)
        for call in parts.calls:
            self.call(call.index, call.name, call.arguments)

    def take(self) -> ParsedReply:
        calls = [ParsedCall(index, name, "".join(fragments)) for index, (name, fragments) in self._calls.items()]
        parts = ParsedReply("".join(self._reasoning), "".join(self._content), calls)
        self._reasoning, self._content, self._calls = [], [], {}
        return parts
