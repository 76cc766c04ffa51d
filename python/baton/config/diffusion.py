"""The options of `--dllm-algorithm` and its config file, which have SGLang's names and defaults."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

from baton.core.config import MAX_BLOCK_TOKENS
from baton.utils.errors import StartupError

_Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]


class LowConfidence(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A pass unmasks every token whose probability is above the threshold, or else the likeliest."""

    block_size: Annotated[int, msgspec.Meta(ge=2, le=MAX_BLOCK_TOKENS)] | None = None
    threshold: _Probability = 0.95

    @property
    def editing(self) -> tuple[float, int, float]:
        """The threshold, passes and penalty for replacing written tokens, which this algorithm never does."""
        return math.inf, 0, 0.0

    @property
    def config_overrides(self) -> dict[str, Any]:
        return {} if self.block_size is None else {"block_size": self.block_size}


class JointThreshold(LowConfidence, frozen=True, forbid_unknown_fields=True):
    """A pass also replaces tokens that it has written, until none changes."""

    threshold: _Probability = 0.5
    edit_threshold: _Probability = 0.0
    max_post_edit_steps: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 16  # passes after the last mask has gone
    penalty_lambda: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.0  # taken from the logit of the token before

    @property
    def editing(self) -> tuple[float, int, float]:
        return self.edit_threshold, self.max_post_edit_steps, self.penalty_lambda


ALGORITHMS = {kind.__name__.lower(): kind for kind in (LowConfidence, JointThreshold)}


def read_algorithm(name: str | None, path: str | None) -> LowConfidence:
    """Reads the algorithm from the values of `--dllm-algorithm` and `--dllm-algorithm-config`."""
    kind = ALGORITHMS[name] if name else LowConfidence
    if path is None:
        return kind()
    import yaml  # here, so that no other start waits for it

    try:
        return msgspec.convert(yaml.safe_load(Path(path).expanduser().read_bytes()) or {}, kind, strict=False)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        problem = " ".join(str(error).split())
        remedy = f"for {kind.__name__}, give YAML with any of {', '.join(kind.__struct_fields__)}"
        raise StartupError(f"--dllm-algorithm-config {path} cannot be used ({problem}); {remedy}.") from None
