"""A real kube-apiserver and etcd from conda-forge, on loopback. There is no kubelet, so tests write pods' statuses."""

import http.server
import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import yaml

from support.commands import ROOT
from support.servers import bearer, free_port, wait_until
from support.stages import missing

MANIFESTS = ROOT / "deploy/kubernetes"
_PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")
_ADMIN = "admin-token"


def objects_in(file):
    return list(yaml.safe_load_all((MANIFESTS / file).read_text()))


def _programs():
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton-tests/kubernetes-1.34"
    if not (done := prefix / "installed").exists():
        if not shutil.which("micromamba"):
            missing("needs micromamba, to fetch kube-apiserver and etcd from conda-forge")
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *_PACKAGES], check=True)
        done.touch()
    return prefix / "bin"


class Cluster:
    """An API server with RBAC, which can be killed and started again on its port."""

    def __init__(self, folder):
        self._folder, self._bin, self._processes = folder, _programs(), {}
        self.certificate, key = folder / "server.crt", folder / "server.key"
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", key, "-out", self.certificate]
        subprocess.run(["openssl", "req", "-x509", "-nodes", *subject, *files], check=True, capture_output=True)
        (folder / "tokens").write_text(f"{_ADMIN},admin,admin,system:masters\n")
        self.port = free_port()
        self.url, etcd, peers = f"https://127.0.0.1:{self.port}", *(f"http://127.0.0.1:{free_port()}" for _ in "ab")
        self._flags = {
            "etcd": [
                *(f"--data-dir={folder}/etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
                *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
                f"--initial-cluster=default={peers}",
            ],
            "kube-apiserver": [
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self.port}"),
                *(f"--etcd-servers={etcd}", f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={key}"),
                *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
                *(f"--service-account-issuer={self.url}", f"--token-auth-file={folder}/tokens"),
                *("--authorization-mode=RBAC", "--endpoint-reconciler-type=none"),
                "--service-cluster-ip-range=10.0.0.0/24",
                "--disable-admission-plugins=ServiceAccount",  # no controller makes the default accounts
            ],
        }

    def start(self):
        for name in (name for name in self._flags if name not in self._processes):
            with (self._folder / f"{name}.log").open("a") as log:
                self._processes[name] = subprocess.Popen([self._bin / name, *self._flags[name]], stdout=log, stderr=log)

        def is_ready():
            for name, process in self._processes.items():
                assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-3000:]
            with suppress(requests.RequestException):
                return self.request("GET", "/readyz").ok

        wait_until(is_ready, 120, period_s=0.25)

    def kill(self, name="kube-apiserver"):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def request(self, method, path, token=_ADMIN, headers=None, **options):
        options |= {"headers": bearer(token) | (headers or {}), "verify": str(self.certificate), "timeout": 90}
        return requests.request(method, self.url + path, **options)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self.request(method, path, headers={"content-type": kind}, json=body)
        assert response.ok, response.text
        return response.json()

    def kubeconfig(self, token=_ADMIN, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        content = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / f"kubeconfig-{hash((token, url)):x}"
        path.write_text(yaml.safe_dump(content))
        return str(path)

    def kubectl(self, *arguments):
        command = [self._bin / "kubectl", "--kubeconfig", self.kubeconfig(), "--cache-dir", self._folder, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)


@contextmanager
def running_cluster(folder):
    cluster = Cluster(folder)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.kill()
        cluster.kill("etcd")


class Namespace:
    """A new namespace with the account and the Role of gateway.yaml, in which a test plays the kubelet."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self._path = cluster, name, f"/api/v1/namespaces/{name}"
        self.rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{name}"
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        objects = {each["kind"]: each for each in objects_in("gateway.yaml")}
        for path, kind in ((self._path, "ServiceAccount"), (self.rbac, "Role"), (self.rbac, "RoleBinding")):
            cluster.call("POST", f"{path}/{kind.lower()}s", objects[kind])
        account = objects["Deployment"]["spec"]["template"]["spec"]["serviceAccountName"]
        self.token = cluster.call("POST", f"{self._path}/serviceaccounts/{account}/token", {})["status"]["token"]
        wait_until(self.may_list)

    def may_list(self):
        return self.cluster.request("GET", f"{self._path}/pods", self.token).ok

    def create(self, name, ip, labels, annotations=None, is_ready=True):
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        spec = {"nodeName": "node", "containers": [{"name": "worker", "image": "baton"}]}
        self.cluster.call("POST", f"{self._path}/pods", {"metadata": metadata, "spec": spec})
        self.set_status(name, is_ready, podIP=ip)

    def set_status(self, name, is_ready, phase="Running", **fields):
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(is_ready)}], **fields}
        self.cluster.call("PATCH", f"{self._path}/pods/{name}/status", {"status": status})

    def relabel(self, name, **labels):
        self.cluster.call("PATCH", f"{self._path}/pods/{name}", {"metadata": {"labels": labels}})

    def delete(self, name, grace_s=0):
        """With a grace period, the pod stays terminating."""
        self.cluster.call("DELETE", f"{self._path}/pods/{name}", {"gracePeriodSeconds": grace_s})


class Proxy(http.server.ThreadingHTTPServer):
    """Stands between a gateway and the API server, and spoils lists and watches."""

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.cluster, self.url = cluster, f"http://127.0.0.1:{self.server_port}"
        self.cuts = None  # "list" or "watch": each such answer breaks off in the middle of a line
        self.is_silent = False  # watches stay open, and say nothing
        self.may_watch = threading.Event()
        self.may_watch.set()
        self.asked, self.errors = [], []


class _Forwarder(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, kind = self.server, "watch" if "watch=" in self.path else "list"
        proxy.asked.append(kind)
        if kind == "watch":
            proxy.may_watch.wait()
        headers = {"authorization": self.headers["authorization"]}
        with suppress(OSError), proxy.cluster.request("GET", self.path, None, headers, stream=True) as response:
            self.send_response(response.status_code)
            self.end_headers()
            for line in filter(None, response.iter_lines(chunk_size=None)):
                if (answer := json.loads(line)).get("type") == "ERROR":
                    proxy.errors.append(answer["object"]["code"])
                if proxy.cuts == kind:
                    self.wfile.write(line[: len(line) // 2])
                    return
                if kind == "list" or not proxy.is_silent:
                    self.wfile.write(line + b"\n")
            if kind == "watch" and proxy.is_silent:
                self.rfile.read()  # until the gateway hangs up

    def log_message(self, *arguments):
        pass


@contextmanager
def running_proxy(cluster):
    with Proxy(cluster) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.may_watch.set()
            proxy.shutdown()
