"""The step loop: feeds events to the core, sends its plans to the ranks, and reports.

One serves every role and topology.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from baton.config.server_args import ServerArgs
from baton.core.data_parallel import DataParallelController, Step
from baton.core.handoff.events import Effect, HandoffFailure, PeerEvent
from baton.core.kv_cache.tier_calls import Fault, SourceReport, TierCall, TierDone, TierResult
from baton.core.lockstep import Agreement, Proposal, Wake
from baton.core.messages import Abort, FinishReason, Output, Prefill, SamplingParams, Source, Submit, Suspend
from baton.core.scheduler import NON_FINITE
from baton.core.shared_params import SharedParams, unpacked
from baton.engine.messages import Drain, Observations, SchedulerStatus
from baton.engine.rank_group import RankHandle, RankHeartbeat
from baton.engine.rank_messages import CompileGrammar, DiscardGrammar, StepOutput
from baton.engine.scheduler_messages import Report
from baton.utils.rpc import encode
from baton.utils.tasks import rest_after

logger = logging.getLogger(__name__)

_COMMANDS_IN_A_TURN_S = 0.005
_FAULT_LOG_INTERVAL_S = 60
_LATE_REPORT_S = 0.1  # what changes during a step is reported with its end, or after this long


@dataclass(frozen=True)
class _Finished:
    """The event that every rank has finished a step."""

    answers: dict[int, list[asyncio.Future[StepOutput]]]  # by DP rank


_Event = Submit | Prefill | Abort | Suspend | Drain | PeerEvent | TierDone | _Finished


def heartbeat_s(args: ServerArgs) -> float:
    """How often the watchdog must hear from a busy engine."""
    return min(1.0, args.watchdog_timeout / 4)


class StepLoop:
    """Runs a turn of the core whenever events have come. Ranks do the work, so peers are answered during a step."""

    def __init__(
        self,
        args: ServerArgs,
        core: DataParallelController,
        ranks: Mapping[int, Sequence[RankHandle]],
        heartbeat: RankHeartbeat,
        to_broker: Callable[[Report | Proposal], None],
        to_manager: Callable[[Sequence[Effect]], None],
    ) -> None:
        """`ranks` has those of each of the core's DP ranks."""
        self._launched_steps = 0
        self._core = core
        self._ranks = ranks
        self._control = [rank.control for members in ranks.values() for rank in members]
        # By key, shared parameters and the compilation of their grammar.
        self._shared: dict[int, tuple[SamplingParams, asyncio.Future[Any] | None]] = {}
        self._heartbeat = heartbeat
        self._compiling: dict[int, Submit] = {}
        self._to_broker, self._to_manager = to_broker, to_manager
        self._front_ends = args.tokenizer_worker_num
        self._heartbeat_s = heartbeat_s(args)
        self._loop = asyncio.get_running_loop()
        self._events: list[_Event] = []
        self._commands: deque[Submit | Prefill | Abort | Suspend | Drain] = deque()
        self._has_turn = self._progressed = False
        self._has_turned = False  # since its latest proposal
        self._rests_until_s = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._late_report: asyncio.TimerHandle | None = None
        self._observed = Observations()
        self._graph_steps = dict.fromkeys(ranks, 0)  # only ranks know
        self._holds: set[str] = set()
        self._held: dict[int, Submit] = {}
        self._quiet_until_s: dict[tuple[Source, Fault | None], float] = {}
        self._checks: dict[asyncio.Future[bool], tuple[Callable[[], bool], bool]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._core.is_busy or self._core.is_stepping or self._commands or self._compiling or self._held)

    def take(self, command: Submit | Prefill | Abort | Suspend | SharedParams | Drain) -> None:
        """Accepts a command. A request waits here until the ranks have compiled its grammar, so that no step has to."""
        match command:
            case SharedParams():
                self._share(command)
            case Submit(shared=int(key)):
                params, compiled = self._shared[key]
                self._compiling[command.id] = unpacked(command, params)
                if compiled is None or compiled.done():
                    self._admit(self._compiling.pop(command.id))
                else:
                    compiled.add_done_callback(lambda _: self._admit(self._compiling.pop(command.id, None)))
                    self.post(None)
            case Submit():
                self._admit(command)
            case Abort():
                self.post(self._compiling.pop(command.id, None) or self._held.pop(command.id, None))
                self.post(command)
            case _:
                self.post(command)

    def _share(self, shared: SharedParams) -> None:
        if shared.params is None:
            if self._shared.pop(shared.key)[1] is not None:
                for rank in self._control:
                    rank.tell(DiscardGrammar(shared.key))
            return
        compiled = None
        if (grammar := shared.params.grammar) is not None:
            compiled = asyncio.gather(
                *(rank.call(CompileGrammar(shared.key, grammar.source), bool) for rank in self._control)
            )
        self._shared[shared.key] = shared.params, compiled

    def _admit(self, submit: Submit | None) -> None:
        if submit is not None and self._holds:
            self._held[submit.id], submit = submit, None
        self.post(submit)

    def hold_arrivals(self, reason: str, holds: bool) -> None:
        """Keeps new requests outside the core for as long as any reason holds."""
        self._holds = self._holds | {reason} if holds else self._holds - {reason}
        for id in list(self._held):
            self._admit(self._held.pop(id))

    def agree(self, message: Wake | Agreement) -> None:
        """Launches an agreed step at once, so that a later command finds every rank between the same two steps."""
        if isinstance(message, Wake):
            self._core.wake(message)
        elif step := self._core.agree(message):
            self._launch(step)
            if not (self._core.has_room or self._has_turned):  # it could neither plan nor admit any more
                return
        self.post(None)

    def check(self, condition: Callable[[], bool], waits: bool) -> asyncio.Future[bool]:
        """Tests a condition after the next turn that leaves no command unhandled, and if it `waits` until it holds."""
        self._checks[answer := self._loop.create_future()] = condition, waits
        self.post(None)
        return answer

    def post(self, event: _Event | None) -> None:
        """Queues an event for the next turn. None only asks for a turn."""
        if not self._has_turn:
            self._has_turn = True
            self._loop.call_soon(self._turn)
        if isinstance(event, Submit | Prefill | Abort | Suspend | Drain):
            self._commands.append(event)
        elif event is not None:
            self._events.append(event)

    def _turn(self) -> None:
        if (now_s := time.monotonic()) < self._rests_until_s:
            self._loop.call_later(self._rests_until_s - now_s, self._turn)
            return
        self._progressed |= not self._core.is_stepping and not self._heartbeat.is_lost
        self._core.tick(now_s)
        for event in self._take_events():
            match event:
                case _Finished():
                    self._process_result(event)
                case Drain():
                    self._core.drain()
                case _:
                    self._core.handle(event)
        for step in iter(self._core.plan, None):
            self._launch(step)
        self._empty_outbox()
        outputs, answers = self._core.take_outputs(), self._answers()
        if outputs or answers or self._progressed:
            self._report(outputs)
        elif self._late_report is None:
            self._late_report = self._loop.call_later(_LATE_REPORT_S, self._report, [])
        self._has_turned = not (proposals := self._core.take_proposals())
        for proposal in proposals:  # after the outputs, which its agreement has the broker pass on
            self._to_broker(proposal)
        for answer, holds in answers:
            answer.set_result(holds)
        self._set_alarm()
        self._rests_until_s = time.monotonic() + rest_after(time.monotonic() - now_s)

    def _answers(self) -> list[tuple[asyncio.Future[bool], bool]]:
        answers = []
        for answer, (condition, waits) in [] if self._commands else list(self._checks.items()):
            if (holds := condition()) or not waits:
                del self._checks[answer]
                answers += [] if answer.cancelled() else [(answer, holds)]
        return answers

    def _take_events(self) -> Iterator[_Event]:
        """The events of this turn. A flood of commands is spread over turns, so that steps and peers do not wait."""
        events, self._events, self._has_turn = self._events, [], False
        yield from events
        until_s, command = time.monotonic() + _COMMANDS_IN_A_TURN_S, None
        # An abort may have released its request from the wait for a grammar, so no step may come between the two.
        while self._commands and (not command or time.monotonic() < until_s or _aborts(self._commands[0], command)):
            yield (command := self._commands.popleft())
        if self._commands:
            self.post(None)

    def _launch(self, step: Step) -> None:
        answers = {}
        for dp_rank, plan in step.items():
            encoded = Raw(encode(replace(plan, pins=())))
            answers[dp_rank] = [rank.steps.call(encoded, StepOutput) for rank in self._ranks[dp_rank]]
        self._launched_steps += 1
        everyone = asyncio.gather(*(answer for members in answers.values() for answer in members))
        everyone.add_done_callback(lambda _: self.post(_Finished(answers)))

    def _call_tier(self, call: TierCall) -> None:
        encoded = Raw(encode(call.command))
        everyone = asyncio.gather(*(rank.control.call(encoded, TierResult) for rank in self._ranks[call.dp_rank]))
        everyone.add_done_callback(lambda _: self.post(TierDone(call.dp_rank, call.id, _of_all(everyone.result()))))

    def _process_result(self, finished: _Finished) -> None:
        self._progressed = True
        results = {}
        for dp_rank, answers in finished.answers.items():
            for stepped in (answer.result() for answer in answers):
                if stepped.result is not None:
                    results[dp_rank] = stepped.result
                    self._graph_steps[dp_rank] = stepped.graph_steps
                if stepped.report is not None:
                    self._observed.ranks.append(stepped.report)
        self._core.process_result(results)

    def _set_alarm(self) -> None:
        """Asks for a turn at the core's next deadline, and soon enough for the watchdog to hear from the engine."""
        if self._alarm is not None:
            self._alarm.cancel()
        if (deadline_s := self._core.deadline_s) is not None or self.is_busy or self._heartbeat.is_lost:
            patience_s = self._heartbeat_s if deadline_s is None else deadline_s - time.monotonic()
            self._alarm = self._loop.call_later(min(self._heartbeat_s, patience_s), self.post, None)

    def _empty_outbox(self) -> None:
        outbox, observed = self._core.take_outbox(), self._observed
        self._to_manager(outbox.effects)
        for call in outbox.tier_calls:
            self._call_tier(call)
        _log_failures(outbox.failures)
        self._log_faults(outbox.prefetches)
        observed.transfers.extend(outbox.transfers)
        observed.failures.extend(outbox.failures)
        observed.quarantines_s.extend(outbox.quarantines_s)
        observed.prefetches.extend(outbox.prefetches)

    def _report(self, outputs: list[Output]) -> None:
        if self._late_report is not None:
            self._late_report.cancel()
        core, ended = self._core, [output for output in outputs if output.finish is not None]
        if failed := {o.id for o in ended if o.finish and o.finish.reason is FinishReason.NON_FINITE}:
            logger.error("%s Requests that have ended so: %d", NON_FINITE, len(failed))
        counters = [replace(rank.counters(), graph_steps=self._graph_steps[rank.dp_rank]) for rank in core.ranks]
        status = SchedulerStatus(core.ranks[0].dp_rank, core.loads(), counters, core.take_cache_events())
        self._observed.public_events.update(core.take_public_events())
        report = Report(
            {number: Raw(encode(own)) for number, own in _by_front_end(outputs, self._front_ends).items()},
            Raw(encode(status)),
            Raw(encode(self._observed)),
            [output.id for output in ended],
            *core.take_totals(),
            self._launched_steps,
            core.is_stepping,
            self._progressed,
            not self._heartbeat.is_lost,
        )
        self._observed, self._progressed, self._late_report = Observations(), False, None
        self._to_broker(report)

    def _log_faults(self, reports: Sequence[SourceReport]) -> None:
        """Logs each kind of fault now and then, since a full store fails every write."""
        for report in (report for report in reports if report.fault is not None):
            if self._quiet_until_s.get(kind := (report.source, report.fault), 0.0) <= time.monotonic():
                self._quiet_until_s[kind] = time.monotonic() + _FAULT_LOG_INTERVAL_S
                logger.warning("A prefix source has failed (%s, %s), which costs only hits: %r", *kind, report.detail)


