"""Starting and stopping, as a user does it."""

import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from baton.cluster.up import share_out
from support.oracle import oracle_for, random_prompt
from support.servers import Server, Worker, free_port, greedy, running, wait_until
from support.stages import QUICK_INTEGRATION, in_integration

pytestmark = QUICK_INTEGRATION


def run(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, timeout=120)


def assert_one_line(result, *phrases):
    (line,) = [line for line in (result.stdout + result.stderr).splitlines() if " INFO" not in line]
    assert result.returncode == 2 and line.startswith("error: ") and all(phrase in line for phrase in phrases), line


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (["--page-sise", "4"], ["--page-sise", "did you mean --page-size"]),
        (["--api-key", ""], ["--api-key is set but empty"]),
        (["--page-size", "0"], ["--page-size must be at least 1"]),
        (["--dtype", "int8"], ["--dtype", "bfloat16"]),
        (["--tp", "3"], ["--tp 3", "4 attention heads", "use one of 1, 2, 4."]),
        (["--tp", "4", "--dp", "3", "--enable-dp-attention"], ["--dp 3", "use one of 1, 2, 4."]),
        (["--tp", "4", "--nnodes", "3"], ["--nnodes 3", "use one of 1, 2, 4."]),
        (["--tp", "2", "--nnodes", "2"], ["--dist-init-addr HOST:PORT"]),
        (["--model-path", "/no/such/model"], ["/no/such/model"]),
        (["--chat-template", "/no/such.jinja"], ["/no/such.jinja"]),
        (["--context-length", "9999"], ["--context-length", "512"]),
        (["--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "cuda_ipc"], ["cuda_ipc"]),
    ],
)
def test_a_mistake_ends_start_up_with_one_line(checkpoint, flags, phrases):
    base = ["--model-path", checkpoint(), "--port", free_port(), "--device", "cpu"]
    assert_one_line(run("launch_server", *base, *flags), *phrases)


@pytest.mark.stage("integration")
@pytest.mark.parametrize(
    ("config", "flags", "phrases"),
    [
        ({}, "--pp-size 4", ["--pp-size 4", "at most 3"]),
        ({"num_experts": 6}, "--tp 4 --ep 4", ["6 experts", "use one of 1, 2, or --ep-num-redundant-experts 2."]),
        ({}, "--tp 6 --dp 2 --enable-dp-attention", ["--tp 6 in 2 attention groups", "use one of 2, 4, 8."]),
        ({}, "--tp 2 --attention-backend fa3", ["--attention-backend fa3 needs a CUDA device"]),
        ({}, "--tp 2 --dtype bfloat16 --moe-a2a-backend deepep", ["cannot load deep_ep"]),
        ({}, "--tp 2 --disaggregation-mode prefill --disaggregation-ib-device none_0", ["none_0"]),
    ],
)
def test_ranks_that_cannot_start_say_so_in_one_line(checkpoint, config, flags, phrases):
    base = ["--model-path", checkpoint("qwen3_moe", **config), "--port", free_port(), "--device", "cpu"]
    base += ["--disaggregation-bootstrap-port", free_port()]
    assert_one_line(run("launch_server", *base, *flags.split()), *phrases)


