"""The manifests and the Dockerfile, read with the real parsers and held against each other."""

import json
import re
import tomllib
from dataclasses import dataclass
from typing import Any

import pytest

from baton.engine.rank_messages import shared_settings
from baton.utils.auth import KEY_VARIABLE
from support.commands import PROGRAM, ROOT, parse, program_in
from support.kubernetes import MANIFESTS, objects_in

FIXED_ROLES = ["single-node.yaml", "multi-node.yaml"]
WORKER_FILES = ["workers.yaml", *FIXED_ROLES]
# What the cluster gives a container, or a field that its manifest names.
GIVEN = {"LWS_LEADER_ADDRESS": "prefill-0.prefill.default", "LWS_WORKER_INDEX": "1"}
FIELDS = {"status.podIP": "10.0.0.7", "metadata.namespace": "default"}
SECRETS = {"baton": {KEY_VARIABLE: "the-key"}}


@dataclass
class Pod:
    owner: dict
    metadata: dict
    container: dict
    args: Any

    def matches(self, selector):
        return selector.items() <= self.metadata["labels"].items()

    def is_selected_by(self, selector):
        expressions = selector["matchExpressions"]
        assert {each["operator"] for each in expressions} == {"In"}
        labels = self.metadata["labels"]
        return self.matches(selector["matchLabels"]) and all(labels[e["key"]] in e["values"] for e in expressions)


def parse_words(words):
    match = PROGRAM.match(" ".join(words))
    return parse(program_in(match), words[len(match[0].split()) :])


def value_of(source):
    if secret := source.get("secretKeyRef"):
        return SECRETS[secret["name"]][secret["key"]]
    return FIELDS[source["fieldRef"]["fieldPath"]]


def command_of(spec, container, objects, folder):
    """With its variables filled in, and its ConfigMaps mounted under `folder`."""
    variables = GIVEN | {e["name"]: e.get("value") or value_of(e["valueFrom"]) for e in container.get("env", ())}
    words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in container["command"] + container["args"]]
    volumes = {volume["name"]: volume for volume in spec.get("volumes", ())}
    maps = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"}
    for mount in container.get("volumeMounts", ()):
        if source := volumes[mount["name"]].get("configMap"):
            for name, content in maps[source["name"]].items():
                (folder / name).write_text(content)
            words = [word.replace(mount["mountPath"], str(folder)) for word in words]
    return words


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    def read(file):
        objects = objects_in(file)
        for owner in objects:
            parts = owner.get("spec", {}).get("leaderWorkerTemplate") or owner.get("spec", {})
            for template in filter(None, map(parts.get, ("template", "leaderTemplate", "workerTemplate"))):
                (container,) = template["spec"]["containers"]
                words = command_of(template["spec"], container, objects, tmp_path_factory.mktemp("mount"))
                yield Pod(owner, template["metadata"], container, parse_words(words))

    return {file.name: list(read(file.name)) for file in MANIFESTS.glob("*.yaml")}


def test_probes_and_services_reach_their_servers(pods):
    for file, own in pods.items():
        for pod in own:
            probes = [value for name, value in pod.container.items() if name.endswith("Probe")]
            assert {(probe.get("httpGet") or probe["tcpSocket"])["port"] for probe in probes} == {pod.args.port}
            assert pod.args.host == "0.0.0.0"
        for service in (each["spec"] for each in objects_in(file) if each["kind"] == "Service"):
            (pod,) = [pod for pod in own if pod.matches(service["selector"])]
            assert all(port["targetPort"] == pod.args.port for port in service.get("ports", ()))


def test_just_the_pods_with_metrics_are_scraped(pods):
    for pod in (pod for own in pods.values() for pod in own):
        annotations = pod.metadata.get("annotations", {})
        if getattr(pod.args, "node_rank", 0):
            assert "prometheus.io/scrape" not in annotations
        else:
            assert annotations["prometheus.io/scrape"] == "true"
            assert annotations["prometheus.io/port"] == str(getattr(pod.args, "prometheus_port", pod.args.port))


@pytest.mark.parametrize("file", WORKER_FILES)
def test_both_routers_have_the_key_of_the_workers(pods, file):
    (router,) = pods["sglang-router.yaml"]
    for pod in pods[file] + pods["gateway.yaml"]:
        (source,) = pod.container["envFrom"]
        assert router.args.api_key == SECRETS[source["secretRef"]["name"]][KEY_VARIABLE]


@pytest.mark.parametrize("file", WORKER_FILES)
def test_a_pod_has_a_gpu_for_each_rank_and_outlasts_the_watchdog(pods, file):
    for pod in pods[file]:
        assert pod.container["resources"]["limits"]["nvidia.com/gpu"] == len(pod.args.local_ranks)
        liveness = pod.container["livenessProbe"]
        assert liveness["periodSeconds"] * liveness["failureThreshold"] > pod.args.watchdog_timeout


