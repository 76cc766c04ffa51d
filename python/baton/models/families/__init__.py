"""The families of models that Baton serves. To add one, write a file like `qwen2.py` and list it here."""

from baton.models.families import (
    deepseek_v2,
    deepseek_v3,
    gemma3,
    granite,
    granitemoe,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)

FAMILIES = (
    llama.FAMILY,
    mistral.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    qwen3_moe.FAMILY,
    qwen3_next.FAMILY,
    qwen3_5.FAMILY,
    qwen3_5_moe.FAMILY,
    gemma3.FAMILY,
    granite.FAMILY,
    granitemoe.FAMILY,
    deepseek_v2.FAMILY,
    deepseek_v3.FAMILY,
)
