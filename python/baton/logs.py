"""One log format for every process."""

import logging


def configure_logging(level: str = "info", name: str = "") -> None:
    """Other libraries are heard only from warnings up."""
    label = f" {name}" if name else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s{label}: %(message)s", datefmt="%F %T", force=True)
    logging.getLogger("baton").setLevel(level.upper())
