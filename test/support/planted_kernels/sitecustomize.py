"""With this folder on PYTHONPATH, the rank BATON_TEST_PLANTED_RANK has a wrong norm and a wrong decode kernel."""

import os
import sys

if "baton.engine.rank" in sys.orig_argv:
    import pytest

    from support import planted

    faults = dict.fromkeys(["add_rms_norm", "decode_attention"], planted.wrong_result)
    planted.plant(pytest.MonkeyPatch(), **faults if sys.orig_argv[-1] == os.environ["BATON_TEST_PLANTED_RANK"] else {})

    from baton.engine import rank_worker
    from baton.executor import build

    def build_and_tell(*arguments, **options):
        built = build.build_executor(*arguments, **options)
        print(
            f"Rank {sys.orig_argv[-1]} runs add_rms_norm with {built.kernels['add_rms_norm'].implementation}",
            file=sys.stderr,
        )
        return built

    build._runs_triton = lambda args, platform: True  # as on a GPU
    rank_worker.build_executor = build_and_tell
