"""DeepSeek-V3, V3.1 and R1: V2 with sigmoid scores, and a bias that balances the experts' load."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family, with_experts, with_names
from baton.models.families.deepseek_v2 import DeepseekKeys, deepseek_experts, read_mla
from baton.models.hf_config import ConfigFile, Count, CountOrZero, Positive


class DeepseekV3Keys(DeepseekKeys):
    """The keys of DeepSeek-V3's config.json."""

    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    eos_token_id: int | list[int] | None = 1
    first_k_dense_replace: CountOrZero = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: CountOrZero | None = 1
    num_experts_per_tok: Count | None = 8
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Positive = 2.5
    norm_topk_prob: bool | None = True
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    rope_interleave: bool | None = True
    num_nextn_predict_layers: CountOrZero = 1
    mlp_layer_types: list[str] | None = None


def with_v3_experts(config: ModelConfig, file: ConfigFile, keys: DeepseekV3Keys) -> ModelConfig:
    file.require("scoring_func", keys.scoring_func, "sigmoid")
    file.require("topk_method", keys.topk_method, "noaux_tc")
    moe = replace(deepseek_experts(file, keys), scoring="sigmoid", has_bias=True, group_best=2)
    if keys.mlp_layer_types:
        types = file.per_layer("mlp_layer_types", keys.mlp_layer_types, config.num_layers, "dense", "sparse")
        moe = replace(moe, layers=tuple(layer for layer, kind in enumerate(types) if kind == "sparse"))
    # The layers that predict further tokens are numbered on from the model's own.
    predictors = range(config.num_layers, config.num_layers + keys.num_nextn_predict_layers)
    return with_names(with_experts(config, file, moe), extras=[rf"model\.layers\.{layer}\." for layer in predictors])


def read_v3(file: ConfigFile, keys: DeepseekV3Keys) -> ModelConfig:
    return with_v3_experts(read_mla(file, keys, interleaved=bool(keys.rope_interleave)), file, keys)


def read(file: ConfigFile) -> ModelConfig:
    return read_v3(file, file.text_keys(DeepseekV3Keys))


FAMILY = Family({"deepseek_v3": "DeepseekV3ForCausalLM"}, read)
