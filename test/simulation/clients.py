"""Plays the router and its clients, and holds every output against the oracle."""

from dataclasses import dataclass

from msgspec.structs import replace

from baton.core.messages import (
    MAX_HOLDERS,
    Abort,
    Bootstrap,
    FinishReason,
    Holder,
    Prefill,
    SamplingParams,
    Submit,
    Suspend,
)
from baton.core.tokens import packed
from simulation import coverage
from simulation.model import expected_replies
from simulation.node import FLUSH, Node
from simulation.scenario import SHARED_ROOMS
from simulation.workload import Workload


@dataclass
class _Stream:
    node: Node
    submit: Submit
    sample: int
    # What the oracle says.
    scores: bytes
    reply: list
    reason: FinishReason
    received: int = 0
    aborted_with: tuple = ()
    is_moving: bool = False
    next_attempt: tuple = ()  # once it has been asked to suspend: its target, its room, and the target's DP rank

    @property
    def tokens(self):
        return [*self.submit.prompt, *self.so_far]

    @property
    def so_far(self):
        return self.submit.replies.get(self.sample, []) + [token for token, _ in self.reply[: self.received]]


def _rest(streams):
    """Of samples of one request that have all begun, or of which none has."""
    submit, replies = streams[0].submit, {stream.sample: stream.so_far for stream in streams}
    params = replace(submit.params, score_from=None) if streams[0].so_far else submit.params
    return replace(submit, params=params, n=len(replies), replies=replies)


