"""FlashMLA's adapter against the reference: on a CPU through the library's own Python layer, and on a GPU.

Every slot that no token may see holds NaN.
"""

import itertools
import random
from unittest.mock import MagicMock, Mock

import pytest
import torch

from baton.core.arithmetic import cdiv
from baton.executor.kv_pool import KVPool
from baton.models.config import read_config
from baton.models.mixers import CacheTypes, cache_layout
from baton.parallel.topology import Topology
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.sparse_attention.reference import KeySet
from support.gpus import pretending
from support.published_recent import RECENT
from support.stages import missing, require
from unit.kernels import flash_mla_double
from unit.kernels.cases import JUNK_BLOCK, REFERENCE, Target
from unit.kernels.moe_cases import assert_rows_close, captured

INTEGRATION, ON_GPU = pytest.mark.stage("integration"), pytest.mark.stage("1-gpu")
CPU, GPU = Target("cpu", torch.bfloat16), Target("cuda", torch.bfloat16)
pytestmark = pytest.mark.timeout(1200)  # the first test installs the wheel


@pytest.fixture
def adapter():
    require("triton")
    return require("baton_kernel.sparse_attention.flash_mla")


@pytest.fixture(scope="module")
def double():
    with flash_mla_double.standing_in() as calls:
        yield calls


@pytest.fixture(params=[pytest.param(CPU, id="double", marks=INTEGRATION), pytest.param(GPU, id="gpu", marks=ON_GPU)])
def target(request, adapter):
    if request.param is CPU:
        request.getfixturevalue("double")
    elif not torch.cuda.is_available() or not adapter.suits(torch.device("cuda")):
        missing("FlashMLA needs sm_90 or sm_100, and sglang-kernel")
    return request.param


@pytest.fixture
def library(target, monkeypatch):
    """The library's entry point, which records its calls."""
    module = require("sgl_kernel.flash_mla")
    monkeypatch.setattr(module, "flash_mla_sparse_fwd", Mock(wraps=module.flash_mla_sparse_fwd))
    return module.flash_mla_sparse_fwd


def step(target, spans, firsts=None):
    """The tokens of some sequences, each of which has a range of positions."""
    rows = [row for row, span in enumerate(spans) for _ in span]
    positions = target.indices(itertools.chain(*spans))
    return Places(target.indices(rows), positions, firsts and target.indices(firsts[row] for row in rows))


