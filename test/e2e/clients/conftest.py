from dataclasses import dataclass
from pathlib import Path

import pytest

from support.oracle import Oracle, oracle_for
from support.servers import Worker, running
from support.tools import Tool


@dataclass
class Pair:
    model: Path
    oracle: Oracle
    prefill: Worker
    decode: Worker

    def moved_bytes(self):
        return self.decode.metric("baton:handoff_bytes_total")


@pytest.fixture(scope="module")
def tool(request):
    """The client that the module names in `CLIENT`."""
    return Tool(Path(__file__).parent / "pins" / f"{request.module.CLIENT}.txt")


@pytest.fixture(scope="package")
def shared_pair(checkpoint):
    model = checkpoint()
    flags = {"served_model_name": "tiny", "dp": 2, "page_size": 16, "max_total_tokens": 65536}
    with running(Worker(model, "prefill", **flags), Worker(model, "decode", **flags), timeout_s=300) as workers:
        yield Pair(model, oracle_for(model), *workers)


@pytest.fixture
def pair(shared_pair):
    """Each test starts with cold caches, must move some cache, and must end with no block held and no fallback run."""
    workers = shared_pair.prefill, shared_pair.decode
    for worker in workers:
        assert worker.post("/flush_cache?timeout=5").ok
    moved_bytes = shared_pair.moved_bytes()
    yield shared_pair
    for worker in workers:
        worker.assert_clean()
        assert worker.metric("baton:handoff_failures_total") == 0
    assert shared_pair.moved_bytes() > moved_bytes and shared_pair.decode.fallbacks() == 0
