"""Each guide's commands, run as one script. Only its first block, which sets the variables, is the test's own."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.commands import ROOT
from support.netns import private_network
from support.servers import Worker, is_alive, running, wait_until
from support.stages import missing

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

GUIDES = ROOT / "docs/guides"
LONG = {"max_position_embeddings": 16384}


@pytest.fixture
def follow(tmp_path):
    """Runs a guide in a network of its own, in which the ports that it names are free. Returns its output."""

    def run(name, **variables):
        settings, *steps = re.findall(r"^```sh\n(.*?)^```$", (GUIDES / name).read_text(), re.MULTILINE | re.DOTALL)
        assert set(re.findall(r"^(\w+)=", settings, re.MULTILINE)) == set(variables)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path} | {key: str(value) for key, value in variables.items()}
        with (tmp_path / "output").open("w") as output, (tmp_path / "errors").open("w") as errors:
            shell = subprocess.Popen(
                ["bash", "-euxo", "pipefail", "-c", "".join(steps)],
                stdout=output, stderr=errors, cwd=tmp_path, env=environment, start_new_session=True,
            )  # fmt: skip
        try:
            status = shell.wait()
        finally:
            end_session(shell.pid)
        printed, logged = ((tmp_path / file).read_text() for file in ("output", "errors"))
        print(printed)
        assert status == 0 and "Traceback" not in logged, logged[-8000:]
        return printed

    if absent := [tool for tool in ("curl", "jq", "openssl") if not shutil.which(tool)]:
        missing(f"the guides use {', '.join(absent)}")
    with private_network() as is_private:
        if not is_private:
            missing("cannot make a network namespace")
        yield run


def end_session(leader):
    """Ends the servers that a guide leaves running for its reader."""
    started = set()
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == leader:
                started |= {process, *process.children(recursive=True)}
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, started)))


def series(output, name):
    values = [float(value) for value in re.findall(rf"^{name}\S* (\S+)$", output, re.MULTILINE)]
    assert values, f"the guide shows no {name}"
    return sum(values)


def test_every_guide_has_a_test():
    assert {page.name for page in GUIDES.glob("*.md")} == set(
        re.findall(r'follow\("(.+?)"', Path(__file__).read_text())
    )


def test_one_gpu(follow, checkpoint):
    output = follow("one-gpu.md", MODEL=checkpoint(**LONG))
    assert '"role": "assistant"' in output and "64 completed and 0 failed" in output
    assert output.split()[-1] == "32768"


def test_from_sglang(follow, checkpoint):
    """A worker that does both phases stands in for SGLang's pool."""
    with running(Worker(checkpoint(**LONG), port=31000)) as old:
        output = follow("from-sglang.md", MODEL=checkpoint(**LONG), OLD_POOL=old.url)
    assert series(output, "baton:handoff_tokens_total") > 0 == series(output, "baton:handoff_fallbacks_total")


def test_fleet_size(follow, checkpoint):
    output = follow("fleet-size.md", MODEL=checkpoint(**LONG), TTFT_MS=60_000, TPOT_MS=1000, RATE=12)
    assert re.search(r"2 of 2 up, and the load needs \d", output) and series(output, "baton:needed_workers") >= 1
    assert series(output, "baton:overload_refusals_total") == 0


def test_cache_tiers(follow, checkpoint, tmp_path):
    output = follow("cache-tiers.md", MODEL=checkpoint(**LONG), STORE=tmp_path / "store")
    for source in ("host", "storage"):
        assert series(output, f'sglang:cached_tokens_total{{cache_source="{source}"') >= 8 * 512
    assert series(output, "baton:prefix_source_faults_total") == 0


def test_rollout(follow, checkpoint):
    output = follow("rollout.md", OLD_MODEL=checkpoint(**LONG), NEW_MODEL=checkpoint(**LONG, seed=1))
    assert re.search(r"30001 +decode +v1 \w+ +up.*\n.*30002 +decode +v2 \w+ +up", output)
    assert output.index("chat: 2 of 2 up") < output.index("200 completed and 0 failed"), "the load had ended"
    assert output.split()[-1] == '"v2"'


def test_slow_requests(follow, checkpoint):
    output = follow("slow-requests.md", MODEL=checkpoint(**LONG))
    assert re.search(r'rid="7d1c52e0".* timeline in ms: .*prefill@prefill .*transfer .*workers: "http', output)
    assert '{"activity":"transfer"' in output and output.split()[-1].endswith(".json.gz")
    assert series(output, "baton:graph_steps_total") > 0
    for name in ("sglang:num_retracted_requests_total", "baton:handoff_fallbacks_total", "baton:kernel_fallbacks"):
        assert series(output, name) == 0


def test_lock_down(follow, checkpoint):
    output = follow("lock-down.md", MODEL=checkpoint(**LONG), ADDRESS="127.0.0.6", NETWORK="127.0.0.0/24")
    promised = re.findall(r"# (\d{3})$", (GUIDES / "lock-down.md").read_text(), re.MULTILINE)
    assert len(promised) == 5 and re.findall(r"^\d{3}$", output, re.MULTILINE) == promised
