"""Window and recurrent groups in the scheduler."""

import pytest

from baton.core.handoff.protocol import Want
from baton.core.kv_cache.layout import HOLE, CacheField, KVCacheGroup, pack, padding, split_stages
from baton.core.request import Status
from unit.core.rig import Rig, prompt, shapes, source


def test_a_prompt_may_be_longer_than_the_pool_if_only_a_window_is_kept():
    rig = Rig(blocks=4, windows=(5,), chunk_tokens=8)
    rig.submit(0, prompt(0, 60), new_tokens=20)
    rig.run()
    assert rig.ended == [0] and rig.outputs[-1].finish.retractions == 0


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_half_prefilled_prompt_waits_while_a_request_decodes_and_its_last_chunk_is_still_the_last(depth):
    rig = Rig(blocks=17, windows=(None, 5), chunk_tokens=4, depth=depth)
    rig.submit(0, prompt(1, 8), new_tokens=9)
    rig.step(), rig.step()
    rig.submit(1, prompt(2, 30))
    rig.step()
    # Another request shares the prompt's first window page, as a prefix hit would, so passing it frees nothing.
    long = rig.scheduler.queues.running[1]
    shared = [long.table.entries[1][0], *(rig.pool.allocate() for _ in range(rig.pool.available))]
    rig.pool.retain(shared[:1])
    rig.step()
    waiting = [rig.step(), rig.step()]
    assert [shapes(plan) for plan in waiting] == [[(10, 1)], [(11, 1)]] and long.status is Status.RUNNING
    rig.submit(2, prompt(3, 2))
    assert rig.scheduler.queues.queued, "it would take what the waiting prompt waits for"

    rig.pool.release(shared)
    chunks, deepest = [], 0
    while len(rig.ended) < 3:
        chunks += [span for plan in iter(rig.plan, None) for span in plan.spans if span.row == long.row]
        deepest = max(deepest, len(rig.scheduler.in_flight))
        rig.process_result()
    assert [span.start for span in chunks] == [8, *(span.end for span in chunks[:-1])]
    assert [span.end for span in chunks if span.samples] == [30] == [chunks[-1].end]
    assert deepest == depth and rig.core.counters().retractions == 0


def test_a_waiting_prompt_preempts_a_fetched_request_that_waits_for_its_row():
    rig = Rig(blocks=8, windows=(None, 5), chunk_tokens=4, max_running=1)
    rig.submit(0, prompt(1, 4), source=source(1))
    link = rig.connect()
    rig.submit(1, prompt(2, 16))
    rig.step()
    rig.pool.retain(shared := rig.scheduler.queues.running[0].table.entries[1][:1])
    rig.serve(link, rig.sent(Want)[0])
    rig.run()
    assert rig.ended == [1, 0] and rig.outputs[-1].finish.retractions == 1
    rig.pool.release(shared)


def test_state_starts_as_zeros_is_saved_at_the_last_page_boundary_and_is_copied_for_a_hit():
    rig = Rig(state_blocks=3)
    rig.submit(0, prompt(1, 11))
    first, second = rig.run()
    own = first.new_requests[0].blocks[1]
    assert first.copies == tuple((HOLE, block) for block in own)
    assert shapes(first) + shapes(second) == [(0, 8), (8, 3)]
    assert tuple(source for source, _ in first.checkpoints) == own and not second.checkpoints

    rig.submit(1, prompt(1, 10))
    (hit,) = rig.run()
    saved = [target for _, target in first.checkpoints]
    assert shapes(hit) == [(8, 2)] and hit.copies == tuple(zip(saved, hit.new_requests[0].blocks[1], strict=True))


def test_state_is_also_saved_where_prompts_part():
    rig = Rig(state_blocks=1)
    starts = []
    for id in range(3):
        rig.submit(id, prompt(9, 8) + prompt(id, 7))
        starts.append(rig.run()[0].spans[0].start)
    assert starts == [0, 0, 8]


def test_a_hand_off_fetches_the_state_and_only_the_pages_that_are_not_cached():
    rig = Rig(state_blocks=2)
    rig.submit(0, prompt(1, 11), source=source(1))
    link = rig.connect()
    rig.serve(link, rig.sent(Want)[0])
    rig.run()
    rig.submit(1, prompt(1, 15), source=source(2))
    rig.plan()
    assert [want.have for want in rig.sent(Want)] == [(0, 9), (8, 13)]


def gemma_like(full, window):
    layers = range(full + window)
    return [
        KVCacheGroup("full", (CacheField("kv", tuple(layers[:full]), (0, 1), 2, 256),)),
        KVCacheGroup("window", (CacheField("kv", tuple(layers[full:]), (0, 1), 2, 256),), window=1024),
    ]


@pytest.mark.parametrize(("full", "window", "widths"), [(8, 40, [1, 5]), (5, 29, [1, 6]), (10, 52, [1, 5])])
def test_a_block_grows_a_little_if_that_saves_padding(full, window, widths):
    layout = pack(16, gemma_like(full, window), 256)
    assert [group.width for group in layout.groups] == widths and padding(layout) < 0.1


def test_stages_agree_on_widths_even_if_one_has_no_layer_of_a_group():
    whole = pack(16, gemma_like(2, 10), 256)
    stage = split_stages(whole, [range(6), range(6, 12)], 256)[1]
    assert [group.width for group in stage.groups] == [1, 5] and stage.groups[0].fields[0].layers == ()


def test_a_block_is_at_least_one_layer_of_any_page():
    small, large = CacheField("kv", (0,), (0,), 1, 1), CacheField("kv", (1,), (0,), 1, 3)
    layout = pack(4, [KVCacheGroup("full", (small,)), KVCacheGroup("window", (large,), window=8)], 1)
    assert layout.block_bytes == 12


def test_wide_windows_do_not_crowd_prefixes_out_of_the_cache():
    """With its window a page takes 7 blocks, so the pool would hold 25 pages whole. These requests have 66."""
    rig = Rig(blocks=180, windows=(None, 5), window_blocks=6, chunk_tokens=8)

    def cached_tokens(tokens):
        before = rig.core.counters().cached_tokens
        rig.submit(len(rig.ended), tokens, new_tokens=9)
        rig.run()
        return rig.core.counters().cached_tokens - before

    first, *others = (prompt(number, 82) for number in range(3))
    assert [cached_tokens(tokens) for tokens in (first, *others)] == [0, 0, 0]
    assert cached_tokens(first) == 80
    assert cached_tokens(prompt(0, 78) + prompt(7, 3)) == 76, "a next turn that changes the prompt's last tokens"
    assert cached_tokens(prompt(0, 62) + prompt(8, 3)) == 48, "one window is kept in every 12 pages"
    assert cached_tokens(prompt(0, 62) + prompt(9, 3)) == 60
