"""sglang-router's flags on the gateway."""

import argparse
import shlex

import pytest

from baton.launch_router import read_command, router_parser
from baton.utils.errors import StartupError
from support.stages import require


def parse(line=""):
    return read_command(["--decode", "http://d", *shlex.split(line)])[0]


def test_every_flag_of_sglang_router_is_known_and_takes_the_same_number_of_values():
    require("sglang_router.router_args").RouterArgs.add_cli_args(theirs := argparse.ArgumentParser())
    ours, counts = router_parser()._option_string_actions, {0: 0, None: 1}
    assert len(theirs._option_string_actions) > 90
    for name, action in theirs._option_string_actions.items():
        assert counts.get(ours[name].nargs) == counts.get(action.nargs), name


@pytest.mark.parametrize(
    "line",
    [
        *("--cache-threshold 0.3", "--dp-aware", "--retry-max-retries 3", "--disable-circuit-breaker"),
        *("--prometheus-port 29000", "--request-timeout-secs 60", "--max-concurrent-requests -1", "--backend sglang"),
        *("--history-backend memory", "--prometheus-host 127.0.0.1", "--max-payload-size 536870912"),
    ],
)
def test_a_needless_flag_changes_nothing_and_says_so(line, caplog):
    assert parse(line) == parse()
    assert [message.split()[0] for message in caplog.messages] == [line.split()[0]]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--max-concurrent-requests 64", "no rate limits"),
        ("--host 0.0.0.0 --prometheus-host 127.0.0.1", "on its own --host"),
        ("--max-payload-size 1000", "always 32 MiB"),
        ("--tls-cert-path f", "no TLS"),
        ("--control-plane-api-keys a:b:admin:hunter2", "--admin-api-key"),
        ("--backend openai", "only to Baton's workers"),
        ("--history-backend redis", "only in its own memory"),
    ],
)
def test_a_missing_feature_is_refused_with_the_reason(line, said):
    with pytest.raises(StartupError, match=said) as refusal:
        parse(line)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--log-level warn", "--log-level warning"),
        ("--history-backend none", "--response-store-size 0"),
        ("--worker-startup 5", "--worker-startup-timeout-secs 5"),
    ],
)
def test_another_spelling_means_the_same(line, meaning):
    assert parse(line) == parse(meaning) != parse()
