"""With this folder on PYTHONPATH, ranks take the path of CUDA graphs on a CPU: a replay calls the launches again."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec


def replay_by_calling(launch):
    launch()  # as before a real capture
    return launch


if find_spec("scalar_indices"):  # this file hides the sitecustomize.py beside that one
    import_module("scalar_indices").install()

if "baton.engine.rank" in sys.orig_argv:
    from trusting import TrustingSelector

    from baton.engine import rank_init
    from baton.parallel.moe import collective

    collective._GATHERED_ROWS = 4  # so that a tiny prompt's experts run between the pieces
    rank_init.RankWorker = partial(rank_init.RankWorker, capture=replay_by_calling, selector_type=TrustingSelector)
