"""`python -m launch_server`: one worker."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from baton.args import ServerArgs, worker_parser
from baton.errors import StartupError
from baton.logs import configure_logging


def main(argv: Sequence[str] | None = None) -> NoReturn:
    configure_logging()
    try:
        args = ServerArgs(**worker_parser().read(argv))
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.node import run_node
    from baton.server.serve import run_main

    run_main(lambda: run_node(args))


if __name__ == "__main__":
    main()
