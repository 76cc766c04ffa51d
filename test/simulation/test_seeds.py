import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation.world import simulate
from support.stages import QUICK_INTEGRATION

SEEDS = [*range(160), 206]  # the last has a pooled cache hit in the store, and on a peer
KINDS = "full", "window", "full and window", "state", "pooled"

PATHS = [
    *("calm seeds", "faulty seeds", "hand-offs", "hand-off of a suffix", "cached_tokens", "evicted_tokens"),
    *(
        "retractions",
        "optimistic_drops",
        "quarantine",
        "fork with a borrowed page",
        "mixed step",
        "window trimmed",
        "flush",
    ),
    *("checkpoint", "state restored", "waits for window blocks: local", "waits for window blocks: send"),
    *(f"blocks taken from another row, {how} a window" for how in ("with", "without")),
    *("reservations over several turns", "a span goes on inside a pooled group", "drafts finish a pooled group"),
    *("verifications", "accepted_drafts", "span after drafts in flight", "draft catches up", "draft has a gap"),
    *(
        "resumed mid-reply",
        "optimistic prefill expired",
        "optimistic prefill ended: abort",
        "read landed after its link was down",
    ),
    *(f"sample ended: {reason}" for reason in ("stop", "length", "abort", "error", "non_finite")),
    *(f"fallback: {cause}" for cause in ("unreachable", "peer_lost", "refused", "read_failed")),
    *("fallback denied", "export failed: peer_lost", "link: a message was lost", "link: the peer has gone silent"),
    *("cancel: nothing is needed", "cancel: the prompt is too long", "cancel: the prefill worker is shutting down"),
    *(f"fault: {fault}" for fault in ("crash", "freeze", "drain", "connection reset")),
    *(f"fault: message {fault}" for fault in ("dropped", "duplicated", "overtaken", "stalled")),
    *(f"fault: read {fault}" for fault in ("slow", "failed", "broken")),
    *(f"abort: receive, {stage}" for stage in ("new", "queued", "open", "reading", "pulled")),
    *(f"abort: local, {stage}" for stage in ("new", "queued", "ready", "running", "in flight")),
    *(f"abort: {role}, {s}" for role in ("fallback", "send", "optimistic") for s in ("queued", "in flight")),
    *("abort: optimistic, running", "abort: with a borrowed page", "abort: of a leader alone"),
    *(f"placed: {kind}, {how}" for kind in ("Submit", "Prefill", "Want") for how in ("named", "unnamed")),
    *(f"room on a later rank: {kind}" for kind in ("Prefill", "Want", "Cancel")),
    *(f"room on a later scheduler: {kind}" for kind in ("Prefill", "Want", "Cancel")),
    *(f"schedulers: {what}" for what in ("one is woken", "nobody has work", "a step together")),
    *(f"lockstep: {what}" for what in ("a rank stands by", "all ranks work", "all ranks decode")),
    *(f"pipeline: {what}" for what in ("a token goes back", "a request waits for the next plan", "retractions")),
    *("pipeline: full, with overlap", "pipeline: a plan with no output", "abort: in a pipeline"),
    *(f"pause: {purpose}" for purpose in ("in place", "retract", "release", "update")),
    *("prompt scored", "weights changed mid-reply", "fallback: mismatch", "cancel: the decode worker has paused"),
    *(f"block: {what}{where}" for what in ("refined", "committed") for where in ("", " in a pipeline")),
    *("block: beside a prompt", "migrated: blocks", "block draft", "hand-off without a tail"),
    "prompt taken from another row",
    *(f"hit: {source}, {kind}" for source in ("host", "storage", "peer") for kind in KINDS),
    *(f"prefetch from {source}: {end}" for source in ("storage", "peer") for end in ("miss", "slow", "unreachable")),
    *(f"migrated: {kind}" for kind in KINDS),
    *("migration: not held", "role switch", "fault: rolling update"),
    *(
        "spill to prefill",
        "spill to decode",
        "mixed step within a target",
        "cancel: the decode worker needs its blocks",
    ),
    *(f"the policy wants {how} prefill" for how in ("more", "less")),
    *(f"shared: {what}" for what in ("read", "prefill", "hand-off")),
    *("a torn write", "fault: store lost", "prefetch from storage: damaged", "a peer is served from the host tier"),
    *("resumed together", "cancel: the prefill worker has paused", "a request has overtaken", "a fork leads others"),
    *(
        "fallbacks over several turns",
        "cancel: no such rank",
        "a step of max_step_tokens",
        "read between unequal pipelines",
    ),
]


def test_the_first_seeds_pass():
    totals = sum(map(simulate, SEEDS[:30]), Counter())
    assert totals["hand-offs"] and totals["calm seeds"] and totals["faulty seeds"]


@QUICK_INTEGRATION
def test_the_seeds_pass_and_reach_every_path():
    totals = Counter()
    for seed in SEEDS:
        totals.update(simulate(seed))
    assert [path for path in PATHS if not totals[path]] == []


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_seed_replays_in_another_process(hash_seed):
    seen = simulate(7)
    command = [sys.executable, Path(__file__).with_name("run.py"), "--seed", "7", "--requests", "1"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": hash_seed})
    lines = [line.split(maxsplit=1) for line in printed.splitlines()[:-1]]
    assert seen["faulty seeds"] and {name: int(total.replace(",", "")) for total, name in lines} == seen


def test_a_request_does_not_sit_a_step_out_for_blocks_that_a_later_one_has_behind_its_window():
    assert simulate(1140)["window trimmed"]


def test_a_suspended_stream_gives_way_to_the_hand_off_that_its_next_worker_waits_for():
    assert simulate(1201)


def test_a_request_does_not_wait_for_blocks_that_only_a_copy_to_the_host_has_held():
    assert simulate(1229)


def test_a_request_takes_the_room_that_a_write_back_for_another_has_made():
    assert simulate(72033)["requests"]
