"""Tiny random checkpoints, written by transformers as real ones are. Nothing is downloaded."""

import copy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCAB_SIZE = 288  # 256 bytes, 16 merges, 3 special tokens, and 13 ids of padding

# "Ġ" spells a space. The last two merges are "é" and the first two thirds of "€".
_MERGES = "Ġ+t h+e Ġt+he i+n Ġ+a e+r o+n r+e l+l he+ll hell+o Ġ+w o+r in+g Ã+© â+Ĥ"

_TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough that a wrong position or head changes the greedy token
}
_FAMILIES = {
    "llama": {
        "tie_word_embeddings": False,
        # A short original context puts frequencies in all three of llama3's bands within a few tokens.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
}
FAMILIES = tuple(_FAMILIES)


def build_tokenizer() -> transformers.PreTrainedTokenizerFast:
    merges = [tuple(merge.split("+")) for merge in _MERGES.split()]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(merge) for merge in merges]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def build_checkpoint(
    folder: Path, family: str = "llama", *, seed: int = 0, dtype: str = "float32", **config_overrides
) -> Path:
    """Writes a model of `family` and its tokenizer. Overrides take the names of config.json."""
    tokenizer = build_tokenizer()
    token_ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    settings = copy.deepcopy(_TINY | token_ids | _FAMILIES[family] | config_overrides)
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # These start as ones and zeros, which would hide a loader that skips them.
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight"):
                parameter.uniform_(0.7, 1.3)
            elif name.endswith(".bias"):
                parameter.normal_(std=config.initializer_range)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
