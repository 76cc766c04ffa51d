"""GLM-5: DeepSeek-V3.2 in other sizes. From 5.2 on, most layers share the indexer of an earlier one."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family
from baton.models.families.deepseek_v32 import DeepseekV32Keys, read_sparse
from baton.models.hf_config import ConfigFile, Count, Positive

_INDEXER_TYPES = {"F": "full", "S": "shared"}


class GlmDsaKeys(DeepseekV32Keys):
    """The keys of GLM-5's config.json."""

    vocab_size: Count = 154880
    hidden_size: Count = 6144
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 78
    num_attention_heads: Count = 64
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 2048
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_group: Count | None = 1
    topk_group: Count | None = 1
    index_n_heads: Count = 32
    indexer_rope_interleave: bool = True
    indexer_types: list[str] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2


def _indexer_types(keys: GlmDsaKeys) -> list[str]:
    if stated := keys.indexer_types or keys.index_topk_pattern:
        return [_INDEXER_TYPES.get(kind, kind) for kind in stated]
    places = (max(0, layer - keys.index_skip_topk_offset + 1) for layer in range(keys.num_hidden_layers))
    return ["shared" if place % max(1, keys.index_topk_freq) else "full" for place in places]


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(GlmDsaKeys)
    file.require("rope_interleave", keys.rope_interleave, True)
    file.require("indexer_rope_interleave", keys.indexer_rope_interleave, True)
    types = file.per_layer("indexer_types", _indexer_types(keys), keys.num_hidden_layers, "full", "shared")
    file.require("the first of indexer_types", types[0], "full")
    indexed = tuple(layer for layer, kind in enumerate(types) if kind == "full")
    # A choice of keys then never has to cross to another pipeline stage.
    return replace(read_sparse(file, keys, indexed, interleaved=True), stage_starts=indexed)


FAMILY = Family({"glm_moe_dsa": "GlmMoeDsaForCausalLM"}, read)
