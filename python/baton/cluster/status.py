"""`baton status`: a table of a gateway's workers, or of one worker. It imports little, so that it starts at once."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.client import Server, escaped, ignores_broken_pipe
from baton.utils.errors import StartupError
from baton.utils.modes import Mode

TIMEOUT_S = 5.0
PERIOD_S = 2.0
_DIGEST_CHARACTERS = 8
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_TEXT_COLUMNS = ("WORKER", "ROLE", "VERSION", "STATE")
_NUMBER_COLUMNS = ("RUNNING", "WAITING", "CACHE", "HOST", "TTFT ms", "TPOT ms", "SWITCHES")


class Worker(Struct):
    """One entry of a gateway's `GET /workers`. What a worker has not told yet is None."""

    url: str
    worker_type: str
    state: str
    problem: str | None = None
    model: str | None = None
    weight_version: str | None = None
    weights_digest: str | None = None
    running: int | None = None
    waiting: int | None = None
    cache_usage: float | None = None
    host_cache_usage: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    role_changes: int | None = None


class Fleet(Struct):
    """The reply of a gateway's `GET /workers`."""

    workers: list[Worker]
    needed_workers: dict[str, float]


class _ServerInfo(Struct):
    """What is shown of a worker's `GET /server_info`."""

    served_model_name: str
    weight_version: str
    disaggregation_mode: str
    status: str


@ignores_broken_pipe
def status(url: str, watch: bool) -> int:
    server = Server(url, TIMEOUT_S)
    while watch:
        try:
            report = _report(server)
        except StartupError as error:  # a server that restarts is worth watching
            report = str(error)
        heading = f"{server.url} at {time.strftime('%T')}"
        print(f"{_CLEAR_SCREEN * sys.stdout.isatty()}{heading}\n\n{report}\n", flush=True)
        time.sleep(PERIOD_S)
    print(_report(server), flush=True)
    return 0


def _report(server: Server) -> str:
    with suppress(ValueError, RecursionError):
        if (fleet := server.get("/workers")) is not None:
            return describe(msgspec.json.decode(fleet, type=Fleet))
        if (info := server.get("/server_info")) and (metrics := server.get("/metrics")):
            worker = _lone_worker(server.url, msgspec.json.decode(info, type=_ServerInfo), metrics.decode())
            return describe(Fleet([worker], {})) + "\nThis is a worker, so the latencies are means since its start."
    raise server.wrong_server("it answers neither /workers nor /server_info as they do")


def _lone_worker(url: str, info: _ServerInfo, metrics: str) -> Worker:
    sums: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            sums[sample.name.removeprefix("sglang:")] += sample.value

    def ratio(part: str, whole: str, scale: float = 1) -> float | None:
        return scale * sums[part] / sums[whole] if sums[whole] else None

    return Worker(
        url,
        Mode.UNIFIED if info.disaggregation_mode == "null" else info.disaggregation_mode,
        "paused" if sums["num_paused_reqs"] else "up" if info.status == "ready" else info.status,
        model=info.served_model_name,
        weight_version=info.weight_version,
        running=int(sums["num_running_reqs"]),
        waiting=int(sums["num_queue_reqs"]),
        cache_usage=ratio("num_used_tokens", "max_total_num_tokens"),
        host_cache_usage=ratio("hicache_host_used_tokens", "hicache_host_total_tokens"),
        ttft_ms=ratio("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count", 1e3),
        tpot_ms=ratio("inter_token_latency_seconds_sum", "inter_token_latency_seconds_count", 1e3),
    )


def describe(fleet: Fleet) -> str:
    """Formats one table for each model, with its prefill workers first, and the workers' problems below it."""
    workers = sorted(fleet.workers, key=lambda w: (w.model is None, w.model, w.worker_type != Mode.PREFILL, w.url))
    models = groupby(workers, lambda worker: worker.model)
    sections = ("\n".join(_section(model, list(own), fleet.needed_workers)) for model, own in models)
    return "\n\n".join(sections) or "The gateway has no workers."


def _section(model: str | None, workers: Sequence[Worker], needed: dict[str, float]) -> Iterator[str]:
    up = sum(worker.state == "up" for worker in workers)
    need = f", and the load needs {needed[model]:g}" if model in needed else ""
    yield f"{'Model not known yet' if model is None else escaped(model)}: {up} of {len(workers)} up{need}"
    rows = [(*_TEXT_COLUMNS, *_NUMBER_COLUMNS), *map(_row, workers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * len(_TEXT_COLUMNS) + [str.rjust] * len(_NUMBER_COLUMNS)
    yield from ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows)
    yield from (f"{escaped(w.url)} is not used: {escaped(w.problem)}" for w in workers if w.problem)


def _row(worker: Worker) -> tuple[str, ...]:
    version = " ".join(filter(None, [worker.weight_version, (worker.weights_digest or "")[:_DIGEST_CHARACTERS]]))
    numbers = (
        *((worker.running, "d"), (worker.waiting, "d"), (worker.cache_usage, ".0%"), (worker.host_cache_usage, ".0%")),
        *((worker.ttft_ms, ".0f"), (worker.tpot_ms, ".1f"), (worker.role_changes, "d")),
    )
    texts = map(escaped, (worker.url, worker.worker_type, version or "-", worker.state))
    return *texts, *("-" if number is None else format(number, spec) for number, spec in numbers)
