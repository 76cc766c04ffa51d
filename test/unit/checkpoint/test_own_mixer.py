"""A family may bring its own mixer, with cache fields of which the engine knows nothing."""

from dataclasses import dataclass, replace

import pytest
import torch

from baton.models.architecture import MixerConfig, ModelConfig
from baton.models.config import read_config
from baton.models.decoder.attention import GqaAttention
from baton.models.families import llama
from baton.models.mixers import FieldSpec, attention_tokens
from baton.models.sizing import check_topology
from baton.parallel.topology import Topology
from baton.utils.errors import StartupError
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt


class ScaledValueAttention(GqaAttention):
    """Caches each token's values over a power of two, and the exponent in a second field. That loses no precision."""

    @staticmethod
    def cache_fields(config, shard, types):
        # One byte for each token comes first, so that the wider field would be misaligned in this order.
        return FieldSpec("exponent", torch.int8, range(1), (1,)), *GqaAttention.cache_fields(config, shard, types)

    def __call__(self, x, residual, batch):
        pages = batch.pages[self._layer]
        (keys, values), (exponents,), slots = pages.fields["kv"], pages.fields["exponent"], batch.slots[pages.table]
        qkv, residual = self._project(x, residual)
        queries = self._kernels.rope_and_cache(
            qkv, batch.positions, self._rope, None, None, self._eps, keys, values, slots
        )
        new = slots // exponents.shape[2], slice(None), slots % exponents.shape[2]
        exponents[new] = values[new].abs().amax((1, 2), keepdim=True).frexp().exponent.to(torch.int8)
        values[new] /= 2.0 ** exponents[new]
        # A back end takes keys and values with the same strides.
        scaled = torch.stack((keys, values * 2.0**exponents))
        return self._output(batch.attend(pages.table, queries, *scaled, queries.shape[2]), residual)


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_mixer_with_two_fields_serves_chunks_and_prefix_hits(checkpoint, monkeypatch, page_size):
    def read(file):
        return replace(llama.read(file), attention_layer=f"{__name__}:ScaledValueAttention")

    monkeypatch.setattr("baton.models.config.FAMILIES", [replace(llama.FAMILY, read=read)])
    engine, oracle = InlineEngine(checkpoint(), page_size=page_size, chunked_prefill_size=8), oracle_for(checkpoint())
    kv_pool = engine.executor.kv_pool
    (group,) = kv_pool.layout.groups
    fields = {field.name: field for field in group.fields}
    assert {name: field.dtype for name, field in fields.items()} == {"kv": "float32", "exponent": "int8"}

    def check_prefix_hit(seed):
        prompt = shared + random_prompt(11, seed)
        reply = engine.sample(prompt, max_new_tokens=4, temperature=0, top_logprobs=0)
        if reply.report.cached_tokens < len(shared):
            pytest.fail("the prefix was computed again")
        oracle.check_greedy(prompt, reply.tokens, reply.values)

    shared = random_prompt(20)
    engine.check_greedy(oracle, [shared + random_prompt(7), random_prompt(13)], [5, 3])
    check_prefix_hit(seed=1)

    with torch.inference_mode():
        for _, (exponents,) in kv_pool.page_views(group, fields["exponent"]).values():
            exponents.zero_()
    with pytest.raises(AssertionError):
        check_prefix_hit(seed=2)


class GateConfig(MixerConfig):
    def split_sizes(self):
        return {"gate heads": 3}


@dataclass(frozen=True, kw_only=True)
class GatedModelConfig(ModelConfig):
    gate: GateConfig


def test_a_topology_must_divide_the_sizes_of_a_mixer(checkpoint):
    plain = read_config(checkpoint())
    check_topology(plain, Topology(tp=2))
    with pytest.raises(StartupError, match=r"--tp 2 does not divide the model's 3 gate heads; use one of 1\."):
        check_topology(GatedModelConfig(**vars(plain), gate=GateConfig()), Topology(tp=2))


class CostlyAttention(GqaAttention):
    @staticmethod
    def multiplications(config):
        projections, per_attended = GqaAttention.multiplications(config)
        return projections, 2 * per_attended


def test_a_mixer_says_what_its_attention_costs(checkpoint):
    plain = read_config(checkpoint())
    costly = replace(plain, attention_layer=f"{__name__}:CostlyAttention")
    assert attention_tokens(costly) == attention_tokens(plain) / 2
