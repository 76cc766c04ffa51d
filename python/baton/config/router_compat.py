"""Compatibility with the flags of sglang-router 0.3.2 that the gateway does not have itself."""

from baton.utils.flags import Parser, Settings, Translation, needless, refused
from baton.utils.net import is_loopback

_NO_DATABASE = "the gateway stores responses only in its own memory"
_OWN_METRICS = "the gateway serves /metrics on its own --host and --port"
_BODY_BYTES = 32 * 2**20
_NEEDLESS = {
    "the gateway always weighs cached prefixes against load, and has no thresholds for that": """
        --cache-threshold X --balance-abs-threshold N --balance-rel-threshold X --bucket-adjust-interval-secs N
        --eviction-interval-secs N --max-tree-size N --max-idle-secs N --assignment-mode NAME""",
    "each worker balances its own DP ranks": "--dp-aware",
    "there is one gateway, for tests as for production": "--mini-lb",
    "a request always moves to another worker at once, and fails after three failures in a row": """
        --retry-max-retries N --retry-initial-backoff-ms N --retry-max-backoff-ms N --retry-backoff-multiplier X
        --retry-jitter-factor X --disable-retries""",
    "workers send heartbeats, and one is skipped while it is silent for longer than --worker-timeout": """
        --health-check-interval-secs N --health-check-timeout-secs N --health-check-endpoint PATH
        --health-failure-threshold N --health-success-threshold N --disable-health-check
        --worker-startup-check-interval N --cb-failure-threshold N --cb-success-threshold N
        --cb-timeout-duration-secs N --cb-window-duration-secs N --disable-circuit-breaker""",
    "a request lasts for as long as its client is connected and a worker is alive": "--request-timeout-secs N",
    "requests wait on the workers, within their --max-queued-requests": "--queue-size N --queue-timeout-secs N",
    "SIGTERM lets open streams finish, and a second one stops the gateway": "--shutdown-grace-period-secs N",
    _OWN_METRICS: "--prometheus-port N",
    "the gateway takes each model's tokenizer from its workers": """
        --model-path MODEL --tokenizer-path PATH --tokenizer-cache-enable-l0 --tokenizer-cache-l0-max-entries N
        --tokenizer-cache-enable-l1 --tokenizer-cache-l1-max-memory N""",
}
_REFUSED = {
    "the gateway has no rate limits; bound the workers' queues with --max-queued-requests": """
        --max-concurrent-requests=-1 --rate-limit-tokens-per-second N""",
    "the gateway has no chat template of its own; give it to the workers": "--chat-template FILE",
    "the gateway routes only to Baton's workers": "--backend=sglang",
    "the gateway has no hosted tools": "--mcp-config-path FILE",
    "the gateway has no log files; redirect its stderr": "--log-dir PATH",
    "the gateway reads a request's id only from x-request-id": "--request-id-headers NAME...",
    "the gateway's histograms have fixed buckets": "--prometheus-duration-buckets X...",
    "the gateway has no TLS; put a proxy in front": """
        --tls-cert-path FILE --tls-key-path FILE --client-cert-path FILE --client-key-path FILE
        --ca-cert-paths FILE...""",
    "the gateway has no roles, JWTs or audit log; guard its admin routes with --admin-api-key": """
        --control-plane-api-keys KEY... --control-plane-audit-enabled --jwt-issuer URL --jwt-audience NAME
        --jwt-jwks-uri URL --jwt-role-mapping PAIR...""",
    _NO_DATABASE: """
        --oracle-wallet-path PATH --oracle-tns-alias NAME --oracle-connect-descriptor TEXT --oracle-username NAME
        --oracle-password TEXT --oracle-pool-min N --oracle-pool-max N --oracle-pool-timeout-secs N
        --postgres-db-url URL --postgres-pool-max N --redis-url URL --redis-pool-max N --redis-retention-days N""",
}


def add_router_flags(parser: Parser) -> None:
    one_policy = "the gateway always weighs cached prefixes against load"
    parser.add_needless({f"--{role}policy NAME": one_policy for role in ("", "prefill-", "decode-")})
    spellings: dict[str, tuple[str, Translation]] = {
        "--history-backend NAME": (
            "none means --response-store-size 0, and memory is the default; a database is refused",
            _history_backend,
        ),
        "--max-payload-size N": (
            "no effect, as a body may always have 32 MiB; a lower limit is refused",
            _max_payload_size,
        ),
        "--prometheus-host HOST": (
            "no effect, as /metrics is on --host; loopback is refused unless --host is loopback too",
            lambda host: {"prometheus_host": host},
        ),
    }
    parser.add_spellings("sglang-router's other spellings", spellings)
    parser.add_foreign(_NEEDLESS, _REFUSED)


def _history_backend(backend: str) -> Settings:
    if backend == "none":
        return {"response_store_size": 0}
    return (needless if backend == "memory" else refused)(f"--history-backend {backend}", _NO_DATABASE, backend)


def _max_payload_size(size: int) -> Settings:
    answer = refused if size < _BODY_BYTES else needless
    return answer(f"--max-payload-size {size}", "the limit on a body is always 32 MiB", size)


def check_metrics_host(asked: str | None, host: str) -> None:
    """Refuses to show the metrics, which need no key, to more hosts than the operator has asked for."""
    if asked is not None:
        answer = refused if is_loopback(asked) and not is_loopback(host) else needless
        answer(f"--prometheus-host {asked}", _OWN_METRICS, asked)