def test_every_pod_reserves_cpu_and_memory(pods):
    for pod in (pod for own in pods.values() for pod in own):
        assert pod.container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_deepep_between_nodes_has_gdrcopy(pods):
    for pod in pods["multi-node.yaml"]:
        assert {"name": "NVIDIA_GDRCOPY", "value": "enabled"} in pod.container["env"]
    assert re.search(r"^RUN make .*gdrcopy lib_install", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


def test_the_nodes_of_a_group_agree(pods):
    own = pods["multi-node.yaml"]
    for leader, other in zip(own[::2], own[1::2], strict=True):
        assert shared_settings(leader.args) == shared_settings(other.args)
        assert (leader.args.node_rank, other.args.node_rank) == (0, 1)
        assert leader.args.dist_address()[1] == other.args.dist_address()[1]
        assert leader.args.nnodes == leader.owner["spec"]["leaderWorkerTemplate"]["size"]


@pytest.mark.parametrize("file", FIXED_ROLES)
@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_both_routers_find_exactly_the_pods_that_serve(pods, file, mode):
    ((router,), (gateway,)) = pods["sglang-router.yaml"], pods["gateway.yaml"]
    (pod,) = [pod for pod in pods[file] if pod.matches(getattr(router.args, f"{mode}_selector"))]
    assert (pod.args.disaggregation_mode, pod.args.node_rank) == (mode, 0)
    assert pod.args.port == router.args.service_discovery_port
    if mode == "prefill":
        announced = pod.metadata["annotations"][router.args.bootstrap_port_annotation]
        assert announced == str(pod.args.disaggregation_bootstrap_port)
    commented = re.findall(r"# - (--.+)", (MANIFESTS / "gateway.yaml").read_text())
    edited = gateway.container | {"args": gateway.container["args"][:-4] + commented}
    args = parse_words(command_of({}, edited, [], None))
    assert [each for each in pods[file] if args.pods.role_of(each.metadata["labels"]) == mode] == [pod]
    assert (args.pods.port, args.balance_roles) == (pod.args.port, False)


def test_the_gateway_finds_and_balances_just_the_workers_that_can_switch(pods):
    (gateway,), (worker,) = pods["gateway.yaml"], pods["workers.yaml"]
    selectors = gateway.args.pods
    assert [pod for own in pods.values() for pod in own if selectors.role_of(pod.metadata["labels"])] == [worker]
    assert (selectors.port, selectors.namespace) == (worker.args.port, FIELDS["metadata.namespace"])
    assert gateway.args.balance_roles and worker.args.enable_pd_role_switch
    assert worker.args.disaggregation_mode == "decode"


@pytest.mark.parametrize("file", WORKER_FILES)
def test_an_update_starts_a_worker_before_it_stops_one(pods, file):
    for spec in (pod.owner["spec"] for pod in pods[file]):
        update = spec["strategy"]["rollingUpdate"] if "strategy" in spec else None
        assert (update or spec["rolloutStrategy"]["rollingUpdateConfiguration"]) == {"maxSurge": 1, "maxUnavailable": 0}


def test_the_autoscaler_scales_the_workers_of_its_model(pods):
    (worker,), (scaler,) = pods["workers.yaml"], objects_in("autoscaler.yaml")
    assert scaler["spec"]["scaleTargetRef"]["name"] == worker.owner["metadata"]["name"]
    assert "replicas" not in worker.owner["spec"]
    (trigger,) = scaler["spec"]["triggers"]
    assert trigger["metadata"]["query"] == f'max(baton:needed_workers{{model_name="{worker.args.served_model_name}"}})'


def test_workers_reach_all_ports_of_each_other_and_routers_only_one(pods):
    (policy,) = objects_in("network-policy.yaml")
    peers, others = policy["spec"]["ingress"]
    assert peers == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    for file, own in pods.items():
        for pod in own:
            assert pod.is_selected_by(policy["spec"]["podSelector"]) == (file in WORKER_FILES)
            assert pod.is_selected_by(others["from"][0]["podSelector"]) == (file not in WORKER_FILES)
            assert others["ports"] == [{"port": pod.args.port}]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_the_image_has_real_extras_and_a_real_command():
    text = (ROOT / "Dockerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"kubernetes"} <= set(re.search(r"^ARG EXTRAS=(.+)$", text, re.MULTILINE)[1].split(",")) <= extras.keys()
    parse_words(json.loads(re.search(r"^CMD (.+)$", text, re.MULTILINE)[1]))
