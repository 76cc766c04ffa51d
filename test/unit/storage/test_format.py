"""The stored format. Later releases must pass this file, and read the folder `format_1`, without a change to either."""

import json
import shutil
import struct
from hashlib import sha256
from itertools import product
from pathlib import Path

import pytest
from xxhash import xxh3_128_digest

from baton.config.worker_parser import from_keywords
from baton.core.kv_cache.hashes import page_hashes, root_hash
from baton.core.messages import Weights
from baton.core.tokens import packed
from baton.engine.rank_tiers import stored_model_name
from baton.storage.file import FOLDER
from unit.storage.ranks import Ranks, file_options, hits, hybrid, slab

FIXTURE = Path(__file__).with_name("format_1")  # two pages of `hybrid`, written at TP 2
PAGES = page_hashes(root_hash(Weights("v1", "digest"), "salt"), packed(range(8)), 4)


@pytest.mark.parametrize(
    "layouts", [hybrid(1), hybrid(2, align_bytes=64), hybrid(4, (range(3), range(3, 6)))], ids=["tp1", "tp2", "tp4pp2"]
)
def test_the_fixture_is_read_whole(tmp_path, layouts):
    shutil.copytree(FIXTURE, tmp_path / FOLDER)
    ranks = Ranks(file_options(tmp_path), layouts)
    assert ranks.find(PAGES) == ranks.get(PAGES) == hits(6)


def test_the_fixture_is_as_the_manual_says():
    unread = {path.name: path.read_bytes() for path in FIXTURE.iterdir()}

    def payload(key):
        stored = unread.pop(f"{key.hex()}.kv")
        assert stored[:16] == b"BATON-KV" + struct.pack("<II", 1, 0xFFFFFFFE)
        assert stored[16:64] == xxh3_128_digest(stored[32:]) + key
        return stored[64:]

    model = sha256(b"baton store 1\n4\ntiny").digest()
    (sharding,) = json.loads(payload(sha256(model + b"registry").digest()))
    assert {kind for kind, _ in sharding} == {"full", "window 6", "recurrent"}
    for shard, page in product(sharding, PAGES):
        shard_id = sha256(model + json.dumps(shard, separators=(",", ":")).encode()).digest()
        assert payload(sha256(shard_id + page).digest()) == b"".join(
            slab(page, name, *place, slab_bytes)
            for name, _, heads, layers, parts, slab_bytes in shard[1]
            for place in product(heads, layers, range(parts))
        )
    assert not unread


def test_the_name_of_a_stored_model_never_changes(tmp_path):
    (tmp_path / "config.json").write_text('{"b": 1, "a": [2], "transformers_version": "5", "_name_or_path": "x"}')
    name = stored_model_name(from_keywords({"model_path": str(tmp_path)}), tmp_path, {"dtype": "float32"})
    assert name == sha256(b'[{"a": [2], "b": 1}, {}, {"dtype": "float32"}, false]').hexdigest()
