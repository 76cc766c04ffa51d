"""The `file` back end: its bound, its privacy, and a folder in which things go wrong."""

import errno
import os
import shutil
import sqlite3
import stat
from collections import OrderedDict
from contextlib import closing
from random import Random

import numpy as np
import pytest

from baton.core.kv_cache.tier_calls import Fault, TierResult
from baton.storage import file, file_index
from baton.storage.file import FOLDER, FileBackend
from baton.utils.errors import StartupError
from support.stages import in_integration
from unit.storage.ranks import Ranks, file_options, files, flags, get_and_put, hashes, hits, plain, processes

BLOCK = 4096  # what a small file counts for


@pytest.fixture
def ranks(tmp_path):
    return Ranks(file_options(tmp_path, max_size=5 * BLOCK), plain())


def put_one(tmp_path, ranks):
    before = files(tmp_path)
    assert ranks.put(hashes(1)) == TierResult()
    (path,) = set(files(tmp_path)) - set(before)
    return path


def churn(ranks):
    assert {ranks.put([page]) for page in hashes(12, "churn")} == {TierResult()}


def fake_disk(monkeypatch, folder, size_bytes, others_bytes=0):
    def statvfs(_):
        free = (size_bytes - others_bytes) // BLOCK - len(files(folder))
        return os.statvfs_result((BLOCK, BLOCK, size_bytes // BLOCK, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "statvfs", statvfs)


@pytest.mark.parametrize("seed", [0, *in_integration(*range(1, 10))])
def test_stores_that_share_a_folder_are_one_lru_cache(tmp_path, seed):
    rng, model, keys = Random(seed), OrderedDict(), hashes(16)
    stores = [FileBackend(file_options(tmp_path, max_size=12 * BLOCK)) for _ in range(2)]
    for _ in range(200):
        store, key, action = rng.choice(stores), rng.choice(keys), rng.random()
        if action < 0.02:
            store.clear()
            model.clear()
        elif key in model:
            assert (
                store.touch([key]) == [True]
                if action < 0.5
                else store.read({key: np.empty(1, np.uint8)})[key] == key[0]
            )
            model.move_to_end(key)
        else:
            model[key] = rng.randint(1, 3)
            store.write({key: np.full(model[key] * BLOCK - 7, key[0], np.uint8)})
            while sum(model.values()) > 12:
                model.popitem(last=False)
        assert {path.stem for path in files(tmp_path)} == {key.hex() for key in model}


@pytest.mark.stage("integration")
def test_processes_keep_one_bound(tmp_path):
    options = file_options(tmp_path, max_size=40 * BLOCK)
    chains = [[hashes(4, f"chain {Random(f'{n} {m}').randrange(30)}") for m in range(60)] for n in range(3)]
    with processes(3) as pool:
        lives = list(pool.map(get_and_put, [options] * 3, [plain(1), plain(2), plain(2)], chains))
    assert {result.fault for life in lives for results in life for result in results} <= {None, Fault.SLOW}
    assert any(1 in got.succeeded for life in lives for got, _ in life)
    assert 30 <= len(files(tmp_path)) <= 40
    assert not list((tmp_path / FOLDER / "tmp").iterdir())


def test_putting_a_stored_page_again_keeps_it(ranks):
    first, *others = hashes(5)
    for page in (first, *others[:3], first, others[3]):
        ranks.put([page])
    assert ranks.find([first]) == hits(1) and ranks.find(others[:1]) == flags(0)


def test_eviction_does_not_list_the_folder(ranks, monkeypatch):
    monkeypatch.delattr(os, "scandir")
    monkeypatch.delattr(os, "listdir")
    churn(ranks)
    monkeypatch.undo()


def test_a_smaller_bound_evicts_over_several_turns_at_the_lock(tmp_path):
    Ranks(file_options(tmp_path), plain(), pages=300).put(hashes(300))
    assert Ranks(file_options(tmp_path, max_size=3 * BLOCK), plain()).put(hashes(1, "new")) == TierResult()
    assert len(files(tmp_path)) == 3


def test_by_default_it_takes_a_tenth_of_the_disk_and_leaves_a_twentieth(tmp_path, monkeypatch):
    fake_disk(monkeypatch, tmp_path, 80 * BLOCK)
    ranks = Ranks(file_options(tmp_path, min_free_space=None), plain())
    churn(ranks)
    assert len(files(tmp_path)) == 8
    fake_disk(monkeypatch, tmp_path, 80 * BLOCK, others_bytes=73 * BLOCK)
    churn(ranks)
    assert len(files(tmp_path)) == 3
    fake_disk(monkeypatch, tmp_path, 80 * BLOCK, others_bytes=77 * BLOCK)
    assert ranks.put(hashes(1)).fault == Fault.FULL
    assert ranks.get(hashes(12, "churn")[-1:]) == hits(1)


def test_of_a_batch_beyond_the_bound_the_first_pages_are_kept(tmp_path, ranks):
    assert ranks.put(hashes(8)).fault == Fault.FULL
    assert len(files(tmp_path)) == 5 and ranks.get(hashes(5)) == hits(5)


def test_a_disk_that_fills_during_a_write_leaves_no_file(tmp_path, ranks, monkeypatch):
    def write(descriptor, data, write=os.write):
        if os.fstat(descriptor).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:100])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        assert ranks.put(hashes(2)).fault == Fault.FULL
    assert ranks.get(hashes(2)) == flags(0, 0) and not list((tmp_path / FOLDER / "tmp").iterdir())
    assert ranks.put(hashes(2)) == TierResult() and ranks.get(hashes(2)) == hits(2)


