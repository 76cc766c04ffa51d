"""Consumers of KV events that we did not write: Dynamo's indexer, and SGLang's event classes."""

import contextlib
import importlib.util
import socket
import struct
import sys
from hashlib import sha256
from itertools import chain, pairwise
from pathlib import Path
from unittest import mock

import pytest

from support.servers import Server, free_port
from support.tools import OFFLINE, Tool, sglang_file

_PINS = Path(__file__).parent / "pins"


def free_ports(count):
    """The first of so many consecutive free ports."""
    while True:
        first = free_port()
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            while first < free_port() < first + count:  # so that none of them is handed out again
                pass
            return first


def router_hashes(tokens, page_size, salt="", in_pairs=False):
    """The hashes that sgl-router looks up for the full pages of a prompt."""
    units = list(pairwise(tokens) if in_pairs else zip(tokens))
    digest, hashes = sha256(b"sglang-cache-salt-v1\0" + salt.encode()).digest() if salt else b"", []
    for end in range(page_size, len(units) + 1, page_size):
        page = [*chain.from_iterable(units[end - page_size : end])]
        digest = sha256(digest + struct.pack(f"<{len(page)}I", *page)).digest()
        hashes += struct.unpack(">q", digest[:8])
    return hashes


def sglang_events():
    """SGLang's module of KV events, without the rest of SGLang."""
    path = sglang_file("srt/disaggregation/kv_events.py")
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("sglang_kv_events", path))
    unused = {name: mock.Mock() for name in ("sglang.srt.runtime_context", "sglang.srt.utils.network")}
    with pytest.MonkeyPatch.context() as patch:
        for name, double in unused.items():
            patch.setitem(sys.modules, name, double)
        spec.loader.exec_module(module)
    return module


def dynamo_python():
    return Tool(_PINS / "dynamo.txt").python


class DynamoIndexer(Server):
    """Dynamo's standalone indexer. It listens on every interface, so start it in a `private_network`."""

    def __init__(self, python):
        self._python = python
        super().__init__(["-m", "dynamo.indexer", "--threads", 1], free_port(), OFFLINE)

    def start(self):
        self._command[0] = str(self._python)
        return super().start()

    def follow(self, description):
        """Subscribes to every DP rank of a worker, from the `kv_events` of its /server_info alone."""
        self._dp_ranks = description["dp_size"]
        for dp_rank in range(self._dp_ranks):
            body = {"instance_id": 1, "model_name": "m", "dp_rank": dp_rank, "block_size": description["block_size"]}
            for key in ("endpoint", "replay_endpoint"):
                body[key] = f"tcp://{description['endpoint_host']}:{description[f'{key}_port_base'] + dp_rank}"
            response = self.post("/register", body)
            assert response.ok, response.text

    def cached(self, tokens, salt=None):
        """The leading tokens that it takes to be cached: on the device of each DP rank, and in any tier of any."""
        response = self.post("/query", {"model_name": "m", "token_ids": list(tokens), "cache_salt": salt or None})
        assert response.ok, response.text
        found = response.json()["instances"].get("1", {"dp": {}, "longest_matched": 0})
        return [found["dp"].get(str(dp_rank), 0) for dp_rank in range(self._dp_ranks)], found["longest_matched"]