class Clients:
    def __init__(self, world):
        self.unsent = 0  # requests, optimistic prefills and aborts that are on their way
        self.streams = {}  # by (id, sample)
        self.optimistics = {}  # their workers, by id
        self.precopies = {}  # by id, their workers and the keys of their streams
        self._world = world
        self._rng = world.rng
        self._workload = Workload(world.rng, world.scenario)

    @property
    def is_done(self):
        return not (self.unsent or self.streams or self.optimistics or self.precopies)

    def start(self):
        """Returns when the last request arrives."""
        time = 0.0
        for _ in range(self._world.scenario.requests):
            time += self._rng.expovariate(1 / self._world.scenario.arrival_gap)
            self._later(time, self._arrive)
        return time

    def receive(self, output, failures):
        if self.optimistics.pop(output.id, None) is not None:
            assert output.finish is not None and not output.tokens, "an optimistic prefill must end with no token"
            self._world.seen[f"optimistic prefill ended: {output.finish.reason}"] += 1
            return
        if output.id in self.precopies:
            assert output.finish.reason is FinishReason.MOVED and not output.tokens, "a pre-copy must compute nothing"
            self._suspend(*self.precopies.pop(output.id), output.finish.dp_rank)
            return
        stream = self.streams.get((output.id, output.sample))
        assert stream is not None, f"an output came after its request had ended: {output}"
        expected = stream.reply[stream.received : stream.received + len(output.tokens)]
        right = tuple(token for token, _ in expected), b"".join(logprob for _, logprob in expected)
        assert (output.tokens, output.logprobs) == right, "the output differs from the oracle"
        is_first = not stream.received and (output.tokens or output.finish.reason is FinishReason.LENGTH)
        assert (output.report is not None) == bool(is_first), "a misplaced report"
        if is_first:
            self._check_report(stream, output.report)
        stream.received += len(output.tokens)
        if output.finish is None:
            self._maybe_migrate(stream)
        elif output.finish.reason is FinishReason.MOVED:
            self._take_over(self.streams.pop((output.id, output.sample)), output.finish)
        else:
            self._check_finish(self.streams.pop((output.id, output.sample)), output.finish, failures)

    def _maybe_migrate(self, stream):
        """Like the gateway, copies a stream's pages while it runs. A worker that leaves its role sheds them all."""
        world, source = self._world, stream.node
        is_due = source.has_left_decode or self._rng.random() < world.scenario.migration_rate
        if stream.is_moving or not is_due or source not in world.nodes:
            return
        target, stream.is_moving = self._rng.choice(world.in_role(prefill=False)), True
        if self._can_take(target, source):
            holder = Holder("worker", world.nodes.index(source), len(stream.tokens))
            params, salt = SamplingParams(max_new_tokens=0), stream.submit.cache_salt
            precopy = Submit(
                next(world.numbers), packed(stream.tokens), params, 1, salt, holders=(holder,), only_prefetches=True
            )
            self.precopies[precopy.id] = target, (stream.submit.id, stream.sample)
            target.post(precopy)

    def _can_take(self, target, source):
        is_alike = (
            target.weights == source.weights and target.config.context_length >= self._world.scenario.context_length
        )
        return target.is_alive and target is not source and is_alike

    def _suspend(self, target, key, dp_rank):
        if (stream := self.streams.get(key)) is not None:
            stream.next_attempt = target, SHARED_ROOMS + next(self._world.numbers), dp_rank
            stream.node.post(Suspend(*key, stream.next_attempt[1]))

    def _take_over(self, stream, finish):
        world, (target, room, dp_rank) = self._world, stream.next_attempt
        assert stream.received < len(stream.reply), "a sample that has ended was moved"
        world.seen[f"migration: {'held' if finish.is_held else 'not held'}"] += 1
        if not (finish.is_held and self._can_take(target, stream.node)):
            self._later(1, self._route, _rest([stream]))
            return
        source = Bootstrap("worker", world.nodes.index(stream.node), room, is_direct=True, is_migration=True)
        submit = replace(_rest([stream]), id=next(world.numbers), source=source, dp_rank=dp_rank, holders=())
        self._later(self._rng.choice([0, 0, 3]), self._submit, target, submit)

    def lose(self, node):
        """Like the gateway, resumes a dead worker's streams elsewhere."""
        self.optimistics = {id: owner for id, owner in self.optimistics.items() if owner is not node}
        self.precopies = {id: own for id, own in self.precopies.items() if own[0] is not node}
        groups = {}
        for key in [key for key, stream in self.streams.items() if stream.node is node]:
            stream = self.streams.pop(key)
            groups.setdefault((key[0], bool(stream.so_far)), []).append(stream)
        for rest in map(_rest, groups.values()):
            self._later(1, self._route, rest)
            self._world.seen["resumed mid-reply" if rest.has_begun else "resumed from the start"] += 1
            self._world.seen["resumed together"] += rest.has_begun and rest.n > 1

    def follow_weights(self, node):
        """What is left of its streams now comes from its new weights."""
        for (_, sample), stream in self.streams.items():
            if stream.node is node:
                stream.scores, replies = expected_replies(self._world.scenario, _rest([stream]), node.weights)
                stream.reply[stream.received :], stream.reason = replies[sample]
                self._world.seen["weights changed mid-reply"] += stream.received > 0

    def _check_report(self, stream, report):
        assert report.logprobs == stream.scores, "the output differs from the oracle in the prompt's logprobs"
        assert all(period.start_s <= period.end_s + 1e-9 for period in report.timeline), "time runs backwards"
        assert report.cached_tokens < len(stream.tokens), "more tokens were cached than there are"
        if stream.submit.source and stream.submit.source.is_migration and report.transfer:
            self._world.seen[f"migrated: {coverage.kind_of(self._world.scenario.groups)}"] += 1
            self._world.seen["migrated: blocks"] += self._world.scenario.block_tokens > 1
        coverage.note_hits(self._world.seen, self._world.scenario.groups, report.hits)
        self._world.seen["prompt scored"] += bool(report.logprobs)

    def _check_finish(self, stream, finish, failures):
        self._world.seen[f"sample ended: {finish.reason}"] += 1
        if finish.reason is FinishReason.ERROR:
            rooms = [failure.room for failure in failures if not failure.fell_back]
            assert not stream.received and stream.submit.source.room in rooms, f"an error with no cause: {finish}"
        elif finish.reason is FinishReason.NON_FINITE:
            assert self._world.seen["fault: step non-finite"], f"an error with no cause: {finish}"
        elif finish.reason not in stream.aborted_with or finish.matched is not None:
            assert (stream.received, finish.reason) == (len(stream.reply), stream.reason), "a sample ended wrongly"
            assert finish.matched == (stream.tokens[-1] if finish.reason is FinishReason.STOP else None)
            self._workload.remember(stream.tokens)

    def _arrive(self):
        world, submit = self._world, self._workload.draw()
        world.seen["requests"] += 1
        if self._rng.random() < 0.03:
            self._rng.choice(world.nodes).post(FLUSH)
        self._route(submit)

    def _route(self, submit):
        world, rng = self._world, self._rng
        is_local = rng.random() < (0.5 if world.scenario.is_crowded else 0.15)
        node = rng.choice(world.nodes if is_local else world.in_role(prefill=False))
        prefill = None
        if world.balancing is not None:
            node, prefill = world.balancing.place(submit)
            is_local, submit = prefill is None, replace(submit, tpot_s=world.balancing.targets.tpot_s)
        if node is None or not node.is_alive or node.config.context_length < world.scenario.context_length:
            self._later(10, self._route, submit)
            return
        holders = self._draw_holders(submit)
        source = None if is_local else replace(self._draw_source(prefill), holders=holders)
        if source is not None and rng.random() < 0.1:
            source = replace(source, local_tokens=rng.choice([1, 4]))
        submit = replace(submit, id=next(world.numbers), source=source, dp_rank=self._draw_rank(node), holders=holders)
        lead = self._plan_optimistic(submit) if source and not (submit.scores_prompt or source.local_tokens) else 0
        self._later(lead, self._submit, node, submit)

    def _draw_holders(self, submit):
        """As the workers' events tell, which are stale by the time that they are used; or now and then at random."""
        holders = []
        for port, node in enumerate(self._world.nodes if self._world.scenario.has_holders else ()):
            tokens = max(rank.mirror.deepest(node.weights, submit.cache_salt, submit.prompt) for rank in node.ranks)
            holders.append(Holder("worker", port, len(submit.prompt) if self._rng.random() < 0.1 else tokens))
        return tuple(sorted(holders, key=lambda holder: -holder.tokens)[:MAX_HOLDERS])

    def _draw_source(self, node):
        world, rng = self._world, self._rng
        room = rng.randrange(SHARED_ROOMS) if rng.random() < 0.2 else SHARED_ROOMS + next(world.numbers)
        node = node or rng.choice(world.in_role(prefill=True))
        is_wrong = not world.scenario.is_calm and rng.random() < 0.02
        dp_rank, is_direct = len(node.ranks) if is_wrong else self._draw_rank(node), node not in world.prefills
        return Bootstrap(
            "worker" if is_direct else "prefill", world.nodes.index(node), room, dp_rank, is_direct=is_direct
        )

    def _draw_rank(self, node):
        """Each copy of a request draws its own, so an optimistic prefill and a Want may name different ranks."""
        return self._rng.randrange(len(node.ranks)) if self._rng.random() < 0.3 else None

    def _plan_optimistic(self, submit):
        """Returns how long the decode worker's copy comes after it."""
        rng = self._rng
        lead = rng.choice([None, 0, 0, 2, 20, -2, -20])
        if lead is None:
            return 0
        prompt = self._workload.retokenize(submit.prompt) if rng.random() < 0.1 else submit.prompt
        salt = "other" if rng.random() < 0.03 else submit.cache_salt
        dp_rank = self._draw_rank(self._world.nodes[submit.source.port])
        prefill = Prefill(next(self._world.numbers), prompt, submit.source.room, salt, dp_rank, submit.priority)
        prefill = replace(prefill, holders=submit.holders)
        self._later(max(0, -lead), self._optimistic, submit.source.port, prefill)
        return max(0, lead)

    def _optimistic(self, port, prefill):
        node = self._world.nodes[port]
        if node.is_alive and len(prefill.prompt) <= node.config.context_length:
            self.optimistics[prefill.id] = node
            node.post(prefill)
            self._maybe_abort(node, Abort(prefill.id), [])

    def _submit(self, node, submit):
        scores, replies = expected_replies(self._world.scenario, submit, node.weights)
        streams = {sample: _Stream(node, submit, sample, scores, *reply) for sample, reply in replies.items()}
        self.streams.update({(submit.id, sample): stream for sample, stream in streams.items()})
        if not node.is_alive:
            self.lose(node)
            return
        node.post(submit)
        sample = self._rng.choice([None, *streams])
        abort = Abort(submit.id, sample, self._rng.choice([FinishReason.ABORT, FinishReason.STOP]))
        self._maybe_abort(node, abort, list(streams.values()) if sample is None else [streams[sample]])

    def _maybe_abort(self, node, abort, streams):
        if self._rng.random() < self._world.scenario.abort_rate:
            self._later(self._rng.random() * self._rng.choice([1, 8, 40]), self._abort, node, abort, streams)

    def _abort(self, node, abort, streams):
        for stream in streams:
            stream.aborted_with = (abort.reason,)
            if abort.sample is not None and stream.submit.n > 1 and stream.submit.source:
                self._world.rooms_of_lone_aborts.add(stream.submit.source.room)
        node.post(abort)

    def _later(self, delay, call, *args):
        self.unsent += 1
        self._world.clock.after(delay, self._send, call, args)

    def _send(self, call, args):
        self.unsent -= 1
        call(*args)
