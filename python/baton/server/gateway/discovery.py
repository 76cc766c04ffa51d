"""Kubernetes service discovery, which keeps a gateway's registry in step with the pods that its selectors match.

Each round lists the pods, and then watches them for a minute. However a watch ends, the next round starts from a new
list, so a missed event or an expired resource version needs no repair. A round that fails changes nothing.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import aiohttp
import msgspec

from baton.server.gateway.label_selectors import PodSelectors
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.utils.errors import RequestError, StartupError
from baton.utils.modes import Mode
from baton.utils.net import http_url

try:
    from kubernetes_asyncio import client, config
except ImportError as error:
    _message = f"--service-discovery needs the `kubernetes` extra: install baton-llm[kubernetes] ({error})."
    raise StartupError(_message) from None

logger = logging.getLogger(__name__)

BOOTSTRAP_PORT_ANNOTATION = "sglang.ai/bootstrap-port"
_NODE_RANK_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"
_WATCH_S = 60
_ANSWER_S = 15
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0


# The client's own models build every field of a pod in Python, and streams run on this event loop.
class _Metadata(msgspec.Struct, rename="camel"):
    """The metadata of a pod or a list."""

    uid: str = ""
    name: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Condition(msgspec.Struct):
    """A condition of a pod."""

    type: str
    status: str


class _PodStatus(msgspec.Struct, rename={"ip": "podIP"}):
    """The status of a pod."""

    phase: str = ""
    ip: str = ""
    conditions: list[_Condition] = []


class _Pod(msgspec.Struct):
    """The parts of a pod that discovery reads."""

    metadata: _Metadata
    status: _PodStatus


class _PodList(msgspec.Struct):
    """The answer to a list."""

    metadata: _Metadata
    items: list[_Pod]


class _Event(msgspec.Struct):
    """One line of a watch."""

    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    """The API server's account of an error."""

    code: int
    message: str


class _Target(NamedTuple):
    """What a pod is listed as. If any of it changes, as when another pod gets the address, it is another worker."""

    uid: str
    name: str
    url: str
    role: Mode
    bootstrap_port: int | None


