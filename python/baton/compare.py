"""`python -m baton.compare URL URL`: how far two servers' logprobs drift apart on the same prompts.

It uses `/generate`, which Baton, SGLang and their routers share, and which names tokens by id.
The status is 0 if the servers agree, 1 if they differ, and 2 if they could not be compared.
"""

import asyncio
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from baton.bench_serving.server import checked_url, open_session, refusal
from baton.utils.errors import StartupError
from baton.utils.flags import Parser, check_fields, flag
from baton.utils.process import command

_TOP_LOGPROBS = 5
_SHOWN_CHARACTERS = 32
_LEDGER = "".join(f"Crate {n} holds {n * 37 % 101} lamps.\n" for n in range(1, 61))  # spans many pages
PROMPTS = (
    "The three largest cities of Japan are",
    "Question: Why does ice float on water?\nAnswer:",
    'def median(values):\n    """The middle value of a list."""\n',
    "SELECT name, count(*) FROM orders",
    "If a train covers 180 km in two and a half hours, its average speed is",
    "The lighthouse keeper had not spoken to anyone for a year, until one night",
    "Pour faire du pain, il faut",
    "长江是中国最长的河流",
    '{"title": "A history of maps", "chapters": [',
    "Dear Ms. Okafor,\n\nThank you for your letter about the delayed shipment.",
    "2, 3, 5, 7, 11, 13,",
    f"{_LEDGER}Question: How many lamps does crate 17 hold?\nAnswer:",
)


@dataclass(frozen=True)
class CompareOptions:
    """The comparison's settings. Each field is a flag."""

    prompts: str | None = flag(None, "Requests")
    """a file of prompts, one JSON string on each line; a dozen are built in"""
    max_new_tokens: int = flag(64, "Requests", minimum=1)
    """maximum tokens in each greedy reply"""
    max_concurrency: int = flag(4, "Requests", minimum=1)
    """maximum requests in progress on each server"""
    request_timeout: float = flag(600.0, "Requests", minimum=1e-3)
    """seconds to wait for each reply"""
    api_key: str | None = flag(None, "Requests", secret=True)
    """the API key of both servers"""
    second_api_key: str | None = flag(None, "Requests", secret=True)
    """the second server's API key, if it differs"""
    threshold: float = flag(0.25, "Verdict", minimum=0)
    """largest logprob difference allowed for one token, and largest margin that counts as a near-tie"""
    mean_threshold: float = flag(0.05, "Verdict", minimum=0)
    """largest logprob difference allowed on average over all tokens"""
    json: str | None = flag(None, "Verdict")
    """a file to write the results to, as JSON"""

    def __post_init__(self) -> None:
        check_fields(self)


class _SampledToken(Struct, array_like=True):
    """An entry of `output_token_logprobs`."""

    logprob: float
    token: int


class _TopLogprob(Struct, array_like=True):
    """An entry of `output_top_logprobs`."""

    logprob: float | None  # JSON has no minus infinity
    token: int


class Completion(Struct):
    """The fields of a reply's `meta_info` that are compared."""

    prompt_tokens: int
    output_token_logprobs: list[_SampledToken]
    output_top_logprobs: list[list[_TopLogprob] | None] | None = None
    finish_reason: Any = None

    def token(self, position: int) -> int | None:
        return self.output_token_logprobs[position].token if position < len(self.output_token_logprobs) else None

    def lead(self, position: int, rival: int | None) -> float | None:
        """Returns the logprob margin of the sampled token over `rival`, if that is among the top logprobs."""
        tops = (self.output_top_logprobs or [])[position : position + 1]
        found = [other.logprob for top in tops for other in top or () if other.token == rival]
        if not found or found[0] is None:
            return None
        return abs(self.output_token_logprobs[position].logprob - found[0])


class _Body(Struct):
    """A reply of `/generate`."""

    meta_info: Completion


@dataclass(frozen=True)
class Divergence:
    """The first position at which two replies have different tokens."""

    position: int
    tokens: tuple[int | None, int | None]  # None for a reply that had ended
    margin: float | None  # between those two, on the server that is surer; None if one did not consider both
    is_near_tie: bool


@dataclass(frozen=True)
class Comparison:
    """How the two servers' replies to one prompt differ."""

    prompt: str
    prompt_tokens: tuple[int, int]
    drifts: list[float]  # of each token of the common prefix
    divergence: Divergence | None

    def fault(self, threshold: float) -> str | None:
        if self.prompt_tokens[0] != self.prompt_tokens[1]:
            return "the prompt is {} tokens on one and {} on the other".format(*self.prompt_tokens)
        if self.divergence is not None and not self.divergence.is_near_tie:
            return "the divergence is no near-tie"
        return "a token drifts too far" if max(self.drifts, default=0) > threshold else None


def compare(prompt: str, first: Completion, second: Completion, threshold: float) -> Comparison:
    """Compares two replies up to their first divergence, after which their contexts differ."""
    drifts = []
    for one, other in zip(first.output_token_logprobs, second.output_token_logprobs, strict=False):
        if one.token != other.token:
            break
        drifts.append(abs(one.logprob - other.logprob))
    position, divergence = len(drifts), None
    if (tokens := (first.token(position), second.token(position))) != (None, None):
        leads = first.lead(position, tokens[1]), second.lead(position, tokens[0])
        margin = None if leads[0] is None or leads[1] is None else max(leads[0], leads[1])
        divergence = Divergence(position, tokens, margin, margin is not None and margin <= threshold)
    return Comparison(prompt, (first.prompt_tokens, second.prompt_tokens), drifts, divergence)


