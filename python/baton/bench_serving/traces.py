"""Request traces in Mooncake's and Azure's formats, and prompts that share prefixes as a trace says.

A trace has no text. Mooncake's names each block of 512 prompt tokens by an id, and a block's tokens here are a hash of
that id. So a prompt can be made whenever it is wanted, and nothing is kept between prompts.
"""

import csv
import heapq
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.core.tokens import TokenIds, packed
from baton.utils.errors import StartupError

BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TOKENS = 2**24  # beyond any context, and few enough that a prompt fits in memory
_Length = Annotated[int, Meta(ge=0, le=_MAX_TOKENS)]


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One request of a trace, already scaled."""

    arrival_s: float  # since the first request
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...]  # equal numbers stand for equal tokens; the prompt may end inside the last
    block_tokens: int

    def prompt(self, vocab_size: int, seed: int = 0) -> TokenIds:
        """Makes the prompt, of tokens below `vocab_size`."""
        starts = _mixed(np.array(self.blocks, np.uint64) ^ _mixed(np.array([seed % 2**64], np.uint64)))
        counters = np.add.outer(starts, np.arange(self.block_tokens, dtype=np.uint64)).ravel()[: self.input_tokens]
        tokens = packed()
        tokens.frombytes(((_mixed(counters) >> 32) * vocab_size >> 32).astype(np.int32).tobytes())
        return tokens


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's hash of each value."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def unbounded_hits(requests: Iterable[TraceRequest], page_size: int = 1) -> list[int]:
    """The tokens that each request would find in a cache that holds every earlier prompt.

    A hit is in whole pages, and leaves the prompt's last token to be computed.
    """
    seen: dict[tuple[int, int], tuple[int, int]] = {}  # (parent node, block) to (node, most tokens seen of it)
    hits = []
    for request in requests:
        parent, hit = -1, 0
        for index, block in enumerate(request.blocks):
            tokens = min(request.block_tokens, request.input_tokens - index * request.block_tokens)
            node, known = seen.get((parent, block), (len(seen), 0))
            seen[parent, block] = node, max(known, tokens)
            parent, hit = node, hit + min(known, tokens)
        hits.append(min(hit, request.input_tokens - 1) // page_size * page_size)
    return hits


class _Record(NamedTuple):
    """A line of a trace. Records sort by all their fields, so the order of a file's lines does not matter."""

    time_us: int
    hash_ids: list[int]
    input_tokens: int
    output_tokens: int


def read_trace(
    path: str | Path,
    format: str = "mooncake",
    *,
    limit: int | None = None,
    slowdown: float = 1.0,
    input_scale: float = 1.0,
    output_scale: float = 1.0,
) -> list[TraceRequest]:
    """Reads the `limit` earliest requests of a trace, in order of arrival.

    Every block shrinks to the same whole number of tokens, so prompts share the same blocks at any scale.
    """
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            records = _read_records(path, file, FORMATS[format]())
            earliest = sorted(records) if limit is None else heapq.nsmallest(limit, records)
    except OSError as error:
        raise StartupError(f"Cannot read the trace {path}: {error.strerror}.") from None
    if not earliest:
        raise StartupError(f"{path} holds no request in {format.title()}'s format: {FORMATS[format].LAYOUT}.")

    numbers = count()
    blocks_by_id: defaultdict[int, int] = defaultdict(numbers.__next__)
    requests = []
    for time_us, hash_ids, input_tokens, output_tokens in earliest:
        if hash_ids:
            block_tokens = _scaled(BLOCK_TOKENS, input_scale)
            input_tokens = math.ceil(input_tokens * block_tokens / BLOCK_TOKENS)
        else:
            block_tokens = input_tokens = _scaled(input_tokens, input_scale)
        blocks = [blocks_by_id[hash_id] for hash_id in hash_ids]
        if len(blocks) * block_tokens < input_tokens:  # what has no id is shared with nothing
            blocks.append(next(numbers))
        arrival_s = (time_us - earliest[0].time_us) / 1e6 * slowdown
        output_tokens = _scaled(output_tokens, output_scale)
        requests.append(TraceRequest(arrival_s, input_tokens, output_tokens, tuple(blocks), block_tokens))
    return requests


