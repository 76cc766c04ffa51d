"""Kimi's vocabulary, which is published as tiktoken's ranks, turned into the text of a tokenizer.json."""

from binascii import a2b_base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from baton.models.loader.source import read_text
from baton.server.text.byte_level import LETTER_OF_BYTE, split_by
from baton.utils.errors import StartupError

# A checkpoint states its split pattern and its number of added tokens only in its code, which Baton never runs.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ADDED_TOKENS = 256
_REMEDY = "download it again (`git lfs pull` in a clone)"


def convert_ranks(path: Path, named: Mapping[int, tuple[str, bool]]) -> str:
    """The tokenizer.json for the ranks in `path`. `named` gives added tokens their text, and says which are special."""
    ranks = _read_ranks(path)
    tokenizer = split_by(_PATTERN) | {
        "added_tokens": _added_tokens(path, ranks, named),
        # tiktoken takes a word that is a token whole, even if no merges lead to it.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": _merges(ranks)},
    }
    return msgspec.json.encode(tokenizer).decode()


def _read_ranks(path: Path) -> dict[str, int]:
    """The tokens in the byte-level alphabet, in the order of their ranks."""
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                token, rank = line.split()
                entries.append((int(rank), a2b_base64(token, strict_mode=True)))
        except ValueError as error:
            raise StartupError(f"Line {number} of {path} is not a token in base64 and a rank; {_REMEDY}.") from error
    ranks = {token.decode("latin-1").translate(LETTER_OF_BYTE): rank for rank, token in sorted(entries)}
    if list(ranks.values()) != list(range(len(entries))) or not ranks.keys() >= set(LETTER_OF_BYTE.values()):
        raise StartupError(
            f"{path} skips or repeats a rank, repeats a token, or lacks one of the 256 bytes; {_REMEDY}."
        )
    return ranks


def _merges(ranks: dict[str, int]) -> list[str]:
    """tiktoken joins the two neighbours that make the token of lowest rank, so each way to halve a token is a merge."""
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def _added_tokens(path: Path, ranks: dict[str, int], named: Mapping[int, tuple[str, bool]]) -> list[dict[str, Any]]:
    """The tokenizers library numbers added tokens itself, so a gap or a repeated text would shift all later ids."""
    ids = range(len(ranks), len(ranks) + _ADDED_TOKENS)
    if not named or not all(id in ids for id in named):
        raise StartupError(
            f"{path} has {len(ranks)} tokens, so added_tokens_decoder in tokenizer_config.json must name tokens "
            f"from {ids[0]} to {ids[-1]}, and no others; download both files again."
        )
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added: dict[str, dict[str, Any]] = {}
    for id in ids:
        content, special = named.get(id, (f"<|reserved_token_{id}|>", False))
        if not content or content in added or content in ranks:
            config = path.with_name("tokenizer_config.json")
            raise StartupError(f"Token {id} in {config} has no text of its own ({content!r}); correct it.")
        added[content] = {"id": id, "content": content, "special": special, **flags}
    return list(added.values())
