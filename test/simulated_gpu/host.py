"""A host with simulated GPUs: what its processes share. It imports no torch, since every process loads it."""

import fcntl
import json
import os
import uuid
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

MIB, GIB = 2**20, 2**30
VARIABLE = "BATON_TEST_SIMULATED_GPU"
CONTEXT_BYTES = 600 * MIB  # what a process takes of a GPU before its first tensor
STARTUP = Path(__file__).parent / "startup"


@dataclass(frozen=True)
class Kind:
    """A model of GPU."""

    capability: tuple
    multiprocessors: int
    shared_memory_bytes: int
    memory_bytes: int


KINDS = {
    "H100": Kind((9, 0), 132, 232_448, 81_000 * MIB),
    "A100": Kind((8, 0), 108, 166_912, 40_300 * MIB),
    "RTX 4090": Kind((8, 9), 128, 101_376, 24_100 * MIB),
}


@dataclass(frozen=True)
class Host:
    """The settings of a simulated host, and the records that its processes share."""

    folder: str  # its processes keep their accounts here
    kind: str = "H100"
    gpus: int = 1
    has_values: bool = True
    compares: bool = False  # whether a start runs the references beside the kernels, which takes long
    absent_weight_bytes: int = 0  # each process holds them as well, for the layers that were cut from its model

    @classmethod
    def of_this_process(cls):
        return cls(**json.loads(os.environ[VARIABLE]))

    def environment(self):
        """A Python process that starts with these variables is on this host."""
        paths = [str(STARTUP), str(STARTUP.parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        return {
            VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
            "PATH": os.pathsep.join(dict.fromkeys([str(STARTUP), *os.get_exec_path()])),
            "TMPDIR": self.folder,
            "TRITON_INTERPRET": "1",
            "TRITON_CACHE_DIR": f"{self.folder}/triton",  # what is measured here must not be kept for a real GPU
        }

    def uuid_of(self, gpu):
        return uuid.UUID(int=1 + gpu)

    def visible_gpus(self):
        if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return list(range(self.gpus))
        by_name = {name: gpu for gpu in range(self.gpus) for name in (str(gpu), f"GPU-{self.uuid_of(gpu)}")}
        return [by_name[name] for name in named.split(",") if name in by_name]

    def record(self, topic, line):
        """Written at once, since workers end by SIGKILL."""
        with Path(self.folder, f"{topic}.log").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def take(self, topic):
        """Counts the lines that all processes have recorded since the last call."""
        file = Path(self.folder, f"{topic}.log")
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return Counter(map(json.loads, lines))

    def held_bytes(self, gpu):
        """By process id. A process keeps its account locked for as long as it lives."""
        held = {}
        for account in Path(self.folder).glob(f"gpu{gpu}.*"):
            with account.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    held[int(account.suffix[1:])] = int.from_bytes(file.read())
        return held

    def free_bytes(self, gpu):
        return KINDS[self.kind].memory_bytes - sum(self.held_bytes(gpu).values())


class Account:
    """How much of a GPU's memory this process holds."""

    def __init__(self, host, gpu):
        self._host, self._gpu = host, gpu
        self._file = os.open(Path(host.folder, f"gpu{gpu}.{os.getpid()}"), os.O_CREAT | os.O_WRONLY)
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def hold(self, reserved_bytes):
        os.pwrite(self._file, (CONTEXT_BYTES + reserved_bytes).to_bytes(8), 0)

    def free_bytes(self):
        return self._host.free_bytes(self._gpu)