def test_everything_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        Ranks(file_options(tmp_path / "new"), plain()).put(hashes(2))
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_only_its_own_files_are_evicted_swept_or_cleared(tmp_path, ranks):
    folder = tmp_path / FOLDER
    others = [tmp_path / f"{'0' * 64}.kv", folder / "notes.kv", folder / f"{'0' * 64}.bin", folder / "tmp" / "a.tmp"]
    leftover, being_written = (folder / "tmp" / f"{digit * 32}.tmp" for digit in "01")
    for path in (*others, leftover):
        path.write_text("old")
        os.utime(path, (0, 0))
    being_written.touch()
    (folder / "index.sqlite").unlink()
    ranks = Ranks(file_options(tmp_path, max_size=5 * BLOCK), plain())
    churn(ranks)
    assert ranks.stores[0].clear() == TierResult()
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {*others, being_written, folder / "index.sqlite"}


@pytest.mark.parametrize("plant", [os.symlink, lambda target, path: os.mkfifo(path)], ids=["link", "pipe"])
def test_what_is_planted_as_an_object_is_not_followed(tmp_path, ranks, plant):
    path = put_one(tmp_path, ranks)
    target = path.rename(tmp_path / "elsewhere")
    before = target.stat()
    plant(target, path)
    ranks.find(hashes(1))
    assert ranks.get(hashes(1)).fault == Fault.DAMAGED
    assert put_one(tmp_path, ranks) == path and ranks.get(hashes(1)) == hits(1)
    assert target.stat() == before


@pytest.mark.parametrize("name", ["tmp", "index.sqlite", ""])
def test_a_link_in_place_of_its_folders_or_its_index_is_not_followed(tmp_path, ranks, name):
    path, target = tmp_path / FOLDER / name, tmp_path / "elsewhere"
    target.mkdir()
    path.rename(tmp_path / "moved")
    path.symlink_to(target / "index" if name == "index.sqlite" else target)
    assert ranks.put(hashes(1)).fault
    assert not list(target.iterdir())


@pytest.mark.parametrize("damage", [b"", b"not a database" * 99, None], ids=["empty", "foreign", "cut"])
def test_a_damaged_index_is_rebuilt_from_the_files(tmp_path, ranks, damage):
    ranks.put(hashes(3))
    path = tmp_path / FOLDER / "index.sqlite"
    path.write_bytes(path.read_bytes()[:5000] if damage is None else damage)
    assert ranks.get(hashes(3)) == hits(3)
    assert ranks.put(hashes(1, "new")).fault == (None if damage == b"" else Fault.DAMAGED)
    churn(ranks)
    assert len(files(tmp_path)) == 5


def test_a_frozen_writer_slows_only_writes(tmp_path, ranks, monkeypatch):
    monkeypatch.setattr(file_index, "LOCK_TIMEOUT_S", 0.01)
    ranks.put(hashes(1))
    with closing(sqlite3.connect(tmp_path / FOLDER / "index.sqlite")) as frozen:
        frozen.execute("BEGIN EXCLUSIVE")
        assert ranks.put(hashes(2)).fault == Fault.SLOW
        assert ranks.get(hashes(2)) == flags(1, 0)
    assert ranks.put(hashes(2)) == TierResult()


def test_an_object_that_is_evicted_while_it_is_written_does_not_appear(tmp_path, ranks, monkeypatch):
    def write(*arguments, write=file._write):
        monkeypatch.undo()
        write(*arguments)
        churn(Ranks(file_options(tmp_path, max_size=5 * BLOCK), plain()))

    monkeypatch.setattr(file, "_write", write)
    ranks.put(hashes(1))
    assert len(files(tmp_path)) == 5 and not list((tmp_path / FOLDER / "tmp").iterdir())


def test_the_folder_may_be_deleted_while_it_is_in_use(tmp_path):
    ranks = Ranks(file_options(tmp_path / "cache"), plain())
    ranks.put(hashes(1))
    shutil.rmtree(tmp_path / "cache")
    assert ranks.get(hashes(1)) == flags(0)
    assert ranks.put(hashes(1)) == TierResult() and ranks.get(hashes(1)) == hits(1)


def test_a_file_or_a_link_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"Cannot keep pages in .*file"):
        FileBackend(file_options(tmp_path / "file"))
    (tmp_path / FOLDER).symlink_to(tmp_path)
    with pytest.raises(StartupError, match="a link or a file"):
        FileBackend(file_options(tmp_path))


@pytest.mark.parametrize("name", ["", FOLDER])
def test_another_users_folder_is_refused(tmp_path, monkeypatch, name):
    FileBackend(file_options(tmp_path))
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        os.chown(tmp_path / name, 12345, -1)
    with pytest.raises(StartupError, match="belongs to another user"):
        FileBackend(file_options(tmp_path))
