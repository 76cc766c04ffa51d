"""The placement of experts with which a worker starts, from `--init-expert-location`. It imports no torch."""

import json
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from baton.models.architecture import ModelConfig
from baton.parallel.moe.balance import Placement, balance
from baton.utils.errors import StartupError

_MAP, _COUNTS = "physical_to_logical_map", "logical_count"
_MAX_FILE_BYTES = 256 << 20


def trivial_placement(experts: int, slots: int) -> Placement:
    """The experts in order, and then again from the first, as in SGLang."""
    return tuple(slot % experts for slot in range(slots))


def initial_placements(location: str, config: ModelConfig, redundant: int, ep: int) -> dict[int, Placement]:
    """The placement of each MoE layer. `location` is "trivial", a JSON object, or the path of a file with one."""
    if (moe := config.moe) is None:
        raise StartupError("The model has no experts; leave out the flags that place, balance or record them.")
    trivial = trivial_placement(moe.experts, moe.experts + redundant)
    if location == "trivial":
        return dict.fromkeys(moe.layers, trivial)
    try:
        key, table = _read(location)
        if key == _COUNTS and table.ndim == 3:  # SGLang records each step
            table = table.sum(0)
        rows = _by_layer(key, table, config, moe.experts if key == _COUNTS else len(trivial))
        if key == _COUNTS:
            return {layer: balance(row, trivial, ep) for layer, row in rows.items()}
        for layer, row in rows.items():
            if odd := sorted(set(row.tolist()) ^ set(range(moe.experts))):
                fault = "no slot for the expert" if odd[0] < moe.experts else "a slot for the unknown expert"
                raise ValueError(f"layer {layer} has {fault} {odd[0]}")
        return {layer: tuple(row.tolist()) for layer, row in rows.items()}
    except ValueError as error:
        raise StartupError(f"--init-expert-location does not fit: {error}.") from None


def _read(location: str) -> tuple[str, NDArray[np.int64]]:
    if location.endswith(".pt"):
        raise ValueError(f'a .pt file is a pickle, which Baton does not read; save {{"{_COUNTS}": [...]}} as JSON')
    try:
        found = json.loads(location if location.lstrip().startswith("{") else _content(location))
    except OSError as error:
        raise ValueError(f"the file cannot be read ({error.strerror})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(found, dict) or (key := _MAP if _MAP in found else _COUNTS) not in found:
        raise ValueError(f"it must be an object with {_MAP} or {_COUNTS}")
    try:
        table = np.array(found[key])
    except ValueError:
        raise ValueError(f"the rows of {key} differ in length") from None
    if table.dtype.kind not in "if" or not ((table >= 0) & (table < 2**50) & (table == table.round())).all():
        raise ValueError(f"{key} must hold whole numbers from 0 to 2^50")
    return key, table.astype(np.int64)


def _content(path: str) -> bytes:
    file = Path(os.path.expanduser(path))  # noqa: PTH111, since Path's own fails on an unknown user
    with file.open("rb") as opened:
        if len(content := opened.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
            raise ValueError(f"the file has more than {_MAX_FILE_BYTES >> 20} MiB")
    return content


def _by_layer(key: str, table: NDArray[np.int64], config: ModelConfig, width: int) -> dict[int, NDArray[np.int64]]:
    """The rows of the MoE layers. Those of dense layers may be there too, as in SGLang."""
    assert config.moe is not None
    layers = config.moe.layers
    if table.shape not in ((config.num_layers, width), (len(layers), width)):
        columns = "experts" if key == _COUNTS else "slots, with --ep-num-redundant-experts"
        expected = f"{config.num_layers} layers of {width} {columns}"
        raise ValueError(f"{key} has the shape {list(table.shape)}, but the model has {expected}")
    return dict(zip(layers, table[list(layers)] if len(table) == config.num_layers else table, strict=True))