class Discovery:
    """Adds a pod's worker when the pod turns ready, and removes it when the pod is terminating, gone or relabelled.

    One that only turns unready stays: heartbeats judge its health sooner, and it may be draining. Workers that
    somebody else has listed are left alone, and one that somebody has removed stays out.
    """

    def __init__(self, selectors: PodSelectors, registry: WorkerRegistry) -> None:
        self._tried = asyncio.Event()
        self._refusal: StartupError | None = None
        self._failure = ""
        self._selectors = selectors
        self._registry = registry
        self._pods: dict[str, _Pod] = {}
        self._listed: dict[_Target, RemoteWorker | None] = {}

    @property
    def problem(self) -> str:
        """Why a decode worker has not been found, or nothing."""
        has_decode = any(target.role is Mode.DECODE for target in self._listed)
        return self._failure or ("" if has_decode else f"no decode worker is among the ready pods of {self._selectors}")

    async def first_try(self) -> None:
        """Waits for the first round. Raises if credentials or rights are lacking, but not if the API server is down."""
        await self._tried.wait()
        if self._refusal is not None:
            raise self._refusal

    async def run(self) -> NoReturn:
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                await self._follow()
                pause_s = _FIRST_PAUSE_S
            except Exception as error:  # the client lets through whatever its files, plugins and sockets raise
                failure = str(error).rstrip(".") or "the API server did not answer in time"
                if isinstance(error, StartupError) and not self._tried.is_set():
                    self._refusal = error
                elif failure != self._failure:
                    logger.warning("Discovery has failed, and keeps its workers while it tries again: %s", failure)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if self._failure else _FIRST_PAUSE_S
                self._failure = failure
                self._tried.set()
            await asyncio.sleep(pause_s)

    async def _follow(self) -> None:
        async with await _connect() as api:  # anew, since tokens and certificates expire
            async with self._get_pods(api, _ANSWER_S) as response:
                found = msgspec.json.decode(await response.read(), type=_PodList)
            self._pods = {pod.metadata.uid: pod for pod in found.items if self._target(pod)}
            self._reconcile()
            watch = {"watch": True, "resource_version": found.metadata.resource_version, "timeout_seconds": _WATCH_S}
            async with self._get_pods(api, _WATCH_S + _ANSWER_S, **watch) as response:
                if self._failure:
                    logger.info("Discovery is watching pods again")
                self._failure = ""
                self._tried.set()
                async for line in response.content:
                    self._take(msgspec.json.decode(line, type=_Event))

    @asynccontextmanager
    async def _get_pods(
        self, api: client.ApiClient, limit_s: float, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        core, namespace = client.CoreV1Api(api), self._selectors.namespace
        get: Any = partial(core.list_namespaced_pod, namespace) if namespace else core.list_pod_for_all_namespaces
        options |= {"label_selector": self._selectors.query, "_preload_content": False, "_request_timeout": limit_s}
        async with await get(**options) as response:
            if response.status == HTTPStatus.UNAUTHORIZED:
                raise StartupError("The Kubernetes API server does not accept the gateway's credentials.")
            if response.status == HTTPStatus.FORBIDDEN:
                role = "a Role" if namespace else "--service-discovery-namespace and a Role, or a ClusterRole,"
                reason = msgspec.json.decode(await response.read(), type=_Failure).message
                raise StartupError(f"--service-discovery needs {role} that can list and watch pods: {reason}.")
            if not response.ok:
                raise ConnectionError(f"the API server answers {response.status} {response.reason}")
            yield response

    def _take(self, event: _Event) -> None:
        if event.type == "ERROR":
            failure = msgspec.json.decode(event.object, type=_Failure)
            raise ConnectionError(f"the watch ended with {failure.code}, {failure.message}")
        pod = msgspec.json.decode(event.object, type=_Pod)
        if event.type != "DELETED" and self._target(pod):
            self._pods[pod.metadata.uid] = pod
        elif self._pods.pop(pod.metadata.uid, None) is None:
            return
        self._reconcile()

    def _target(self, pod: _Pod) -> _Target | None:
        meta, status = pod.metadata, pod.status
        role = self._selectors.role_of(meta.labels)
        has_ended = meta.deletion_timestamp or status.phase in ("Succeeded", "Failed")
        if role is None or has_ended or not status.ip or meta.labels.get(_NODE_RANK_LABEL, "0") != "0":
            return None
        text = meta.annotations.get(BOOTSTRAP_PORT_ANNOTATION, "") if role is Mode.PREFILL else ""
        port = int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536 else None
        return _Target(meta.uid, meta.name, http_url(status.ip, self._selectors.port), role, port)

    def _reconcile(self) -> None:
        by_url = {}  # a lost node's pod may still claim an address, so the newest has it
        for pod in sorted(self._pods.values(), key=_seniority):
            if (target := self._target(pod)) and (target in self._listed or _is_ready(pod)):
                by_url[target.url] = target
        for target in self._listed.keys() - by_url.values():
            if (worker := self._listed.pop(target)) and worker.id in self._registry.workers:
                logger.info("Removing the pod %s at %s", target.name, target.url)
                self._registry.remove(worker)
        for target in by_url.values():
            if target not in self._listed:
                self._listed[target] = self._add(target)

    def _add(self, target: _Target) -> RemoteWorker | None:
        try:
            worker = self._registry.add(target.url, target.role, target.bootstrap_port)
        except RequestError as error:
            logger.warning("Leaving the pod %s alone: %s", target.name, error.message)
            return None
        logger.info("Adding the pod %s at %s", target.name, target.url)
        return worker


def _is_ready(pod: _Pod) -> bool:
    return _Condition("Ready", "True") in pod.status.conditions


def _seniority(pod: _Pod) -> tuple[str, bool, str]:
    """Orders pods by age, which is in whole seconds, and so that a list and a watch agree."""
    return pod.metadata.creation_timestamp or "", _is_ready(pod), pod.metadata.uid


async def _connect() -> client.ApiClient:
    """Makes a client from the kubeconfig, or else from the pod's service account."""
    settings, own = client.Configuration(), Path("~/.kube/config").expanduser()
    kubeconfig = os.environ.get("KUBECONFIG") or (str(own) if own.exists() else None)
    try:
        if kubeconfig:
            await config.load_kube_config(kubeconfig, client_configuration=settings, persist_config=False)
        else:
            config.load_incluster_config(settings)
        return client.ApiClient(settings)
    except Exception as error:
        source = f"the kubeconfig {kubeconfig}" if kubeconfig else "a pod's service account, and KUBECONFIG is not set"
        # YAML's errors quote the line, which may hold a token.
        reason = error if isinstance(error, config.ConfigException | OSError) else "it is malformed"
        raise StartupError(f"--service-discovery cannot use {source}: {reason}") from None
