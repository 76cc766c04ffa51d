"""Debian's Prometheus, unpacked into a cache and not installed, the dashboard's queries and the alert rules."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import yaml

from support.servers import free_port, wait_until
from support.stages import missing

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/baton.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def program(name):
    """`prometheus` or `promtool`, which Debian 12 has in one package."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton-tests"
    if not (path := cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            try:
                subprocess.run(["apt-get", "download", "prometheus"], cwd=scratch, check=True, capture_output=True)
            except (FileNotFoundError, subprocess.CalledProcessError) as error:
                missing(f"cannot get Debian's prometheus (has `apt-get update` run?): {error}")
            subprocess.run(["dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), scratch], check=True)
            for each in (Path(scratch) / "usr/bin").glob("prom*"):
                each.rename(cache / each.name)
    return path


@contextmanager
def scraping(servers, folder):
    """Gives a function that answers a query with its values, once every server has been scraped."""
    address, config = f"127.0.0.1:{free_port()}", folder / "prometheus.yml"
    job = {"job_name": "baton", "static_configs": [{"targets": [f"127.0.0.1:{server.port}" for server in servers]}]}
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))

    def query(expression):
        answer = requests.post(f"http://{address}/api/v1/query", data={"query": expression}, timeout=30).json()
        assert answer["status"] == "success", f"{expression}: {answer}"
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    def is_up():
        assert process.poll() is None, "Prometheus has exited"
        with suppress(requests.RequestException):
            return requests.get(f"http://{address}/-/ready", timeout=30).ok and query("up") == [1] * len(servers)

    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"]
    with subprocess.Popen([program("prometheus"), *flags, "--log.level=warn"]) as process:
        try:
            wait_until(is_up, 60, "a scrape of every server", period_s=0.25)
            yield query
        finally:
            process.kill()
