"""Qwen2's vocabulary, where it is published as vocab.json and merges.txt, turned into the text of a tokenizer.json."""

from pathlib import Path

import msgspec

from baton.models.loader.source import read_json, read_text
from baton.server.text.byte_level import split_by

# A checkpoint states its split pattern only in its code, which Baton never runs.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def convert_vocabulary(folder: Path) -> str:
    """The tokenizer.json for the files in `folder`, without added tokens: those come from tokenizer_config.json."""
    lines = read_text(folder / "merges.txt").replace("\r", "").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    model = {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges}
    return msgspec.json.encode(split_by(_PATTERN) | {"normalizer": {"type": "NFC"}, "model": model}).decode()
