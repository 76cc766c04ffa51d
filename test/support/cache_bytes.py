"""The bytes that a hand-off must move, worked out from transformers' reading of a config."""

_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"


def needed_bytes(config, end, start=0, ranks=1, page_size=1, item_bytes=4, page_item_bytes=None, state_item_bytes=4):
    """For a decode worker that has `start` tokens to go on from `end`. Equal pages of `page_size` travel whole.

    Each of its `ranks` reads its own heads, or its copy of what is shared.
    """
    config, page_item_bytes = config.get_text_config(), page_item_bytes or item_bytes
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else ""] * config.num_hidden_layers

    def keys(window=None, ratio=1):
        first = max(start, end - window + 1) if window else start
        if page_size == 1:
            return end // ratio - first // ratio
        return (-(-end // page_size) - first // page_size) * -(-page_size // ratio)

    def compressed_bytes(kind):
        ratio, groups = config.compress_rates[kind], 2 if kind == _CSA else 1
        width = config.head_dim + config.index_head_dim * (kind == _CSA)
        return width * (keys(ratio=ratio) * page_item_bytes + keys(groups * ratio) * 2 * groups * item_bytes)

    def layer_bytes(layer, kind):
        if kind == "linear_attention":
            return _state_bytes(config, ranks, item_bytes, state_item_bytes)
        if config.model_type == "deepseek_v4":
            recent = keys(window) * config.head_dim * page_item_bytes
            return ranks * (recent + (compressed_bytes(kind) if kind in (_CSA, _HCA) else 0))
        return keys(window if kind == "sliding_attention" else None) * _items(config, layer, ranks) * page_item_bytes

    return sum(layer_bytes(*layer) for layer in enumerate(kinds)) if end else 0


def _items(config, layer, ranks):
    """What a layer caches of a token."""
    if hasattr(config, "kv_lora_rank") and config.model_type != "glm4_moe":
        is_shared = hasattr(config, "indexer_types") and config.indexer_types[layer] == "shared"
        index = 0 if is_shared else getattr(config, "index_head_dim", 0)
        return ranks * (config.kv_lora_rank + config.qk_rope_head_dim + index)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * max(config.num_key_value_heads, ranks) * head_dim


def _state_bytes(config, ranks, item_bytes, state_item_bytes):
    keys = max(config.linear_num_key_heads, ranks) * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    tail_bytes = (2 * keys + values) * (config.linear_conv_kernel_dim - 1) * item_bytes
    return values * config.linear_key_head_dim * state_item_bytes + tail_bytes