@pytest.mark.parametrize("flag", ["--port", "--disaggregation-bootstrap-port"])
def test_a_busy_port_names_its_flag(checkpoint, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = ["--disaggregation-mode", "prefill", "--port", free_port(), flag, port]
        assert_one_line(run("launch_server", "--model", checkpoint(), *flags), f"Port {port}", f"with {flag}.")


def test_the_gateway_and_up_explain_their_mistakes(checkpoint):
    assert_one_line(run("baton.launch_router", "--decode", "localhost", "--port", free_port()), "http://HOST:PORT")
    assert_one_line(run("baton.launch_router", "--prefill", "http://a", "x", "--decode", "http://b"), "bootstrap port")
    assert_one_line(run("baton.cli", "up", "--model", "/no/such/model", "--port", free_port()), "/no/such/model")
    assert_one_line(run("baton.cli", "up", "--model", checkpoint(), "--bogus"), "--bogus")


def test_flags_about_the_other_side_are_not_needed(checkpoint):
    old = {"disaggregation_decode_tp": 8, "disaggregation_decode_dp": 2, "disaggregation_prefill_pp": 4}
    with running(Worker(checkpoint(), "prefill", **old)) as worker:
        assert worker.log.count("is not needed") == 3
        assert "Transfer backend auto: using" in worker.log


def test_serve_takes_a_command_of_sglangs(checkpoint):
    flags = "--device cpu --moe-runner-backend marlin --disable-decode-cuda-graph --max-total-tokens 1Ki"
    with running(Server(["-m", "baton.cli", "serve", checkpoint(), *flags.split()], free_port())) as worker:
        prompt = random_prompt(40)
        oracle_for(checkpoint()).check_result(prompt, worker.generate(greedy(prompt, 5)), 5)
        assert worker.log.count("--moe-runner-backend is not needed") == 1
        assert worker.get("/server_info").json()["disable_cuda_graph"]


@pytest.mark.parametrize("number", [signal.SIGINT, *in_integration(signal.SIGKILL)])
def test_up_serves_and_leaves_nothing_behind(checkpoint, number):
    arguments = ["-m", "baton.cli", "up", "--model", checkpoint(), "--decode", 2, "--device", "cpu"]
    arguments += ["--prefill-flags", "--page-size 8", "--local-prefill-tokens", 0]
    with running(Server(arguments, free_port())) as up:
        assert up.url in up.log and len(up.family()) == 10  # itself, and three workers of three processes
        prompt = random_prompt(40)
        result = up.generate(greedy(prompt, 5))
        oracle_for(checkpoint()).check_result(prompt, result, 5)
        assert result["meta_info"]["handoff"]["tokens"] == 39
        assert sum("--page-size=8" in process.cmdline() for process in up.family()) == 1
        up.process.send_signal(number)
        assert up.process.wait(10) == (0 if number == signal.SIGINT else -number)
        wait_until(lambda: not up.family(), 5)
        assert "Traceback" not in up.log


@pytest.mark.stage("integration")
def test_up_runs_balanced_workers_which_status_shows_and_sigterm_ends(checkpoint):
    arguments = ["-m", "baton.cli", "up", "--model", checkpoint(), "--workers", 2, "--device", "cpu"]
    with running(Server(arguments, free_port())) as up:
        prompt = random_prompt(40)
        oracle_for(checkpoint()).check_result(prompt, up.generate(greedy(prompt, 5)), 5)
        workers = up.get("/workers").json()["workers"]
        shown = run("baton.cli", "status", up.url).stdout
        assert "2 of 2 up, and the load needs" in shown and all(worker["url"] in shown for worker in workers), shown
        assert sum("--enable-pd-role-switch" in process.cmdline() for process in up.family()) == 2
        up.process.terminate()
        assert up.process.wait(10) == 0
        wait_until(lambda: not up.family(), 5)
        assert "Traceback" not in up.log


@pytest.mark.stage("integration")
def test_up_starts_a_killed_worker_again_until_it_keeps_failing(checkpoint, tmp_path):
    def worker(mode):
        (process,) = [each for each in up.family() if f"--disaggregation-mode={mode}" in each.cmdline()]
        return process

    model = shutil.copytree(checkpoint(), tmp_path / "model")
    with running(Server(["-m", "baton.cli", "up", "--model", model, "--device", "cpu"], free_port())) as up:
        assert len({worker(mode).environ()["BATON_DISAGGREGATION_SECRET"] for mode in ("prefill", "decode")}) == 1
        for mode in ("prefill", "decode"):
            worker(mode).kill()
        wait_until(lambda: up.log.count("was killed by signal 9; starting it again in 1 s") == 2)
        wait_until(lambda: all(each["is_healthy"] for each in up.get("/workers").json()["workers"]), 120)
        assert up.generate(greedy(random_prompt(40), 2))["meta_info"]["handoff"]["tokens"] == 39
        assert up.post("/workers", {"url": "nonsense"}).status_code == 400  # its own secret locks nobody out
        shutil.rmtree(model)
        worker("decode").kill()
        assert up.process.wait(180) == 1 and "failed 5 times in a row" in up.log
        wait_until(lambda: not up.family(), 5)
        assert "Traceback" not in up.log


def test_ctrl_c_during_start_up_leaves_nothing_behind(checkpoint):
    with Server(["-m", "baton.cli", "up", "--model", checkpoint(), "--device", "cpu"], free_port()) as up:
        wait_until(lambda: len(up.family()) == 7, 60)
        assert up.health() == 503
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(10) == 0
        wait_until(lambda: not up.family(), 5)
        assert "Traceback" not in up.log


def test_the_demo_accounts_for_its_hand_off(checkpoint):
    result = run("baton.cli", "demo", "--model", checkpoint(), "--device", "cpu")
    moved, prompt = map(int, re.search(r"cache of (\d+) of the prompt's (\d+) tokens", result.stdout).groups())
    assert (result.returncode, result.stderr, moved) == (0, "", prompt - 1)


def test_the_host_is_shared_out():
    assert [share.cores for share in share_out([1, 1], [], range(5))] == [(0, 1), (2, 3, 4)]
    assert [share.cores for share in share_out([1] * 3, [], [4, 6])] == [(4,), (4,), (6,)]
    assert [share.cores for share in share_out([2, 1], [], range(6))] == [(0, 1, 2, 3), (4, 5)]
    shares = share_out([1] * 3, [2, 3], range(8))
    assert [(share.gpu, share.memory_fraction(None)) for share in shares] == [(2, 0.4), (3, None), (2, 0.4)]
    assert [share.memory_fraction(0.6) for share in shares] == [0.3, 0.6, 0.3]
