"""A store's options, as SGLang's users write them."""

import json
import logging
from pathlib import Path

import pytest

from baton.storage.options import FileOptions, MooncakeOptions, read_store_options
from baton.utils.errors import StartupError

MASTER = {"MOONCAKE_MASTER": "10.0.0.1:50051"}


def test_file_needs_nothing():
    assert read_store_options("file", "", {"HOME": "/home/a"}) == FileOptions(Path("/home/a/.cache"))
    assert read_store_options("file", "{}", {"HOME": "/home/a", "XDG_CACHE_HOME": "/c"}).folder == Path("/c")


def test_the_flag_comes_first_but_for_the_folder():
    names = {"STORAGE_DIR": "/a", "MAX_SIZE": "1G", "MIN_FREE_SPACE": "2G"}
    environment = {f"SGLANG_HICACHE_FILE_BACKEND_{name}": value for name, value in names.items()}
    options = read_store_options("file", '{"file_storage_path": "/b", "max_size": 0}', environment)
    assert options == FileOptions(Path("/a"), 0, 2 * 10**9)


@pytest.mark.parametrize(
    ("size", "size_bytes"), [(7, 7), ("7", 7), (1e9, 10**9), ("25.6k", 25600), ("1Gi", 1 << 30), (" 4 GB", 4 << 30)]
)
def test_sizes(size, size_bytes):
    assert read_store_options("file", json.dumps({"max_size": size}), {}).max_bytes == size_bytes


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", '{"max_size": "1k"}'), ("a.toml", 'max_size = "1k"'), ("a.YML", "max_size: 1k")]
)
def test_a_file_of_options_may_come_from_windows(tmp_path, name, text):
    (tmp_path / name).write_bytes(f"\ufeff{text}\r\n".encode())
    assert read_store_options("file", f"@{tmp_path / name}", {}).max_bytes == 1000


def test_mooncake_needs_only_a_master():
    expected = MooncakeOptions(("10.0.0.1", 50051), 4 << 30, None, "P2PHANDSHAKE", "tcp", "", "default", "")
    assert read_store_options("mooncake", "{}", MASTER) == expected


def test_sglangs_config_of_mooncake_is_read_with_one_note(tmp_path, caplog):
    config = {
        "local_hostname": "Node1",
        "master_server_address": "[::1]:9",
        "global_segment_size": "2gb",
        "device_name": '{"0": "mlx5_0", "1": "mlx5_1"}',
        "check_server": True,
        "standalone_storage": False,
    }
    (tmp_path / "config").write_text(json.dumps(config))
    environment = MASTER | {"SGLANG_HICACHE_MOONCAKE_CONFIG_PATH": str(tmp_path / "config")}
    with caplog.at_level(logging.INFO, "baton"):
        options = read_store_options("mooncake", '{"prefetch_threshold": 64, "global_segment_size": 0}', environment)
    devices = {0: "mlx5_0", 1: "mlx5_1"}
    assert options == MooncakeOptions(("::1", 9), 0, "node1", "P2PHANDSHAKE", "rdma", devices, "default", "")
    (note,) = caplog.messages
    assert note.endswith("check_server, prefetch_threshold")


@pytest.mark.parametrize(
    ("backend", "config", "environment", "cause"),
    [
        ("file", "{max_size: 1}", {}, "Cannot read .*line 1 column 2"),
        ("file", "[" * 5000, {}, "Cannot read"),
        ("file", "[]", {}, "must be a JSON object"),
        ("file", "@/no/such.json", {}, "No such file"),
        ("file", '{"max_sise": 1}', {}, "no option 'max_sise'.* max_size"),
        ("file", '{"master_server_address": "a:1"}', {}, "file store has no option"),
        ("file", '{"max_size": -1}', {}, "max_size cannot be -1"),
        ("file", '{"max_size": true}', {}, "max_size cannot be True"),
        ("file", '{"max_size": NaN}', {}, "max_size cannot be nan"),
        ("file", '{"file_storage_path": "a\\u0000"}', {}, "file_storage_path cannot"),
        ("file", "{}", {"SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": "lots"}, "BACKEND_MAX_SIZE cannot be 'lots'"),
        ("mooncake", "{}", {}, "MOONCAKE_MASTER"),
        ("mooncake", "{}", {"MOONCAKE_MASTER": "host"}, "HOST:PORT"),
        ("mooncake", "{}", {"MOONCAKE_MASTER": "host:65536"}, "HOST:PORT"),
        ("mooncake", "{}", {"MOONCAKE_MASTER": "etcd://a:1;b:2"}, "one master"),
        ("mooncake", '{"protocol": "udp"}', MASTER, "choose tcp"),
        ("mooncake", '{"device_name": "{0"}', MASTER, "device_name cannot"),
        ("mooncake", '{"standalone_storage": true}', MASTER, "does not support"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named(backend, config, environment, cause):
    with pytest.raises(StartupError, match=cause):
        read_store_options(backend, config, environment)
