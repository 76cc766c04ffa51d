"""The tokenizers library, whose 0.x and 1.x have no way to encode in common. transformers still needs 0.x."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import tokenizers

from baton.server.text.files import AddedToken


class Backend:
    """Encodes as a tokenizer.json says, but never truncates or pads. A bad one raises a bare `Exception`."""

    def __init__(self, source: str, added_tokens: Iterable[AddedToken] = ()) -> None:
        loaded = _load(source, added_tokens)
        if hasattr(loaded, "compile"):  # in 1.x a Tokenizer is only a description
            loaded = loaded.compile()
            self._encode_batch, added = loaded.encode_batch, loaded.added_tokens
        else:
            self._encode_batch, added = loaded.encode_batch_fast, loaded.get_added_tokens_decoder()
        self.added: dict[int, tokenizers.AddedToken] = added
        self.size: int = loaded.get_vocab_size()
        self.decode: Callable[[list[int]], str] = loaded.decode
        self.id_to_token: Callable[[int], str | None] = loaded.id_to_token
        self.token_to_id = loaded.token_to_id

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Takes a batch, since only the batch calls release the GIL."""
        return [encoding.ids for encoding in self._encode_batch(texts, add_special_tokens=add_special_tokens)]


def _load(source: str, added_tokens: Iterable[AddedToken]) -> Any:
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    loaded = tokenizers.Tokenizer.from_str(msgspec.json.encode(parts | {"truncation": None, "padding": None}).decode())
    known = {token.content for token in msgspec.json.decode(parts.get("added_tokens", b"[]"), type=list[AddedToken])}
    missing = (token for token in added_tokens if token.content not in known)
    loaded.add_tokens([tokenizers.AddedToken(**msgspec.structs.asdict(token)) for token in missing])
    return loaded