async def _ask(session: aiohttp.ClientSession, url: str, prompt: str, options: CompareOptions) -> Completion:
    # A server may take a penalty from the model's generation_config.json.
    sampling = {"temperature": 0, "repetition_penalty": 1.0, "max_new_tokens": options.max_new_tokens}
    body = {"text": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": _TOP_LOGPROBS}
    timeout = aiohttp.ClientTimeout(total=options.request_timeout)
    try:
        async with session.post(f"{url}/generate", json=body, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise StartupError(f"{url}/generate answered with {await refusal(response)}")
            # The content type is not checked: sglang-router calls a reply with logprobs application/octet-stream.
            reply = msgspec.json.decode(await response.read(), type=_Body).meta_info
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"{url} gave no reply: {str(error) or 'it timed out'}") from None
    except msgspec.DecodeError as error:
        raise StartupError(f"{url} gave no usable logprobs: {error}") from None
    was_aborted = isinstance(reply.finish_reason, dict) and reply.finish_reason.get("type") == "abort"
    if was_aborted or not reply.output_token_logprobs:
        raise StartupError(f"{url} gave no whole reply with logprobs; its finish_reason is {reply.finish_reason}.")
    return reply


async def _ask_all(url: str, api_key: str | None, prompts: Sequence[str], options: CompareOptions) -> list[Completion]:
    slots = asyncio.Semaphore(options.max_concurrency)

    async def ask(prompt: str) -> Completion:
        async with slots:
            return await _ask(session, url, prompt, options)

    async with open_session(api_key) as session:
        return await asyncio.gather(*map(ask, prompts))


async def _compare_servers(urls: Sequence[str], prompts: Sequence[str], options: CompareOptions) -> list[Comparison]:
    firsts, seconds = await asyncio.gather(
        _ask_all(urls[0], options.api_key, prompts, options),
        _ask_all(urls[1], options.second_api_key or options.api_key, prompts, options),
    )
    replies = zip(prompts, firsts, seconds, strict=True)
    return [compare(prompt, first, second, options.threshold) for prompt, first, second in replies]


def _read_prompts(path: str) -> list[str]:
    try:
        prompts = msgspec.json.Decoder(str).decode_lines(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read a JSON string from each line of {path}: {error}") from None
    if not prompts:
        raise StartupError(f"There is no prompt in {path}.")
    return prompts


def _drift_figures(drifts: Sequence[float]) -> dict[str, Any]:
    mean = statistics.fmean(drifts) if drifts else 0.0
    return {"compared_tokens": len(drifts), "mean_drift": mean, "max_drift": max(drifts, default=0.0)}


def summarize(comparisons: Sequence[Comparison], options: CompareOptions) -> dict[str, Any]:
    rows = [asdict(one) | _drift_figures(one.drifts) | {"fault": one.fault(options.threshold)} for one in comparisons]
    overall = _drift_figures([drift for one in comparisons for drift in one.drifts])
    divergences = [one.divergence for one in comparisons if one.divergence]
    return {
        "agree": overall["mean_drift"] <= options.mean_threshold and not any(row["fault"] for row in rows),
        "threshold": options.threshold,
        "mean_threshold": options.mean_threshold,
        **overall,
        "divergences": len(divergences),
        "near_ties": sum(divergence.is_near_tie for divergence in divergences),
        "prompts": rows,
    }


def as_text(results: dict[str, Any]) -> str:
    lines = [f"{'prompt':<{_SHOWN_CHARACTERS}}  common  mean drift  max drift"]
    for row in results["prompts"]:
        shown = json.dumps(row["prompt"], ensure_ascii=False)[1:-1][:_SHOWN_CHARACTERS]
        notes = "; ".join(filter(None, [row["divergence"] and _describe(**row["divergence"]), row["fault"]]))
        figures = f"{row['compared_tokens']:>6}  {row['mean_drift']:>10.2e}  {row['max_drift']:>9.2e}"
        lines.append(f"{shown:<{_SHOWN_CHARACTERS}}  {figures}  {notes}".rstrip())
    verdict = (
        "Over {compared_tokens} tokens, the drift is {mean_drift:.2e} on average (limit {mean_threshold:g}) and "
        "{max_drift:.2e} at most (limit {threshold:g}).\nDivergences: {divergences}, of which near-ties: {near_ties}."
    )
    lines += ["", verdict.format(**results), f"The servers {'agree' if results['agree'] else 'differ'}."]
    return "\n".join(lines)


def _describe(position: int, tokens: Sequence[int | None], margin: float | None, is_near_tie: bool) -> str:
    choice = " or ".join("the end" if token is None else f"id {token}" for token in tokens)
    apart = "" if margin is None else f", {margin:.2g} apart"
    return f"{'near-tie' if is_near_tie else 'diverges'} at token {position}: {choice}{apart}"


def _write(path: Path, results: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(results, indent=1) + "\n")
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m baton.compare", __doc__)
    parser.add_argument("urls", nargs=2, metavar="URL", help="the URL of a worker, a gateway or a router")
    parser.add_fields(CompareOptions)
    values = parser.read(argv)
    urls = [checked_url(url) for url in values.pop("urls")]
    options = CompareOptions(**values)
    prompts = _read_prompts(options.prompts) if options.prompts else PROMPTS
    results = {"urls": urls, **summarize(asyncio.run(_compare_servers(urls, prompts, options)), options)}
    print(as_text(results))
    if options.json:
        _write(Path(options.json), results)
    return 0 if results["agree"] else 1


if __name__ == "__main__":
    sys.exit(main())
