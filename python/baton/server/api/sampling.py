"""The sampling fields that all routes share. Their ranges are the front end's to check."""

from typing import Annotated

import msgspec
from pydantic import Field, Strict

from baton.core.messages import Grammar, SamplingParams
from baton.server.api.constraints import ConstraintFields
from baton.server.api.schema import Items
from baton.server.card import ModelCard

GREEDY_BELOW = 1e-6

TokenKey = Annotated[int, Strict(False)]  # the keys of a JSON object are strings


class SamplingFields(ConstraintFields):
    """Fields named as in `SamplingParams` are passed on; a route gives them its own names by aliases."""

    n: int = Field(default=1, ge=1)
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[TokenKey, float] = Field(default_factory=dict)
    stop_token_ids: Items[int] = Field(default_factory=list)
    stop: str | Items[str] = ""
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True

    def stop_strings(self) -> tuple[str, ...]:
        """An empty string would match at once; clients send it to mean none."""
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def params(
        self, card: ModelCard, *, top_logprobs: int | None, default_limit: int | None, grammar: Grammar | None
    ) -> SamplingParams:
        """What the client set, then the route's limit on new tokens, the model's defaults, and Baton's own."""
        given = {name: getattr(self, name, None) for name in SamplingParams.__struct_fields__}
        given |= {"logit_bias": tuple(self.logit_bias.items()), "top_logprobs": top_logprobs, "grammar": grammar}
        if self.max_new_tokens is None:
            given["max_new_tokens"] = default_limit
        values = card.sampling_defaults | {name: value for name, value in given.items() if value is not None}
        if values.get("top_k") == -1:
            values["top_k"] = 0
        if 0 < values.get("temperature", 0) < GREEDY_BELOW:
            values["temperature"] = 0.0
        return msgspec.convert(values, SamplingParams, strict=False)  # the model's top_k may be written as a float
