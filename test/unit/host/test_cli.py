"""What `baton up` and `baton demo` take from a file, and what is shown of their flags."""

import pytest

from baton import launch_router
from baton.cli import DEMO_MODEL, read_command
from baton.config.server_args import WorkerParser
from baton.utils.auth import NO_KEYS, secret_environment
from baton.utils.errors import StartupError
from baton.utils.flags import public_values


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
