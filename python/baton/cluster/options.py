"""The flags of `baton up` that say which workers it starts, and how its gateway uses them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser
from baton.core.config import Targets
from baton.utils.errors import ErrorCollector, StartupError
from baton.utils.flags import Settings, check_fields, flag, flag_name
from baton.utils.modes import Mode

ROLE_FLAGS = ("--prefill-flags", "--decode-flags")
_WORKERS, _GATEWAY = "Workers", "Gateway"
# The settings that one role may not have for itself, by the reason.
_SHARED = {
    "a hand-off needs the same model and types on both sides": (
        *("model_path", "revision", "load_format", "json_model_override_args", "weight_version", "served_model_name"),
        *("tokenizer_path", "skip_tokenizer_init", "is_embedding"),
        *("dtype", "quantization", "kv_cache_dtype", "mamba_ssm_dtype"),
    ),
    "the gateway and all workers share it": (
        *("api_key", "admin_api_key", "disaggregation_secret", "otlp_traces_endpoint"),
    ),
    "this command gives each worker its role, its ports and its devices": (
        *("disaggregation_mode", "host", "port", "disaggregation_bootstrap_port"),
        *("device", "base_gpu_id", "gpu_id_step", "nnodes"),
    ),
}


@dataclass(frozen=True)
class UpArgs:
    """The settings of `baton up` itself. Each field is a flag."""

    prefill: int = flag(1, _WORKERS, minimum=0)
    """number of prefill workers"""
    decode: int = flag(1, _WORKERS, minimum=1)
    """number of decode workers"""
    prefill_flags: str | None = flag(None, _WORKERS)
    """flags for the prefill workers alone, in quotes, such as '--tp 2'"""
    decode_flags: str | None = flag(None, _WORKERS)
    """flags for the decode workers alone, in quotes"""
    workers: int | None = flag(None, _WORKERS, minimum=1)
    """number of workers whose roles follow the load, in place of --prefill and --decode"""
    slo_ttft_ms: float = flag(5000, _GATEWAY, minimum=1, maximum=3_600_000)
    """with --workers, the target for the time to first token"""
    slo_tpot_ms: float = flag(100, _GATEWAY, minimum=1, maximum=3_600_000)
    """with --workers, the target for a reply's mean time between tokens"""
    local_prefill_tokens: int | None = flag(None, _GATEWAY, minimum=0)
    """skip the prefill worker if at most this many of a prompt's tokens are missing from the decode worker's cache; if
    unset, the limit follows the measured costs, and 0 always hands off"""

    def __post_init__(self) -> None:
        check_fields(self)


class Role(NamedTuple):
    """The settings of one role's workers, and the same as a command line without secrets."""

    args: ServerArgs
    flags: list[str]

    @classmethod
    def of(cls, parser: WorkerParser, settings: Settings) -> "Role":
        args = ServerArgs(**settings)
        passed_on = args.passed_on()
        return cls(args, parser.words({name: getattr(args, name) for name in settings if name in passed_on}))


@dataclass(frozen=True)
class Layout:
    """How many workers start in each role, the roles that have settings of their own, and the gateway's policy."""

    prefills: int = 1
    decodes: int = 1
    roles: Mapping[Mode, Role] = field(default_factory=dict)
    local_prefill_tokens: int | None = None
    targets: Targets | None = None


def read_layout(options: Settings, parser: WorkerParser, shared: Settings) -> Layout:
    """Checks the flags of `UpArgs` that are among `options`. `shared` has the settings of every worker."""
    given = {each.name: options[each.name] for each in fields(UpArgs) if each.name in options}
    up = UpArgs(**given)

    def refuse(names: str, reason: str) -> None:
        if found := [flag_name(name) for name in names.split() if name in given]:
            raise StartupError(f"Leave out {' and '.join(found)}: {reason}.")

    if shared.get("is_embedding"):
        refuse("workers prefill_flags decode_flags", "embeddings have one phase, so their workers have no roles")
    if up.workers is not None:
        refuse("prefill decode prefill_flags decode_flags", "with --workers, all workers are alike, and change roles")
        roles = {Mode.DECODE: Role.of(parser, shared | {"enable_pd_role_switch": True})}
        return Layout(
            0, up.workers, roles, up.local_prefill_tokens, Targets(up.slo_ttft_ms / 1e3, up.slo_tpot_ms / 1e3)
        )
    refuse("slo_ttft_ms slo_tpot_ms", "only the workers of --workers N follow targets")
    if not up.prefill:
        refuse("prefill_flags", "--prefill 0 starts no prefill worker")
    texts = {Mode.PREFILL: up.prefill_flags, Mode.DECODE: up.decode_flags}
    roles = {mode: _read_role(mode, text, parser, shared) for mode, text in texts.items() if text}
    return Layout(up.prefill, up.decode, roles, up.local_prefill_tokens)


def _read_role(mode: Mode, text: str, parser: WorkerParser, shared: Settings) -> Role:
    with ErrorCollector().collect(f"--{mode}-flags: "):
        try:
            words = shlex.split(text)
        except ValueError:
            raise StartupError("a quote is not closed, or a backslash has nothing after it.") from None
        inherited = parser.read_partial([]).items()  # `shared` has these, unless a flag has overridden them
        own = {name: value for name, value in parser.read_partial(words).items() if (name, value) not in inherited}
        for reason, names in _SHARED.items():
            if found := [flag_name(name) for name in names if name in own]:
                raise StartupError(f"one role cannot have its own {' or '.join(found)}, since {reason}.")
        return Role.of(parser, shared | own)
