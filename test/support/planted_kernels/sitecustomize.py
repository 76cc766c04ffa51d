"""With this folder on PYTHONPATH, the rank BATON_TEST_PLANTED_RANK has a wrong norm and a wrong decode kernel."""

import os
import sys

if "baton.engine.rank" in sys.orig_argv:
    import pytest

    from baton.engine import rank_init
    from baton.executor import build, worker
    from support import planted

    def plant_and_tell(*arguments, mesh, **options):
        faults = dict.fromkeys(["add_rms_norm", "decode_attention"], planted.wrong_result)
        is_planted = mesh.rank_info.rank == int(os.environ["BATON_TEST_PLANTED_RANK"])
        planted.plant(pytest.MonkeyPatch(), **faults if is_planted else {})
        made = worker.RankWorker(*arguments, mesh=mesh, **options)
        norm = made.kernels["add_rms_norm"].implementation
        print(f"Rank {mesh.rank_info.rank} runs add_rms_norm with {norm}", file=sys.stderr)
        return made

    build.choose_own_kernels = lambda *arguments: "triton"  # as on a GPU
    rank_init.RankWorker = plant_and_tell
