"""`python -m launch_server`: starts one worker."""

import sys
from collections.abc import Sequence

from baton.config.server_args import ServerArgs, WorkerParser
from baton.utils.logs import configure_logging
from baton.utils.process import command


@command
def main(argv: Sequence[str] | None = None) -> int:
    configure_logging()
    args = ServerArgs(**WorkerParser().read(argv))
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.node import run_node
    from baton.server.serve import run_main

    run_main(lambda: run_node(args))


if __name__ == "__main__":
    sys.exit(main())
