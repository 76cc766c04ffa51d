"""The tokenizer: text to tokens, and tokens to the bytes that they stand for."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import tokenizers

from baton.server.text.byte_level import BYTE_OF_LETTER
from baton.server.text.files import AddedToken, TextFiles
from baton.utils.errors import RequestError, StartupError

_END_TOKEN_ROLES = ("eos_token", "eot_token")
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
_EMPTY_SOURCE = json.dumps(
    {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": {}, "merges": []},
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
    }
)


class HfTokenizer:
    """A tokenizer.json in the tokenizers library, without truncation or padding. A bad one raises `Exception`."""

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


class _TokenizerJson(msgspec.Struct):
    """The part of tokenizer.json that says how tokens are decoded."""

    decoder: dict[str, Any] | None = None


class Tokenizer:
    """A model's tokenizer. It decodes from each token's own bytes, so a stream needs no look at earlier tokens.

    With `NO_TEXT_FILES` its vocabulary is empty, so that no token has any text.
    """

    def __init__(self, files: TextFiles) -> None:
        source = files.tokenizer_json or _EMPTY_SOURCE
        try:
            self._backend = HfTokenizer(source, files.added_tokens)
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"tokenizer.json cannot be loaded ({error}); download it again.") from error
        steps = _decoder_steps(msgspec.json.decode(source, type=_TokenizerJson).decoder or {})
        kinds = {step.get("type") for step in steps}
        self._byte_level = "ByteLevel" in kinds
        if not self._byte_level and not kinds <= _SENTENCEPIECE_STEPS:
            raise StartupError(
                f"The decoder in tokenizer.json ({json.dumps(steps)[:80]}) is neither byte-level nor sentencepiece; "
                "point --tokenizer-path at one that is."
            )
        self._byte_fallback = "ByteFallback" in kinds
        self._added = self._backend.added
        self._special = {token for token, added in self._added.items() if added.special}
        self._added_ids: dict[str, int] = {added.content: token for token, added in self._added.items()}
        self._bytes: dict[int, bytes] = {}  # filled on demand, which keeps start-up quick
        # Sentencepiece puts a space before the text when it encodes, and takes it off when it decodes.
        self.drops_leading_space = any(_drops_leading_space(step) for step in steps)
        end_tokens = (files.special_tokens[role] for role in _END_TOKEN_ROLES if files.special_tokens.get(role))
        self.eos_token_ids: tuple[int, ...] = tuple(sorted({self._backend.token_to_id(text) for text in end_tokens}))
        before, after = self._added_by_backend()
        bos = self._backend.token_to_id(files.special_tokens.get("bos_token", "")) if files.needs_bos else None
        self._missing_bos = [] if bos is None or bos in before else [bos]
        self.added_around = self._missing_bos + before, after  # what `add_special_tokens` puts around a text

    def end_tokens(self, configured: Iterable[int], vocab_size: int) -> tuple[int, ...]:
        """The EOS tokens of the tokenizer and of the model's configs, as far as the model has them."""
        return tuple(sorted(token for token in {*configured, *self.eos_token_ids} if 0 <= token < vocab_size))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text has a lone surrogate at character {error.start}.") from error
        (tokens,) = self._backend.encode([text], add_special_tokens=add_special_tokens)
        return self._missing_bos + tokens if add_special_tokens else tokens

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        data = b"".join(
            self.token_bytes(token) for token in ids if not (skip_special_tokens and self.is_special(token))
        )
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.drops_leading_space else text

    def is_special(self, id: int) -> bool:
        return id in self._special

    def added_token(self, text: str) -> int | None:
        """The id of a text that is always one token, special or not."""
        return self._added_ids.get(text)

    def token_bytes(self, id: int) -> bytes:
        """The token's bytes, which need not be whole characters. An id beyond the vocabulary has none."""
        data = self._bytes.get(id)
        if data is None:
            piece = self._backend.id_to_token(id) if 0 <= id < 2**32 else None
            if piece is None:
                return b""
            data = self._bytes[id] = self._piece_bytes(piece, added=id in self._added)
        return data

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def _added_by_backend(self) -> tuple[list[int], list[int]]:
        (bare,), (whole,) = (self._backend.encode(["a"], add_special_tokens=flag) for flag in (False, True))
        start = whole.index(bare[0]) if bare else len(whole)
        return whole[:start], whole[start + len(bare) :]

    def _piece_bytes(self, piece: str, *, added: bool) -> bytes:
        if self._byte_level:
            if added or not all(letter in BYTE_OF_LETTER for letter in piece):
                return piece.encode()
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := _BYTE_FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


def _decoder_steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder.get("type") == "Sequence":
        return [step for part in decoder["decoders"] for step in _decoder_steps(part)]
    return [decoder]


def _drops_leading_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Strip" and step["content"] == " " and step["start"])