def key_sets(target, places, dim, page_size, kinds, gaps=(128, 0), spare=0):
    """Sets on scattered pages of one pool. A kind is a ratio, a window and a top-k. `gaps` lie before the fields."""
    sequences, pages = int(places.rows.max()) + 1, cdiv(int(places.positions.max()) + 1, page_size)
    sizes = [cdiv(page_size, ratio) * dim for ratio, _, _ in kinds]
    shape = 1 + len(kinds) * sequences * pages, sum(sizes) + 2 * dim + spare
    pool, start, sets = torch.full(shape, torch.nan, dtype=target.dtype, device=target.device), 0, []
    blocks = (1 + torch.randperm(len(pool) - 1)).view(len(kinds), sequences, pages).to(target.device, torch.int32)
    for (ratio, window, count), size, gap, own in zip(kinds, sizes, gaps, blocks, strict=False):
        cache = pool.narrow(1, start + gap, size).unflatten(1, (-1, dim))
        field = PagedField(cache, torch.nn.functional.pad(own, (0, 2), value=JUNK_BLOCK), page_size, ratio)
        scores = torch.randn(len(places.rows), field.capacity, device=target.device)
        sets.append(keys := KeySet(field, count and REFERENCE.top_k(scores, places, field, count), window))
        numbers = keys.numbers(places)
        seen = (places.rows[:, None] * field.capacity + numbers)[numbers >= 0].unique()
        last_tokens = Places(seen // field.capacity, (seen % field.capacity + 1) * ratio - 1)
        field.write(last_tokens, target.randn(len(seen), dim))
        start += gap + size
    return sets


def dsa(target, heads, places, count, page_size=16, **options):
    tokens = len(places.rows)
    q = target.randn(heads, tokens, 512).transpose(0, 1), target.randn(tokens, heads, 72)[..., 8:]
    return *q, places, 0.1, None, *key_sets(target, places, 576, page_size, [(1, None, count)], **options)


def v4(target, heads, places, window, compressed, page_size=32, **options):
    sets = key_sets(target, places, 512, page_size, [(1, window, None), *[compressed] * bool(compressed)], **options)
    return target.randn(len(places.rows), heads, 512), None, places, 0.1, 3 + target.randn(heads).float(), *sets


def check(adapter, arguments):
    actual = adapter.sparse_attention(*arguments)
    assert actual.is_contiguous()
    assert_rows_close(actual.flatten(0, 1), REFERENCE.sparse_attention(*arguments).flatten(0, 1), 1.5e-2)


@pytest.mark.parametrize(("heads", "firsts"), [(128, None), (16, [0, 2, 70]), (64, None), (80, None)])
def test_chosen_latents(adapter, target, library, heads, firsts):
    count, tokens = target.pick((130, 2), (2048, 150))
    places = step(target, [range(2), range(count - 1, count + 1), range(2 * count, 2 * count + tokens)], firsts)
    check(adapter, dsa(target, heads, places, count))
    library.assert_called_once()


@pytest.mark.parametrize("heads", [8, 64, 128])
@pytest.mark.parametrize("compressed", [None, (4, None, 512), (128, None, None)], ids=["window", "csa", "hca"])
def test_a_window_compressed_keys_and_sinks(adapter, target, library, heads, compressed):
    longest, tokens = target.pick((2200, 1), (9000, 150))
    places = step(target, [range(2, 4), range(126, 129), range(longest, longest + tokens)])
    check(adapter, arguments := v4(target, heads, places, 128, compressed))
    assert (library.call_args.args[0].data_ptr() == arguments[0].data_ptr()) == (heads >= 64)


@pytest.mark.parametrize("seed", range(8))
def test_random_steps(adapter, target, library, seed):
    draw = random.Random(seed).randint
    starts = [draw(0, 1500) for _ in range(draw(1, 3))]
    spans = [range(start, start + draw(1, 2) + target.pick(0, 80)) for start in starts]
    places = step(target, spans, [draw(0, start) for start in starts] if seed % 2 else None)
    compressed = draw(1, 9), None, draw(1, 200) if seed % 3 else None
    gaps = 8 * draw(0, 60), 512 * draw(0, 1)
    check(adapter, v4(target, draw(1, 128), places, draw(1, 1200), compressed, draw(1, 70), gaps=gaps))
    library.assert_called_once()


def test_a_long_step_is_cut_to_fit_the_workspace(adapter, target, library, monkeypatch):
    tokens, limit_bytes = target.pick((7, 1 << 19), (300, 1 << 24))
    monkeypatch.setattr(adapter, "_WORKSPACE_BYTES", limit_bytes)
    check(adapter, dsa(target, 20, step(target, [range(50, 50 + tokens)], [3]), 9))
    assert library.call_count == 3
    for queries, _, indices, *_ in (call.args for call in library.call_args_list):
        assert queries.nbytes + queries[..., :512].numel() * 2 + indices.nbytes <= limit_bytes


@pytest.mark.parametrize(
    "fault", [None, "few", "fp16", "fp8", "heads", "apart", "offsets", "blocks", "unaligned", "narrow"]
)
def test_triton_takes_what_flash_mla_cannot(adapter, monkeypatch, fault):
    target = Target("cpu", torch.float16) if fault == "fp16" else CPU
    options = {"offsets": {"gaps": (0, 128)}, "blocks": {"spare": 128}, "unaligned": {"gaps": (4, 0)}}.get(fault, {})
    places = step(target, [range(66 if fault == "few" else 67)])
    q, *others, recent, compressed = v4(target, 129 if fault == "heads" else 2, places, 4, (4, None, 2), **options)
    if fault in ("fp8", "apart"):
        cache = compressed.field.cache.to(torch.float8_e4m3fn if fault == "fp8" else q.dtype, copy=True)
        compressed = compressed._replace(field=compressed.field._replace(cache=cache))
    monkeypatch.setattr(adapter.fused, "sparse_attention", own := Mock())
    monkeypatch.setattr(adapter, "_prepare_tokens", MagicMock())
    monkeypatch.setattr(adapter, "import_module", MagicMock())
    with pretending("sm_90"):
        adapter.sparse_attention(q[..., :256] if fault == "narrow" else q, *others, recent, compressed)
    assert (own.called, adapter.import_module.called) == (bool(fault), not fault)


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "GLM-5.2-FP8"])
def test_the_keys_of_published_models_are_rows_of_the_pool(adapter, tmp_path, name):
    config, types = read_config(RECENT[name].write_config(tmp_path)), CacheTypes(*[torch.bfloat16] * 3)
    for page_size, rank_info in itertools.product(
        (1, 4, 16, 32, 256), (*Topology().rank_infos, *Topology(pp=3).rank_infos)
    ):
        pool = KVPool(cache_layout(config, rank_info, types, page_size), 1, torch.device("meta"), REFERENCE)
        fields = [(group, field) for group in pool.layout.groups for field in group.fields]
        read = [pair for pair in fields if pair[1].name in ("latent", "recent", "csa", "hca")]
        caches = [parts[0][:, 0] for pair in read for _, parts in pool.page_views(*pair).values()]
        assert adapter.pool_rows(caches) is not None, (page_size, rank_info)


@INTEGRATION
def test_it_suits_only_its_gpus_and_its_torch(adapter, double, monkeypatch):
    def suits(gpu, version):
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setattr(adapter, "limits_of", lambda device: Mock(target=gpu))
        return adapter.suits(torch.device("cuda"))

    gpus = "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"
    assert [gpu for gpu in gpus if suits(gpu, "2.13.0+cu130")] == ["sm_90", "sm_100"]
    assert not suits("sm_90", "2.14.1+cu130")


@pytest.mark.parametrize("target", [pytest.param(GPU, id="gpu", marks=ON_GPU)], indirect=True)
def test_a_graph_follows_the_positions(adapter, target, library):
    places = step(target, [range(start, start + 1) for start in range(0, 3000, 30)])
    arguments = v4(target, 16, places, 128, (128, None, None))
    positions = places.positions.clone()
    places.positions.zero_()
    graph, result = captured(lambda: adapter.sparse_attention(*arguments))
    places.positions.copy_(positions)
    graph.replay()
    assert library.called
    assert_rows_close(result.flatten(0, 1), REFERENCE.sparse_attention(*arguments).flatten(0, 1), 1.5e-2)
