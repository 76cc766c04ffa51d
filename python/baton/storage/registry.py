"""The registry: a stored list of the shardings that the writers of a model have used, which readers ask for."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec
import numpy as np

from baton.storage import objects
from baton.storage.backend import Backend
from baton.storage.shards import Shard, Sharding

MAX_SHARDINGS = 16  # a miss costs a look for each
MAX_BYTES = 1 << 20


class Registry:
    """One rank's view of the registry. It remembers what it has seen there, since the object may be lost."""

    def __init__(self, backend: Backend, model: bytes, own: Sharding) -> None:
        self._backend = backend
        self._key = sha256(model + b"registry").digest()
        self._own = own
        self._cells = set[tuple[object, ...]]().union(*(shard.cells() for shard in own))
        self._seen: tuple[bytes, Sequence[Sharding]] = (b"", ())
        self.shardings: tuple[Sharding, ...] = (own,)  # its own, and then the latest first

    def read(self) -> bool:
        """Learns the stored shardings, and says whether its own needs adding to them."""
        buffer = np.empty(objects.HEADER_BYTES + MAX_BYTES, np.uint8)
        stored = self._backend.read({self._key: buffer}).get(self._key)
        try:
            if stored is None or (payload := objects.payload_of(stored, self._key)) is None:
                return stored is None
        except objects.DamagedError:
            return True
        text, listed = self._seen
        if text != payload.tobytes():
            self._seen = text, listed = payload.tobytes(), self._parse(payload.tobytes())
            self.shardings = tuple(dict.fromkeys([self._own, *listed, *self.shardings]))[:MAX_SHARDINGS]
        return self._own not in listed

    def announce(self) -> None:
        """Adds its own sharding if that is not listed. Of two writers at once one loses, and adds it the next time."""
        if not self.read():
            return
        shardings = self.shardings
        while len(text := msgspec.json.encode(shardings)) > MAX_BYTES:
            shardings = shardings[:-1]
        stored = np.frombuffer(bytearray(objects.HEADER_BYTES) + text, np.uint8)
        self._backend.remove([self._key])
        self._backend.write({self._key: objects.seal(stored, self._key)})

    def _parse(self, text: bytes) -> list[Sharding]:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            listed = msgspec.json.decode(text, type=list[tuple[Shard, ...]])
            return [sharding for sharding in listed[:MAX_SHARDINGS] if self._is_of_this_model(sharding)]
        return []

    def _is_of_this_model(self, sharding: Sharding) -> bool:
        """Whether each shard is a part of an entry, which bounds the work and the memory that it can cause."""
        counts = [[len(field.heads) * len(field.layers) for field in shard.fields] for shard in sharding]
        # Heads that do not divide among the ranks can be in two shards.
        return 0 < sum(map(sum, counts)) <= 2 * len(self._cells) and all(
            all(count) and len(cells := shard.cells()) == sum(count) > 0 and cells <= self._cells
            for shard, count in zip(sharding, counts, strict=True)
        )
