"""`baton chat`, against a real front end."""

import io
import os
import pty
import signal
import subprocess
import sys
from functools import partial

import pytest

from baton.cli import main
from baton.utils.auth import KEY_VARIABLE, Keys
from support.servers import free_port, wait_until
from unit.api import servers


@pytest.fixture(scope="module")
def shared_worker():
    with servers.worker(Keys("key")) as worker:
        yield worker


@pytest.fixture
def stage(shared_worker, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key")
    backend = shared_worker.service.frontend.backend
    backend.reset("<think>Hm.</think>Hé\x1b[2J", reasoning_parser="qwen3", context_length=120)
    return backend


@pytest.fixture
def run(shared_worker, capsys, monkeypatch):
    def run(typed, *words, url=shared_worker.url):
        monkeypatch.setattr("baton.cli.configure_logging", lambda: None)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        return main(["chat", url, *words]), *capsys.readouterr()

    return run


def test_each_line_is_a_turn_and_only_the_answers_go_to_stdout(stage, run):
    status, out, err = run(b"\xef\xbb\xbfone\r\n\ntwo", "--system", "S", "--temperature", "0.5")
    assert (status, out, err) == (0, "Hé\x1b[2J\n" * 2, "Hm.\n" * 2)
    assert stage.prompt == "system:S;user:one;assistant:Hé\x1b[2J;user:two;assistant:"
    assert stage.submits[-1].params.temperature == 0.5


def test_a_refused_line_is_reported_and_left_out_and_clear_starts_anew(stage, run):
    status, _, err = run(b"one\n/clear\ntwo\n" + b"long " * 50 + b"\nthree\n")
    assert status == 1 and "error: This model's maximum context length is 120" in err
    assert stage.prompt == "user:two;assistant:Hé\x1b[2J;user:three;assistant:"


def test_a_reply_that_is_cut_off_says_so(stage, run):
    assert run(b"one\n", "--max-tokens", "3")[2].endswith("(The reply was cut off: length.)\n")


def test_a_wrong_url_or_key_ends_it_before_anything_is_typed(stage, run, monkeypatch):
    status, _, err = run(b"", url=f"127.0.0.1:{free_port()}")
    assert status == 2 and "Cannot reach" in err
    monkeypatch.delenv(KEY_VARIABLE)
    assert "needs a key" in run(b"")[2]


def test_it_takes_an_sdks_base_url_and_ends_quietly_when_nobody_reads(stage, shared_worker):
    command = [sys.executable, "-m", "baton.cli", "chat", f"{shared_worker.url}/v1/"]
    os.close((pipe := os.pipe())[0])
    result = subprocess.run(command, input=b"one\n", stdout=pipe[1], stderr=subprocess.PIPE)
    os.close(pipe[1])
    assert (result.returncode, result.stderr) == (0, b"Hm.\n")


@pytest.mark.timeout(60)
def test_on_a_terminal_ctrl_c_aborts_only_the_reply_and_the_model_cannot_control_it(stage, shared_worker, monkeypatch):
    say, (terminal, own) = stage._say, pty.openpty()
    monkeypatch.setattr(stage, "_say", lambda submit, sample: list(say(submit, sample))[:-1])  # it never ends
    command, shown = [sys.executable, "-m", "baton.cli", "chat", shared_worker.url], bytearray()

    def read_until(text):
        while text not in shown:
            shown.extend(os.read(terminal, 1000))

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), own)
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background ignores it
    with subprocess.Popen(command, **streams, env=os.environ | {"TERM": "dumb"}, preexec_fn=heed_ctrl_c) as process:
        os.close(own)
        try:
            read_until(b"> ")
            os.write(terminal, b"one\n")
            read_until(rb"\x1b[2J")
            process.send_signal(signal.SIGINT)
            read_until(b"cut off: abort.)\r\n> ")
            wait_until(lambda: stage.aborts)
            os.write(terminal, b"\x04")
            assert process.wait(10) == 0 and b"\x1b[2J" not in shown
        finally:
            process.kill()
            os.close(terminal)
