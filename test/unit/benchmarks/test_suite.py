"""The paths of the suite that only a GPU, or a part that goes wrong, would take."""

import time
from unittest.mock import Mock

import psutil
import pytest

from benchmark.offline import gaps
from benchmark.suite import runner
from benchmark.suite.__main__ import still_to_run
from benchmark.suite.parts import Part, PytestPart
from benchmark.suite.runner import run_part
from benchmark.suite.targets import judge
from support.servers import is_alive


def results_of_a_gpu(peers):
    standard = [{"workload": f"decode_bs{batch}_ms", "baton": 4} for batch in (1, 32, 128)]
    standard += [{"workload": f"prefill_{tokens}_ms", "baton": 10} for tokens in (128, 512, 1024, 8192)]
    standard += [{"workload": "offline_tok_s", "baton": 1150}]
    transfer = {"backend": "cuda_ipc", "scattered_gb_per_s": 900, "device_copy_gb_per_s": 1500}
    fa3, triton = ({"attention_backend": name} for name in ("fa3", "triton"))
    parts = {
        "llama-3.1-8b": {"standard": {"rows": standard, "settings": fa3}},
        "qwen3-0.6b": {"standard": {"rows": standard, "settings": fa3}},
        "fp8": {"fp8": {"speedup": 1.4, "rows": [fa3, triton]}},
        "deepseek-attention": {"attention": [{"speedup": 1.5}, {"speedup": 0.9}]},
        "moe": {"linear": [{"tokens": 1, "speedup": 0.5}, {"tokens": 8192, "speedup": 1.35}]},
        "deepseek-step": {"step": [{"share_of_floor": 0.5}, {"share_of_floor": 0.8}]},
        "gaps": {"gaps": {"rows": [{"between_launches": 0.02}, {"between_launches": 0.2}], **fa3}},
        "transfer": {"results": [transfer]},
        "handoff": {"handoff": {"added_share": 0.1}},
        "selftest": {"seconds": 200},
        "start": {"start": {"warm": {"seconds": 10, **fa3}, "cold": {"seconds": 61, **triton}}},
    }
    records = {name: {"status": "ok", "results": results} for name, results in parts.items()}
    return {"tiny": False, "peers": dict.fromkeys(["llama-3.1-8b", "qwen3-0.6b"], peers), "parts": records}


def test_every_target_is_judged_in_its_own_direction():
    peer = {"decode_bs1_ms": 6, "decode_bs32_ms": 4, "decode_bs128_ms": 5, "offline_tok_s": 1000, "start_s": 25}
    peer |= {"prefill_128_ms": 12, "prefill_512_ms": 15, "prefill_1024_ms": 14, "prefill_8192_ms": 12}
    rows = judge(results_of_a_gpu(peer))
    met, missed = "met", "missed"
    standard = [(1.5, met), (1.5, missed), (1, missed), (1, missed), (1.25, met), (1.25, met)]
    standard += [(1.15, met), (1.15, missed), (1.2, met), (1.4, missed), (1.5, met), (1.2, missed)]
    others = [(1.4, met), (0.9, missed), (1.35, met), (0.5, missed), (0.2, missed), (0.6, missed), (0.1, missed)]
    others += [(200, met)]
    assert [(row["measured"], row["verdict"]) for row in rows] == [*standard, *others, (0.4, met), (61, missed)]
    assert [row["attention"] for row in rows if row["attention"]] == [
        *["fa3"] * 12,
        *["triton over fa3", "fa3", "fa3", "triton"],
    ]


def test_a_figure_that_the_peer_lacks_is_named():
    (row,) = [row for row in judge(results_of_a_gpu({"start_s": 25})) if "Prefill of 512" in row["work"]]
    assert (row["verdict"], row["why"]) == ("unmeasured", "no prefill_512_ms from the peer")


def test_a_warm_start_on_another_back_end_is_not_judged():
    results = results_of_a_gpu({"start_s": 25})
    results["parts"]["start"]["results"]["start"]["warm"]["attention_backend"] = "triton"
    warm = judge(results)[-2]
    assert (warm["verdict"], warm["why"]) == ("unmeasured", "llama-3.1-8b ran on fa3")


