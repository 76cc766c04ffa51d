"""`python -m launch_server`: one worker."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

from baton.args import ServerArgs, worker_parser
from baton.logs import configure_logging
from baton.server.app import build_app
from baton.server.local import start_worker
from baton.server.relay import relay_router
from baton.server.serve import Service, run_main, serve


@asynccontextmanager
async def _start(args: ServerArgs) -> AsyncIterator[Service]:
    async with start_worker(args) as worker:
        app = build_app(worker.frontend, worker.settings)
        app.include_router(relay_router(worker, args.peer_secret))
        yield Service(app, worker.frontend, worker.engine.failure)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    async def run() -> int:
        args = ServerArgs(**worker_parser().read(argv))
        configure_logging(args.log_level, args.log_name)
        return await serve(args.host, args.port, _start(args))

    run_main(run)


if __name__ == "__main__":
    main()
