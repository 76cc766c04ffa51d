"""Another engine's figures on the standard workloads."""

import json
from pathlib import Path

from baton.utils.errors import StartupError


def read_peer(path: Path) -> dict[str, float]:
    """Reads the last line that is a JSON object, as a peer may log before it."""
    try:
        line = [line for line in path.read_text().splitlines() if line.startswith("{")][-1]
        return {name: value for name, value in json.loads(line).items() if isinstance(value, int | float)}
    except (OSError, ValueError, IndexError):
        raise StartupError(f"Cannot read a JSON object on one line from {path}; check --peer.") from None
