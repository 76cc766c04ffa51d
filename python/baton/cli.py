"""The `baton` command, with its subcommands `serve`, `up`, `status`, `chat`, `demo` and `selftest`."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from baton import launch_server
from baton.cluster.options import ROLE_FLAGS, Role, UpArgs, read_layout
from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser
from baton.utils.auth import ADMIN_KEY_VARIABLE, KEY_VARIABLE, take_keys, warn_if_exposed
from baton.utils.cors import read_origins
from baton.utils.flags import Parser, Settings
from baton.utils.logs import configure_logging
from baton.utils.modes import Mode
from baton.utils.process import command
from baton.utils.version import __version__

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GATEWAY_URL = "http://127.0.0.1:30000"
_BUILT_IN_MODELS = "the built-in models"
_DEFAULTS: dict[str, Settings] = {
    "up": {},
    "demo": {"model_path": DEMO_MODEL, "log_level": "warning"},
    "selftest": {"model_path": _BUILT_IN_MODELS},
}
_SERVE = "`baton serve MODEL [FLAG ...]` runs one worker, and takes the flags of `python -m launch_server`."
_STATUS = f"Shows the workers of the gateway at URL (default: {_GATEWAY_URL}), or the one worker there."
_CHAT = f"Talks to the gateway or worker at URL (default: {_GATEWAY_URL}). Each line of the input is a message."
_KEYS = f"If the server has keys, set {KEY_VARIABLE} or {ADMIN_KEY_VARIABLE}."
_SELFTEST_FLAGS = "A worker's flags apply too, such as --device, --base-gpu-id, --dtype and --attention-backend."
_OTHER_FLAGS = (
    "Any other flag is passed to every worker, and the flags for access and logs also apply to the gateway; "
    "see `python -m launch_server --help`."
)


def baton_parser() -> Parser:
    description = "Runs one worker, or prefill workers, decode workers and a gateway, on this host."
    parser = Parser("baton", description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"baton {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("serve", help="run one worker, as `sglang serve` does", description=_SERVE)
    up = commands.add_parser("up", help="serve a model until Ctrl-C", epilog=_OTHER_FLAGS, allow_abbrev=False)
    up.add_argument(
        "--model",
        "--model-path",
        help="a Hugging Face repo id, or a folder of safetensors; required, here or in --config",
    )
    up.add_argument("--host", help="the address that the gateway listens on; the workers stay on loopback")
    up.add_argument("--port", type=int, help="the gateway's HTTP port (default: 30000)")
    up.add_fields(UpArgs)
    status = commands.add_parser(
        "status", help="show the state of each worker", description=_STATUS, epilog=_KEYS, allow_abbrev=False
    )
    status.add_argument("url", nargs="?", default=_GATEWAY_URL, metavar="URL", help="a gateway or a worker")
    status.add_argument("--watch", action="store_true", help="show it again every 2 s, until Ctrl-C")
    chat = commands.add_parser("chat", help="talk to a server", description=_CHAT, epilog=_KEYS, allow_abbrev=False)
    chat.add_argument("url", nargs="?", default=_GATEWAY_URL, metavar="URL", help="a gateway or a worker")
    chat.add_argument("--model", help="the model, if the gateway has several (default: its first)")
    chat.add_argument("--system", help="the system message")
    chat.add_argument("--temperature", type=float, help="the temperature (default: the server's)")
    chat.add_argument("--max-tokens", type=int, help="the most tokens in a reply (default: the rest of the context)")
    show = commands.add_parser("demo", help="answer one question, and exit", epilog=_OTHER_FLAGS, allow_abbrev=False)
    show.add_argument("--model", "--model-path", help=f"the model (default: {DEMO_MODEL})")
    check = commands.add_parser(
        "selftest", help="check this host's kernels, graphs and transports", epilog=_SELFTEST_FLAGS, allow_abbrev=False
    )
    check.add_argument("--model", "--model-path", help="test with this model's shapes instead of the built-in ones")
    check.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results and the logs of failures to this file"
    )
    return parser


def _with_values_attached(argv: Sequence[str]) -> Iterator[str]:
    """Joins each role's flag to its value, since argparse would take a value like '--tp=2' for the next flag."""
    words = iter(argv)
    for word in words:
        yield f"{word}={value}" if word in ROLE_FLAGS and (value := next(words, None)) is not None else word


def read_command(argv: Sequence[str]) -> tuple[Namespace, ServerArgs, list[str]]:
    """Returns a subcommand's own options, its workers' settings, and a worker's command line without secrets."""
    parser, for_workers = baton_parser(), WorkerParser()
    options, flags = parser.parse_known_args(list(_with_values_attached(argv)))
    if options.command not in _DEFAULTS:  # `main` has taken the others, unless a flag came before them
        parser.error(f"{options.command} must come before its flags")
    own = {name: getattr(options, name, None) for name in ("model", "host", "port")}  # a file may give these too
    settings = _DEFAULTS[options.command] | for_workers.read_partial([*for_workers.words(own), *flags])
    if "model_path" not in settings:
        parser.error("--model is required")
    args, flags = Role.of(for_workers, settings)
    if args.mode.hands_off:
        parser.error("this command gives each worker its --disaggregation-mode")
    if options.command == "demo" and args.is_embedding:
        parser.error("the demo generates text; serve embeddings with `baton up --is-embedding`")
    if options.command == "selftest" and (args.topology.ranks > 1 or args.is_embedding or args.speculative_algorithm):
        parser.error("the selftest generates text on one rank, without drafts; leave out the flags for anything else")
    options.layout = read_layout(vars(options), for_workers, settings)
    return options, args, flags


@command
def main(argv: Sequence[str] | None = None) -> int:
    configure_logging()
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "serve":  # whose parser is a worker's own
        return launch_server.serve(argv[1:], "baton serve")
    if argv and argv[0] == "status":  # which starts no worker, and takes none of their flags
        from baton.cluster.status import status

        options = baton_parser().parse_args(argv)
        return status(options.url, options.watch)
    if argv and argv[0] == "chat":
        from baton.cluster.chat import chat

        options = baton_parser().parse_args(argv)
        fields = {name: getattr(options, name) for name in ("model", "temperature", "max_tokens")}
        return chat(options.url, options.system, fields)
    options, args, flags = read_command(argv)
    if options.command == "selftest":
        from baton.selftest.run import selftest

        take_keys(None, None)  # its workers serve nobody else, and must not inherit a key that its client lacks
        return selftest(args, args.model_path != _BUILT_IN_MODELS, options.json)
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.serve import run_main

    return run_main(lambda: _run(options, args, flags))


async def _run(options: Namespace, args: ServerArgs, flags: list[str]) -> int:
    from baton.cluster.demo import demo
    from baton.cluster.up import start_cluster
    from baton.server.serve import serve

    args.start_logging(Mode.GATEWAY)
    keys = take_keys(args.api_key, args.admin_api_key)
    if options.command == "demo":  # which asks one question
        args = replace(args, tokenizer_worker_num=1)
    cluster = start_cluster(Role(args, flags), options.layout, keys)
    if options.command == "demo":
        return await demo(cluster, keys.user)
    warn_if_exposed(args.host, bool(args.peer_secret or keys))
    return await serve(args.host, args.port, cluster, read_origins(args.allowed_origins), args.tokenizer_worker_num)


if __name__ == "__main__":
    sys.exit(main())
