"""What a front end knows about the model that it serves."""

from msgspec import Struct


class ModelCard(Struct, frozen=True):
    served_model_name: str
    model_path: str
    tokenizer_path: str
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int  # the model's width, which may be padded beyond the tokenizer
    context_length: int  # the most tokens of prompt and reply together: the model's limit or the pool's
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]  # from generation_config.json, under SamplingParams' names
