"""The sampling fields of a request, and their defaults from --preferred-sampling-params and from the model."""

from typing import Annotated, Any, ClassVar, Self

import msgspec
from pydantic import ConfigDict, Field, ModelWrapValidatorHandler, PrivateAttr, Strict, model_validator

from baton.core.messages import SamplingParams
from baton.core.tokens import packed, packed_bias
from baton.server.api.constraints import ConstraintFields
from baton.server.api.parsing import Items, Json, Schema, decode_object, parse
from baton.server.api.unsupported import UNSUPPORTED, refuse_unsupported
from baton.server.checks import check_params, check_stop_strings
from baton.server.types import Job, ModelCard
from baton.utils.errors import RequestError, StartupError

GREEDY_BELOW = 1e-6
_FOR_REQUESTS_ALONE = {"n", "json_schema", "regex", "ebnf"}

TokenKey = Annotated[int, Strict(False), Field(gt=-(2**53), lt=2**53)]  # the keys of a JSON object are strings


class WholeNumbers(Schema):
    """A schema that takes 4.0 for 4, as JSON Schema does: some clients have only one kind of number."""

    @model_validator(mode="before")
    @classmethod
    def _as_integers(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return fields | {name: int(value) for name, value in fields.items() if _is_whole(value)}


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53


class SamplingFields(ConstraintFields, WholeNumbers):
    """The sampling fields of every route. Those named as in `SamplingParams` are passed on; routes add aliases."""

    takes_model_defaults: ClassVar[bool] = False  # a trainer's rollouts must follow the model's own distribution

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
    logit_bias: dict[TokenKey, float] = Field(default_factory=dict, fail_fast=True)
    stop_token_ids: Items[int] = Field(default_factory=list)
    stop: str | Items[str] = ""
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    stream_interval: int | None = Field(default=None, ge=1)

    def with_preferred(self, card: ModelCard) -> Self:
        if not card.preferred_sampling:
            return self
        preferred = NativeSampling.model_validate(card.preferred_sampling)
        unset = (preferred.model_fields_set & SamplingFields.model_fields.keys()) - self.model_fields_set
        return self.model_copy(update={name: getattr(preferred, name) for name in unset})

    def job_template(self, card: ModelCard, default_limit: int | None = None) -> Job:
        """A job without a prompt, to be made once for all the prompts that share these fields."""
        fields = self.with_preferred(card)
        return Job(
            prompt=packed(),
            params=fields.params(card, default_limit),
            n=fields.n,
            stop=fields.stop_strings(),
            ignore_eos=fields.ignore_eos,
            no_stop_trim=fields.no_stop_trim,
            skip_special_tokens=fields.skip_special_tokens,
            reasoning=card.reasoning,
            stream_interval=fields.stream_interval or card.stream_interval,
        )

    def stop_strings(self) -> tuple[str, ...]:
        """The stop strings, without empty ones, which clients send to mean none."""
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def params(self, card: ModelCard, default_limit: int | None) -> SamplingParams:
        """The client's values, and else the route's limit on new tokens, a chat's defaults, or Baton's own."""
        fields = vars(self)  # pydantic is slow to deny an attribute
        given = {name: fields.get(name) for name in SamplingParams.__struct_fields__}
        given["logit_bias"] = packed_bias(self.logit_bias)
        if self.max_new_tokens is None:
            given["max_new_tokens"] = default_limit
        defaults = card.sampling_defaults if self.takes_model_defaults else {}
        values = defaults | {name: value for name, value in given.items() if value is not None}
        if values.get("top_k") == -1:
            values["top_k"] = 0
        if 0 < values.get("temperature", 0) < GREEDY_BELOW:
            values["temperature"] = 0.0
        return msgspec.convert(values, SamplingParams, strict=False)  # the model's top_k may be written as a float


class NativeSampling(SamplingFields):
    """The `sampling_params` of `/generate`. Unknown keys are refused, or `max_tokens` here would go unnoticed."""

    model_config = ConfigDict(extra="forbid")

    seed: int | None = Field(default=None, alias="sampling_seed")
    spaces_between_special_tokens: bool = True  # accepted and unused: it does not change the text
    _is_unlimited: bool = PrivateAttr(default=False)

    @property
    def is_unlimited(self) -> bool:
        """Whether `max_new_tokens` is null, by which sgl-router passes on a chat that may fill the context."""
        return self._is_unlimited

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        refuse_unsupported(fields, cls.model_fields, {})
        return {name: value for name, value in fields.items() if name not in UNSUPPORTED}

    @model_validator(mode="wrap")
    @classmethod
    def _note_null_limit(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        sampling = validate(fields)
        if isinstance(fields, dict) and fields.get("max_new_tokens", 0) is None:
            sampling._is_unlimited = True
        return sampling


def read_preferred(text: str, card: ModelCard) -> Json:
    """Parses --preferred-sampling-params, and finds at start-up what would get every request refused."""
    try:
        fields = decode_object(text.encode(errors="replace"), "Its value")
        sampling = parse(NativeSampling, fields)
        if unfit := sorted(sampling.model_fields_set & _FOR_REQUESTS_ALONE):
            raise RequestError(f"{unfit[0]} can only be set by a request.")
        check_params(sampling.params(card, default_limit=card.context_length), card)
        check_stop_strings(sampling.stop_strings(), card)
    except RequestError as error:
        raise StartupError(f"--preferred-sampling-params cannot be used. {error.message}") from None
    return fields
