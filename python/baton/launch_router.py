"""`python -m baton.launch_router`: starts the gateway, and takes sglang-router's flags."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from baton.config.response_store import ResponseStoreArgs
from baton.config.router_compat import add_router_flags, check_metrics_host
from baton.config.sglang_compat import SHARED_VALUES
from baton.core.config import Targets
from baton.parsers.auto import REASONING_CHOICES, TOOL_CALL_CHOICES
from baton.server.gateway.label_selectors import PodSelectors, read_selector
from baton.utils.auth import inherited_collector, peer_secret, take_keys, warn_if_exposed
from baton.utils.cors import add_routers_spelling, read_origins
from baton.utils.errors import StartupError
from baton.utils.flags import Parser, Settings, flag
from baton.utils.logs import LogArgs, configure_logging
from baton.utils.modes import Mode
from baton.utils.net import bare_host
from baton.utils.process import command

_EPILOG = "Every other flag of sglang-router is noted as having no effect, or refused; the manual's Flags lists them."
_ACCESS = "Access"
_DISCOVERY = "Discovery"
_SELECTORS = {
    "--prefill-selector": (Mode.PREFILL, "the labels of the pods of prefill workers"),
    "--decode-selector": (Mode.DECODE, "the labels of the pods of decode workers"),
    "--selector": (Mode.DECODE, "the labels of the pods of workers that run both phases, or whose roles are balanced"),
}

PrefillWorkers = tuple[tuple[str, int | None], ...]


@dataclass(frozen=True)
class RouterArgs(LogArgs, ResponseStoreArgs):
    """The gateway's settings. Each field is a flag."""

    host: str = flag("127.0.0.1", "Gateway")
    """the address to listen on"""
    port: int = flag(30000, "Gateway", minimum=1, maximum=65535)
    """the HTTP port"""
    tokenizer_worker_num: int = flag(1, "Gateway", minimum=1, maximum=256)
    """number of front-end processes, which share the HTTP port"""
    local_prefill_tokens: int | None = flag(None, "Gateway", minimum=0)
    """skip the prefill worker if at most this many of a prompt's tokens are missing from the decode worker's cache; if
    unset, the limit follows the measured costs, and 0 always hands off"""
    enable_igw: bool = flag(False, "Gateway")
    """refuse a request whose model is not listed, even while the gateway has only one model"""
    balance_roles: bool = flag(False, "Gateway")
    """move prompts and workers between prefill and decode as the load asks, and refuse requests under overload"""
    slo_ttft_ms: float | None = flag(None, "Gateway", minimum=1, maximum=3_600_000)
    """with --balance-roles, the target for the time to first token"""
    slo_tpot_ms: float | None = flag(None, "Gateway", minimum=1, maximum=3_600_000)
    """with --balance-roles, the target for a reply's mean time between tokens"""
    worker_timeout: float = flag(3.0, "Gateway", minimum=1)
    """seconds without a heartbeat after which a worker counts as lost"""
    worker_startup_timeout_secs: float = flag(1800.0, "Gateway", minimum=0)
    """seconds to wait for the first workers at start-up"""
    tool_call_parser: str | None = flag(None, "Gateway", choices=TOOL_CALL_CHOICES)
    """the parser for tool calls, in place of the workers' own"""
    reasoning_parser: str | None = flag(None, "Gateway", choices=REASONING_CHOICES)
    """the parser for reasoning, in place of the workers' own"""

    service_discovery: bool = flag(False, _DISCOVERY)
    """find workers among the pods of a Kubernetes cluster; needs the `kubernetes` extra"""
    service_discovery_port: int = flag(80, _DISCOVERY, minimum=1, maximum=65535)
    """the HTTP port of the workers in those pods"""
    service_discovery_namespace: str | None = flag(None, _DISCOVERY)
    """the namespace of those pods; if unset, all namespaces are watched"""

    api_key: str | None = flag(None, _ACCESS, secret=True)
    """the API key that clients need, which the gateway also uses with its workers; also read from BATON_API_KEY"""
    admin_api_key: str | None = flag(None, _ACCESS, secret=True)
    """the key for the routes that change the server, also used with workers; also read from BATON_ADMIN_API_KEY"""
    disaggregation_secret: str | None = flag(None, _ACCESS, secret=True)
    """the shared secret with which workers must authenticate; also read from BATON_DISAGGREGATION_SECRET"""
    allowed_origins: str | None = flag(None, _ACCESS)
    """origins allowed by CORS, or *; separated by commas, or as a JSON list"""

    def __post_init__(self) -> None:
        object.__setattr__(self, "host", bare_host(self.host))
        read_origins(self.allowed_origins)
        if any((target is not None) != self.balance_roles for target in (self.slo_ttft_ms, self.slo_tpot_ms)):
            raise StartupError("--balance-roles, --slo-ttft-ms and --slo-tpot-ms go together; give all three, or none.")

    @property
    def targets(self) -> Targets | None:
        return (
            Targets(self.slo_ttft_ms / 1e3, self.slo_tpot_ms / 1e3) if self.slo_ttft_ms and self.slo_tpot_ms else None
        )


