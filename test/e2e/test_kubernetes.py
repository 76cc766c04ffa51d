"""Discovery and the manifests, against a real API server. A gateway has just the rights that gateway.yaml gives it."""

import itertools
import random
import shlex
from contextlib import ExitStack, contextmanager
from unittest import mock
from urllib.parse import urlsplit

import pytest

from baton.launch_router import read_command
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.server.serve import serving
from baton.utils.errors import StartupError
from baton.utils.net import http_url
from support.kubernetes import MANIFESTS, Namespace, objects_in, running_cluster, running_proxy
from support.oracle import random_prompt
from support.servers import Server, Worker, free_port, greedy, running, wait_until
from support.stages import require
from unit.api import servers

pytestmark = pytest.mark.stage("integration")

A, B, C, D, V6 = HOSTS = "127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4", "::1"
WORKER, PREFILL, DECODE = ({"app": "baton", "role": role} for role in ("worker", "prefill", "decode"))
SELECTOR = "--selector app=baton role=worker"
BY_ROLE = "--prefill-selector app=baton role=prefill --decode-selector app=baton role=decode"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("kubernetes_asyncio")
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def port():
    """The port at which each of HOSTS has a worker."""
    port = free_port()
    with ExitStack() as stack:
        for host in HOSTS:
            with mock.patch.object(servers, "serving", lambda _, __, *rest, host=host: serving(host, port, *rest)):
                stack.enter_context(servers.worker())
        yield port


@pytest.fixture
def pods(cluster, monkeypatch):
    namespace = Namespace(cluster, f"test-{next(_numbers)}")
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig(namespace.token))
    return namespace


@pytest.fixture
def proxy(cluster, pods, monkeypatch):
    with running_proxy(cluster) as proxy:
        monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig(pods.token, proxy.url))
        yield proxy


class Fleet:
    """What a gateway says of its workers."""

    def __init__(self, server):
        self.call = server.call

    def workers(self):
        listed = self.call("GET", "/workers").json()["workers"]
        return {urlsplit(worker["url"]).hostname: worker for worker in listed}

    def ids(self):
        return {host: worker["id"] for host, worker in self.workers().items()}

    def becomes(self, *hosts):
        wait_until(lambda: self.ids().keys() == set(hosts), 30, lambda: f"{hosts} in place of {self.workers()}")
        return self.ids()

    def serves(self):
        wait_until(lambda: all(worker["is_healthy"] for worker in self.workers().values()))
        return self.call("POST", "/generate", json={"text": "hi"}).json()["text"] == "hello"


@pytest.fixture
def gateway(pods, port):
    @contextmanager
    def start(flags=SELECTOR, namespace=pods.name, timeout_s=20):
        scope = f"--service-discovery-namespace {namespace}" if namespace else ""
        line = f"--service-discovery --service-discovery-port {port} {scope} {flags}"
        args, prefill, decode = read_command(shlex.split(line))
        config = GatewayConfig(prefill, decode, startup_timeout_s=timeout_s, pods=args.pods)
        with servers._in_thread(start_gateway(config)) as server:
            yield Fleet(server)

    return start


def refusal(starting):
    with pytest.raises(StartupError) as caught, starting:
        pass
    return str(caught.value)


def test_pods_come_and_go(cluster, pods, gateway):
    pods.create("a", A, WORKER)
    pods.create("other-app", C, WORKER | {"app": "other"})
    Namespace(cluster, "elsewhere").create("c", C, WORKER)
    with gateway() as fleet:
        assert fleet.ids().keys() == {A} and fleet.serves()
        pods.create("loading", B, WORKER, is_ready=False)
        pods.create("follower", D, WORKER | {"leaderworkerset.sigs.k8s.io/worker-index": "1"})
        pods.create("leader", V6, WORKER | {"leaderworkerset.sigs.k8s.io/worker-index": "0"})
        before = fleet.becomes(A, V6)
        pods.set_status("a", is_ready=False)
        pods.set_status("loading", is_ready=True)
        assert fleet.becomes(A, B, V6).items() > before.items()
        pods.delete("a", grace_s=600)
        pods.set_status("loading", is_ready=False, phase="Failed")
        fleet.becomes(V6)
        assert fleet.serves()
        pods.delete("leader")
        fleet.becomes()


@pytest.mark.parametrize("flags", [BY_ROLE, "--prefill-selector role=prefill --decode-selector app=baton"])
def test_labels_give_roles_and_an_annotation_the_bootstrap_port(pods, gateway, flags):
    def roles():
        return {host: (worker["worker_type"], worker["bootstrap_port"]) for host, worker in fleet.workers().items()}

    pods.create("a", A, DECODE)
    pods.create("b", B, DECODE, {"sglang.ai/bootstrap-port": str(bootstrap_port := free_port())})
    pods.create("c", C, PREFILL, {"sglang.ai/bootstrap-port": "9" * 5000})
    with gateway(flags) as fleet:
        assert roles() == {A: ("decode", None), B: ("decode", None), C: ("prefill", None)}
        pods.relabel("b", role="prefill")
        pods.relabel("c", role=None, app=None)
        wait_until(lambda: roles() == {A: ("decode", None), B: ("prefill", bootstrap_port)})