def test_tests_that_the_budget_cuts_off_go_on_where_they_stopped(tmp_path):
    (tmp_path / "test_slow.py").write_text(
        "import pathlib, time\n"
        "here = pathlib.Path(__file__).parent\n"
        "def test_once(): (here / 'once').touch(exist_ok=False)\n"
        "def test_mended(): assert (here / 'cut').exists()\n"
        "def test_cut():\n"
        "    if not (here / 'cut').exists(): (here / 'cut').touch(); time.sleep(600)\n"
    )
    command = ["-m", "pytest", "-c", "pyproject.toml", str(tmp_path)]
    part = PytestPart(command)

    def names(tests):
        return [test.rpartition("::")[2] for test in tests]

    with pytest.MonkeyPatch.context() as patch:  # the budget ends once the last test has begun
        clock = Mock(monotonic=lambda: 1000 * (tmp_path / "cut").exists(), sleep=time.sleep)
        patch.setattr("benchmark.suite.runner.time", clock)
        first = run_part(part, timeout_s=900, budget_s=200)
    assert (first["status"], *map(names, first["results"].values())) == (
        "unfinished",
        ["test_once"],
        ["test_mended"],
        [],
    )
    second = run_part(part, timeout_s=200, earlier=first["results"])
    assert (second["status"], names(second["results"]["passed"])) == ("ok", ["test_once", "test_mended", "test_cut"])


def test_the_suite_goes_on_with_what_is_unfinished_or_has_not_run():
    parts = dict.fromkeys(["ok", "failed", "unfinished", "new"], Part([])) | {"absent": Part([], needs=["no_such"])}
    records = {status: {"status": status} for status in ("ok", "failed", "unfinished")}
    assert still_to_run(parts, records) == ["new", "unfinished"]


def test_a_target_without_its_figures_is_unmeasured():
    results = results_of_a_gpu(peers={})
    results["parts"]["fp8"]["status"] = "failed"
    results["parts"]["deepseek-attention"]["results"]["attention"] = [{"speedup": None}]
    results["parts"]["transfer"]["results"] = {"results": [], "unavailable": {"cuda_ipc": "refused"}}
    del results["parts"]["gaps"]
    whys = {row["why"] for row in judge(results) if row["verdict"] == "unmeasured"}
    no_peers = {"no --peer llama-3.1-8b", "no --peer qwen3-0.6b"}
    assert whys == {"fp8 failed", "no FlashInfer", "refused", "gaps has not run", *no_peers}


def test_gaps_inside_a_graph_are_not_between_steps():
    def work(kind, start_us, length_us, launch):
        return {"ph": "X", "cat": kind, "ts": start_us, "dur": length_us, "args": {"correlation": launch}}

    events = [{"ph": "M", "name": "process_name"}, work("cuda_runtime", 0, 2000, 99), work("kernel", -50, 1, 98)]
    for step in range(10):  # of 100 µs: a graph with a gap of 10, a copy beside and after it, and then 5 idle
        at_us = 100 * step
        events += [work("kernel", at_us + 50, 40, 2 * step + 1), work("kernel", at_us, 40, 2 * step + 1)]
        events += [work("gpu_memcpy", at_us + 80, 15, 2 * step + 2)]
    window_us = 0.8 * 1045  # from 54.5 to 890.5
    expected = {"between_launches": 8 * 5 / window_us, "between_kernels": 8 * 15 / window_us}
    assert gaps.idle_shares(events, "cuda") == pytest.approx(expected)
    with pytest.raises(RuntimeError, match="no work on the device"):
        gaps.idle_shares(events[:2], "cuda")


@pytest.mark.parametrize(
    ("code", "error", "results"),
    [
        ("open(sys.argv[1], 'w').write('{\"half\": 1}'); sys.exit(3)", "status 3", {"half": 1}),
        ("os.kill(os.getpid(), 9)", "status -9", None),
        ("pass", "no results", None),
    ],
)
def test_a_part_that_fails_keeps_its_output(code, error, results):
    part = Part(["-c", f"import os, sys; print('last words'); {code}"])
    record = run_part(part, 60)
    assert (record["status"], record["results"], record["log"]) == ("failed", results, "last words\n")
    assert error in record["error"]


def test_a_part_that_is_ended_leaves_no_process(monkeypatch):
    children = []

    def interrupt_once_there_is_a_child(log):
        if said := log.read():
            children.append(psutil.Process(int(said)))
            raise KeyboardInterrupt

    monkeypatch.setattr(runner, "_show", interrupt_once_there_is_a_child)
    child = "subprocess.Popen(['sleep', '100'], start_new_session=True)"
    code = f"import os, subprocess; child = {child}; os.write(1, b'%d' % child.pid); child.wait()"
    with pytest.raises(KeyboardInterrupt):
        run_part(Part(["-c", code]), 60)
    assert not is_alive(*children)
