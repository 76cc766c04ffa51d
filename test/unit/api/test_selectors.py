"""The gateway's flags for discovery."""

import asyncio
import random
import shlex
import sys

import pytest

from baton.launch_router import read_command
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from support.stages import require

ON = "--service-discovery "


def pods_of(line):
    return read_command(shlex.split(line))[0].pods


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "needs --decode, or --service-discovery"),
        (ON, "needs --selector, or"),
        (ON + "--prefill-selector a=b", "needs --decode, or"),
        ("--decode u --selector a=b", "--selector needs --service-discovery"),
        ("--decode u --service-discovery-port 1", "--service-discovery-port needs --service-discovery"),
        *((f"{ON}--selector a=b {bad!r}", "--selector takes Kubernetes labels") for bad in ("app", "=b", "a!=b")),
        *((f"{ON}--selector {bad!r}", "--selector takes") for bad in ("", "a in (b)", "a=é", "a=" + "b" * 64)),
        (ON + "--decode-selector a/b/c=d --prefill-selector a==b", "--decode-selector takes.*--prefill-selector takes"),
        (ON + "--selector a=b a=c", "gives a two values"),
        (ON + "--prefill-selector a=b --decode-selector a=b c=d", "would take every decode worker"),
        (ON + "--selector a=b --service-discovery-namespace ../x", "takes a namespace's name"),
        (ON + "--selector a=b --service-discovery-namespace ''", "takes a namespace's name"),
        (ON + "--selector a=b --service-discovery-port 0", "at least 1"),
    ],
)
def test_a_mistake_is_named(line, complaint):
    with pytest.raises(StartupError, match=complaint):
        pods_of(line)


def test_selectors_mean_what_they_do_to_sglang_router():
    theirs, rng = require("sglang_router.launch_router").parse_router_args, random.Random(0)
    for _ in range(10):
        words = ["--pd-disaggregation", "--service-discovery"]
        for role in ("prefill", "decode"):
            keys = rng.sample(["app", "a.b_c", "app.kubernetes.io/name", "X-1"], rng.randrange(4))
            pairs = [f"role={role}", *(f"{key}={rng.choice(['', 'v1.2', 'A_b'])}" for key in keys)]
            words += [f"--{role}-selector", *rng.choice([pairs, [" ".join(pairs)]])]
        words += rng.choice([[], ["--service-discovery-port", "8000", "--service-discovery-namespace", "llm"]])
        own, other = pods_of(shlex.join(words)), theirs(words)
        assert dict(own.roles) == {Mode.PREFILL: other.prefill_selector, Mode.DECODE: other.decode_selector}
        assert (own.port, own.namespace) == (other.service_discovery_port, other.service_discovery_namespace)


def test_commas_separate_labels_as_for_kubectl():
    assert pods_of(ON + "--selector a=b,c=d") == pods_of(ON + "--selector a=b c=d")


def test_a_missing_client_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    monkeypatch.delitem(sys.modules, "baton.server.gateway.discovery", raising=False)
    config = GatewayConfig((), (), pods=pods_of(ON + "--selector a=b"))
    with pytest.raises(StartupError, match=r"install baton-llm\[kubernetes\]"):
        asyncio.run(start_gateway(config).__aenter__())
