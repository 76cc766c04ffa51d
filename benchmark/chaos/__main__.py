"""Fault tolerance: steady load on two prefill and two decode workers and a gateway, under faults and changes.

    python -m benchmark.chaos [--seconds 600] [--json chaos.json] [--plot chaos.png]

Workers are killed, frozen, drained and switched to the other role, and halfway through all are rolled over to other
weights. Everything runs on this host's CPU, over loopback. Afterwards an undisturbed worker of each version answers the
same requests, and every token is compared. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import gc
import signal
import sys
import tempfile
from pathlib import Path

import aiohttp

from benchmark.chaos.cluster import start_cluster
from benchmark.chaos.faults import FaultInjector
from benchmark.chaos.load import StreamingLoad
from benchmark.chaos.plot import plot
from benchmark.chaos.record import RunRecord
from benchmark.chaos.reference import judge
from benchmark.chaos.summary import print_summary, summarize
from benchmark.common.arguments import new_parser
from benchmark.common.models import write_tiny_model
from benchmark.common.output import write_json

INTERRUPTED_STATUS = 130


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("chaos", __doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long the load runs")
    parser.add_argument("--interval", type=float, default=20, help="seconds from one fault to the next")
    parser.add_argument("--min-faults", type=int, default=1, help="go on until this many have been recovered from")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the requests and the faults")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the run as a PNG")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs here")
    options = parser.parse_args()
    if not (options.seconds > 0 and options.interval > 0 and options.min_faults > 0):
        parser.error("--seconds, --interval and --min-faults must be positive")
    return options


async def disturb(
    session: aiohttp.ClientSession, old: Path, new: Path, logs: Path, options: argparse.Namespace
) -> RunRecord:
    async with start_cluster(session, old, logs) as cluster:
        gc.freeze()  # a long collection here would look like a stall of every stream
        record = RunRecord()
        load = StreamingLoad(session, cluster.gateway.url, record, options.seed)
        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(cluster.watch_memory(record))
            tasks.create_task(load.run())
            await FaultInjector(cluster, load, record, options.seed, new).run(
                options.seconds, options.interval, options.min_faults
            )
            load.stop()
            watcher.cancel()
        record.duration_s = record.now_s()
        record.counts = await cluster.counts()
        record.held = await cluster.held_once_idle()
    return record


async def run(options: argparse.Namespace, scratch: Path) -> int:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)  # unwinding kills the servers
    old, new, logs = (
        write_tiny_model(scratch / "old"),
        write_tiny_model(scratch / "new", seed=1),
        options.logs or scratch,
    )
    logs.mkdir(parents=True, exist_ok=True)
    async with aiohttp.ClientSession() as session:
        record = await disturb(session, old, new, logs, options)
        print(f"Replaying {len(record.streams)} requests on an undisturbed worker", flush=True)
        diffs = [diff for model in (old, new) for diff in await judge(session, model, logs, record.streams)]
    assert len(diffs) == sum(stream.error is None for stream in record.streams), "a stream names no version"
    summary = summarize(record, diffs)
    print_summary(summary)
    if options.json:
        write_json(options.json, summary)
    if options.plot:
        plot(record, summary, options.plot)
    return 1 if summary["misses"] else 0


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return asyncio.run(run(options, Path(scratch)))
        except (asyncio.CancelledError, KeyboardInterrupt):
            return INTERRUPTED_STATUS


if __name__ == "__main__":
    sys.exit(main())
