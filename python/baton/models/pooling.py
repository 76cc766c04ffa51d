"""Checks that a sentence-transformers folder asks for the embedding that Baton computes."""

from pathlib import Path

import msgspec

from baton.models.loader.source import read_json, read_text
from baton.utils.errors import StartupError

_LAST_TOKEN = "lasttoken"


class _Module(msgspec.Struct):
    """An entry of sentence-transformers' modules.json."""

    path: str
    type: str


def check_pooling(folder: Path) -> None:
    if not (listing := folder / "modules.json").exists():
        return
    try:
        modules = msgspec.json.decode(read_text(listing), type=list[_Module])
    except msgspec.DecodeError as error:
        raise StartupError(f"{listing} does not list modules ({error}); repair it or download it again.") from error
    for module in modules:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling" and (modes := _pooling_modes(folder / module.path / "config.json")) != [_LAST_TOKEN]:
            ignored = f"pooling by {' and '.join(modes)}"
        elif kind not in ("Transformer", "Pooling", "Normalize"):
            ignored = f"the {kind} module in {module.path}"
        else:
            continue
        raise StartupError(
            f"{listing} asks for {ignored}, which would be ignored; choose a model that embeds its last token."
        )


def _pooling_modes(path: Path) -> list[str]:
    """The pooling modes that a file names. Older files have a switch for each."""
    keys = read_json(path)
    if stated := keys.get("pooling_mode"):
        return list(map(str, stated if isinstance(stated, list) else [stated]))
    switched_on = (key for key in keys if key.startswith("pooling_mode_") and keys[key])
    return [key.removeprefix("pooling_mode_") for key in switched_on] or ["mean"]
