"""The alert rules, as the real promtool judges them, and the series that they and the dashboard name."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from baton.core.config import Targets
from support.prometheus import ALERTS, QUERIES, RULES, program
from support.servers import wait_until
from unit.api import servers

CASES = Path(__file__).with_name("alert_cases.yaml")
SELECTOR = re.compile(r"(\w+:\w+)(?:\{(.*?)\})?")
MATCHER = re.compile(r'(\w+)(=~|!=|=)"(.*?)"')


@pytest.mark.stage("integration")
@pytest.mark.parametrize("command", [("check", "rules", "--lint-fatal", ALERTS), ("test", "rules", CASES)], ids=str)
def test_promtool_accepts(command):
    done = subprocess.run([program("promtool"), *command], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "SUCCESS" in done.stdout, done.stdout + done.stderr


def test_every_alert_has_a_case_that_fires_and_one_that_does_not_and_is_in_the_manual():
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    names = {rule["alert"] for rule in RULES}
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(name, fires) for name in names for fires in (True, False)}
    assert set(re.findall(r"`(Baton[A-Z]\w+)`", (ALERTS.parents[2] / "docs/observability.md").read_text())) == names


def matches(labels, name, operator, value):
    if name not in labels:
        return False
    if "$" in value:  # a variable of the dashboard
        return True
    return labels[name] != value if operator == "!=" else re.fullmatch(value, labels[name]) is not None


def test_alerts_and_panels_name_only_series_and_labels_that_exist(watch):
    samples = [sample for role in ("prefill", "decode") for sample in watch(role).samples()]
    with servers.worker() as worker, servers.gateway(worker, targets=Targets(1, 1)) as gateway:
        gateway.call("GET", "/v1/models")
        text = wait_until(lambda: "/v1/models" in (text := gateway.call("GET", "/metrics").text) and text)
    samples += [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    for query in [*QUERIES, *(rule["expr"] for rule in RULES)]:
        assert SELECTOR.search(query), query
        for name, matchers in SELECTOR.findall(query):
            named = [sample.labels for sample in samples if sample.name == name]
            assert any(all(matches(labels, *each) for each in MATCHER.findall(matchers)) for labels in named), query
