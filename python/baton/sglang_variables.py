"""SGLang's environment variables. Those that a single library reads, such as SGLANG_HOST_IP, are read beside it."""

import math
from collections.abc import Mapping

from baton.errors import StartupError
from baton.flags import Settings, needless, refused
from baton.mistakes import Mistakes

_PD = "SGLANG_DISAGGREGATION_"
_NIXL_BACKEND, _SAMPLING_MASK = _PD + "NIXL_BACKEND", _PD + "SAMPLING_MASK_MAX_TOKENS"
_ORIGINAL_LOGPROB = "SGLANG_RETURN_ORIGINAL_LOGPROB"

HEEDED = {
    _ORIGINAL_LOGPROB: "--return-original-logprob",
    _NIXL_BACKEND: "with the nixl transport, anything but UCX is refused",
    _SAMPLING_MASK: "above 0 it is refused: Baton returns no sampling masks",
}

_UNTIMED = "a request waits for as long as its peer is alive"
_BEATS = "a busy worker still sends heartbeats, and --disaggregation-peer-timeout bounds its silence"
_THREADS = "each transport sizes its own threads and queues"
_HELD = "a read always holds its blocks until no byte can land"
_NO_ZMQ = "peers talk over one TCP connection"
_UNSTAGED = "decode reads the pieces that it needs, whatever the two topologies"
_HEALTH = "/health never waits for the engine"
NEEDLESS = {
    _PD + "BOOTSTRAP_TIMEOUT": _UNTIMED,
    _PD + "WAITING_TIMEOUT": _UNTIMED,
    _PD + "HEARTBEAT_INTERVAL": _BEATS,
    _PD + "HEARTBEAT_MAX_FAILURE": _BEATS,
    _PD + "THREAD_POOL_SIZE": _THREADS,
    _PD + "QUEUE_SIZE": _THREADS,
    _PD + "DEFERRED_DECODE_KV_RELEASE": _HELD,
    _PD + "DEFERRED_DECODE_KV_RELEASE_TIMEOUT": _HELD,
    _PD + "PREFILL_RELEASE_DRAIN_TIMEOUT": "decode never uses bytes that it read after prefill had released them",
    _PD + "BOOTSTRAP_LISTEN_BACKLOG": "decode asks the bootstrap server once for a peer, not for each request",
    _PD + "BOOTSTRAP_ENTRY_CLEANUP_INTERVAL": "the bootstrap server keeps nothing for a request",
    _PD + "ENGINE_INIT_TIMEOUT": "a transport that cannot start ends start-up with its own error",
    _PD + "ZMQ_SEND_TIMEOUT": _NO_ZMQ,
    _PD + "ZMQ_MAX_SOCKETS": _NO_ZMQ,
    _PD + "NIXL_BACKEND_PARAMS": "Baton sets up UCX, and UCX's own variables go before that",
    _PD + "FORCE_QUERY_PREFILL_DP_RANK": "decode always finds prefill's rank",
    _PD + "ALL_CP_RANKS_TRANSFER": "every rank serves the cache that it holds",
    "SGLANG_DISAGG_STAGING_BUFFER": _UNSTAGED,
    "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": _UNSTAGED,
    "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "prefill always offers what is final at once",
    "SGLANG_TIMEOUT_KEEP_ALIVE": "idle connections stay open for 300 s",
    "SGLANG_HEALTH_CHECK_TIMEOUT": _HEALTH,
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": _HEALTH,
}


def read(environment: Mapping[str, str], flags: Settings) -> Settings:
    """The fields that the environment sets. An empty variable counts as unset."""
    values = {name: environment[name].strip() for name in (*HEEDED, *NEEDLESS) if environment.get(name, "").strip()}
    for name, note in NEEDLESS.items():
        if name in values:
            needless(name, note, values[name])
    settings: Settings = {}
    with (mistakes := Mistakes()).together():
        with mistakes.noted():
            if _SAMPLING_MASK in values and _number(values, _SAMPLING_MASK):
                refused(_SAMPLING_MASK, "Baton returns no sampling masks", None)
        with mistakes.noted():
            if _NIXL_BACKEND in values:
                _check_nixl_backend(values[_NIXL_BACKEND], flags)
        if _ORIGINAL_LOGPROB in values:
            settings["return_original_logprob"] = _truth(values, _ORIGINAL_LOGPROB)
    return settings


def _check_nixl_backend(backend: str, flags: Settings) -> None:
    note = "Baton runs NIXL only over UCX"
    if backend.upper() != "UCX" and flags.get("disaggregation_transfer_backend") == "nixl":
        refused(f"{_NIXL_BACKEND}={backend}", note, backend)
    needless(_NIXL_BACKEND, note, backend)


def _number(values: Mapping[str, str], name: str) -> float:
    try:
        number = float(values[name])
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise StartupError(f"{name} must be a number, and not negative; it is {values[name]!r}.")
    return number


def _truth(values: Mapping[str, str], name: str) -> bool:
    word = values[name].lower()
    if word not in ("1", "true", "yes", "y", "0", "false", "no", "n"):
        raise StartupError(f"{name} must be true or false, not {values[name]!r}.")
    return word[0] in "1ty"
