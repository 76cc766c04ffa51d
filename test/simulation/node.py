"""One incarnation of one worker: its schedulers, the real coordinator between them, and its admin requests."""

from collections import defaultdict
from functools import partial
from operator import methodcaller
from random import Random

from baton.core.coordinator import Coordinator
from baton.core.handoff.events import LinkDown, LinkUp, ReadDone, Received
from baton.core.kv_cache.tier_calls import TierDone
from simulation import audit
from simulation.scenario import draw_shares, draw_worker
from simulation.scheduler import Scheduler

FLUSH, DRAIN = "flush", "drain"
IN_PLACE, RETRACT, RELEASE, UPDATE = PAUSES = "in place", "retract", "release", "update"


def _noting_rooms(sender, given_up):
    """Notes which suspended stream gives way in a deadlock. Its read then fails without any fault."""
    before = set(sender._rooms)
    has_given_way = type(sender).give_way(sender)
    given_up |= before - sender._rooms.keys()
    return has_given_way


def _nothing(core):
    return True


class Node:
    def __init__(self, world, is_prefill):
        self.incarnation = next(world.numbers)
        layouts, config, self.in_lockstep = draw_worker(world.rng, world.scenario, is_prefill)
        self._rng = Random(f"{world.seed} {self.incarnation}")
        self.config, shares = draw_shares(self._rng, config)
        self.coordinator = Coordinator(layouts[0], self.config, self.in_lockstep, shares)
        delays = self._rng.choice([[0.05], [0.05, 0.05, 1], [0.05] * 30 + [10]])
        draw_delay = None if len(shares) == 1 else lambda: self._rng.choice(delays) * self._rng.random()
        self.schedulers = [Scheduler(world, self, n, layouts, share, draw_delay) for n, share in enumerate(shares)]
        self.ranks = [rank for scheduler in self.schedulers for rank in scheduler.ranks.values()]
        for core in (rank.core for rank in self.ranks):
            core.sender.give_way = partial(_noting_rooms, core.sender, world.rooms_given_up)
        self.weights = world.weights
        self.is_prefill = self._started_as_prefill = is_prefill
        self.is_alive, self.is_frozen, self._is_paused = True, False, False
        self.ends = {}
        self.computed_rooms = {}  # the rank that last took each, and its export
        self.rooms_of_lone_aborts = world.rooms_of_lone_aborts
        self._world = world
        self._stage_time = world.rng.choice([0.5, 2, 2, 4]) / self.config.stages
        self._launched = defaultdict(dict)  # by group and step, each scheduler's part, until all have come
        self._postponed = []

    @property
    def is_idle(self):
        return all(scheduler.is_idle for scheduler in self.schedulers) and not (self.is_frozen or self._is_paused)

    @property
    def is_busy(self):
        return any(scheduler.core.is_busy for scheduler in self.schedulers)

    @property
    def has_left_decode(self):
        return self.is_prefill and not self._started_as_prefill

    def loads(self):
        return [rank.core.load() for rank in self.ranks]

    def switch_role(self):
        self.is_prefill = not self.is_prefill
        self._world.seen["role switch"] += self.is_busy
        self._ask_all(methodcaller("switch_role", is_decode=not self.is_prefill))

    def run(self, call, *args):
        """All that the worker does goes through here, so that it stops when the worker does."""
        if self.is_frozen:
            self._postponed.append((call, args))
        elif self.is_alive:
            call(*args)

    def post(self, event):
        if (owner := self._owner_of(event)) is not None:
            owner.post(event)
        else:
            self.run(self._take, event)

    def thaw(self):
        postponed, self._postponed, self.is_frozen = self._postponed, [], False
        for call, args in postponed:
            self.run(call, *args)

    def crash(self):
        """Losing any of its processes ends a worker."""
        self.is_alive = False
        for rank in self.ranks:
            for stage in rank.stages:
                stage.memory.wipe()
        for end in self.ends.values():
            if end.is_open:
                end.close()

    def propose(self, scheduler, proposal):
        members, message = self.coordinator.propose(scheduler, proposal)
        for member in (self.schedulers[number] for number in members):
            member.down.send(member.agree, message)
        if self._rng.random() < 0.1:
            self._send_between_steps()

    def send(self, effect):
        self.coordinator.note_sent(effect)
        self.ends[effect.link].send(effect.message)

    def launch(self, group, number, scheduler, flights):
        """Ranks wait in their collectives until all of their group have begun the step."""
        parts = self._launched[group, number]
        parts[scheduler] = flights
        if len(parts) < sum(group in each.launched for each in self.schedulers):
            return
        del self._launched[group, number]
        audit.check_step(self, {dp_rank: own.plan for each in parts.values() for dp_rank, own in each.items()})
        world, free_at = self._world, self.ranks[group].stage_free_at
        world.seen["schedulers: a step together"] += len(parts) > 1
        time = world.clock.now
        for stage in range(self.config.stages):
            time = free_at[stage] = max(free_at[stage], time) + self._stage_time * world.rng.random()
            world.clock.at(time, self.run, self._pass_stage, parts, stage)

    def _pass_stage(self, parts, stage):
        for scheduler, flights in parts.items():
            for flight in flights.values():
                flight.pass_stage()
            if stage == self.config.stages - 1:
                scheduler.post({dp_rank: self._world.faults.on_result(flight) for dp_rank, flight in flights.items()})

    def _owner_of(self, event):
        """The scheduler that gets an event from its own ranks or links, and not through the coordinator."""
        for scheduler in self.schedulers:
            ranks = scheduler.ranks.values()
            if (
                (isinstance(event, ReadDone) and any(event.id in rank.reads for rank in ranks))
                or (isinstance(event, TierDone) and event.dp_rank in scheduler.ranks)
                or (isinstance(event, LinkUp | LinkDown | Received) and any(event.link in rank.links for rank in ranks))
            ):
                return scheduler
        return None

    def _take(self, event):
        if event in (DRAIN, FLUSH):
            for scheduler in self.schedulers:
                scheduler.down.send(scheduler.post, methodcaller("drain") if event == DRAIN else self._flush)
        elif not isinstance(event, str):
            self.coordinator.tick(self._world.clock.now)
            for scheduler in (self.schedulers[number] for number in self.coordinator.route(event)):
                scheduler.down.send(scheduler.post, event)
        elif not self._is_paused:
            self._is_paused = True
            self._ask_all(partial(_set_paused, True), then=partial(self._await_steps, event))

    def _flush(self, core):
        if core.flush_cache():
            assert all(map(audit.holds_no_prefix, core.ranks)), "a flush left prefixes behind"
            self._world.seen["flush"] += 1

    def _ask_all(self, action, until=_nothing, then=None):
        waiting = set(self.schedulers)

        def answer(scheduler):
            waiting.remove(scheduler)
            if then and not waiting:
                then()

        for scheduler in self.schedulers:
            scheduler.down.send(scheduler.control, action, until, partial(answer, scheduler))

    def _send_between_steps(self):
        """A command that moves experts is a collective, so it must find all ranks of a group after the same step."""
        steps = {}

        def note(scheduler):
            for group, launched in scheduler.launched.items():
                assert steps.setdefault(group, launched) == launched, "a command falls between different steps"

        for scheduler in self.schedulers:
            scheduler.down.send(note, scheduler)

    def _await_steps(self, purpose):
        self._ask_all(_nothing, lambda core: not core.is_stepping, partial(self._use_pause, purpose))

    def _use_pause(self, purpose):
        assert not any(rank.plans for rank in self.ranks), "a step is in flight during a pause"
        self._world.seen[f"pause: {purpose}"] += self.is_busy
        weights = self._world.weights if purpose == UPDATE else None
        self._ask_all(partial(_act_in_pause, purpose, weights), then=partial(self._end_pause, weights))

    def _end_pause(self, weights):
        world = self._world
        if weights is not None:
            self.weights = weights
            world.clients.follow_weights(self)
        world.clock.after(world.rng.choice([0.1, 3, 20]), self.run, self._continue)

    def _continue(self):
        self._is_paused = False
        self._ask_all(partial(_set_paused, False))


def _set_paused(is_paused, core):
    core.is_paused = is_paused


def _act_in_pause(purpose, weights, controller):
    for core in controller.ranks if purpose != IN_PLACE else ():
        core.release_cache() if purpose == RELEASE else core.retract()
        if purpose == RELEASE and not core.is_reading:
            assert not core.scheduler.cache.pool.held, "a vacated cache is still in use"
        if purpose == UPDATE:
            core.change_weights(weights)
