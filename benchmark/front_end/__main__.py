"""Streaming throughput of a worker's front ends and of a gateway's, with a model that costs nothing.

    python -m benchmark.front_end [--streams 1500] [--rate 40000] [--json front_end.json]

Once all streams are open, a scripted engine offers --rate tokens a second, one to each stream in a step. A server that
falls behind merges tokens into fewer events, so the target is set on events: 20,000 a second. The limit is a bare ASGI
app on the same HTTP server, which writes a constant event for each token. CPU time and memory are the front ends'.
Growth is from a usual load to ten times its prompts, replies or streams: neither may cost over twelve times as much.
The three APIs are compared by their CPU time for the same streams, at a rate that none falls behind. So are 1, 2
and 4 front ends on one port, which are then also offered more than they can stream. The client needs a core as well.
"""

import argparse
import resource
import statistics
from dataclasses import asdict, replace

from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json
from benchmark.front_end.client import CHAT, MESSAGES, RESPONSES, Workload
from benchmark.front_end.runs import BARE, FRONT_END, GATEWAY, Cost, measure

TARGET_EVENTS_PER_S = 20_000
USUAL, TINY = Workload(streams=150, prompt_tokens=400, reply_tokens=60), Workload(2, 40, 3)
GROWTH, LINEAR_AT_MOST = 10, 12
API_LOAD, API_TOKENS_PER_S, API_RUNS, API_AT_MOST = Workload(150, 400, 300), 10_000, 5, 1.2
FRONT_ENDS, SCALING_REPLY_TOKENS = (1, 2, 4), 100
CPU_TICK_S, MIN_MIB = 0.01, 1.0  # the resolution of the two measurements


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("front_end", __doc__)
    parser.add_argument("--streams", type=int, default=1500, help="streams that are open at once")
    parser.add_argument("--reply-tokens", type=int, default=300, help="tokens in each stream")
    parser.add_argument("--rate", type=float, default=40_000, help="tokens a second that the engine offers")
    parser.add_argument("--no-growth", action="store_true", help="leave out the growth")
    parser.add_argument("--tiny", action="store_true", help="a few short streams, to see that it runs")
    options = parser.parse_args()
    if options.streams < 1 or options.reply_tokens < 2 or not options.rate > 0:
        parser.error("--streams and --rate must be positive, and --reply-tokens at least 2")
    return options


def rate_row(server: str, workload: Workload, offered: float) -> Json:
    cost = measure(server, workload, offered)
    streaming_cpu_s = max(cost.streaming_cpu_s, CPU_TICK_S)
    return {
        "server": server,
        "tokens": cost.tokens,
        "tokens_per_s": cost.tokens / cost.streaming_s,
        "events_per_s": cost.events / cost.streaming_s,
        "tokens_per_cpu_s": cost.tokens / streaming_cpu_s,
        "events_per_cpu_s": cost.events / streaming_cpu_s,
        "opening_cpu_ms": cost.opening_cpu_s / workload.streams * 1e3,
        "kib_per_stream": cost.added_mib * 1024 / workload.streams,
        "meets_target": cost.events / cost.streaming_s >= TARGET_EVENTS_PER_S,
    }


def api_rows(workload: Workload, runs: int) -> list[Json]:
    """Medians of runs that take turns, so that a drift of the host's speed touches all alike."""
    routes = CHAT, RESPONSES, MESSAGES
    rounds = [{route: measure(FRONT_END, workload, API_TOKENS_PER_S, route) for route in routes} for _ in range(runs)]
    cpu_s = {route: max(statistics.median(costs[route].cpu_s for costs in rounds), CPU_TICK_S) for route in routes}
    return [
        {
            "route": route,
            "tokens": rounds[0][route].tokens,
            "fewest_events": min(costs[route].events for costs in rounds),
            "cpu_us_per_token": cpu_s[route] / rounds[0][route].tokens * 1e6,
            "over_chat": cpu_s[route] / cpu_s[CHAT],
            "meets_target": cpu_s[route] <= API_AT_MOST * cpu_s[CHAT],
        }
        for route in routes
    ]


def scaling_rows(server: str, workload: Workload, offered: float) -> list[Json]:
    rows = []
    for front_ends in FRONT_ENDS:
        followed, flooded = (measure(server, workload, rate, CHAT, front_ends) for rate in (API_TOKENS_PER_S, offered))
        rows.append(
            {
                "server": server,
                "front_ends": front_ends,
                "tokens": flooded.tokens,
                "cpu_us_per_event": followed.streaming_cpu_s / followed.events * 1e6,
                "events_per_s": flooded.events / flooded.streaming_s,
                "tokens_per_s": flooded.tokens / flooded.streaming_s,
                "busy_cores": flooded.streaming_cpu_s / flooded.streaming_s,
            }
        )
    return rows


def growth_rows(server: str, usual: Workload) -> list[Json]:
    """At the target's rate, which a server should follow without merging tokens."""
    workloads = [usual, *(replace(usual, **{name: GROWTH * size}) for name, size in asdict(usual).items())]
    costs = [measure(server, workload, TARGET_EVENTS_PER_S) for workload in workloads]
    return [
        {"server": server, **asdict(workload), **growth(costs[0], cost)}
        for workload, cost in zip(workloads, costs, strict=True)
    ]


def growth(usual: Cost, grown: Cost) -> Json:
    cpu, memory = grown.cpu_s / max(usual.cpu_s, CPU_TICK_S), grown.added_mib / max(usual.added_mib, MIN_MIB)
    return {
        "cpu_s": grown.cpu_s,
        "added_mib": grown.added_mib,
        "cpu_ratio": cpu,
        "memory_ratio": memory,
        "is_linear": max(cpu, memory) <= LINEAR_AT_MOST,
    }


def main() -> None:
    options = parse_arguments()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    usual = TINY if options.tiny else USUAL
    crowd = TINY if options.tiny else replace(usual, streams=options.streams, reply_tokens=options.reply_tokens)
    results = {"rate": [rate_row(server, crowd, options.rate) for server in (BARE, FRONT_END, GATEWAY)]}
    print_table(f"{crowd.streams} open streams, offered {options.rate:,.0f} tokens a second", results["rate"])
    results["apis"] = api_rows(TINY, 1) if options.tiny else api_rows(API_LOAD, API_RUNS)
    print_table("The same streams through each API", results["apis"])
    several = replace(crowd, reply_tokens=min(crowd.reply_tokens, SCALING_REPLY_TOKENS))
    results["scaling"] = [row for kind in (FRONT_END, GATEWAY) for row in scaling_rows(kind, several, 2 * options.rate)]
    print_table("Several front ends on one port", results["scaling"])
    if not options.no_growth:
        results["growth"] = [row for server in (FRONT_END, GATEWAY) for row in growth_rows(server, usual)]
        print_table("From a usual load to ten times that", results["growth"])
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    main()
