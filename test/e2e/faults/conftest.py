from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from e2e.faults.relay import Relay
from support.oracle import oracle_for
from support.servers import ROUTERS, Worker, greedy, running


class Scene:
    """Starts what a scenario needs, and ends all of it afterwards."""

    def __init__(self, stack, model):
        self.model = model
        self.oracle = oracle_for(model)
        self._stack = stack
        self._threads = ThreadPoolExecutor(128)
        stack.callback(self._threads.shutdown, cancel_futures=True)

    def start(self, *servers):
        return self._stack.enter_context(running(*servers))

    def worker(self, mode, **flags):
        return Worker(self.model, mode, disaggregation_transfer_backend="tcp", **flags)

    def workers(self, *modes, **flags):
        return self.start(*(self.worker(mode, **flags) for mode in modes))

    def relay(self, prefill):
        return self._stack.enter_context(closing(Relay(prefill)))

    def background(self, function, *arguments):
        return self._threads.submit(function, *arguments)

    def same(self, server, prompt, new_tokens=4, **fields):
        """Sends a request, and holds the reply to transformers' own."""
        result = server.generate(greedy(prompt, new_tokens) | fields)
        self.oracle.check_result(prompt, result, new_tokens, tolerance=1e-3)
        return result["meta_info"]

    def same_later(self, server, prompt, new_tokens=4, **fields):
        return self.background(lambda: self.same(server, prompt, new_tokens, **fields))

    def client(self, server, body):
        return self._stack.enter_context(server.unread_request(body))


@pytest.fixture
def scene(checkpoint):
    with ExitStack() as stack:
        yield Scene(stack, checkpoint(max_position_embeddings=16384))


@pytest.fixture(params=["gateway", pytest.param("sglang-router", marks=pytest.mark.stage("integration"))])
def route(request, scene):
    """Starts a router of each kind in turn over (prefills, decodes)."""

    def start(prefills, decodes, **of_gateway):
        options = {"policy": "round_robin"} if request.param == "sglang-router" else of_gateway
        return scene.start(ROUTERS[request.param](prefills, decodes, **options))

    start.is_gateway = request.param == "gateway"
    return start
