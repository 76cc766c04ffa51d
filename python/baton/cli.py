"""The `baton` command."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from baton.args import ServerArgs, worker_parser
from baton.errors import StartupError
from baton.flags import Parser, public_values
from baton.logs import configure_logging
from baton.trust import take_keys, warn_if_exposed

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OTHER_FLAGS = (
    "Any other flag goes to every worker, and keys and logs to the gateway too; see `python -m launch_server --help`."
)


def baton_parser() -> Parser:
    parser = Parser("baton", "Runs prefill workers, decode workers and a gateway on this host.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="serve until Ctrl-C", epilog=_OTHER_FLAGS, allow_abbrev=False)
    up.add_argument("--model", "--model-path", required=True, help="a hub name, or a folder of safetensors")
    up.add_argument("--host", default="127.0.0.1", help="of the gateway; the workers stay on loopback")
    up.add_argument("--port", type=int, default=30000, help="of the gateway (default: 30000)")
    up.add_argument("--prefill", type=int, default=1, metavar="N", help="prefill workers (default: 1)")
    up.add_argument("--decode", type=int, default=1, metavar="N", help="decode workers (default: 1)")
    show = commands.add_parser("demo", help="answer one question, and exit", epilog=_OTHER_FLAGS, allow_abbrev=False)
    show.add_argument("--model", "--model-path", default=DEMO_MODEL, help=f"(default: {DEMO_MODEL})")
    return parser


def read_command(argv: Sequence[str] | None) -> tuple[Namespace, ServerArgs, list[str]]:
    """The command's own options, the workers' settings, and those as flags, less the secrets."""
    parser, for_workers = baton_parser(), worker_parser()
    options, flags = parser.parse_known_args(argv)
    quiet = ["--log-level", "warning"] if options.command == "demo" else []
    settings = for_workers.read(["--model-path", options.model, *quiet, *flags])
    args = ServerArgs(**settings)
    if args.disaggregation_mode != "null":
        parser.error("this command gives each worker its --disaggregation-mode")
    if options.command == "demo" and args.is_embedding:
        parser.error("the demo generates text; serve embeddings with `baton up --is-embedding`")
    if options.command == "up" and (options.prefill < 0 or options.decode < 1 or not 0 < options.port < 65536):
        parser.error("--prefill must be at least 0, --decode at least 1, and --port from 1 to 65535")
    public = {name: value for name, value in public_values(args).items() if name in settings}
    return options, args, for_workers.words(public)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    configure_logging()
    try:
        command = read_command(argv)
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.serve import run_main

    run_main(lambda: _run(*command))


async def _run(options: Namespace, args: ServerArgs, flags: list[str]) -> int:
    from baton.cluster import start_cluster
    from baton.demo import demo
    from baton.server.observe.http_log import set_http_log_level
    from baton.server.serve import serve

    configure_logging(args.log_level, "gateway")
    set_http_log_level(args.log_level_http)
    keys = take_keys(args.api_key, args.admin_api_key)
    if options.command == "demo":
        return await demo(start_cluster(args, flags, 1, 1, keys), keys.user)
    warn_if_exposed(options.host, args.peer_secret)
    return await serve(options.host, options.port, start_cluster(args, flags, options.prefill, options.decode, keys))


if __name__ == "__main__":
    main()
