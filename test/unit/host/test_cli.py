"""What `baton up` and `baton demo` take from a file and give to each role, and what is shown of their flags."""

import shlex

import pytest

from baton import launch_router
from baton.cli import DEMO_MODEL, read_command
from baton.cluster.options import Layout
from baton.config.worker_parser import WorkerParser
from baton.utils.auth import NO_KEYS, secret_environment
from baton.utils.errors import StartupError
from baton.utils.flags import public_values
from baton.utils.modes import Mode


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("model-path: filed\nhost: 0.0.0.0\nport: 1234\n")
    return f"--config={path}"


def test_a_file_gives_the_model_and_the_gateways_address(config):
    _, args, flags = read_command(["up", config])
    assert (args.host, args.port, flags) == ("0.0.0.0", 1234, ["--model-path=filed"])


def test_the_command_line_goes_before_the_file_and_that_before_defaults(config):
    _, args, _ = read_command(["up", config, "--model", "m", "--port", "30000"])
    assert (args.model_path, args.host, args.port) == ("m", "0.0.0.0", 30000)
    assert [read_command(["demo", *words])[1].model_path for words in ([], [config])] == [DEMO_MODEL, "filed"]
    with pytest.raises(StartupError, match="--model is required"):
        read_command(["up"])


@pytest.mark.parametrize(
    ("endpoint", "shown"),
    [
        ("https://me:p@ss@collector:4318/v1/traces?key=a@b", "https://collector:4318/v1/traces"),
        ("me:pass@collector:4317", "collector:4317"),
        ("[::1]:4317", "[::1]:4317"),
    ],
)
def test_a_collectors_credentials_reach_the_workers_and_are_not_shown(endpoint, shown, monkeypatch):
    _, args, flags = read_command(["up", "--model", "m", "--otlp-traces-endpoint", endpoint])
    assert public_values(args)["otlp_traces_endpoint"] == shown
    assert flags == ["--model-path=m"]
    for variable, value in secret_environment("", NO_KEYS, args.otlp_traces_endpoint).items():
        monkeypatch.setenv(variable, value)
    assert WorkerParser().read(flags)["otlp_traces_endpoint"] == endpoint
    assert launch_router.read_command(["--decode=u"])[0].otlp_traces_endpoint == endpoint


def layout(line):
    return read_command(["up", "--model=m", *shlex.split(line)])[0].layout


def test_a_roles_flags_and_its_file_go_before_the_shared_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_OTLP_TRACES_ENDPOINT", "me:pass@collector:1")
    (path := tmp_path / "for decode.yaml").write_text("tp: 4")
    own = f"""--prefill-flags --disable-radix-cache --decode-flags '--config "{path}"'"""
    roles = layout(f"--tp 2 --api-key hidden {own}").roles
    assert {mode: role.flags for mode, role in roles.items()} == {
        "prefill": ["--model-path=m", "--tp-size=2", "--disable-radix-cache"],
        "decode": ["--model-path=m", "--tp-size=4"],
    }


def test_balanced_workers_begin_as_decode_and_have_targets():
    balanced = layout("--workers 3 --slo-tpot-ms 20 --local-prefill-tokens 0")
    assert (balanced.prefills, balanced.decodes, balanced.local_prefill_tokens) == (0, 3, 0)
    assert balanced.targets == (5, 0.02)
    assert balanced.roles[Mode.DECODE].flags == ["--model-path=m", "--enable-pd-role-switch"]
    assert layout("") == Layout(1, 1, {}, None, None)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--workers 0", "--workers must be at least 1"),
        ("--decode 0", "--decode must be at least 1"),
        ("--workers 2 --slo-ttft-ms nan", "--slo-ttft-ms must be at least 1"),
        ("--workers 2 --prefill 1", "Leave out --prefill: with --workers"),
        ("--workers 2 --decode-flags=--tp=2", "Leave out --decode-flags: with --workers"),
        ("--workers 2 --is-embedding", "Leave out --workers: embeddings"),
        ("--slo-ttft-ms 100", "Leave out --slo-ttft-ms: only the workers of --workers"),
        ("--prefill 0 --prefill-flags '--tp 2'", "Leave out --prefill-flags"),
        ("--decode-flags", "expected one argument"),
        ("--decode-flags '--page-sise 4'", "--decode-flags: Baton has no flag '--page-sise'"),
        ("--tp 4 --prefill-flags '--ep 3'", "--prefill-flags: --ep 3 does not divide --tp"),
        ("""--prefill-flags '--api-key "hidden'""", "--prefill-flags: a quote is not closed"),
        ("--prefill-flags '--api-key hidden'", "cannot have its own --api-key"),
        ("--decode-flags '--kv-cache-dtype fp8_e4m3'", "its own --kv-cache-dtype, since a hand-off needs the same"),
        ("--decode-flags '--port 1 --base-gpu-id 2'", "its own --port or --base-gpu-id"),
    ],
)
def test_a_wrong_layout_is_refused_with_its_reason(line, said):
    with pytest.raises(StartupError, match=said) as refusal:
        layout(line)
    assert "hidden" not in str(refusal.value)
