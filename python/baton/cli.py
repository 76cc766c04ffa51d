"""The `baton` command."""

from collections.abc import Sequence
from typing import NoReturn

from baton.args import ServerArgs, worker_parser
from baton.cluster import start_cluster
from baton.demo import DEMO_MODEL, demo
from baton.flags import Parser
from baton.logs import configure_logging
from baton.server.serve import run_main, serve
from baton.trust import warn_if_exposed

_OTHER_FLAGS = "Any other flag goes to every worker; see `python -m launch_server --help`."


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


def main(argv: Sequence[str] | None = None) -> NoReturn:
    async def run() -> int:
        parser = baton_parser()
        options, flags = parser.parse_known_args(argv)
        quiet = ["--log-level", "warning"] if options.command == "demo" else []
        flags = ["--model-path", options.model, *quiet, *flags]
        args = ServerArgs(**worker_parser().read(flags))
        configure_logging(args.log_level, "gateway")
        if args.disaggregation_mode != "null":
            parser.error("this command gives each worker its --disaggregation-mode")
        if options.command == "demo":
            if args.is_embedding:
                parser.error("the demo generates text; serve embeddings with `baton up --is-embedding`")
            return await demo(start_cluster(args, flags, 1, 1))
        if options.prefill < 0 or options.decode < 1 or not 0 < options.port < 65536:
            parser.error("--prefill must be at least 0, --decode at least 1, and --port from 1 to 65535")
        warn_if_exposed(options.host, args.peer_secret)
        return await serve(options.host, options.port, start_cluster(args, flags, options.prefill, options.decode))

    run_main(run)


if __name__ == "__main__":
    main()
