"""Shared parameters: a batch's biases, stop tokens and grammar are sent once, however many prompts it has."""

from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from baton.core.messages import Prefill, SamplingParams, Submit

_BULK = "logit_bias", "stop_token_ids", "chosen_logprobs", "grammar"
_NO_BULK = SamplingParams()
_FEW_ITEMS = 32  # these cost less to repeat than to share

BulkKey = tuple[int, ...]


class SharedParams(Struct, frozen=True, tag=True):
    """Comes before the first request that names its key, and without parameters after the last has ended."""

    key: int
    params: SamplingParams | None = None


def bulk_key(params: SamplingParams) -> BulkKey:
    """Equal for parameters that have the very same lists and grammar, for as long as those live."""
    return id(params.logit_bias), id(params.stop_token_ids), id(params.chosen_logprobs), id(params.grammar)


def is_bulky(params: SamplingParams) -> bool:
    items = params.biased_tokens + len(params.stop_token_ids) + len(params.chosen_logprobs)
    return params.grammar is not None or items > _FEW_ITEMS


def with_bulk(params: SamplingParams, source: SamplingParams = _NO_BULK) -> SamplingParams:
    return replace(params, **{name: getattr(source, name) for name in _BULK})


@dataclass
class _Sent:
    """Parameters that the other end holds, and the number of requests that use them."""

    key: int
    params: SamplingParams
    users: int = 0


class SharedParamsSender:
    """The sending end, for one connection that delivers in order."""

    def __init__(self) -> None:
        self._sent: dict[BulkKey, _Sent] = {}
        self._used_by: dict[int, _Sent] = {}

    def pack(self, request: Submit | Prefill) -> list[SharedParams | Submit | Prefill]:
        if isinstance(request, Prefill) or not is_bulky(params := request.params):
            return [request]
        sent = self._used_by[request.id] = self._sent.setdefault(bulk_key(params), _Sent(request.id, params))
        sent.users += 1
        slim = replace(request, params=with_bulk(params), shared=sent.key)
        return [SharedParams(sent.key, params), slim] if sent.users == 1 else [slim]

    def release(self, id: int) -> list[SharedParams]:
        """Once a request has ended."""
        if (sent := self._used_by.pop(id, None)) is None:
            return []
        sent.users -= 1
        if sent.users:
            return []
        del self._sent[bulk_key(sent.params)]
        return [SharedParams(sent.key)]


def unpacked(submit: Submit, shared: SamplingParams) -> Submit:
    return replace(submit, params=with_bulk(submit.params, shared), shared=None)