@dataclass(frozen=True)
class DiscoveringArgs(RouterArgs):
    """The gateway's settings, and what its selector flags add up to."""

    pods: PodSelectors | None = None


def router_parser() -> Parser:
    description = "Routes requests to Baton workers, and fails over between them."
    parser = Parser("python -m baton.launch_router", description, epilog=_EPILOG)
    workers = parser.add_argument_group("Workers")
    workers.add_argument("--pd-disaggregation", action="store_true", help="use PD disaggregation; --prefill implies it")
    workers.add_argument(
        "--prefill",
        nargs="+",
        action="append",
        default=[],
        metavar=("URL", "PORT"),
        help="a prefill worker's URL, and optionally its bootstrap port; repeat the flag for each worker",
    )
    workers.add_argument(
        "--decode",
        "--worker-urls",
        nargs="+",
        action="extend",
        default=[],
        metavar="URL",
        help="the URLs of decode workers, or of workers that run both phases",
    )
    parser.add_fields(RouterArgs, SHARED_VALUES)
    for name, (_, help) in _SELECTORS.items():
        parser.add_flag(_DISCOVERY, f"{name} KEY=VALUE...", help, partial(_selector, name))
    add_routers_spelling(parser, _ACCESS)
    add_router_flags(parser)
    return parser


def _selector(name: str, words: list[str]) -> Settings:
    return {name: read_selector(name, words)}


def _pods(values: Settings) -> PodSelectors | None:
    """Takes the selectors out of `values`."""
    if not values.get("service_discovery"):
        if given := [name for name in values if name in _SELECTORS or name.startswith("service_discovery_")]:
            raise StartupError(f"--{given[0].lstrip('-').replace('_', '-')} needs --service-discovery.")
        return None
    roles = tuple((role, values.pop(name)) for name, (role, _) in _SELECTORS.items() if name in values)
    if not roles:
        raise StartupError("--service-discovery needs --selector, or --prefill-selector and --decode-selector.")
    port = values.get("service_discovery_port", RouterArgs.service_discovery_port)
    return PodSelectors(roles, port, values.get("service_discovery_namespace"))


def _prefill_worker(parser: Parser, words: list[str]) -> tuple[str, int | None]:
    url, *ports = words
    if not ports or ports == ["none"]:
        return url, None
    if len(ports) > 1 or not ports[0].isdecimal() or not 0 < int(ports[0]) < 65536:
        parser.error(f"--prefill takes a URL and a bootstrap port, not {' '.join(words)!r}")
    return url, int(ports[0])


def read_command(argv: Sequence[str] | None) -> tuple[DiscoveringArgs, PrefillWorkers, tuple[str, ...]]:
    """Returns the gateway's settings, its prefill workers and its decode workers."""
    parser = router_parser()
    values = parser.read(argv)
    del values["pd_disaggregation"]
    prefill = tuple(_prefill_worker(parser, words) for words in values.pop("prefill"))
    decode = tuple(values.pop("decode"))
    pods = _pods(values)
    if not decode and not (pods and any(role is Mode.DECODE for role, _ in pods.roles)):
        parser.error("the gateway needs --decode, or --service-discovery with --selector or --decode-selector")
    metrics_host = values.pop("prometheus_host", None)
    settings: Settings = inherited_collector() | values
    args = DiscoveringArgs(**settings, pods=pods)
    check_metrics_host(metrics_host, args.host)
    return args, prefill, decode


@command
def main(argv: Sequence[str] | None = None) -> int:
    configure_logging()
    args, prefill, decode = read_command(argv)
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.serve import run_main

    run_main(lambda: _run(args, prefill, decode))


async def _run(args: DiscoveringArgs, prefill: PrefillWorkers, decode: tuple[str, ...]) -> int:
    from baton.server.gateway.service import GatewayConfig, start_gateway
    from baton.server.observe.observer import ObserverOptions
    from baton.server.serve import serve

    args.start_logging(Mode.GATEWAY)
    secret, keys = peer_secret(args.disaggregation_secret), take_keys(args.api_key, args.admin_api_key)
    warn_if_exposed(args.host, bool(secret or keys))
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
        keys,
        args.targets,
        args.pods,
        args.enable_igw,
        args,
        args.tokenizer_worker_num,
        args,
    )
    return await serve(
        args.host, args.port, start_gateway(config), read_origins(args.allowed_origins), config.front_ends
    )


if __name__ == "__main__":
    sys.exit(main())
