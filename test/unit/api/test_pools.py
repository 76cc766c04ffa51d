"""Which workers a request may go to, when a gateway has several models and versions."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from baton.core.config import Targets
from baton.core.handoff.protocol import VERSION
from baton.core.messages import FinishReason, Load, NoPeer, Output, Prefill, SamplingParams, Submit, Weights
from baton.core.tokens import packed
from baton.server import relay
from baton.server.gateway.balancer import Balancer
from baton.server.gateway.remote import UnusableWorker
from baton.server.types import FormatGone, Refusal
from baton.utils.modes import Mode
from unit.api.test_router import FORMAT, PROMPT, gateway, sent, workers_that_need_no_connection  # noqa: F401

OLD, NEW = Weights("old"), Weights("new")
OTHER_FORMAT = relay.TextFormat(b"", b"other")


def add(own, role, weights=OLD, name="tiny", can_switch=False, **greeting):
    worker = own.add(role)
    card = replace(worker.greeting.card, served_model_name=name)
    peering = replace(worker.peering, can_switch=can_switch)
    worker.greeting = replace(
        worker.greeting, card=card, weights=weights, peering=peering, protocol=VERSION, **greeting
    )
    worker.weights = weights
    return worker


def report(worker, **fields):
    worker.take(replace(relay.LoadReport([], {}, worker.load, True, False, False, worker.weights, False), **fields))


def in_gateway(test):
    async def run(**arguments):
        async with gateway() as own:
            await test(own, **arguments)

    return lambda **arguments: asyncio.run(run(**arguments))


@pytest.mark.parametrize("difference", [{"weights": NEW}, {"fingerprint": {"dtype": "other"}}, {"name": "other"}])
def test_a_hand_off_stays_within_a_pool(difference):
    @in_gateway
    async def run(own):
        pairs = [[add(own, role, **pool) for role in (Mode.PREFILL, Mode.DECODE)] for pool in ({}, difference)]
        for id in range(8):
            own.open(id=id, salt=str(id))
        for prefill, decode in pairs:
            rooms = [submit.source.room for submit in await sent(decode)]
            assert len(rooms) == 4 and rooms == [each.room for each in await sent(prefill, Prefill)]

    run()


def test_a_model_of_ordinary_workers_hands_nothing_off_beside_one_that_does():
    @in_gateway
    async def run(own):
        add(own, Mode.PREFILL), add(own, Mode.DECODE)
        ordinary, unpaired = add(own, Mode.DECODE, NEW, "other"), add(own, Mode.DECODE, NEW, text_format=OTHER_FORMAT)
        for id, view in enumerate([own.router.view("other", FORMAT), own.router.view("tiny", OTHER_FORMAT)]):
            view.open(Submit(id, packed(PROMPT), SamplingParams(9)), own.outputs.append)
        assert [submit.source for submit in await sent(ordinary)] == [None]
        assert [type(submit.source) for submit in await sent(unpaired)] == [NoPeer]

    run()


@pytest.mark.parametrize("survivor", ["none", "decode", "prefill"])
def test_a_stream_goes_on_only_in_its_version_even_if_its_worker_comes_back_as_another(survivor):
    @in_gateway
    async def run(own):
        lost = add(own, Mode.DECODE)
        own.open(n=2)
        (first,) = await sent(lost)
        new = add(own, Mode.DECODE, NEW)
        embedding = add(own, Mode.DECODE, name="embedding")
        embedding.greeting = replace(embedding.greeting, card=replace(embedding.greeting.card, embedding_size=8))
        old = None if survivor == "none" else add(own, Mode(survivor), can_switch=True)
        lost._deliver(Output(first.id, 0, (1,)))
        lost._lose("it was killed")
        lost.weights = NEW
        replies = {worker: [submit.replies for submit in await sent(worker)] for worker in filter(None, (new, old))}
        assert {0: [1]} not in replies[new] and {1: []} in [each for own in replies.values() for each in own]
        errors = [output.sample for output in own.outputs if output.finish]
        assert errors == [0] if old is None else (not errors and {0: [1]} in replies[old])

    run()


def test_a_stream_on_the_last_worker_of_its_version_does_not_migrate():
    @in_gateway
    async def run(own):
        old = add(own, Mode.DECODE)
        own.open()
        old._deliver(Output((await sent(old))[0].id, 0, (1,)))
        new = add(own, Mode.DECODE, NEW)
        new.load = Load(total_tokens=1 << 20, max_running=8)
        report(old, takes_requests=False)
        own.router.migrator.tick(time.monotonic())
        assert not await sent(new)
        new.weights = OLD
        own.router.migrator.tick(time.monotonic())
        assert len(await sent(new)) == 1

    run()


def test_a_request_that_crosses_the_drain_of_its_templates_last_worker_is_served_there():
    @in_gateway
    async def run(own):
        old, _ = add(own, Mode.DECODE), add(own, Mode.DECODE, NEW, text_format=OTHER_FORMAT)
        own.open()
        (first,) = await sent(old)
        refusal = Refusal(FinishReason.ERROR, message="The server is shutting down.")
        report(old, takes_requests=False, refusals={first.id: refusal})
        (again,) = await sent(old)
        assert again.is_last_resort and not own.outputs
        with pytest.raises(FormatGone):
            own.router.check_room(first)
        report(old, takes_requests=False, refusals={again.id: refusal})
        assert [output.finish for output in own.outputs] == [refusal]

    run()


def test_a_worker_that_restarts_with_weights_that_were_replaced_waits_for_its_update():
    @in_gateway
    async def run(own):
        trained, restarted = add(own, Mode.DECODE), add(own, Mode.DECODE)
        greeting = restarted.greeting
        restarted._lose("it was killed")
        report(trained, weights=NEW)
        with pytest.raises(UnusableWorker, match="an update has replaced"):
            await own.registry._check(restarted, greeting)
        for weights in (NEW, Weights("rolled out")):
            await own.registry._check(restarted, replace(greeting, weights=weights))

    run()


def test_of_several_gateways_one_changes_roles_and_another_takes_over():
    @in_gateway
    async def run(own):
        now_s = 0.0
        own.registry.clock = lambda: now_s
        workers = [add(own, Mode.DECODE, can_switch=True) for _ in range(4)]
        balancers, claims, acted = [Balancer(own.registry, Targets(1, 0.1)) for _ in range(3)], relay.Claims(), set()
        for now_s in map(float, range(1, 60)):
            if now_s == 30:
                (leader,) = acted
                balancers.remove(leader)
            acted |= {balancer for balancer in balancers if balancer.tick()}
            for claim in await sent(workers[0], relay.Claim):
                claims.add(claim.gateway, claim, now_s)
            for worker in workers:
                report(worker, load=Load(dp_ranks=1, prefill_busy_s=now_s), balancer=claims.leader(now_s))
        assert len(acted) == 2

    run()
