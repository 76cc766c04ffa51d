"""Real rank processes that outlive a test, and join a new mesh whenever the topology changes."""

import os
import socket
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist

from baton.parallel.groups import Rendezvous, join_mesh
from baton.parallel.topology import ParallelRank

TESTS = Path(__file__).parents[2]
DOUBLES = TESTS / "support" / "doubles"
_TIMEOUT_S = 200


class RankPool:
    """On a CPU, its ranks find the double of `deep_ep`."""

    def __init__(self, device_type="cpu", backend="gloo"):
        self._arguments = device_type, backend
        paths = [TESTS, *([DOUBLES] if device_type == "cpu" else []), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DEEP_EP_DOUBLE_HIDDEN_SIZES": "128"}
        self._processes, self._links, self._topology = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def run(self, topology, case, *arguments, **options):
        """Calls `case(rank, ...)` in each rank, and gives their results. After a failure, the ranks start afresh."""
        try:
            if topology != self._topology:
                self._join(topology)
            return self._ask(topology.ranks, case, *arguments, **options)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process, link in zip(self._processes, self._links, strict=True):
            process.kill()
            process.wait()
            link.close()
        self._processes, self._links, self._topology = [], [], None

    def _join(self, topology):
        while len(self._processes) < topology.ranks:
            self._start()
        self._ask(len(self._processes), Rank.leave)
        (port,) = self._ask(1, Rank.listen)
        self._ask(topology.ranks, Rank.join, topology, port)
        self._topology = topology

    def _start(self):
        ours, theirs = socket.socketpair()
        program = f"from {__name__} import serve; serve({theirs.fileno()}, {len(self._links)}, *{self._arguments})"
        environment = {**os.environ, **self._environment}
        with theirs:
            process = subprocess.Popen([sys.executable, "-c", program], env=environment, pass_fds=[theirs.fileno()])
        self._processes.append(process)
        self._links.append(Connection(ours.detach()))

    def _ask(self, count, function, *arguments, **options):
        links, results = self._links[:count], {}
        for link in links:
            link.send((function, arguments, options))
        while pending := [link for link in links if link not in results]:
            ready = wait(pending, _TIMEOUT_S)
            assert ready, "the ranks hang"
            for link in ready:
                failure, results[link] = link.recv()
                assert failure is None, f"in rank {links.index(link)}:\n{failure}"
        return [results[link] for link in links]


class Rank:
    def __init__(self, index, device_type, backend):
        self.index, self._backend = index, backend
        self.device = torch.device("cpu")
        if device_type == "cuda":
            self.device = torch.device("cuda", index % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self.mesh = self._listener = None

    def leave(self):
        if self.mesh is not None:
            dist.destroy_process_group()
        self.mesh = None

    def listen(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        return self._listener.getsockname()[1]

    def join(self, topology, port):
        rendezvous = Rendezvous("127.0.0.1", port, self._listener, "lo", _TIMEOUT_S)
        self.mesh = join_mesh(ParallelRank(topology, self.index), rendezvous, self.device, self._backend)


def serve(descriptor, *identity):
    link, rank = Connection(descriptor), Rank(*identity)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module=r"baton\.|torch\.distributed")
    while True:
        function, arguments, options = link.recv()
        try:
            with torch.inference_mode():
                link.send((None, function(rank, *arguments, **options)))
        except BaseException:
            link.send((traceback.format_exc(), None))