def test_an_address_that_is_used_again_belongs_to_the_new_pod(pods, gateway):
    pods.create("old", A, WORKER)
    with gateway() as fleet:
        old = fleet.ids()[A]
        pods.set_status("old", is_ready=False)  # its node is lost
        pods.create("new", A, WORKER)
        new = wait_until(lambda: (id := fleet.ids()[A]) != old and id)
        pods.delete("old")
        pods.create("b", B, WORKER)
        assert fleet.becomes(A, B)[A] == new


def test_what_an_operator_lists_or_removes_stays_so(pods, gateway, port):
    pods.create("a", A, WORKER)
    pods.create("c", C, WORKER)
    with gateway(f"{SELECTOR} --decode {http_url(A, port)}") as fleet:
        assert fleet.call("POST", "/workers", json={"url": http_url(B, port)}).status_code == 202
        assert fleet.call("DELETE", f"/workers/{fleet.ids()[C]}").status_code == 202
        pods.create("b", B, WORKER)
        pods.create("d", D, WORKER)
        fleet.becomes(A, B, D)
        for name in "abcd":
            pods.delete(name)
        fleet.becomes(A, B)


def test_a_watch_ends_where_a_new_list_would(pods, gateway):
    rng, live = random.Random(0), {}
    pods.create("a", A, WORKER)
    with gateway() as fleet:
        for number in range(60):
            host = rng.choice([B, C, D, V6])
            if host not in live:
                live[host] = f"pod-{number}", "worker"
                pods.create(live[host][0], host, WORKER)
            elif rng.random() < 0.5:
                pods.delete(live.pop(host)[0], rng.choice([0, 600]))
            else:
                live[host] = live[host][0], rng.choice(["worker", "spare"])
                pods.relabel(live[host][0], role=live[host][1])
            if rng.random() < 0.3:
                fleet.becomes(A, *(host for host, (_, role) in live.items() if role == "worker"))
        ids = fleet.becomes(A, *(host for host, (_, role) in live.items() if role == "worker"))
        with gateway() as later:
            assert later.ids().keys() == ids.keys()


def test_an_event_in_a_broken_watch_is_not_lost(pods, proxy, gateway):
    pods.create("a", A, WORKER)
    with gateway() as fleet:
        before, proxy.cuts = fleet.ids(), "watch"
        pods.create("b", B, WORKER)
        assert fleet.becomes(A, B)[A] == before[A]
        pods.delete("a")
        fleet.becomes(B)
        assert proxy.asked.count("list") >= 3


def test_a_list_that_breaks_off_changes_nothing(pods, proxy, gateway, monkeypatch):
    monkeypatch.setattr("baton.server.gateway.discovery._WATCH_S", 1)
    pods.create("a", A, WORKER)
    with gateway() as fleet:
        before, proxy.cuts = fleet.ids(), "list"
        wait_until(lambda: proxy.asked[-3:] == ["list"] * 3)
        pods.create("b", B, WORKER)
        assert fleet.ids() == before and fleet.serves()
        proxy.cuts = None
        assert fleet.becomes(A, B)[A] == before[A]


def test_a_silent_watch_is_given_up(pods, proxy, gateway, monkeypatch):
    monkeypatch.setattr("baton.server.gateway.discovery._WATCH_S", 1)
    monkeypatch.setattr("baton.server.gateway.discovery._ANSWER_S", 1)
    proxy.is_silent = True
    pods.create("a", A, WORKER)
    with gateway() as fleet:
        pods.create("b", B, WORKER)
        fleet.becomes(A, B)


def test_an_api_server_goes_down_and_returns_without_the_old_versions(cluster, pods, proxy, gateway, port, caplog):
    pods.create("a", A, WORKER)
    pods.create("b", B, WORKER)
    with gateway() as late, ExitStack() as stack:
        # This gateway lists, and its watch then arrives only after the restart.
        proxy.may_watch.clear()
        proxy.cuts = "watch"
        pods.relabel("a", touched="yes")
        wait_until(lambda: proxy.asked.count("watch") == 2)
        proxy.cuts = None
        pods.delete("b")
        stack.enter_context(mock.patch.dict("os.environ", KUBECONFIG=cluster.kubeconfig(pods.token)))
        direct = stack.enter_context(gateway())
        before = [fleet.ids()[A] for fleet in (late, direct)]
        cluster.kill()
        try:
            wait_until(lambda: "Cannot connect" in caplog.text)
            assert late.ids().keys() == {A, B} and direct.ids().keys() == {A} and direct.serves()
            assert "discovery: Cannot connect" in refusal(gateway(timeout_s=0.1))
            newcomer = stack.enter_context(gateway(f"{SELECTOR} --decode {http_url(D, port)}"))
        finally:
            cluster.start()
        proxy.may_watch.set()
        pods.create("c", C, WORKER)
        assert [fleet.becomes(A, C)[A] for fleet in (late, direct)] == before
        assert proxy.errors == [410] and "too old resource version" in caplog.text
        newcomer.becomes(A, C, D)


