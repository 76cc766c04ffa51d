"""What a front end knows about the model that it serves."""

from typing import Any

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
    sampling_defaults: dict[str, float]  # for chat, from generation_config.json, under SamplingParams' names
    embedding_size: int | None = None  # set if it serves embeddings, in which case it generates nothing
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    has_tokenizer: bool = True
    preferred_sampling: dict[str, Any] = {}  # as `/generate` takes them; they go before `sampling_defaults`
    stream_interval: int = 1
    streams_increments: bool = False  # events of `/generate` hold only what is new
    truncates: bool = False  # what exceeds the context is cut, and not refused
    load_format: str = "auto"

    @property
    def is_embedding(self) -> bool:
        return self.embedding_size is not None

    def longest_prompt(self, new_tokens: int) -> int:
        """An embedding is asked for as one new token, but takes no room."""
        return self.context_length - (0 if self.is_embedding else new_tokens)
