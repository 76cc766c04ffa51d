"""With this folder on PYTHONPATH, ranks take the path of CUDA graphs on a CPU: a replay calls the launches again."""

import sys
from functools import partial


def replay_by_calling(launch):
    launch()  # as before a real capture
    return launch


if "baton.engine.rank" in sys.orig_argv:
    from baton.engine import assembly

    assembly.build_executor = partial(assembly.build_executor, capture=replay_by_calling)
