"""The load generator, which runs many conversations concurrently."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.bench_serving.client import FailureKind, RequestOutcome, StreamingClient, now_s
from baton.bench_serving.workloads import Conversation


@dataclass(frozen=True)
class Run:
    """The outcomes of one benchmark run, by conversation."""

    began_s: float
    duration_s: float
    conversations: list[list[RequestOutcome]]

    @property
    def outcomes(self) -> list[RequestOutcome]:
        return [outcome for conversation in self.conversations for outcome in conversation]


async def run_load(
    client: StreamingClient,
    conversations: Sequence[Conversation],
    arrivals_s: Sequence[float],
    max_concurrency: int | None = None,
    on_outcome: Callable[[RequestOutcome], object] = lambda outcome: None,
) -> Run:
    """Starts each conversation at its arrival time (open loop). The wait for `max_concurrency` is not timed."""
    slots, began_s = asyncio.Semaphore(max_concurrency or len(conversations)), now_s()

    async def hold(conversation: Conversation) -> list[RequestOutcome]:
        async with slots:
            return await _converse(client, conversation, on_outcome)

    tasks = []
    async with asyncio.TaskGroup() as group:
        for conversation, arrival_s in zip(conversations, arrivals_s, strict=True):
            await asyncio.sleep(began_s + arrival_s - now_s())
            tasks.append(group.create_task(hold(conversation)))
    return Run(began_s, now_s() - began_s, [task.result() for task in tasks])


async def _converse(
    client: StreamingClient, conversation: Conversation, on_outcome: Callable[[RequestOutcome], object]
) -> list[RequestOutcome]:
    history: list[str] = []
    outcomes: list[RequestOutcome] = []
    for turn in conversation:
        history.append(turn.text)
        if outcomes and outcomes[-1].failure:
            outcome = RequestOutcome(now_s(), failure=FailureKind.NOT_SENT, detail="an earlier turn failed")
        else:
            outcome = await client.ask(history, turn.output_tokens)
        history.append(outcome.text)
        outcomes.append(outcome)
        on_outcome(outcome)
    return outcomes
