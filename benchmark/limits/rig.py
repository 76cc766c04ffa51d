"""A prefill worker, a decode worker and a gateway with a free model, and a client whose stream must go on."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from string import ascii_letters
from tempfile import TemporaryDirectory
from unittest.mock import patch

import aiohttp
import psutil

from benchmark.common.models import SHAPES
from benchmark.common.processes import Server, free_ports, process_kind, python_path
from benchmark.common.vocabulary import BYTE_PIECES, byte_tokenizer
from benchmark.limits.largest import CONTEXT, VOCAB_SIZE

_SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}
_TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.content }}\n{% endfor %}"
_FLAGS = (
    "--disable-cuda-graph",  # the free model runs no step, so capturing one would only take memory
    *("--load-format=dummy", "--device=cpu", "--disaggregation-transfer-backend=tcp", "--tool-call-parser=qwen"),
    *(f"--max-total-tokens={8 * CONTEXT}", "--chunked-prefill-size=8192", "--disaggregation-fallback-chunk-size=512"),
)


def _write_model(folder: Path) -> Path:
    config = SHAPES["tiny"] | _SIZES | _HEADS | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT}
    words = map("".join, islice(product(ascii_letters, repeat=3), VOCAB_SIZE - len(BYTE_PIECES) - 1))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": VOCAB_SIZE - 1}))
    (folder / "tokenizer.json").write_text(byte_tokenizer([*BYTE_PIECES, *words], "<|end|>"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


@dataclass(frozen=True)
class Rig:
    """The three running servers, and the readings of their CPU time and memory."""

    session: aiohttp.ClientSession
    prefill: Server
    decode: Server
    gateway: Server

    def processes(self) -> dict[psutil.Process, str]:
        """Every process that runs now, with its server's name and its kind."""
        found = {}
        for server in (self.gateway, self.decode, self.prefill):
            for front_end in server.processes[:1]:
                for process in (front_end, *front_end.children(recursive=True)):
                    with suppress(psutil.Error):
                        found[process] = f"{server.name} {process_kind(process)}"
        return found

    def processor_s(self) -> dict[str, float]:
        """CPU time so far, by the kind of process. A front end counts its subprocesses, those that have ended too."""
        spent: dict[str, float] = {}
        for process, name in self.processes().items():
            with suppress(psutil.Error):
                spent[name] = spent.get(name, 0.0) + sum(process.cpu_times()[:4])
        return spent

    def take_peak_bytes(self) -> int:
        """The peak resident memory of any one process since the last call."""
        peaks = [0]
        for process in self.processes():
            with suppress(OSError, StopIteration):
                status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peaks.append(1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1]))
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return max(peaks)

    async def holds_nothing(self, streams: int = 0) -> bool:
        loads = [
            (await server.get("/v1/loads"))["loads"][0] for server in (self.prefill, self.decode) if server.processes
        ]
        return sum(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads) <= streams


@asynccontextmanager
async def start_rig() -> AsyncIterator[Rig]:
    timeout, connector = aiohttp.ClientTimeout(), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
        with ExitStack() as stack:
            folder, ports = Path(stack.enter_context(TemporaryDirectory())), free_ports()
            stack.enter_context(patch.dict(os.environ, python_path(Path(__file__).with_name("site_hook"))))
            worker = "-m", "launch_server", f"--model-path={_write_model(folder)}", *_FLAGS

            def start(name: str, *arguments: object) -> Server:
                return stack.enter_context(Server(session, name, arguments, next(ports), folder))

            bootstrap = f"--disaggregation-bootstrap-port={next(ports)}"
            prefill = start("prefill", *worker, "--disaggregation-mode=prefill", bootstrap)
            decode = start("decode", *worker, "--disaggregation-mode=decode")
            routes = "--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
            gateway = start("gateway", "-m", "baton.launch_router", *routes)
            for server in (prefill, decode, gateway):
                await server.until_ready()
            try:
                yield Rig(session, prefill, decode, gateway)
            except Exception:
                print(*(f"{server.name}:\n{server.log_tail()}" for server in (prefill, decode, gateway)), sep="\n")
                raise


class Bystander:
    """Another client, which reads an endless stream and notes its longest gap."""

    def __init__(self) -> None:
        self.longest_gap_s = 0.0
        self.has_begun = asyncio.Event()

    async def read(self, session: aiohttp.ClientSession, url: str) -> None:
        body = {"prompt": "a", "max_tokens": CONTEXT - 8, "ignore_eos": True, "stream": True}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            last_s = None
            async for line in response.content:
                if line.startswith(b'data: {"id"'):
                    self.longest_gap_s = max(self.longest_gap_s, time.monotonic() - (last_s or time.monotonic()))
                    last_s = time.monotonic()
                    self.has_begun.set()
        raise RuntimeError("The other client's stream has ended.")


@asynccontextmanager
async def bystander(session: aiohttp.ClientSession, url: str) -> AsyncIterator[Bystander]:
    watcher = Bystander()
    async with asyncio.TaskGroup() as tasks:
        reading = tasks.create_task(watcher.read(session, url))
        await watcher.has_begun.wait()
        yield watcher
        await asyncio.sleep(0.05)
        reading.cancel()