def _by_front_end(outputs: list[Output], front_ends: int) -> dict[int, list[Output]]:
    """Each front end numbers its requests in steps of `front_ends`, from its own number on."""
    if front_ends == 1:
        return {0: outputs} if outputs else {}
    shares = defaultdict(list)
    for output in outputs:
        shares[output.id % front_ends].append(output)
    return shares


def _of_all(results: Sequence[TierResult]) -> TierResult:
    """An entry has succeeded if it has on every rank."""
    failed = next((result for result in results if result.fault is not None), results[0])
    return replace(failed, succeeded=bytes(map(all, zip(*(result.succeeded for result in results), strict=False))))


def _aborts(command: _Event, request: _Event) -> bool:
    return isinstance(command, Abort) and isinstance(request, Submit) and command.id == request.id


def _log_failures(failures: Sequence[HandoffFailure]) -> None:
    """Logs failed hand-offs. A lost peer may fail thousands at once, which get one line."""
    for (cause, detail, fell_back), alike in groupby(failures, attrgetter("cause", "detail", "fell_back")):
        first, *others = alike
        more = f", and {len(others)} more" if others else ""
        outcome = "; computing the prompt here" if fell_back else ""
        logger.warning("A hand-off failed (%s, room %s%s): %r%s", cause, first.room, more, detail, outcome)