def test_rights_that_are_lacking_stop_a_start_and_no_running_gateway(cluster, pods, gateway, monkeypatch, caplog):
    def allow(*verbs):
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}]
        cluster.call("PATCH", f"{pods.rbac}/roles/baton-gateway", {"rules": rules})
        wait_until(lambda: pods.may_list() == ("list" in verbs))

    monkeypatch.setattr("baton.server.gateway.discovery._WATCH_S", 1)
    pods.create("a", A, WORKER)
    assert "--service-discovery-namespace and a Role, or a ClusterRole" in refusal(gateway(namespace=None))
    with gateway() as fleet:
        allow("get")
        wait_until(lambda: "cannot list" in caplog.text)
        assert fleet.ids().keys() == {A} and fleet.serves()
        message = refusal(gateway())
        assert "needs a Role that can list and watch pods" in message and f"{pods.name}:baton-gateway" in message
        allow("list")
        assert "cannot watch" in refusal(gateway())
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig("wrong"))
    assert "does not accept the gateway's credentials" in refusal(gateway())


def test_without_a_namespace_all_are_watched(cluster, pods, gateway, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig())
    labels = {"example.com/wide": ""}
    pods.create("a", A, labels)
    Namespace(cluster, "second").create("a", B, labels)
    with gateway("--selector example.com/wide= --prefill-selector example.com/wide=p", namespace=None) as fleet:
        assert fleet.ids().keys() == {A, B}


def test_a_selector_that_matches_nothing_is_named(pods, gateway):
    pods.create("a", A, WORKER)
    assert f"pods of app=batno in the namespace {pods.name}" in refusal(gateway("--selector app=batno", timeout_s=0.1))


def test_credentials_come_from_a_kubeconfig_or_the_pod(cluster, pods, gateway, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setattr("kubernetes_asyncio.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes_asyncio.config.incluster_config.SERVICE_CERT_FILENAME", str(cluster.certificate))
    (tmp_path / "broken").write_text("token: [the-secret")
    for file in ("absent", "broken"):
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / file))
        assert f"cannot use the kubeconfig {tmp_path / file}" in (message := refusal(gateway()))
        assert "the-secret" not in message
    monkeypatch.delenv("KUBECONFIG")
    assert "cannot use a pod's service account" in refusal(gateway())
    (tmp_path / "token").write_text(pods.token)
    pods.create("a", A, WORKER)
    with gateway() as fleet:
        assert fleet.serves()


def define(cluster, kind, group, version):
    """Lets the API server keep another project's kind, whatever its fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    metadata = {"name": f"{kind.lower()}s.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    cluster.call(
        "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {"metadata": metadata, "spec": spec}
    )
    wait_until(lambda: cluster.request("GET", f"/apis/{group}/{version}").ok)


def test_every_manifest_applies(cluster, pods):
    define(cluster, "LeaderWorkerSet", "leaderworkerset.x-k8s.io", "v1")
    define(cluster, "ScaledObject", "keda.sh", "v1alpha1")
    for file in MANIFESTS.glob("*.yaml"):
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": file.stem}})
        result = cluster.kubectl("apply", "--validate=strict", "--namespace", file.stem, "--filename", file)
        assert (result.returncode, result.stderr, result.stdout.count("created")) == (0, "", len(objects_in(file.name)))
    for group in objects_in("multi-node.yaml")[1:]:
        for template in map(group["spec"]["leaderWorkerTemplate"].get, ("leaderTemplate", "workerTemplate")):
            path = f"/api/v1/namespaces/{pods.name}/podtemplates?dryRun=All&fieldValidation=Strict"
            cluster.call("POST", path, {"metadata": {"name": "any"}, "template": template})


def test_real_workers_are_found_and_hand_off(pods, checkpoint):
    port = free_port()
    prefill = Worker(checkpoint(), "prefill", port=port, host=A, reached_at=A)
    decode = Worker(checkpoint(), "decode", port=port, host=B, reached_at=B)
    flags = f"--service-discovery --service-discovery-namespace {pods.name} --service-discovery-port {port} {BY_ROLE}"
    gateway = Server(["-m", "baton.launch_router", *flags.split(), "--local-prefill-tokens=0"], free_port())
    with gateway, running(prefill, decode):
        assert gateway.health() in (None, 503)
        pods.create("prefill", A, PREFILL, {"sglang.ai/bootstrap-port": str(prefill.bootstrap_port)})
        pods.create("decode", B, DECODE)
        gateway.ready()
        assert gateway.generate(greedy(random_prompt(40), 2))["meta_info"]["handoff"]["tokens"] == 39
        pods.delete("prefill", grace_s=600)
        wait_until(lambda: gateway.get("/workers").json()["total"] == 1)
        assert gateway.generate(greedy(random_prompt(50), 2))["meta_info"]["completion_tokens"] == 2
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0 and "Traceback" not in gateway.log
