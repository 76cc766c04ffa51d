"""`python -m launch_server` and `baton serve`: start one worker, or only check its flags."""

import os
import sys
from argparse import SUPPRESS
from collections.abc import Sequence

from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser
from baton.parsers.auto import check_parsers
from baton.utils.errors import StartupError
from baton.utils.flags import Settings, json_object
from baton.utils.logs import configure_logging
from baton.utils.process import command, report_failure

_PROG = "python -m launch_server"
_DESCRIPTION = (
    "Serves a model, or only its prefill or decode phase. The model comes first, or after --model-path. A flag may be "
    "abbreviated to any unique prefix."
)
_EPILOG = "Every other flag of SGLang 1.0.1 is noted as having no effect, or refused; the manual's Flags lists them."


class ServeParser(WorkerParser):
    """The parser of a command that starts a worker, which adds the model as a first word, and `--dry-run`."""

    def __init__(self, prog: str = _PROG) -> None:
        super().__init__(prog, description=_DESCRIPTION, epilog=_EPILOG, usage="%(prog)s MODEL [FLAG ...]")
        help = "check the flags without a model or a GPU, report every problem, and exit with 0 or 2"
        self.add_argument("--dry-run", action="store_true", default=SUPPRESS, help=help)
        self.is_dry_run = False

    def parse_raw(self, argv: Sequence[str] | None) -> Settings:
        words = list(sys.argv[1:] if argv is None else argv)
        first = {"model_path": words.pop(0)} if words and not words[0].startswith("-") else {}
        given = super().parse_raw(words)
        self.is_dry_run |= given.pop("dry_run", False)
        if first.keys() & given.keys():
            with self.errors.catch():
                self.error("the model is given twice, as the first word and with --model-path")
        return given | first

    def read_args(self, argv: Sequence[str] | None) -> ServerArgs:
        """Reads a worker's settings. One error has the mistakes of single flags, and those between the others."""
        with self.errors.collect():
            settings = self.read_partial(argv)
            if "model_path" not in settings:
                with self.errors.catch():
                    self.error("a model is required, as the first word or with --model-path")
                settings["model_path"] = ""  # so that the other flags are still checked
            with self.checking_rules():
                args = ServerArgs(**settings)
            self._check_values(settings)
        return args

    def _check_values(self, settings: Settings) -> None:
        """Checks what a start otherwise reads only later, as far as that needs no model."""
        with self.checking_rules():
            check_parsers(settings.get("tool_call_parser"), settings.get("reasoning_parser"))
        with self.checking_rules():
            complaint = """--preferred-sampling-params must be a JSON object, like '{"top_k": 20}'."""
            json_object(settings.get("preferred_sampling_params", "{}"), complaint)
        if self.is_dry_run and (store := settings.get("hicache_storage_backend")):  # reading it logs, so only once
            from baton.storage.options import read_store_options  # here, since it loads yaml

            with self.checking_rules():
                read_store_options(store, settings.get("hicache_storage_backend_extra_config", "{}"), os.environ)


def serve(argv: Sequence[str] | None, prog: str = _PROG) -> int:
    parser = ServeParser(prog)
    try:
        args = parser.read_args(argv)
    except StartupError as error:
        if not parser.is_dry_run:
            raise
        return max(report_failure(StartupError(problem)) for problem in error.args)
    if parser.is_dry_run:
        print("The flags are valid. The model, its files and this host's devices were not checked.")
        return 0
    # Only now, so that help and mistakes do not wait for the web framework to load.
    from baton.server.node import run_node
    from baton.server.serve import run_main

    return run_main(lambda: run_node(args))


@command
def main(argv: Sequence[str] | None = None) -> int:
    configure_logging()
    return serve(argv)


if __name__ == "__main__":
    sys.exit(main())
