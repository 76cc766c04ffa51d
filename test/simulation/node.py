"""One incarnation of one worker: the real core inside a loop like the engine's."""

from functools import partial

from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import Dial, LinkDown, LinkUp, Read, ReadDone, Send
from baton.core.kv_cache.tier_calls import TierDone
from baton.core.messages import Abort, Submit
from simulation import audit, coverage
from simulation.network import dial
from simulation.rank import Flight, Rank
from simulation.scenario import draw_worker
from simulation.tiers import TierCall
from simulation.transport import Transfer

FLUSH, DRAIN, TICK, CONTINUE = "flush", "drain", "tick", "continue"
IN_PLACE, RETRACT, VACATE, UPDATE = PAUSES = "in place", "retract", "vacate", "update"


def _noting_rooms(sender, given_up):
    """Notes which suspended stream gives way in a deadlock. Its read then fails without any fault."""
    before = set(sender._rooms)
    has_given_way = type(sender).give_way(sender)
    given_up |= before - sender._rooms.keys()
    return has_given_way


class Node:
    def __init__(self, world, is_prefill):
        self.incarnation = next(world.numbers)
        layouts, self.config, self.in_lockstep = draw_worker(world.rng, world.scenario, is_prefill)
        self.core = DataParallelController(layouts[0], self.config, self.in_lockstep)
        self.ranks = [Rank(core, layouts, self.config, world.scenario.groups) for core in self.core.ranks]
        for core in self.core.ranks:
            core.sender.give_way = partial(_noting_rooms, core.sender, world.rooms_given_up)
        self.core.change_weights(world.weights)
        self.is_prefill = self._started_as_prefill = is_prefill
        self.is_alive, self.is_frozen = True, False
        self._pause = None  # what it is to do once no step is in flight
        self.ends = {}
        self.computed_rooms = {}  # the rank that last took each, and its export
        self.rooms_of_lone_aborts = world.rooms_of_lone_aborts
        self._dials = set()
        self._world = world
        self._stage_time = world.rng.choice([0.5, 2, 2, 4]) / self.config.stages
        self._alarm = None
        self._inbox = []
        self._postponed = []
        self._turns = 0

    @property
    def is_idle(self):
        is_waiting = self._dials or self._inbox or any(r.plans or r.reads or r.tier_calls for r in self.ranks)
        is_waiting = is_waiting or self.core.is_reading
        return not (self.core.is_busy or is_waiting or self.is_frozen or self.core.is_paused)

    @property
    def weights(self):
        return self.core.weights

    @property
    def has_left_decode(self):
        return self.is_prefill and not self._started_as_prefill

    def switch_role(self):
        self.is_prefill = not self.is_prefill
        self.core.switch_role(is_decode=not self.is_prefill)
        self._world.seen["role switch"] += self.core.is_busy

    def run(self, call, *args):
        """All that the process does goes through here, so that it stops when the process does."""
        if self.is_frozen:
            self._postponed.append((call, args))
        elif self.is_alive:
            call(*args)

    def post(self, event):
        if not self._inbox:
            self._world.clock.after(self._world.rng.random() * 0.3, self.run, self._turn)
        self._inbox.append(event)

    def thaw(self):
        postponed, self._postponed, self.is_frozen = self._postponed, [], False
        for call, args in postponed:
            self.run(call, *args)

    def crash(self):
        self.is_alive = False
        for rank in self.ranks:
            for stage in rank.stages:
                stage.memory.wipe()
        for end in self.ends.values():
            if end.is_open:
                end.close()

    def _turn(self):
        world, core = self._world, self.core
        events, self._inbox = self._inbox, []
        coverage.note_tick(world.seen, core, world.clock.now)
        core.tick(world.clock.now)
        for event in events:
            self._handle(event)
        for step in iter(core.plan, None):
            self._launch(step)
        self._report()
        if self._pause and not any(rank.plans for rank in self.ranks):
            self._use_pause()
        self._set_alarm()
        for rank in self.ranks:
            coverage.note_state(world.seen, rank.core)
            if world.scenario.is_calm and len(self.ranks) > 1:
                audit.check_computed_once(self, rank)
        self._turns += 1
        if self._turns % world.scenario.audit_every == 0:
            audit.check_at_rest(self)
            for rank in self.ranks:
                audit.check_references(rank)
                audit.check_windows(rank)
                audit.check_events(rank)

    def _handle(self, event):
        if isinstance(event, dict):
            for dp_rank in event:
                self.ranks[dp_rank].plans.popleft()
            self.core.process_result(event)
        elif not isinstance(event, str):
            self._note(event)
            self.core.handle(event)
            if isinstance(event, Submit):
                audit.check_placement(self, event)
        elif event in PAUSES and not self.core.is_paused:
            self._pause, self.core.is_paused = event, True
        elif event == CONTINUE:
            self.core.is_paused = False
        elif event == DRAIN:
            self.core.drain()
        elif event == FLUSH and self.core.flush_cache():
            assert all(map(audit.holds_no_prefix, self.core.ranks)), "a flush left prefixes behind"
            self._world.seen["flush"] += 1

    def _use_pause(self):
        world, purpose, self._pause = self._world, self._pause, None
        world.seen[f"pause: {purpose}"] += self.core.is_busy
        for core in self.core.ranks if purpose != IN_PLACE else ():
            core.vacate() if purpose == VACATE else core.retract()
            if purpose == VACATE and not core.is_reading:
                assert not core.scheduler.cache.pool.held, "a vacated cache is still in use"
            if purpose == UPDATE:
                core.change_weights(world.weights)
        self._report()
        if purpose == UPDATE:
            world.clients.follow_weights(self)
        world.clock.after(world.rng.choice([0.1, 3, 20]), self.post, CONTINUE)

    def _note(self, event):
        if isinstance(event, ReadDone):
            (reader,) = (rank for rank in self.ranks if event.id in rank.reads)
            del reader.reads[event.id]
        elif isinstance(event, TierDone):
            del self.ranks[event.dp_rank].tier_calls[event.id]
        elif isinstance(event, LinkUp | LinkDown):
            self._dials.discard(event.link)
        elif isinstance(event, Abort):
            for core in self.core.ranks:
                coverage.note_abort(self._world.seen, core, event)
        elif len(self.ranks) > 1:
            coverage.note_placement(self._world.seen, self.core.ranks, event)

    def _launch(self, step):
        world, flights = self._world, {}
        audit.check_step(self, step)
        for dp_rank, plan in step.items():
            rank = self.ranks[dp_rank]
            rank.plans.append(plan)
            audit.check_plan(rank, plan)
            audit.check_no_decode_starves(rank, plan)
            coverage.note_plan(world.seen, rank, plan)
            flights[dp_rank] = Flight(rank, plan)
        free_at, time = self.ranks[min(step)].stage_free_at, world.clock.now
        for stage in range(self.config.stages):
            time = free_at[stage] = max(free_at[stage], time) + self._stage_time * world.rng.random()
            world.clock.at(time, self.run, self._pass_stage, flights, stage)

    def _pass_stage(self, flights, stage):
        for flight in flights.values():
            flight.pass_stage()
        if stage == self.config.stages - 1:
            self.post({dp_rank: self._world.faults.on_result(flight) for dp_rank, flight in flights.items()})

    def _report(self):
        world, outbox = self._world, self.core.take_outbox()
        for effect in outbox.effects:
            self._apply(effect)
        for call in outbox.tier_calls:
            TierCall(world, self, self.ranks[call.dp_rank], call)
        for report in outbox.prefetches:
            coverage.note_prefetch(world.seen, report)
        for dp_rank, events in self.core.take_cache_events().items():
            self.ranks[dp_rank].mirror.apply(events)
        for dp_rank, events in self.core.take_public_events().items():
            self.ranks[dp_rank].public_mirror.apply(events)
        for failure in outbox.failures:
            is_expected = not world.scenario.is_calm or failure.room in world.rooms_given_up
            assert is_expected, f"a hand-off failed with no fault: {failure}"
            coverage.note_failure(world.seen, failure, failure.fell_back or not self.is_prefill)
        for output in self.core.take_outputs():
            world.clients.receive(output, outbox.failures)

    def _apply(self, effect):
        if isinstance(effect, Send):
            coverage.note_message(self._world.seen, effect.message)
            self.ends[effect.link].send(effect.message)
        elif isinstance(effect, Read):
            (reader,) = (rank for rank in self.ranks if effect.link in rank.links)
            reader.reads[effect.id] = effect
            Transfer(self._world, self.ends[effect.link], reader, effect)
        else:
            assert isinstance(effect, Dial), f"an honest peer was accused: {effect}"
            self._dials.add(effect.link)
            self.ranks[effect.dp_rank].links.add(effect.link)
            dial(self._world, self, effect)

    def _set_alarm(self):
        """The engine also wakes now and then by itself. That is left out, since it would hide a missed wake-up."""
        if (deadline := self.core.deadline_s) is not None and deadline != self._alarm:
            self._alarm = deadline
            self._world.clock.at(deadline, self.post, TICK)
