"""The label selectors with which a gateway finds its workers among a cluster's pods."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.utils.errors import StartupError
from baton.utils.modes import Mode

Labels = Mapping[str, str]

_NAME = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_LABEL = re.compile(rf"((?:(?=[^/]{{1,253}}/){_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_NAME})=({_NAME}|)", re.ASCII)


def read_selector(flag: str, words: Sequence[str]) -> Labels:
    """Reads KEY=VALUE pairs. A word may hold several, between spaces as for sglang-router or commas as for kubectl."""
    labels: dict[str, str] = {}
    for pair in " ".join(words).replace(",", " ").split() or [""]:
        if not (match := _LABEL.fullmatch(pair)):
            raise StartupError(f"{flag} takes Kubernetes labels as KEY=VALUE, such as app=baton, not {pair!r}.")
        if labels.setdefault(match[1], match[2]) != match[2]:
            raise StartupError(f"{flag} gives {match[1]} two values, so no pod can match it.")
    return labels


@dataclass(frozen=True)
class PodSelectors:
    """Which pods are workers. A pod has the role of the first selector whose labels it has."""

    roles: tuple[tuple[Mode, Labels], ...]
    port: int
    namespace: str | None = None  # or all

    def __post_init__(self) -> None:
        if self.namespace is not None and not re.fullmatch(_DNS_LABEL, self.namespace):
            raise StartupError(f"--service-discovery-namespace takes a namespace's name, not {self.namespace!r}.")
        if any(self.role_of(labels) is not role for role, labels in self.roles):
            raise StartupError("--prefill-selector would take every decode worker too; give it a label that they lack.")

    def __str__(self) -> str:
        wanted = " or ".join(",".join(map("=".join, labels.items())) for _, labels in self.roles)
        return f"{wanted} in " + (f"the namespace {self.namespace}" if self.namespace else "any namespace")

    def role_of(self, labels: Labels) -> Mode | None:
        return next((role for role, wanted in self.roles if wanted.items() <= labels.items()), None)

    @property
    def query(self) -> str:
        """One selector that covers all, so that a single watch sees a pod go from one role to another."""
        each = [labels for _, labels in self.roles]
        shared = [key for key in each[0] if all(key in labels for labels in each)]
        return ",".join(f"{key} in ({','.join(sorted({labels[key] for labels in each}))})" for key in shared)
