"""Made-up tokenizers, as the text of tokenizer.json.

The text is written directly, because tokenizers 1.x saves a format that neither 0.x nor llguidance can read.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from baton.server.text.byte_level import BYTE_OF_LETTER

BYTE_PIECES = sorted(BYTE_OF_LETTER)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SPECIAL = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


def word_tokenizer(words: Sequence[str]) -> str:
    """The first word stands for any that is unknown."""
    model = {"type": "WordLevel", "vocab": _numbered(words), "unk_token": words[0]}
    return _source(model=model, pre_tokenizer={"type": "WhitespaceSplit"}, added_tokens=[])


def byte_tokenizer(pieces: Sequence[str], end_token: str, merges: Sequence[tuple[str, str]] = ()) -> str:
    """The end token's id follows those of the pieces."""
    model = {"type": "BPE", "vocab": _numbered(pieces), "merges": merges}
    end = {"id": len(pieces), "content": end_token, **_SPECIAL}
    return _source(model=model, pre_tokenizer=_BYTE_LEVEL, added_tokens=[end])


def _numbered(pieces: Iterable[str]) -> dict[str, int]:
    return {piece: token for token, piece in enumerate(pieces)}


def _source(**parts: Any) -> str:
    return json.dumps({"version": "1.0", "decoder": _BYTE_LEVEL, **parts})
