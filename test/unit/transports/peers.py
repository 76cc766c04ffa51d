"""Memory for tests, and a peer that serves it from a process of its own."""

import os
import signal
import subprocess
import sys

import numpy as np

from baton.disaggregation.transports.base import TransportOptions
from baton.disaggregation.transports.select import open_transports

HOST = "127.0.0.1"
SIZE_BYTES = 20 << 20
BLANK = 255  # a value that no peer holds, but in its first byte


def content(seed):
    values = np.random.default_rng(seed).integers(0, BLANK, SIZE_BYTES, dtype=np.uint8)
    values[0] = BLANK  # a trial read may copy it to the reader's first byte
    return values


class HostMemory:
    cuda_device = None

    def __init__(self, values):
        self._values = values
        self.address = values.ctypes.data
        self.size_bytes = len(values)

    def staging(self):
        return None

    def values(self, start=0, stop=None):
        return self._values[start:stop].copy()

    def blank(self):
        self._values.fill(BLANK)


class StagedMemory(HostMemory):
    """Like a device's memory, it cannot be reached at its address."""

    def __init__(self, values):
        super().__init__(values)
        self.address = 0

    def staging(self):
        return HostStaging(self._values)


class HostStaging:
    def __init__(self, values):
        self._values = values
        self._staged = np.zeros(300_007, np.uint8)  # an odd size, so that pieces straddle bufferfuls
        self.buffer = self._staged.data

    def download(self, copies):
        apply(copies, self._values, self._staged)

    def upload(self, copies):
        apply(copies, self._staged, self._values)


def apply(copies, source, destination):
    for start, target, size in copies.tolist():
        destination[target : target + size] = source[start : start + size]


def make_memory(kind, values):
    if kind.startswith("cuda"):
        from unit.transports.cuda_memory import CudaMemory

        return CudaMemory(values, kind)
    return {"host": HostMemory, "staged": StagedMemory}[kind](values)


def describe(transport):
    return transport.share(lambda offsets, sizes: True).description


class Peer:
    def __init__(self, backend, kind, seed, environment=None, ib_devices=()):
        self.content = content(seed)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "unit.transports.peers", backend, kind, str(seed), *ib_devices],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid

    def __enter__(self):
        try:
            self.description = bytes.fromhex(self._process.stdout.readline())
            assert self.description, "the peer did not start"
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.stdin.close()
        self._process.stdout.close()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def stop(self):
        self._process.stdin.close()
        return self._process.wait()

    def kill(self):
        self._process.kill()
        self._process.wait()


def serve(backend, kind, seed, *ib_devices):
    options = TransportOptions(serve=True, ib_devices=ib_devices)
    (transport,) = open_transports(backend, make_memory(kind, content(int(seed))), options)
    print(describe(transport).hex(), flush=True)
    sys.stdin.read()  # ends with the parent


if __name__ == "__main__":
    serve(*sys.argv[1:])