def _scaled(tokens: int, scale: float) -> int:
    return max(1, round(tokens * scale))


def _read_records(path: str | Path, lines: Iterable[str], parse: Callable[[str], _Record | None]) -> Iterator[_Record]:
    for number, line in enumerate(lines, 1):
        try:
            if "\0" in line:
                raise ValueError("it is not plain text in UTF-8")
            # Files that were joined have a byte order mark in the middle.
            if (line := line.strip("\ufeff \r\n")).strip() and (record := parse(line)):
                yield record
        except (ValueError, RecursionError, csv.Error) as error:
            raise StartupError(f"Cannot read line {number} of {path}: {error}.") from None


def _date_us(text: str) -> int:
    """Reads a date and time that begins with the year. One without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text.strip().upper().replace("/", "-").removesuffix("UTC").rstrip())
    except ValueError:
        raise ValueError(f"the time {text[:40]!r} is not written like 2023-11-16 18:15:46.68") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


class _MooncakeLine(Struct):
    """A line of Mooncake's format."""

    timestamp: Annotated[float, Meta(ge=-1e18, le=1e18)] | str  # in milliseconds, or a date
    input_length: _Length
    output_length: _Length
    hash_ids: list[int]


class _MooncakeParser:
    """Parses the lines of Mooncake's format."""

    LAYOUT = "a JSON object on each line, with timestamp, input_length, output_length and hash_ids"

    def __call__(self, text: str) -> _Record:
        try:
            line = msgspec.json.decode(text, type=_MooncakeLine, strict=False)
        except msgspec.DecodeError as error:
            raise ValueError(f"{error}; Mooncake's format has {self.LAYOUT}") from None
        full, rest = divmod(line.input_length, BLOCK_TOKENS)
        if len(line.hash_ids) not in (full, full + bool(rest)):
            raise ValueError(
                f"it has {len(line.hash_ids)} hash_ids for {line.input_length} tokens, "
                f"but each stands for {BLOCK_TOKENS}"
            )
        time = line.timestamp
        is_date = isinstance(time, str) and not re.fullmatch(r"\s*[0-9]{1,18}(\.[0-9]*)?\s*", time)
        time_us = _date_us(str(time)) if is_date else round(float(time) * 1e3)
        return _Record(time_us, line.hash_ids, line.input_length, line.output_length)


class _AzureParser:
    """Parses the lines of Azure's format. Those before the header are a title."""

    LAYOUT = f"CSV with the columns {', '.join(_AZURE_COLUMNS)}"

    def __init__(self) -> None:
        self._delimiter = ","
        self._header: list[str] = []

    def __call__(self, text: str) -> _Record | None:
        if not self._header:
            self._delimiter = max(",;\t|", key=text.count)
        cells = [cell.strip() for cell in next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=True))]
        names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
        if all(column.lower() in names for column in _AZURE_COLUMNS):
            self._header = names
        elif self._header and any(cells):
            if len(cells) < len(self._header) or any(cells[len(self._header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(self._header)}")
            time, *lengths = (cells[self._header.index(column.lower())] for column in _AZURE_COLUMNS)
            return _Record(_date_us(time), [], *map(_length, lengths))
        return None


def _length(text: str) -> int:
    """Reads a count. Commas or spaces may group its digits; 1.000 could be one or a thousand, and is refused."""
    plain = re.sub(r"(?<=[0-9])[,\s'](?=[0-9]{3}\b)", "", text)
    if not re.fullmatch(r"[0-9]{1,3}\.[0-9]{3}", text):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(plain, _Length, strict=False)
    raise ValueError(f"{text[:40]!r} is not a number of tokens from 0 to {_MAX_TOKENS}")


FORMATS: dict[str, type[_MooncakeParser | _AzureParser]] = {"mooncake": _MooncakeParser, "azure": _AzureParser}
