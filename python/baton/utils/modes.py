"""The roles that a server can have."""

from enum import StrEnum


class Mode(StrEnum):
    """A server's role. The values are those of the metrics label `engine_type`."""

    UNIFIED = "unified"  # a worker that does both phases
    PREFILL = "prefill"
    DECODE = "decode"
    GATEWAY = "gateway"

    @property
    def flag(self) -> str:
        """The role as `--disaggregation-mode` spells it."""
        return self.value if self.hands_off else "null"

    @property
    def hands_off(self) -> bool:
        return self in (Mode.PREFILL, Mode.DECODE)
