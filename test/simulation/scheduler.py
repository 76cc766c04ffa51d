"""One of a worker's schedulers: the real core inside a loop like the engine's, and its way to the coordinator."""

from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import Dial, LinkDown, LinkUp, Read, ReadDone, Send
from baton.core.kv_cache.tier_calls import TierDone
from baton.core.lockstep import Wake
from baton.core.messages import Abort, Submit
from simulation import audit, coverage
from simulation.network import dial
from simulation.rank import Flight, Rank
from simulation.tiers import TierCall
from simulation.transport import Transfer


class Channel:
    """One direction between a scheduler and the coordinator. It keeps the order, and in one process takes no time."""

    def __init__(self, node, clock, draw_delay):
        self.on_their_way = 0
        self._node, self._clock, self._draw_delay = node, clock, draw_delay
        self._last_arrival = 0.0

    def send(self, call, *args):
        if self._draw_delay is None:
            call(*args)
            return
        self.on_their_way += 1
        self._last_arrival = max(self._last_arrival, self._clock.now + self._draw_delay())
        self._clock.at(self._last_arrival, self._node.run, self._arrive, call, args)

    def _arrive(self, call, args):
        self.on_their_way -= 1
        call(*args)


class Scheduler:
    def __init__(self, world, node, number, layouts, share, draw_delay):
        self.core = DataParallelController(layouts[0], node.config, node.in_lockstep, share)
        self.core.change_weights(world.weights)
        self.ranks = {core.dp_rank: Rank(core, layouts, node.config, world.scenario.groups) for core in self.core.ranks}
        self.up, self.down = (Channel(node, world.clock, draw_delay) for _ in range(2))
        self.launched = dict.fromkeys(self.core._groups, 0)  # the steps of each group
        self._world, self._node, self._number = world, node, number
        self._flights = {}  # by DP rank, until they are launched
        self._dials = set()
        self._alarm = None
        self._inbox = []
        self._waits = []
        self._turns, self._has_turned = 0, False

    @property
    def is_idle(self):
        is_waiting = self._dials or self._inbox or self.up.on_their_way or self.down.on_their_way
        is_waiting = is_waiting or any(rank.reads or rank.tier_calls for rank in self.ranks.values())
        core = self.core
        return not (is_waiting or core.is_busy or core.is_reading or core.is_stepping or core.is_paused)

    def post(self, event):
        """None only asks for a turn."""
        if not self._inbox:
            self._world.clock.after(self._world.rng.random() * 0.3, self._node.run, self._turn)
        self._inbox.append(event)

    def agree(self, message):
        if isinstance(message, Wake):
            self._world.seen["schedulers: one is woken"] += 1
            self.core.wake(message)
        elif step := self.core.agree(message):
            self._launch(step)
            if not (self.core.has_room or self._has_turned):
                return
        else:
            self._world.seen["schedulers: nobody has work"] += 1
        self.post(None)

    def control(self, action, condition, answer):
        """Acts at once, and answers after the first turn that leaves the condition true."""
        action(self.core)
        self._waits.append((condition, answer))
        self.post(None)

    def _turn(self):
        world, core, node = self._world, self.core, self._node
        events, self._inbox = self._inbox, []
        coverage.note_tick(world.seen, core, world.clock.now)
        core.tick(world.clock.now)
        for event in filter(None, events):
            self._handle(event)
        for step in iter(core.plan, None):
            self._launch(step)
        self._has_turned = not (proposals := core.take_proposals())
        for proposal in proposals:
            group = core._groups[proposal.group]
            self._note_plans(
                {own.dp_rank: plan for own, plan in zip(group.ranks, group._proposed.plans, strict=True) if plan}
            )
            self.up.send(node.propose, self._number, proposal)
        self._report()
        self._set_alarm()
        for rank in self.ranks.values():
            coverage.note_state(world.seen, rank.core)
            if world.scenario.is_calm and len(node.ranks) > 1:
                audit.check_computed_once(node, rank)
        self._turns += 1
        if self._turns % world.scenario.audit_every == 0:
            audit.check_at_rest(core)
            for rank in self.ranks.values():
                audit.check_references(rank)
                audit.check_windows(rank)
                audit.check_events(rank)
        met = [wait for wait in self._waits if wait[0](core)]
        self._waits = [wait for wait in self._waits if wait not in met]
        for _, answer in met:
            self.up.send(answer)

    def _handle(self, event):
        if isinstance(event, dict):
            for dp_rank in event:
                self.ranks[dp_rank].plans.popleft()
            self.core.process_result(event)
        elif callable(event):
            event(self.core)
        else:
            self._note(event)
            self.core.handle(event)
            if isinstance(event, Submit):
                audit.check_placement(self.core, event)

    def _note(self, event):
        if isinstance(event, ReadDone):
            (reader,) = (rank for rank in self.ranks.values() if event.id in rank.reads)
            del reader.reads[event.id]
        elif isinstance(event, TierDone):
            del self.ranks[event.dp_rank].tier_calls[event.id]
        elif isinstance(event, LinkUp | LinkDown):
            self._dials.discard(event.link)
        elif isinstance(event, Abort):
            for core in self.core.ranks:
                coverage.note_abort(self._world.seen, core, event)
        elif len(self._node.ranks) > 1:
            coverage.note_placement(self._world.seen, self.core.ranks, event)

    def _note_plans(self, plans):
        """As soon as they are made. Their requests may have gone by the time that the step is agreed."""
        for dp_rank, plan in plans.items():
            rank = self.ranks[dp_rank]
            rank.plans.append(plan)
            audit.check_plan(rank, plan)
            audit.check_no_decode_starves(rank, plan)
            self._flights[dp_rank] = Flight(rank, plan)

    def _launch(self, step):
        self._note_plans({dp_rank: plan for dp_rank, plan in step.items() if dp_rank not in self._flights})
        flights, group = {}, min(step) - min(step) % self._node.in_lockstep
        for dp_rank, plan in step.items():
            coverage.note_plan(self._world.seen, self.ranks[dp_rank], plan)
            flights[dp_rank] = self._flights.pop(dp_rank)
            flights[dp_rank].plan = plan
        self.launched[group] += 1
        self._node.launch(group, self.launched[group], self, flights)

    def _report(self):
        world, node, outbox = self._world, self._node, self.core.take_outbox()
        for effect in outbox.effects:
            self._apply(effect)
        for call in outbox.tier_calls:
            TierCall(world, node, self.ranks[call.dp_rank], call)
        for report in outbox.prefetches:
            coverage.note_prefetch(world.seen, report)
        for dp_rank, events in self.core.take_cache_events().items():
            self.ranks[dp_rank].mirror.apply(events)
        for dp_rank, events in self.core.take_public_events().items():
            self.ranks[dp_rank].public_mirror.apply(events)
        for failure in outbox.failures:
            is_expected = not world.scenario.is_calm or failure.room in world.rooms_given_up
            assert is_expected, f"a hand-off failed with no fault: {failure}"
            coverage.note_failure(world.seen, failure, failure.fell_back or not node.is_prefill)
        outputs = self.core.take_outputs()
        self.up.send(node.coordinator.note_ended, [output.id for output in outputs if output.finish])
        self.up.send(node.coordinator.note_totals, self._number, *self.core.take_totals())
        for output in outputs:
            world.clients.receive(output, outbox.failures)

    def _apply(self, effect):
        node, dialler = self._node, next((rank for rank in self.ranks.values() if effect.link in rank.links), None)
        if isinstance(effect, Send):
            coverage.note_message(self._world.seen, effect.message)
            node.ends[effect.link].send(effect.message) if dialler else self.up.send(node.send, effect)
        elif isinstance(effect, Read):
            dialler.reads[effect.id] = effect
            Transfer(self._world, node.ends[effect.link], dialler, effect)
        else:
            assert isinstance(effect, Dial), f"an honest peer was accused: {effect}"
            self._dials.add(effect.link)
            self.ranks[effect.dp_rank].links.add(effect.link)
            dial(self._world, node, effect)

    def _set_alarm(self):
        """The engine also wakes now and then by itself. That is left out, since it would hide a missed wake-up."""
        if (deadline := self.core.deadline_s) is not None and deadline != self._alarm:
            self._alarm = deadline
            self._world.clock.at(deadline, self.post, None)
