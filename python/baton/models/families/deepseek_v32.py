"""DeepSeek-V3.2: V3 with sparse attention."""

from collections.abc import Iterable
from dataclasses import replace

import msgspec

from baton.models.architecture import IndexerConfig, ModelConfig
from baton.models.families.decoder import Family
from baton.models.families.deepseek_v3 import DeepseekV3Keys, read_v3
from baton.models.hf_config import ConfigFile, Count


class DeepseekV32Keys(DeepseekV3Keys):
    """The keys of DeepSeek-V3.2's config.json."""

    max_position_embeddings: Count = 163840
    index_topk: Count = 2048
    index_head_dim: Count = 128
    index_n_heads: Count = 64


def read_sparse(file: ConfigFile, keys: DeepseekV32Keys, indexed: Iterable[int], interleaved: bool) -> ModelConfig:
    if keys.q_lora_rank is None:
        raise file.wrong("q_lora_rank", "is null, although the indexer reads the queries' latent")
    if keys.index_head_dim < keys.qk_rope_head_dim:
        raise file.wrong("index_head_dim", "is below qk_rope_head_dim")
    return replace(
        read_v3(file, msgspec.structs.replace(keys, rope_interleave=True)),
        attention_layer="baton.models.decoder.sparse_mla:SparseMlaAttention",
        indexer=IndexerConfig(keys.index_n_heads, keys.index_head_dim, keys.index_topk, tuple(indexed), interleaved),
    )


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(DeepseekV32Keys)
    return read_sparse(file, keys, range(keys.num_hidden_layers), interleaved=False)


FAMILY = Family({"deepseek_v32": "DeepseekV32ForCausalLM"}, read)
