"""`python -m baton.launch_router`: the gateway, under sglang-router's flags."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from baton.args import LOG_LEVELS
from baton.errors import StartupError
from baton.flags import Parser, check_fields, flag
from baton.logs import configure_logging
from baton.parsers.formats import TOOL_CALL_PARSERS
from baton.parsers.reasoning import REASONING_PARSERS
from baton.trust import ADMIN_KEY_VARIABLE, KEY_VARIABLE, SECRET_VARIABLE, peer_secret, take_keys, warn_if_exposed

_ACCESS, _LOGS = "Access", "Logs and traces"

PrefillWorkers = tuple[tuple[str, int | None], ...]


@dataclass(frozen=True)
class RouterArgs:
    host: str = flag("127.0.0.1", "Gateway", "the address to bind")
    port: int = flag(30000, "Gateway", "for HTTP", least=1, most=65535)
    local_prefill_tokens: int = flag(
        0, "Gateway", "a prompt goes straight to decode if that lacks no more than this many of its tokens", least=0
    )
    worker_timeout: float = flag(3.0, "Gateway", "seconds of silence after which a worker counts as lost", least=1)
    worker_startup_timeout_secs: float = flag(1800.0, "Gateway", "how long to wait for the first workers", least=0)
    tool_call_parser: str | None = flag(None, "Gateway", "replaces the workers'", choices=tuple(TOOL_CALL_PARSERS))
    reasoning_parser: str | None = flag(None, "Gateway", "replaces the workers'", choices=tuple(REASONING_PARSERS))

    api_key: str | None = flag(
        None, _ACCESS, f"asked of clients, and shown to workers; also read from {KEY_VARIABLE}", secret=True
    )
    admin_api_key: str | None = flag(
        None, _ACCESS, f"the same for routes that change the server; also read from {ADMIN_KEY_VARIABLE}", secret=True
    )
    disaggregation_secret: str | None = flag(
        None, _ACCESS, f"workers must prove that they know it; also read from {SECRET_VARIABLE}", secret=True
    )

    log_level: str = flag("info", _LOGS, "the least that is logged", choices=LOG_LEVELS)
    log_level_http: str = flag("warning", _LOGS, "info or debug logs a line for each HTTP request", choices=LOG_LEVELS)
    log_requests: bool = flag(False, _LOGS, "log each request's sizes and parameters, and how it ended")
    enable_request_time_stats_logging: bool = flag(False, _LOGS, "log each request's timeline")
    enable_trace: bool = flag(False, _LOGS, "send OpenTelemetry spans")
    otlp_traces_endpoint: str = flag("localhost:4317", _LOGS, "the collector: HOST:PORT for gRPC, or an HTTP URL")

    def __post_init__(self) -> None:
        check_fields(self)


def router_parser() -> Parser:
    parser = Parser("python -m baton.launch_router", "Routes requests to Baton workers, and hides their failures.")
    workers = parser.add_argument_group("Workers")
    workers.add_argument("--pd-disaggregation", action="store_true", help="implied by --prefill")
    workers.add_argument(
        "--prefill", nargs="+", action="append", default=[], metavar=("URL", "PORT"), help="with its bootstrap port"
    )
    workers.add_argument(
        "--decode", "--worker-urls", nargs="+", action="extend", required=True, metavar="URL", help="or an ordinary one"
    )
    parser.add_fields(RouterArgs)
    one_policy = "the gateway always weighs cached prefixes against load"
    parser.add_needless({f"--{role}policy NAME": one_policy for role in ("", "prefill-", "decode-")})
    return parser


def _prefill_worker(parser: Parser, words: list[str]) -> tuple[str, int | None]:
    url, *ports = words
    if not ports or ports == ["none"]:
        return url, None
    if len(ports) > 1 or not ports[0].isdecimal() or not 0 < int(ports[0]) < 65536:
        parser.error(f"--prefill takes a URL and a bootstrap port, not {' '.join(words)!r}")
    return url, int(ports[0])


def main(argv: Sequence[str] | None = None) -> NoReturn:
    configure_logging()
    try:
        parser = router_parser()
        values = parser.read(argv)
        del values["pd_disaggregation"]
        prefill = tuple(_prefill_worker(parser, words) for words in values.pop("prefill"))
        decode = tuple(values.pop("decode"))
        args = RouterArgs(**values)
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.serve import run_main

    run_main(lambda: _run(args, prefill, decode))


async def _run(args: RouterArgs, prefill: PrefillWorkers, decode: tuple[str, ...]) -> int:
    from baton.server.gateway.service import GatewayConfig, start_gateway
    from baton.server.observe.http_log import set_http_log_level
    from baton.server.observe.observer import ObserverOptions
    from baton.server.serve import serve

    configure_logging(args.log_level, "gateway")
    set_http_log_level(args.log_level_http)
    secret = peer_secret(args.disaggregation_secret)
    warn_if_exposed(args.host, secret)
    config = GatewayConfig(
        prefill,
        decode,
        args.local_prefill_tokens,
        args.worker_timeout,
        args.worker_startup_timeout_secs,
        secret,
        args.tool_call_parser,
        args.reasoning_parser,
        ObserverOptions.of(args),
        take_keys(args.api_key, args.admin_api_key),
    )
    return await serve(args.host, args.port, start_gateway(config))


if __name__ == "__main__":
    main()
