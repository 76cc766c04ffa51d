"""The real `mooncake_master` of Mooncake's wheel, on loopback.

Its clients listen on every interface, so start it and them inside `support.netns.private_network`. A process can have
clients in only one such network, since Mooncake's threads stay in the first.
"""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.stages import require

HOST = "127.0.0.1"
_START_TIMEOUT_S = 30


class Master:
    """A master that can be killed, frozen, and started again on its port."""

    def __init__(self, flags):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(2)]
            self.port, metrics_port = (each.getsockname()[1] for each in sockets)
        # The command of that name is a script that would leave the real process behind.
        program = Path(require("mooncake").__file__).with_name("mooncake_master")
        self._command = [
            *(program, f"--rpc_address={HOST}", f"--rpc_port={self.port}", "--rpc_thread_num=2"),
            *(f"--metrics_host={HOST}", f"--metrics_port={metrics_port}", "--minloglevel=3", *flags),
        ]
        self.process = None

    def extra_config(self, **options):
        """The value of --hicache-storage-backend-extra-config for a worker that lends it a little memory."""
        return json.dumps({"master_server_address": f"{HOST}:{self.port}", "global_segment_size": "256Mi"} | options)

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, self.port)) == 0:
                    return
            assert self.process.poll() is None and time.monotonic() < deadline, "mooncake_master has not started"
            time.sleep(0.02)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@contextmanager
def mooncake_master(*flags):
    master = Master(flags)
    try:
        master.start()
        yield master
    finally:
        master.kill()
